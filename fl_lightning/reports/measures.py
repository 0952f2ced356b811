"""What is measured of one run, and how each figure is written."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

from fl_lightning.reports.options import Options
from fl_lightning.reports.runs import Run
from fl_lightning.units import format_bytes


class Point(NamedTuple):
    """A tested round, with all that was spent up to its end."""

    round: float
    bytes: float
    seconds: float
    accuracy: float


@dataclass(frozen=True)
class Measure:
    title: str
    of: Callable[[Run], float | None]
    unit: str = ""
    missing: str = "-"
    """What stands in a cell where no finished run has a value."""

    def write(self, mean: float, deviation: float | None) -> str:
        if self.unit in ("%", "points"):
            sign = "+" if self.unit == "points" else ""
            return f"{mean:{sign}.1f}" + ("" if deviation is None else f" ± {deviation:.1f}")
        scale, unit = 1, self.unit
        if unit == "bytes":
            power = sum(mean >= 999.5 * 1000**n for n in range(4))
            scale, unit = 1000**power, ("B", "kB", "MB", "GB", "TB")[power]
        digits = 0 if unit == "B" else sum(abs(mean) / scale < 10**n for n in (2, 1, 0))
        text, spread = (f"{value / scale:,.{digits}f}" for value in (mean, deviation or 0))
        text += f" ± {spread}" if spread.strip("0.") else ""
        return text + unit if unit in ("×", "") else f"{text} {unit}"


def curve(run: Run) -> list[Point]:
    spent = accumulate(
        (row["uplink_bytes"] or 0) + (row["downlink_bytes"] or 0) for row in run.rows
    )
    return [
        Point(row["round"] or 0, total, row["simulated_seconds"] or 0, 100 * row["accuracy"])
        for row, total in zip(run.rows, spent, strict=True)
        if row["accuracy"] is not None
    ]


def measures(options: Options) -> dict[str, Measure]:
    """Return those that the options allow, by name. A `difference` is taken between groups."""

    def accuracy(run: Run) -> float:
        return fmean(point.accuracy for point in curve(run)[-options.last :])

    found = {
        "accuracy": Measure("Accuracy", accuracy, "%"),
        "best": Measure("Best", lambda run: _percent(run.summary.get("best_accuracy")), "%"),
    }
    if options.baseline is not None:
        found["difference"] = Measure(f"Against {options.baseline}", accuracy, "points")
    if options.budget is not None:
        title = f"At {format_bytes(options.budget)}"
        found["at-budget"] = Measure(title, partial(_at_budget, options.budget), "%", "over budget")
    found |= {
        "uplink": Measure("Up", lambda run: run.summary.get("uplink_bytes"), "bytes"),
        "downlink": Measure("Down", lambda run: run.summary.get("downlink_bytes"), "bytes"),
        "bytes": Measure("Both ways", _both_ways, "bytes"),
        "saving": Measure("Saving", lambda run: run.summary.get("saving"), "×"),
        "time": Measure("Link time", lambda run: curve(run)[-1].seconds, "s"),
    }
    if options.target is not None:
        for name, field, unit in (("bytes", "bytes", "bytes"), ("time", "seconds", "s")):
            title = f"{name.capitalize()} to {100 * options.target:g}%"
            reach = partial(_to_target, options.target, field)
            found[f"{name}-to-target"] = Measure(title, reach, unit, "not reached")
    return found | {
        "sparsity": Measure("Sparsity", _sparsity, "%"),
        "lipschitz": Measure("Lipschitz", lambda run: run.measures.get("lipschitz")),
    }


def _percent(share: float | None) -> float | None:
    return None if share is None else 100 * share


def _both_ways(run: Run) -> float:
    return float(run.summary["uplink_bytes"] + run.summary["downlink_bytes"])


def _sparsity(run: Run) -> float | None:
    return _percent(run.measures.get("sparsity", run.rows[-1].get("sparsity")))


def _at_budget(budget: float, run: Run) -> float | None:
    return next((point.accuracy for point in reversed(curve(run)) if point.bytes <= budget), None)


def _to_target(target: float, field: str, run: Run) -> float | None:
    reached = (point for point in curve(run) if point.accuracy >= 100 * target - 1e-9)
    return next((getattr(point, field) for point in reached), None)
