"""What a report is asked for, what is measured of one run, and how each figure is written."""

import math
import string
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from statistics import fmean
from typing import Annotated, Any, NamedTuple

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    FiniteFloat,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from fl_lightning.errors import InputError
from fl_lightning.reports.runs import Run
from fl_lightning.settings.fields import as_text, match_name, one_of
from fl_lightning.settings.tasks import METRICS, Score
from fl_lightning.units import format_bytes

MEASURES = (
    *("score", *METRICS, "loss", "worst", "best", "peak", "difference", "at-budget"),
    *("uplink", "downlink", "bytes", "saving", "time", "bytes-to-target", "time-to-target"),
    *("epsilon", "sparsity", "lipschitz"),
)
_NEEDS = {
    "difference": "baseline",
    "at-budget": "budget",
    "bytes-to-target": "target",
    "time-to-target": "target",
}


def _names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))


class ReportOptions(BaseModel):
    """Each is given as text. A field's description says what that text must be."""

    model_config = ConfigDict(frozen=True)

    rows: Annotated[tuple[str, ...], BeforeValidator(_names)] = ()
    columns: Annotated[tuple[str, ...], BeforeValidator(_names)] = ()
    measure: Annotated[tuple[Annotated[str, one_of(*MEASURES)], ...], BeforeValidator(_names)] = (
        Field((), description=f"among {', '.join(MEASURES)}")
    )
    last: int = Field(1, ge=1, description="a number of rounds, 1 or more")
    target: FiniteFloat | None = Field(
        None, description="a score, such as 55% or 0.55 for an accuracy"
    )
    budget: Annotated[ByteSize, Field(gt=0, lt=1e30)] | None = Field(
        None, description="a number of bytes, such as 500kB, 20MB or 1GiB"
    )
    baseline: str | None = None

    @field_validator("target", mode="before")
    @classmethod
    def _as_a_score(cls, text: str, info: ValidationInfo) -> float:
        number, is_share = float(text.removesuffix("%")), bool(info.context)
        number /= 100 if text.endswith("%") or (is_share and number > 1) else 1
        if is_share and not 0 < number <= 1:
            raise ValueError
        return number

    @field_validator("budget", mode="before")
    @classmethod
    def _as_a_whole(cls, text: str) -> str:
        """`ByteSize` reads only the start of a text, so that 2e6 or 1,5MB would be other sizes."""
        number = text.rstrip(string.ascii_letters)
        return f"{float(number):f}{text.removeprefix(number)}"


def read_options(
    given: Mapping[str, Any], spelled: str = "--{}", *, is_share: bool = True
) -> ReportOptions:
    """`spelled` says how an error is to name an option. The score `is_share`, or any number."""
    fields, texts = ReportOptions.model_fields, {}
    for key, value in given.items():
        if (name := match_name(key, fields)) is None:
            raise InputError(f"{spelled.format(key)}: a report takes {', '.join(fields)}")
        texts[name] = as_text(value).strip()
    try:
        options = ReportOptions.model_validate(texts, context=is_share)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        problem = f"must be {fields[name].description}"
        raise InputError(f"{spelled.format(name)} {texts[name]}: {problem}") from None
    for measure in options.measure:
        if measure in _NEEDS and _NEEDS[measure] not in texts:
            raise InputError(f"{spelled.format('measure')} {measure} needs a {_NEEDS[measure]}")
    return options


class Point(NamedTuple):
    """A tested round, with all that was spent up to its end."""

    round: float
    bytes: float
    seconds: float
    score: float
    """In percent, if it is a share."""


@dataclass(frozen=True)
class Measure:
    title: str
    of: Callable[[Run], float | None]
    unit: str = ""
    missing: str = "-"
    """What stands in a cell where no finished run has a value."""
    is_signed: bool = False
    is_precise: bool = False
    """Whether it is written to four significant digits, however small it is."""

    def write(self, mean: float, deviation: float | None) -> str:
        if self.unit in ("%", "points"):
            sign = "+" if self.unit == "points" else ""
            return f"{mean:{sign}.1f}" + ("" if deviation is None else f" ± {deviation:.1f}")
        if self.is_precise:
            size = max(abs(mean), deviation or 0) or 1
            digits = max(0, 3 - math.floor(math.log10(size)))
            text = f"{mean:{'+' if self.is_signed else ''},.{digits}f}"
            return text if deviation is None else f"{text} ± {deviation:,.{digits}f}"
        scale, unit = 1, self.unit
        if unit == "bytes":
            power = sum(mean >= 999.5 * 1000**n for n in range(4))
            scale, unit = 1000**power, ("B", "kB", "MB", "GB", "TB")[power]
        digits = 0 if unit == "B" else sum(abs(mean) / scale < 10**n for n in (2, 1, 0))
        text, spread = (f"{value / scale:,.{digits}f}" for value in (mean, deviation or 0))
        text += f" ± {spread}" if spread.strip("0.") else ""
        return text + unit if unit in ("×", "") else f"{text} {unit}"


