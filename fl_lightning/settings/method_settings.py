"""What the settings of every method can say about it, before torch is imported."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

from fl_lightning.settings.fields import Section
from fl_lightning.settings.model import ModelSettings
from fl_lightning.settings.train import TrainSettings

Direction = Literal["uplink", "downlink"]
FLOAT32 = "codecs.floats:Float32"


@dataclass(frozen=True)
class Coding:
    """How one direction is coded, whether a table, a method or the mod's arguments said so."""

    direction: Direction
    codec: Any = FLOAT32
    """An import path, a class or an instance."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    feedback: str = "none"
    codes_statistics: bool = False
    lanes: int = 1
    chains: bool = True
    """Without feedback: whether a client that missed rounds is sent their differences."""


class MethodSettings(Section):
    """The `[method]` table. Each annotated field of a subclass is a key, checked by pydantic.

    Example:
        class Settings(fl_lightning.MethodSettings):
            threshold: float = 0.5
    """

    name: str
    """The method."""

    splits_model: ClassVar[bool] = False
    """Whether clients hold only the model's front, and the server trains the rest."""
    needs_feedback: ClassVar[bool] = False
    """Whether the uplink's errors would add up for good, so that `auto` feeds back any codec's."""

    def resolved(self, train: TrainSettings) -> Self:
        """Fill in the defaults that follow from the job."""
        return self

    def coding(self, direction: Direction, codec: Any) -> Coding:
        """Return how a direction without a table is coded, given the `codec` of the `Method`."""
        return (
            Coding(direction, codec, dict(self))
            if codec and direction == "uplink"
            else Coding(direction)
        )

    def groups(self) -> int | None:
        """Return the number of groups in `[network]` that these settings are for, if it matters."""
        return None

    def fitted_model(self, model: ModelSettings, group_sizes: list[int]) -> ModelSettings:
        """Fill in the model's defaults that follow from the method, and check that the two fit."""
        return model

    def tied_to_rounds(self, before: int, after: int) -> str | None:
        """Name a setting whose default would differ between runs of these lengths."""
        return None

    def idle_settings(self) -> dict[str, str]:
        """Name each key that these settings leave without effect, with what it would need."""
        return {}

    def client_kind(self, group: int) -> Hashable:
        """Return what the clients of two groups must have in common to be trained as one batch."""
        return None

    def models_kept(self, turns: int) -> float:
        """Return what a client stores after that many rounds, in float32 copies of the model."""
        return 0

    def server_models(self, clients: int) -> float:
        """Return what the server keeps beside the model, in the same unit."""
        return 0

    def coding_models(self) -> float:
        """Return what coding one message holds for a moment, in the same unit."""
        return 0

    def smaller_settings(self) -> Iterator[dict[str, Any]]:
        """Yield changes to these settings that need less memory."""
        yield from ()


class QuantizingSettings(MethodSettings):
    entropy: bool = False
    """Entropy-code the codes wherever that is shorter. The model stays the same, bit for bit."""
