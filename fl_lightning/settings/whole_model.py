"""The settings of the methods whose clients train the whole model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fl_lightning.settings.fields import (
    ConflictError,
    Positive,
    one_of,
)
from fl_lightning.settings.method_settings import (
    Coding,
    Direction,
    MethodSettings,
    QuantizingSettings,
)
from fl_lightning.settings.train import TrainSettings

VIRTUAL_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "float8": 1}


class UpdateSettings(QuantizingSettings):
    error_feedback: bool = False
    """Each client adds what its codec left out of one update to the next."""

    def coding(self, direction: Direction, codec: Any) -> Coding:
        feeds_back = self.error_feedback and direction == "uplink"
        return replace(super().coding(direction, codec), feedback="ef" if feeds_back else "none")

    def models_kept(self, turns: int) -> float:
        return float(self.error_feedback)


class SignSGDSettings(UpdateSettings):
    step: Positive = 0.005
    """How far a vote moves a parameter."""
    chain: bool = False
    """Send a client that missed rounds their votes, where those are shorter than the model."""

    def coding(self, direction: Direction, codec: Any) -> Coding:
        if direction == "uplink":
            return super().coding(direction, codec)
        return Coding(direction, "codecs.signs:Votes", dict(self), chains=self.chain)

    def models_kept(self, turns: int) -> float:
        return 1 + super().models_kept(turns)


class FedPAQSettings(UpdateSettings):
    bits: Annotated[int, Field(ge=1, le=16)] = 4
    """Bits of each value, 1 to 16."""


class FedDQSettings(UpdateSettings):
    step: Positive = 0.01
    """The spacing of levels that sets each tensor's width."""


class TopKSettings(UpdateSettings):
    error_feedback: bool = True
    """Each client adds what it left out of one update to the next. Without, most is lost."""
    fraction: Annotated[float, Field(gt=0, le=1)] = 0.05
    """The share of each tensor's update that is sent."""
    dense_up_to: Annotated[int, Field(ge=0)] = 500
    """A tensor of up to this many values is sent whole. It costs little, and acts on much."""


class QSGDSettings(UpdateSettings):
    bits: Annotated[int, Field(ge=2, le=16)] = 4
    """Bits of each value, its sign included, 2 to 16."""
    bucket: Annotated[int, Field(ge=1)] | Literal["tensor"] = 512
    """How many values share one L2 norm, or `tensor` for all of a tensor's."""


class ThriftSettings(QuantizingSettings):
    bits: Annotated[float, Field(ge=0.02, le=8)] = 0.45
    """The bits a parameter that it starts from, as the mean of up and down, 0.02 to 8. It takes
    more where it measures that the noise does harm."""
    entropy: bool = True
    """Entropy-code the running statistics. The parameters' bits cannot be shortened."""
    lanes: Annotated[int, Field(ge=1, le=64)] = 5
    """Downlinks with noise of their own, each for a share of the clients. They cost no bytes, but
    the server stores and encodes a model for each. Use 1 where the downlink is a broadcast."""

    def coding(self, direction: Direction, codec: Any) -> Coding:
        return Coding(direction, codec, dict(self), "ef", codes_statistics=True, lanes=self.lanes)

    def models_kept(self, turns: int) -> float:
        return 2


class SparseLoCoSettings(MethodSettings):
    k: Annotated[int, Field(ge=1, le=4096)] = 128
    """The values that are sent of each tile of 64 × 64."""
    decay: Annotated[float, Field(ge=0, le=1)] = 0.95
    """The share of what a worker has not sent that it keeps for the next round."""
    lr: Positive = 1.0
    """What the mean of the workers' messages is multiplied by."""

    def coding(self, direction: Direction, codec: Any) -> Coding:
        codec = codec if direction == "uplink" else "codecs.sparseloco:Relay"
        return Coding(direction, codec, dict(self))

    def models_kept(self, turns: int) -> float:
        return 2


class ScaffoldSettings(MethodSettings):
    needs_feedback = True  # or the server's variate would drift from the mean of the clients'

    def models_kept(self, turns: int) -> float:
        return 1


class DAdaQuantSettings(UpdateSettings):
    psi: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """ψ, the weight of the past in the running average of the loss."""
    phi: Annotated[int, Field(ge=2)] | Literal["auto"] = "auto"
    """φ, the rounds over which the loss must fall. `auto` is a tenth of the run, and 2 or more."""
    min_bits: Annotated[int, Field(ge=1, le=16)] = 1
    """The scheduled width at the start."""
    max_bits: Annotated[int, Field(ge=1, le=16)] = 4
    """The most that the scheduled width reaches. A large client may get more."""

    @model_validator(mode="after")
    def _widths_rise(self) -> Self:
        if self.min_bits > self.max_bits:
            raise ConflictError(
                "method.min_bits", f"must be at most method.max_bits ({self.max_bits})"
            )
        return self

    def resolved(self, train: TrainSettings) -> Self:
        phi = _usual_phi(train.rounds) if self.phi == "auto" else self.phi
        return self.model_copy(update={"phi": phi})

    def idle_settings(self) -> dict[str, str]:
        idle = ["psi", "phi"] if self.min_bits == self.max_bits else []
        return dict.fromkeys(idle, "it needs method.max_bits above method.min_bits")

    def coding(self, direction: Direction, codec: Any) -> Coding:
        coding = super().coding(direction, codec)
        return replace(coding, settings={**coding.settings, "bits": self.min_bits})

    def tied_to_rounds(self, before: int, after: int) -> str | None:
        return "method.phi" if self.phi == _usual_phi(before) != _usual_phi(after) else None


def _usual_phi(rounds: int) -> int:
    return max(2, rounds // 10)


class FedBiFSettings(QuantizingSettings):
    bits: Annotated[int, Field(ge=2, le=8)] = 4
    """Bits of each weight on the downlink, 2 to 8."""
    active_bits: Annotated[int, Field(ge=1, le=8)] = 1
    """Bits of each weight that are trained and uploaded in a round."""
    order: Literal["descending", "random"] = "descending"
    """Which bit a round trains: each in turn from the highest (`descending`), or a `random` one."""
    virtual: Literal["inherit", "redraw", "shared"] = "inherit"
    """Whether a client keeps its virtual bits' magnitudes (`inherit`), draws its own each round
    (`redraw`), or draws the same as all others each round (`shared`)."""
    virtual_dtype: Annotated[str, one_of(*VIRTUAL_BYTES)] = "float32"
    """How virtual bits are stored: `float32`, `float16`, `bfloat16` or `float8`."""
    quantize: Literal["hidden", "all", "convolutions"] = "hidden"
    """Which convolutions and linear layers are quantized: `all`, all but the last (`hidden`), or
    only the `convolutions`."""
    fine_tune: bool | Literal["auto"] = "auto"
    """Code each weight's change since the first model, and not the weight itself. `auto` does so
    if that model's weights are learnt ones."""

    @model_validator(mode="after")
    def _active_bits_exist(self) -> Self:
        if self.active_bits > self.bits:
            raise ConflictError("method.active_bits", f"must be at most method.bits ({self.bits})")
        return self

    def models_kept(self, turns: int) -> float:
        positions = min(self.bits, turns * self.active_bits) if self.virtual == "inherit" else 0
        last_codes = int(self.entropy)
        return (positions * VIRTUAL_BYTES[self.virtual_dtype] + last_codes) / 4

    def smaller_settings(self) -> Iterator[dict[str, Any]]:
        yield from (
            {"virtual_dtype": "float16"},
            {"virtual_dtype": "float8"},
            {"virtual": "redraw"},
        )
