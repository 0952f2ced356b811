"""How a sweep reports its progress."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from fl_lightning.sweeps.plan import Planned


class SweepObserver(Protocol):
    def checked(self, done: int, total: int) -> None:
        """One more run has passed its checks."""

    def begins(self, left: Sequence[Planned], finished: int) -> None:
        """These runs are still to do, and so many are skipped."""

    def progressed(self, name: str, rounds: int | None) -> None:
        """A run has finished so many rounds or, with None, has just been taken up."""

    def ended(self, path: Path, error: str | None) -> None:
        """A run has finished or failed."""