def curve(run: Run) -> list[Point]:
    name, scale = run.score.name, _scale(run.score)
    spent = accumulate(
        (row["uplink_bytes"] or 0) + (row["downlink_bytes"] or 0) for row in run.rows
    )
    return [
        Point(row["round"] or 0, total, row["simulated_seconds"] or 0, scale * value)
        for row, total in zip(run.rows, spent, strict=True)
        if (value := row[name]) is not None
    ]


def measures(options: ReportOptions, score: Score, columns: Collection[str]) -> dict[str, Measure]:
    """Return those that the options and the runs' columns allow, by name.

    A `difference` is taken between groups.
    """

    def of_scores(title: str, of: Callable[[Run], float | None], like: Score = score) -> Measure:
        return Measure(title, of, "%" if like.is_share else "", is_precise=not like.is_share)

    def final(column: str, like: Score = score) -> Callable[[Run], float | None]:
        return partial(final_score, column, like, options.last)

    found = {score.name: of_scores(score.title, final(score.name))}
    for other in map(Score, (*METRICS, "loss")):
        if other.name in options.measure or (other.name in columns and other.name != "loss"):
            found.setdefault(other.name, of_scores(other.title, final(other.name, other), other))
    if f"worst_{score.name}" in columns or "worst" in options.measure:
        found["worst"] = of_scores("Worst client", final(f"worst_{score.name}"))
    if score.validation_column in columns or "best" in options.measure:
        found["best"] = replace(of_scores("Best by validation", _best), missing="no validation")
    if "peak" in options.measure:
        found["peak"] = of_scores("Peak, picked on the test set", _peak)
    if options.baseline is not None:
        against = of_scores(f"Against {options.baseline}", final(score.name))
        found["difference"] = replace(
            against, unit="points" if score.is_share else "", is_signed=True
        )
    if options.budget is not None:
        within = of_scores(
            f"At {format_bytes(options.budget)}", partial(_at_budget, options.budget)
        )
        found["at-budget"] = replace(within, missing="over budget")
    found |= {
        "uplink": Measure("Up", lambda run: run.summary.get("uplink_bytes"), "bytes"),
        "downlink": Measure("Down", lambda run: run.summary.get("downlink_bytes"), "bytes"),
        "bytes": Measure("Both ways", _both_ways, "bytes"),
        "saving": Measure("Saving", lambda run: run.summary.get("saving"), "×"),
        "time": Measure("Link time", lambda run: curve(run)[-1].seconds, "s"),
    }
    if options.target is not None:
        for name, field, unit in (("bytes", "bytes", "bytes"), ("time", "seconds", "s")):
            goal = f"{_scale(score) * options.target:g}{'%' if score.is_share else ''}"
            title = f"{name.capitalize()} to {goal}"
            reach = partial(_to_target, options.target, field)
            found[f"{name}-to-target"] = Measure(title, reach, unit, "not reached")
    return found | {
        "epsilon": Measure("ε spent", lambda run: run.summary.get("epsilon")),
        "sparsity": Measure("Sparsity", _sparsity, "%"),
        "lipschitz": Measure("Lipschitz", lambda run: run.measures.get("lipschitz")),
    }


def _scale(score: Score) -> int:
    return 100 if score.is_share else 1


def final_score(column: str, like: Score, last: int, run: Run) -> float | None:
    values = [_scale(like) * value for row in run.rows if (value := row.get(column)) is not None]
    return fmean(values[-last:]) if values else None


def _best(run: Run) -> float | None:
    best = run.summary.get(f"best_{run.score.name}")
    is_validated = run.score.validation_column in run.rows[0]
    return _scale(run.score) * best if is_validated and best is not None else None


def _peak(run: Run) -> float:
    return max((point.score for point in curve(run)), key=lambda score: run.score.sign * score)


def _percent(share: float | None) -> float | None:
    return None if share is None else 100 * share


def _both_ways(run: Run) -> float:
    return float(run.summary["uplink_bytes"] + run.summary["downlink_bytes"])


def _sparsity(run: Run) -> float | None:
    return _percent(run.measures.get("sparsity", run.rows[-1].get("sparsity")))


def _at_budget(budget: float, run: Run) -> float | None:
    return next((point.score for point in reversed(curve(run)) if point.bytes <= budget), None)


def _to_target(target: float, field: str, run: Run) -> float | None:
    goal, sign = _scale(run.score) * target, run.score.sign
    reached = (point for point in curve(run) if sign * (point.score - goal) >= -1e-11 * abs(goal))
    return next((getattr(point, field) for point in reached), None)
