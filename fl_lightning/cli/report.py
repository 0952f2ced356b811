"""`fl-lightning report`."""

import logging
import re
import shutil
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.cells import cell_len

from fl_lightning.errors import InputError
from fl_lightning.reports.comparison import Comparison
from fl_lightning.reports.measures import MEASURES, read_options
from fl_lightning.reports.runs import FINISHED, Run, common_score, find_runs
from fl_lightning.reports.tables import Column, Table, tables
from fl_lightning.runs.folder import RunFolder
from fl_lightning.sweeps.folders import Manifest
from fl_lightning.training.progress import plain, say
from fl_lightning.training.reopening import reopen_config

log = logging.getLogger(__name__)

MOST_LISTED = 5


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", hidden=True)],
    out: Annotated[
        Path | None, _option("DIR", "By default DIR/report, or report/ for several folders.")
    ] = None,
    rows: Annotated[list[str] | None, _option("KEYS", "Labels or settings down the side.")] = None,
    columns: Annotated[list[str] | None, _option("KEYS", "And those along the top.")] = None,
    measure: Annotated[
        list[str] | None, _option("NAMES", f"What the table shows: {', '.join(MEASURES)}.")
    ] = None,
    last: Annotated[str | None, _option("N", "Average a run's last N tested rounds.")] = None,
    target: Annotated[
        str | None, _option("SCORE", "Add the bytes and time to reach it, such as 55% or 30.")
    ] = None,
    budget: Annotated[
        str | None, _option("BYTES", "Add the score within so many, such as 5MB.")
    ] = None,
    baseline: Annotated[
        str | None, _option("NAME", "Add the difference, seed by seed, from a label or KEY=VALUE.")
    ] = None,
    evaluate: Annotated[
        bool, typer.Option("--evaluate", help="First measure missing Lipschitz constants.")
    ] = False,
) -> None:
    """Compare runs in tables, plots and one HTML page.

    Each DIR is a run, a sweep, or a folder of them. Runs that differ only in their seed are
    averaged:

    \b
      fl-lightning report runs/mine --rows method --columns data.alpha --baseline fedavg
    """
    flags = {"rows": rows, "columns": columns, "measure": measure, "last": last}
    flags |= {"target": target, "budget": budget, "baseline": baseline}
    given = {name: value for name, value in flags.items() if value is not None}
    folders = [folder.expanduser() for folder in folders]
    default = Path("report") if folders[1:] else folders[0] / "report"
    show_report(folders, out.expanduser() if out else default, given, evaluate)


def show_report(
    folders: Sequence[Path], out: Path, flags: Mapping[str, Any], evaluate: bool = False
) -> None:
    runs, sweeps = find_runs(folders)
    comparison = _compared(runs, sweeps, flags)
    if evaluate:
        comparison = Comparison([_evaluated(run) for run in runs], comparison.options)
    laid_out = tables(comparison)
    say(*_lines(laid_out["table"]), sep="\n")
    if "curves" in laid_out:
        say("", *_lines(laid_out["curves"]), sep="\n")
    for run in comparison.left_out[:MOST_LISTED]:
        say(f"  {run.path}: {run.status}")
    if more := comparison.left_out[MOST_LISTED:]:
        say(f"  and {len(more)} more, which the page lists")

    from fl_lightning.reports.writing import write_report

    names = [sweep.name for sweep in sweeps] or [folder.resolve().name for folder in folders]
    title = ", ".join(dict.fromkeys(names[:3])) + ", …" * bool(names[3:])
    say(f"\nreport: {write_report(title, comparison, out)}")


def _compared(
    runs: Sequence[Run], sweeps: Sequence[Manifest], flags: Mapping[str, Any]
) -> Comparison:
    """A sweep's [report] fills in for flags that were not given, if it suits these runs."""
    is_share = common_score(runs).is_share
    defaults = dict(sweeps[0].report) if len(sweeps) == 1 else {}
    if flags.keys() & {"rows", "columns"}:
        defaults = {key: value for key, value in defaults.items() if key not in ("rows", "columns")}
    try:
        return Comparison(runs, read_options(defaults | dict(flags), is_share=is_share))
    except InputError as error:
        comparison = Comparison(runs, read_options(flags, is_share=is_share))
        log.warning("the sweep's [report] does not suit these runs: %s", error)
        return comparison


def _evaluated(run: Run) -> Run:
    if run.status != FINISHED or run.measures:
        return run
    from fl_lightning.training.evaluation import evaluate

    log.info("evaluating %s", run.path)
    try:
        folder = RunFolder.existing(run.path)
        return replace(run, measures=evaluate(folder, reopen_config(folder, {}, may_extend=False)))
    except InputError as error:
        log.warning("%s: %s", run.path, error)
        return run


def _printable(text: str) -> str:
    """Return the text as it will be shown, on one line, so that its width can be measured."""
    return re.sub(r"\s", " ", plain(text))


def _padded(column: Column, depth: int) -> list[str]:
    texts = list(map(_printable, [*[""] * (depth - len(column.heading)), *column.heading]))
    texts += ["", *map(_printable, column.texts)]
    width = max(map(cell_len, texts))
    texts[depth] = "-" * width
    gaps = [" " * (width - cell_len(text)) for text in texts]
    return [t + g if column.unit is None else g + t for t, g in zip(texts, gaps, strict=True)]


def _lines(table: Table) -> Iterator[str]:
    """Columns that do not fit the terminal go on in another block, under the same keys."""
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    depth = max(len(column.heading) for column in table.columns)
    keys = [_padded(column, depth) for column in table.keys]
    blocks: list[list[list[str]]] = []
    for column in (_padded(column, depth) for column in table.columns):
        if blocks and sum(cell_len(each[0]) + 2 for each in [*blocks[-1], column]) <= room + 2:
            blocks[-1].append(column)
        else:
            blocks.append([*keys, column])
    for block in blocks:
        yield from ("  ".join(line).rstrip() for line in zip(*block, strict=True))
        yield ""
    for note in (table.caption, *table.notes):
        yield textwrap.fill(note, room)
