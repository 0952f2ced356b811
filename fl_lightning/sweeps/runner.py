"""A sweep from its checks to its last run."""

import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Protocol

from fl_lightning.errors import InputError
from fl_lightning.runs.folder import RunFolder
from fl_lightning.sweeps.checks import Checked, check, gpu_count, runs_at_a_time
from fl_lightning.sweeps.folders import State, make_way, state_of
from fl_lightning.sweeps.plan import Planned
from fl_lightning.sweeps.slot import Order, gpus_of_slots, work_through
from fl_lightning.training.reopening import can_restore_something

log = logging.getLogger(__name__)


class SweepObserver(Protocol):
    def checked(self, done: int, total: int) -> None:
        """One more run has passed its checks."""

    def begins(self, left: Sequence[Planned], finished: int) -> None:
        """These runs are still to do, and so many are skipped."""

    def progressed(self, name: str, rounds: int | None) -> None:
        """A run has finished so many rounds or, with None, has just been taken up."""

    def ended(self, path: Path, error: str | None) -> None:
        """A run has finished or failed."""


def check_all(
    runs: Sequence[Planned], out: Path, jobs: int | None, observer: SweepObserver
) -> list[Checked]:
    """Write nothing, and return the runs in their own order."""
    checked = {}
    for each in check(runs, out, jobs):
        checked[each.run.name] = each
        observer.checked(len(checked), len(runs))
    return [checked[run.name] for run in runs]


def run_all(
    runs: Sequence[Checked], out: Path, jobs: int | None, observer: SweepObserver
) -> dict[str, str]:
    """Finish every run that can be finished. Return the others' errors, by name."""
    errors: dict[str, str] = {}
    left = []
    for each in runs:
        try:
            left += [each] if _needs_work(out / each.run.name, each) else []
        except InputError as error:
            errors[each.run.name] = str(error)
    observer.begins([each.run for each in left], len(runs) - len(left) - len(errors))

    for engine in ("local", "ray"):
        if batch := [each for each in left if each.run.config.engine.name == engine]:
            gpus: list[str | None] = [None]  # one Ray, whose workers take every core or GPU
            if engine == "local":
                gpus = gpus_of_slots(jobs or runs_at_a_time(batch), gpu_count(batch))
            errors |= _run_batch([each.run for each in batch], out, gpus, observer)
    return {each.run.name: errors[each.run.name] for each in runs if each.run.name in errors}


def _needs_work(path: Path, checked: Checked) -> bool:
    run, fingerprint = checked.run, checked.data_fingerprint
    if state_of(path, run, fingerprint) == State.CHANGED:
        aside = make_way(path, run, fingerprint)
        back = ", and an earlier one that fits is back" * path.exists()
        log.info("%s: settings, code or data differ; the old run is %s%s", run.name, aside, back)
    folder = RunFolder(path)
    return (
        state_of(path, run, fingerprint) != State.FINISHED
        or not folder.read_measures()
        or can_restore_something(folder)
    )


def _run_batch(
    runs: Sequence[Planned], out: Path, gpus: Sequence[str | None], observer: SweepObserver
) -> dict[str, str]:
    orders = [Order(out / run.name, run.config.to_dict(), run.code) for run in runs]
    errors: dict[str, str] = {}
    with closing(work_through(orders, gpus)) as events:
        for order, kind, content in events:
            name = order.path.name
            if kind == "warning":
                log.warning("%s: %s", name, content)
            elif kind == "ended":
                errors |= {name: content} if content is not None else {}
                observer.ended(order.path, content)
            else:
                observer.progressed(name, content)
    return errors
