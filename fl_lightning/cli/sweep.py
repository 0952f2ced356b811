"""`fl-lightning sweep`. It shows a line for each run that ends and, on a terminal, one bar."""

import logging
import shlex
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import Progress

from fl_lightning.cli.report import show_report
from fl_lightning.errors import InputError
from fl_lightning.machine import lasting_objects
from fl_lightning.reports.comparison import Comparison
from fl_lightning.reports.measures import read_options
from fl_lightning.reports.runs import planned_run
from fl_lightning.runs.folder import RunFolder
from fl_lightning.settings.reader import parse_overrides, review_new_runs
from fl_lightning.settings.tasks import Score
from fl_lightning.sweeps.file import Sweep, read_sweep
from fl_lightning.sweeps.folders import require_usable, state_of, write_manifest
from fl_lightning.sweeps.plan import Planned, plan, shard_of
from fl_lightning.training.progress import live_bar, say
from fl_lightning.training.signals import sigterm_as_interrupt
from fl_lightning.units import format_bytes

log = logging.getLogger(__name__)


def sweep(
    file: Annotated[str, typer.Argument(metavar="FILE", hidden=True)],
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", hidden=True)
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default runs/ and the sweep's name.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the runs and what is there of each, and stop.")
    ] = False,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Do only the I-th of N shares of the runs.")
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(metavar="N", help="Runs at a time. By default, one a core or GPU."),
    ] = None,
) -> None:
    """Train a grid of jobs, and report on them.

    FILE is a TOML file or the name of a shipped sweep. Each KEY=VALUE overrides a setting in every
    run. The same command goes on where it stopped:

    \b
      fl-lightning sweep digits seed=0,1 train.rounds=5
    """
    if jobs is not None and jobs < 1:
        raise InputError(f"--jobs {jobs}: must be at least 1")
    definition = read_sweep(file)
    folder = out.expanduser() if out else Path("runs", definition.name.replace("/", "-"))
    planned = plan(definition, parse_overrides(words or []), folder)
    _require_reportable(definition, planned)
    mine = shard_of(planned, shard) if shard else planned
    require_usable(folder)
    review_new_runs([run.config for run in planned])
    if dry_run:
        _print_plan(mine, folder)
        return

    with sigterm_as_interrupt(), show_sweep_progress() as observer:
        with lasting_objects():
            from fl_lightning.sweeps.runner import check_all, run_all

        checked = check_all(mine, folder, jobs, observer)
        if earlier := write_manifest(folder, definition, planned):
            log.info("%s also holds %d earlier runs, which reports include", folder, len(earlier))
        try:
            errors = run_all(checked, folder, jobs, observer)
        except KeyboardInterrupt:
            log.info("stopped; the same command goes on from here")
            raise

    say()
    try:
        if shard:
            say(f"when every shard is done: fl-lightning report {shlex.quote(str(folder))}")
        else:
            show_report([folder], folder / "report", {})
    finally:
        if errors:
            lines = (
                f"  {folder / name}: {error}".splitlines()[0] for name, error in errors.items()
            )
            say(
                f"error: {len(errors)} of {len(mine)} runs failed:",
                *lines,
                sep="\n",
                file=sys.stderr,
            )
    raise typer.Exit(1 if errors else 0)


def _require_reportable(definition: Sweep, planned: Sequence[Planned]) -> None:
    """A slip in [report] shows now, and not after hours of training."""
    try:
        # Only a published set of images is sure to be scored by a share, before it is read.
        is_share = all(
            run.config.task.score == "auto"
            and not run.config.model.is_own
            and not (run.config.data.is_own or run.config.data.is_table)
            and run.config.data.name != "npz"
            for run in planned
        )
        options = read_options(definition.report, "{}", is_share=is_share)
        # An override may leave the baseline out, and the report then does without.
        Comparison(
            [planned_run(run) for run in planned], options.model_copy(update={"baseline": None})
        )
    except InputError as error:
        raise InputError(
            f"[report] in {definition.path}: {str(error).removeprefix('--')}"
        ) from None


def _print_plan(runs: Sequence[Planned], folder: Path) -> None:
    states = {run.name: state_of(folder / run.name, run) for run in runs}
    for name, state in states.items():
        say(f"{state:9} {folder / name}")
    counts = "".join(f", {count} {state}" for state, count in Counter(states.values()).items())
    say(f"{len(runs)} run{'s' * (len(runs) != 1)}{counts}")


class SweepProgress:
    def __init__(self, bar: Progress | None) -> None:
        self._bar = bar
        self._task = bar.add_task("loading PyTorch", total=None, figures="") if bar else None

    def checked(self, done: int, total: int) -> None:
        self._show(f"checking {done}/{total}", done, total, "")

    def begins(self, left: Sequence[Planned], finished: int) -> None:
        self._rounds = {run.name: run.config.train.rounds for run in left}
        self._done = dict.fromkeys(self._rounds, 0)
        self._ended, self._total = finished, finished + len(left)
        self._trained, self._began = 0, time.monotonic()
        say(f"{len(left)} to run" + f", {finished} finished before" * bool(finished))

    def progressed(self, name: str, rounds: int | None) -> None:
        if rounds is not None:
            self._done[name], self._trained = rounds, self._trained + 1
        done, total = sum(self._done.values()), sum(self._rounds.values())
        self._show(f"runs {self._ended}/{self._total}", done, total, self._left())

    def ended(self, path: Path, error: str | None) -> None:
        self._done[path.name], self._ended = self._rounds[path.name], self._ended + 1
        if error is None:
            result = RunFolder(path).result()
            sent = format_bytes(result.uplink_bytes + result.downlink_bytes)
            score = Score.of(result.summary)
            outcome = f"{score.name} {score.text(result.score):>5}  {sent:>7}"
        else:
            outcome = f"{'failed':23}"
        count = f"{self._ended:{len(str(self._total))}}/{self._total}"
        say(count, outcome, *[self._left()] * (self._bar is None), path.name, sep="  ")
        self.progressed(path.name, None)

    def _left(self) -> str:
        rounds = sum(self._rounds.values()) - sum(self._done.values())
        seconds = (time.monotonic() - self._began) / max(1, self._trained) * rounds
        return f"{timedelta(seconds=round(seconds))} left" if self._trained else ""

    def _show(self, title: str, done: int, total: int, figures: str) -> None:
        if self._bar is not None and self._task is not None:
            self._bar.reset(
                self._task, description=title, completed=done, total=total, figures=figures
            )


@contextmanager
def show_sweep_progress() -> Iterator[SweepProgress]:
    with live_bar() as bar:
        yield SweepProgress(bar)
