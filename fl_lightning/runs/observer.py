"""How a run reports its progress."""

from collections.abc import Mapping, Sequence

from fl_lightning.settings.config import Config
from fl_lightning.settings.tasks import Score

Row = Mapping[str, float | None]
"""One round of metrics.csv. None is an empty cell."""


class Observer:
    """Hears about a run as it goes. This one says nothing."""

    def preparing(self, step: str) -> None:
        """A slow step before training has begun."""

    def training(self, config: Config, parameters: int, rows: Sequence[Row], score: Score) -> None:
        """Training is about to start, after these rounds if it is a resumed run."""

    def progressed(self, rows: Sequence[Row]) -> None:
        """These are the rounds finished so far."""
