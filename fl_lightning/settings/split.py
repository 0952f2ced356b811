"""The settings of the split methods, and what they make each group of clients send."""

import math
from collections.abc import Hashable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from fl_lightning.settings.fields import (
    COMMA_LIST,
    ConflictError,
    NonNegative,
    Positive,
)
from fl_lightning.settings.method_settings import QuantizingSettings
from fl_lightning.settings.model import ModelSettings


class SplitSettings(QuantizingSettings):
    tau: NonNegative = 5.0
    """τ, the strength of logit calibration. 0 turns it off."""
    count_floor: Positive = 1.0
    """The count that calibration assumes for a class that a client lacks."""
    activation_bits: Annotated[int, Field(ge=2, le=16)] | Literal["float32"] = "float32"
    """Bits of each activation and of its gradient: 2 to 16, or `float32`."""
    front_bits: Annotated[int, Field(ge=4, le=16)] | Literal["auto", "float32"] = "auto"
    """Bits of each of the front's parameters, both ways: 4 to 16, or `float32`. `auto` is `float32`
    with float32 activations, and otherwise `activation_bits` or 8, whichever is more."""

    splits_model = True
    per_group: ClassVar[str | None] = None
    """The setting that has one entry for each group."""

    @field_validator("activation_bits", "front_bits", mode="before")
    @classmethod
    def _32_is_float32(cls, value: Any) -> Any:
        return "float32" if str(value) == "32" else value

    def front_width(self) -> int | str:
        """Return `front_bits`, with `auto` worked out."""
        if self.front_bits != "auto":
            return self.front_bits
        return "float32" if self.activation_bits == "float32" else max(8, self.activation_bits)

    def idle_settings(self) -> dict[str, str]:
        idle = {} if self.tau else {"count_floor": "it needs method.tau above 0"}
        if self.entropy and self.activation_bits == self.front_width() == "float32":
            idle["entropy"] = (
                "float32 messages have no codes; set method.activation_bits or method.front_bits"
            )
        return idle

    def groups(self) -> int | None:
        return len(getattr(self, self.per_group)) if self.per_group else None

    def fitted_model(self, model: ModelSettings, group_sizes: list[int]) -> ModelSettings:
        self.check_groups(group_sizes)
        if not model.is_own:
            model = model.with_cut()
            self.check_cut(model.cuts()[int(model.cut)])
        return model

    def check_cut(self, channels: int) -> None:
        """Raise a ConflictError unless these settings fit a cut with so many channels."""

    def check_groups(self, group_sizes: list[int]) -> None:
        """Raise a ConflictError unless these settings fit the groups."""
        if self.groups() not in (None, len(group_sizes)):
            raise ConflictError(
                f"method.{self.per_group}",
                f"must list one value for each of the {len(group_sizes)} groups in network.shares",
            )

    def widths(self) -> list[int]:
        """Return the bottleneck widths in use, narrowest first; none without a bottleneck."""
        return []

    def width(self, group: int) -> int | None:
        return None

    def examples(self, group: int, held: int) -> int:
        """Return how many of its examples a client trains on in an epoch."""
        return held

    def kept(self, group: int, values: int) -> int | None:
        """Return how many of an example's activations are sent with positions, if they are."""
        return None

    def client_kind(self, group: int) -> Hashable:
        """Clients are alike if they have the same bottleneck and send as many values."""
        return self.width(group), self.kept(group, 2**24)

    def nominal_reduction(self, group: int, cut_channels: int) -> float:
        """Return the paper's factor for a group, which counts activation values alone."""
        return cut_channels / (self.width(group) or cut_channels)


class ReductionSettings(SplitSettings):
    reduction: Annotated[
        tuple[Annotated[float, Field(ge=1, allow_inf_nan=False)], ...],
        Field(min_length=1, max_length=64),
        COMMA_LIST,
    ] = (32.0, 2.0)
    """For each group, slowest first: it sends one part in this many."""

    per_group = "reduction"

    def nominal_reduction(self, group: int, cut_channels: int) -> float:
        return self.reduction[group]


class SampleReduceSettings(ReductionSettings):
    def examples(self, group: int, held: int) -> int:
        return math.ceil(held / self.reduction[group])


class SplitTopKSettings(ReductionSettings):
    def kept(self, group: int, values: int) -> int:
        return math.ceil(values / self.reduction[group])


class HetBLSettings(SplitSettings):
    channels: Annotated[
        tuple[Annotated[int, Field(ge=1)], ...], Field(min_length=1, max_length=64), COMMA_LIST
    ] = (1, 16)
    """For each group, slowest first: the channels of its bottleneck."""
    encoder_norm: bool = True
    """Normalise an image's bottleneck on the client, if the front trains a BatchNorm already."""

    per_group = "channels"

    def check_cut(self, channels: int) -> None:
        if max(self.channels) > channels:
            raise ConflictError(
                "method.channels",
                f"each must be between 1 and {channels}, the channels at this model.cut",
            )

    def check_groups(self, group_sizes: list[int]) -> None:
        super().check_groups(group_sizes)
        if list(self.channels) != sorted(self.channels):
            raise ConflictError("method.channels", "must list the narrowest (slowest group) first")
        used = {self.width(group) for group, size in enumerate(group_sizes) if size}
        if unused := [width for width in self.widths() if width not in used]:
            raise ConflictError(
                "network.shares",
                f"no client would train width {unused[0]}; raise its share or data.clients",
            )

    def widths(self) -> list[int]:
        return sorted({self.width(group) for group in range(len(self.channels))})

    def width(self, group: int) -> int:
        return self.channels[group]


class IdBLSettings(HetBLSettings):
    encoder_norm: bool = False
    """As for `hetbl`. It is off because IdBL does better without it on the paper's job."""

    def width(self, group: int) -> int:
        return self.channels[0]


class HeteroSFLSettings(HetBLSettings):
    alpha: NonNegative = 1.0
    """α, the weight of narrow-to-wide knowledge sharing."""
    theta: Annotated[float, Field(ge=0, le=1)] = 0.1
    """θ: a class is under-represented at a width whose clients hold less than this share of it."""
    w2n: bool = True
    """Teach a narrower width from the next wider one. If false, it learns from the labels."""

    def idle_settings(self) -> dict[str, str]:
        idle = {} if self.alpha else {"theta": "it needs method.alpha above 0"}
        if len(self.widths()) == 1:
            need = "it needs two different widths in method.channels"
            idle = dict.fromkeys(["alpha", "theta", "w2n"], need)
        return super().idle_settings() | idle
