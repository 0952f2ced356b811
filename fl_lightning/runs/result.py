"""What a run tells of itself: its progress while it trains, and its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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


@dataclass(frozen=True)
class Result:
    """A finished run.

    Attributes:
        folder: The run folder.
        summary: The content of summary.json.
        metrics: The rows of metrics.csv as the run wrote them, with None for an empty cell.
    """

    folder: Path
    summary: Mapping[str, Any]
    metrics: Sequence[Row]

    @property
    def accuracy(self) -> float:
        """The last round's test accuracy, from 0 to 1."""
        if "accuracy" not in self.summary:
            raise AttributeError(
                f"this run has no accuracy; `score` is its {self.summary['score']}"
            )
        return float(self.summary["accuracy"])

    @property
    def score(self) -> float:
        """The last round's `task.score`, such as its accuracy or its perplexity."""
        return float(self.summary[Score.of(self.summary).name])

    @property
    def uplink_bytes(self) -> int:
        return int(self.summary["uplink_bytes"])

    @property
    def downlink_bytes(self) -> int:
        return int(self.summary["downlink_bytes"])

    def __repr__(self) -> str:
        return (
            f"Result(folder={str(self.folder)!r}, {Score.of(self.summary).name}={self.score:.4f}, "
            f"uplink_bytes={self.uplink_bytes}, downlink_bytes={self.downlink_bytes})"
        )


def without_empty_savings(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Return the summary, with None for each saving if no client ever replied.

    Such a run has trained nothing, so whatever it did not send is no saving.
    """
    if summary.get("uplink_bytes") != 0:
        return dict(summary)
    return {**summary, **{key: None for key in ("saving", "measured_reduction") if key in summary}}
