"""What a report is asked for: by flags, or by a sweep's [report] table."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fl_lightning.errors import InputError
from fl_lightning.settings.fields import as_text, match_name
from fl_lightning.settings.tasks import METRICS

MEASURES = (
    *(
        "score",
        *METRICS,
        "loss",
        "worst",
        "best",
        "difference",
        "at-budget",
        "uplink",
        "downlink",
        "bytes",
        "saving",
    ),
    *("time", "bytes-to-target", "time-to-target", "sparsity", "lipschitz"),
)
_NEEDS = {
    "difference": "baseline",
    "at-budget": "budget",
    "bytes-to-target": "target",
    "time-to-target": "target",
}
_NUMBER = r"([0-9]+\.?[0-9]*|\.[0-9]+)(?:e\+?[0-9]{1,2})?"


@dataclass(frozen=True)
class Options:
    rows: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    measure: tuple[str, ...] = ()
    last: int = 1
    """How many tested rounds at the end make up a run's score."""
    target: float | None = None
    budget: float | None = None
    baseline: str | None = None


def read_options(
    given: Mapping[str, Any], spelled: str = "--{}", *, is_share: bool = True
) -> Options:
    """`spelled` says how an error is to name an option. The score `is_share`, or any number."""
    values: dict[str, Any] = {}
    readers = _READERS | ({} if is_share else {"target": _any_target})
    for key, value in given.items():
        if (name := match_name(key, _READERS)) is None:
            raise InputError(f"{spelled.format(key)}: a report takes {', '.join(_READERS)}")
        try:
            values[name] = readers[name](as_text(value).strip())
        except ValueError as error:
            raise InputError(f"{spelled.format(key)} {as_text(value)}: {error}") from None
    for measure in values.get("measure", ()):
        if measure in _NEEDS and _NEEDS[measure] not in values:
            raise InputError(f"{spelled.format('measure')} {measure} needs a {_NEEDS[measure]}")
    return Options(**values)


def _names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))


def _measures(text: str) -> tuple[str, ...]:
    names = [match_name(name, MEASURES) or "" for name in _names(text)]
    if not all(names):
        raise ValueError(f"must be among {', '.join(MEASURES)}")
    return tuple(names)


def _last(text: str) -> int:
    if not (re.fullmatch("[0-9]{1,9}", text) and int(text)):
        raise ValueError("must be a number of rounds, 1 or more")
    return int(text)


def _target(text: str) -> float:
    match = re.fullmatch(rf"({_NUMBER})\s*(%?)", text)
    number = float(match[1]) if match else 0
    share = number / 100 if number > 1 or text.endswith("%") else number
    if not 0 < share <= 1:
        raise ValueError("must be an accuracy, such as 0.55 or 55%")
    return share


def _any_target(text: str) -> float:
    if not re.fullmatch(r"-?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]{1,2})?%?", text):
        raise ValueError("must be a number in the score's own unit")
    return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)


def _budget(text: str) -> float:
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgt])(i?))?b?", text.lower().replace("_", ""))
    if not match or not float(match[1]):
        raise ValueError("must be a number of bytes, such as 500kB, 20MB or 1GiB")
    return float(match[1]) * (1024 if match[4] else 1000) ** " kmgt".index(match[3] or " ")


_READERS: dict[str, Callable[[str], Any]] = {
    "rows": _names,
    "columns": _names,
    "measure": _measures,
    "last": _last,
    "target": _target,
    "budget": _budget,
    "baseline": str,
}
