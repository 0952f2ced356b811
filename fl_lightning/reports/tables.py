"""Laying a comparison out as tables."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fl_lightning.reports.comparison import MARK, Comparison, Figure
from fl_lightning.reports.groups import Group, gathered
from fl_lightning.reports.measures import curve
from fl_lightning.reports.runs import FINISHED

Cell = str | Figure
_MOST_KEYS = 4
_USUAL = ("difference", "at-budget", "bytes-to-target", "epsilon")
"""What a table with columns shows by default, beside the score. Each exists only if asked for."""


@dataclass(frozen=True)
class Column:
    heading: tuple[str, ...]
    """From the top level down."""
    cells: Sequence[Cell]
    unit: str | None = None
    """None for a column of text."""

    @property
    def title(self) -> str:
        return " / ".join(filter(None, self.heading))

    @property
    def texts(self) -> list[str]:
        return [cell if isinstance(cell, str) else cell.text for cell in self.cells]


@dataclass(frozen=True)
class Table:
    caption: str
    keys: Sequence[Column]
    columns: Sequence[Column]
    notes: Sequence[str] = ()

    @property
    def all_columns(self) -> list[Column]:
        return [*self.keys, *self.columns]


def tables(comparison: Comparison) -> dict[str, Table]:
    """Return them by file name, the one that was asked for first."""
    asked = comparison.options.measure
    found = [
        name
        for name in comparison.measures
        if name not in ("epsilon", "sparsity", "lipschitz", "bytes")
        or (name != "bytes" and any(comparison.figure(g, name).seeds for g in comparison.groups))
    ]
    if comparison.columns:
        first = _laid_out(
            comparison,
            asked or [name for name in found if name in (comparison.score.name, *_USUAL)],
        )
    else:
        first = _listed(comparison, comparison.rows, asked or found)
    laid_out = {"table": first}
    if comparison.curves and comparison.options.baseline:
        laid_out["curves"] = _of_curves(comparison)
    if comparison.columns or asked:
        laid_out["all-measures"] = _listed(comparison, list(comparison.groups[0].keys), found)
    if of_clients := _of_clients(comparison):
        laid_out["by-client"] = of_clients
    return laid_out


def _of_clients(comparison: Comparison) -> Table | None:
    """Return the score on each client's or site's own test set, where they have any."""
    score, groups = comparison.score, comparison.groups
    prefix, firsts = f"{score.name}_client_", (run.rows[0] for g in groups for run in g.runs)
    clients = {
        int(key.removeprefix(prefix)) for row in firsts for key in row if key.startswith(prefix)
    }
    if not clients:
        return None
    names = {"Pooled": score.name} | {str(k): f"{prefix}{k}" for k in sorted(clients)}
    columns = [
        Column(
            (group.title() or score.title,),
            [comparison.of_column(group, name) for name in names.values()],
            comparison.measures[score.name].unit,
        )
        for group in groups
    ]
    caption = f"The {score.noun} on all test examples together, and on each client's or site's own."
    return Table(caption, [Column(("Client",), list(names))], columns)


def _of_curves(comparison: Comparison) -> Table:
    curves, behind = comparison.curves, "1 point" if comparison.score.is_share else "1%"
    savings = [comparison.saving_one_behind(curve) for curve in curves]
    bounds = [figure.text.rpartition(" ")[0] for figure in savings]
    figures = [replace(figure, text=figure.text.rpartition(" ")[2]) for figure in savings]
    columns = [
        Column(("Rates",), [str(len(curve.groups)) for curve in curves]),
        *([Column(("Bound",), bounds)] if any(bounds) else []),
        Column((f"Saving at {behind} behind",), figures, "×"),
    ]
    caption = (
        f"The bytes of {comparison.options.baseline} over a method's own, where its mean "
        f"{comparison.score.noun} is {behind} behind. It is interpolated between two rates, and "
        "is a bound where all lie on one side."
    )
    return Table(caption, [Column(("Method",), [curve.title() for curve in curves])], columns)


def _in_view(heads: Sequence[Column]) -> tuple[list[Column], list[Column]]:
    """Part many keys into those that tell the rows apart, and those that can follow the results."""
    if len(heads) <= _MOST_KEYS:
        return list(heads), []

    def rows(columns: Sequence[Column]) -> int:
        return len(set(zip(*(column.texts for column in columns), strict=True)))

    leading = list(heads)
    for head in reversed(heads[1:]):
        others = [other for other in leading if other is not head]
        leading = others if rows(others) == rows(heads) else leading
    return leading, [head for head in heads if head not in leading]


def _listed(comparison: Comparison, keys: Sequence[str], names: Sequence[str]) -> Table:
    groups = comparison.groups
    if comparison.options.rows:
        for key in reversed(keys):
            values = list(dict.fromkeys(group.value(key) for group in comparison.groups))
            places = {group: values.index(group.value(key)) for group in groups}
            groups = sorted(groups, key=places.__getitem__)
    seeds = [
        f"{len(g.runs)} of {len(g.runs) + len(g.left_out)} {MARK}"
        if g.left_out
        else str(len(g.runs))
        for g in groups
    ]
    columns = [Column(("Seeds",), seeds)]
    for name in names:
        measure = comparison.measures[name]
        cells = [comparison.figure(group, name) for group in groups]
        columns.append(Column((measure.title,), cells, measure.unit))
    heads = [
        Column((key,), [group.keys.get(key, group.value(key)) for group in groups]) for key in keys
    ]
    caption = "Mean ± standard deviation over seeds."
    if shares := [column.title for column in columns if column.unit == "%"]:
        caption += f" In percent: {', '.join(shares)}."
    leading, trailing = _in_view(heads)
    return Table(caption, leading, [*columns, *trailing], _notes(comparison, columns))


def _laid_out(comparison: Comparison, names: Sequence[str]) -> Table:
    rows = gathered(comparison.groups, lambda group: tuple(map(group.value, comparison.rows)))
    across = gathered(
        comparison.groups, lambda group: tuple(group.title([key]) for key in comparison.columns)
    )
    # Columns under one heading stay together.
    places = {h[:n]: i for i, h in reversed(list(enumerate(across))) for n in range(1, len(h) + 1)}
    order = sorted(across, key=lambda h: [places[h[:n]] for n in range(1, len(h) + 1)])

    def cell(groups: set[Group], name: str) -> Figure:
        if not groups:
            return Figure("")
        figure = comparison.figure(group := groups.pop(), name)
        return replace(figure, text=f"{figure.text} {MARK}") if group.left_out else figure

    columns = [
        Column(
            (*heading, comparison.measures[name].title) if names[1:] else heading,
            [cell(set(row) & set(across[heading]), name) for row in rows.values()],
            comparison.measures[name].unit,
        )
        for heading in order
        for name in names
    ]
    heads = [Column((key,), [row[i] for row in rows]) for i, key in enumerate(comparison.rows)]
    counts = sorted({len(group.runs) for group in comparison.groups if group.runs}) or [0]
    seeds = " to ".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
    titles = [
        comparison.measures[name].title + " (%)" * (comparison.measures[name].unit == "%")
        for name in names
    ]
    caption = (
        f"{', '.join(titles)}: mean ± standard deviation over {seeds} seed{'s' * (seeds != '1')}."
    )
    return Table(caption, heads, columns, _notes(comparison, columns))


def _notes(comparison: Comparison, columns: Sequence[Column]) -> list[str]:
    figures = [cell for column in columns for cell in column.cells if isinstance(cell, Figure)]
    sources = dict.fromkeys(figure.published.source for figure in figures if figure.published)
    notes = [f"In brackets, as published: {source}." for source in sources]
    if comparison.score.mode == "min":
        notes.append(f"A lower {comparison.score.noun} is better.")
    if (last := comparison.options.last) > 1:
        is_short = any(len(curve(run)) < last for group in comparison.groups for run in group.runs)
        fewer = ", or of all where it has fewer" * is_short
        notes.append(
            f"A run's {comparison.score.noun} is the mean of its last {last} tested rounds{fewer}."
        )
    runs = [run for group in comparison.groups for run in group.runs]
    if early := sum(len(run.rows) < run.settings["train.rounds"] for run in runs):
        notes.append(
            f"train.patience ended {early} of the runs early. A line in a plot ends with its "
            "shortest run."
        )
    has_saving = any(column.unit == comparison.measures["saving"].unit for column in columns)
    if has_saving and any(run.is_split for run in runs):
        notes.append("A split run's saving is over sfl, not over FedAvg.")
    if any(" of " in figure.text for figure in figures):
        notes.append("(2 of 3): only so many seeds have this figure, and the mean is theirs.")
    if left_out := gathered(comparison.left_out, lambda run: run.status.partition(":")[0]):
        counts = (f"{len(runs)} {kind}" for kind, runs in left_out.items())
        notes.append(f"{MARK} Runs left out of every mean: {', '.join(counts)}.")
    return notes


def run_table(comparison: Comparison) -> Table:
    """One line for each run, with those that are left out first."""
    group_of = {id(run): g for g in comparison.groups for run in (*g.runs, *g.left_out)}
    runs = [*comparison.left_out, *(run for group in comparison.groups for run in group.runs)]
    heads = [
        Column((key,), [group_of[id(r)].keys[key] if id(r) in group_of else "" for r in runs])
        for key in comparison.groups[0].keys
    ]
    columns = [
        Column(("Seed",), [str(run.settings.get("seed", "")) for run in runs]),
        Column(("Status",), [run.status for run in runs]),
    ]
    for name, measure in comparison.measures.items():
        values = [measure.of(run) if run.status == FINISHED else None for run in runs]
        if name != "difference" and any(value is not None for value in values):
            cells = [Figure("-" if v is None else measure.write(v, None), v) for v in values]
            columns.append(Column((measure.title,), cells, measure.unit))
    leading, trailing = _in_view(heads)
    folders = Column(("Folder",), [str(run.path) for run in runs])
    return Table("Every run.", leading, [*columns, *trailing, folders])
