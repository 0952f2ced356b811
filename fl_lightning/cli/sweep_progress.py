"""What a sweep shows: a line for each run that ends and, on a terminal, one bar for them all."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from rich.progress import Progress

from fl_lightning.runs.folder import RunFolder
from fl_lightning.settings.tasks import Score
from fl_lightning.sweeps.plan import Planned
from fl_lightning.training.progress import live_bar
from fl_lightning.units import format_bytes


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
        print(f"{len(left)} to run" + f", {finished} finished before" * bool(finished), flush=True)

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
        print(
            count, outcome, *[self._left()] * (self._bar is None), path.name, sep="  ", flush=True
        )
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
