"""Groups of runs with their figures over seeds: all that tables and plots are made from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from fl_lightning.errors import InputError
from fl_lightning.reports.groups import (
    Curve,
    Group,
    baselines,
    find_curves,
    group_runs,
    key_named,
    saving_at,
)
from fl_lightning.reports.measures import ReportOptions, final_score, measures
from fl_lightning.reports.published import Published, published
from fl_lightning.reports.runs import Run, common_score

MARK = "†"


@dataclass(frozen=True)
class Figure:
    text: str
    mean: float | None = None
    deviation: float | None = None
    """The sample standard deviation, from two seeds on."""
    seeds: int = 0
    published: Published | None = None


class Comparison:
    def __init__(self, runs: Sequence[Run], options: ReportOptions) -> None:
        self.score, self.groups = common_score(runs), group_runs(runs)
        asked = (self.score.name if name == "score" else name for name in options.measure)
        self.options = options = options.model_copy(update={"measure": tuple(dict.fromkeys(asked))})
        if not self.groups:
            raise InputError(f"{runs[0].path} is {runs[0].status}")
        self.left_out = [run for group in self.groups for run in group.left_out]
        self.left_out += [run for run in runs if not run.settings]
        self.measures = measures(
            options, self.score, {c for run in runs for row in run.rows[:1] for c in row}
        )
        self.columns = [key_named(name, self.groups, "--columns") for name in options.columns]
        self.rows = self._row_keys()
        self._baselines = baselines(options.baseline, self.groups) if options.baseline else {}
        self.curves = find_curves(self.groups, lambda group: self._mean(group, "bytes"))

    def _row_keys(self) -> list[str]:
        """Add to --rows whatever it takes to give each group a cell of its own."""
        rows = [key_named(name, self.groups, "--rows") for name in self.options.rows]
        if both := set(rows) & set(self.columns):
            raise InputError(f"{both.pop()} is in both --rows and --columns")
        if not (rows or self.columns):
            return list(self.groups[0].keys)

        def cells(keys: Sequence[str]) -> int:
            return len({tuple(map(group.value, [*keys, *self.columns])) for group in self.groups})

        for key in self.groups[0].keys:
            rows += [key] if cells([*rows, key]) > cells(rows) else []
        return rows

    def figure(self, group: Group, name: str) -> Figure:
        measure = self.measures[name]
        values = {run.seed: measure.of(run) for run in group.runs}
        if name == "difference":
            base = self._baselines.get(group)
            theirs = {run.seed: measure.of(run) or 0 for run in (base.runs if base else ())}
            values = {s: (v or 0) - theirs[s] for s, v in values.items() if s in theirs}
        known = [value for value in values.values() if value is not None and math.isfinite(value)]
        mean, deviation = fmean(known) if known else None, stdev(known) if known[1:] else None
        if mean is None:
            text = measure.missing if group.runs else "-"
        else:
            text = measure.write(mean, deviation)
            text += f" ({len(known)} of {len(group.runs)})" if len(known) < len(group.runs) else ""
        if paper := published(group.settings, name):
            text += f" [{paper.value:g}]"
        return Figure(text, mean, deviation, len(known), paper)

    def of_column(self, group: Group, column: str) -> Figure:
        """Return the final figure of a column that is like the score's, such as a client's."""
        measure = self.measures[self.score.name]
        found = (final_score(column, self.score, self.options.last, run) for run in group.runs)
        if not (known := [value for value in found if value is not None]):
            return Figure("-")
        mean, deviation = fmean(known), stdev(known) if known[1:] else None
        return Figure(measure.write(mean, deviation), mean, deviation, len(known))

    def _mean(self, group: Group, name: str) -> float:
        return self.figure(group, name).mean or 0

    def saving_one_behind(self, curve: Curve) -> Figure:
        """Return the saving at which a curve is one point behind its baseline.

        For a score that is not in percent, that is 1% of the baseline's.
        """
        points = []
        for group in curve.groups:
            base = self._baselines.get(group)
            if base and (difference := self.figure(group, "difference").mean) is not None:
                point = 1 if self.score.is_share else abs(self._mean(base, self.score.name)) / 100
                share = self._mean(group, "bytes") / self._mean(base, "bytes")
                points.append((share, self.score.sign * difference / (point or math.ulp(1))))
        if not points:
            return Figure("-")
        bound, saving = saving_at(points, least=-1)
        text = f"{bound} {self.measures['saving'].write(saving, None)}".lstrip()
        return Figure(text, saving)
