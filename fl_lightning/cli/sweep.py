"""`fl-lightning sweep`."""

import logging
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from fl_lightning.cli.report import show_report
from fl_lightning.cli.sweep_progress import show_sweep_progress
from fl_lightning.errors import InputError
from fl_lightning.machine import lasting_objects
from fl_lightning.reports.comparison import Comparison
from fl_lightning.reports.options import read_options
from fl_lightning.reports.runs import planned_run
from fl_lightning.settings.new_runs import review_new_runs
from fl_lightning.settings.reader import parse_overrides
from fl_lightning.sweeps.file import Sweep, read_sweep
from fl_lightning.sweeps.folders import require_usable, state_of
from fl_lightning.sweeps.manifest import write_manifest
from fl_lightning.sweeps.plan import Planned, plan, shard_of
from fl_lightning.training.signals import sigterm_as_interrupt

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
    planned = plan(definition, parse_overrides(words or []))
    _require_reportable(definition, planned)
    mine = shard_of(planned, shard) if shard else planned
    folder = out.expanduser() if out else Path("runs", definition.name.replace("/", "-"))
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

    print()
    try:
        if shard:
            print(f"when every shard is done: fl-lightning report {shlex.quote(str(folder))}")
        else:
            show_report([folder], folder / "report", {})
    finally:
        if errors:
            lines = (
                f"  {folder / name}: {error}".splitlines()[0] for name, error in errors.items()
            )
            print(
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
        print(f"{state:9} {folder / name}")
    counts = "".join(f", {count} {state}" for state, count in Counter(states.values()).items())
    print(f"{len(runs)} run{'s' * (len(runs) != 1)}{counts}")
