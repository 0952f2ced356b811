"""The settings of the methods whose clients train the whole model."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from fl_lightning.settings.fields import ConflictError, one_of, real, whole
from fl_lightning.settings.method_settings import MethodSettings
from fl_lightning.settings.sections import TrainSettings

VIRTUAL_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "float8": 1}


class SignSGDSettings(MethodSettings):
    step: Annotated[float, real(above=0)] = 0.005
    """How far a vote moves a parameter."""

    def models_kept(self, turns: int) -> float:
        return 1


class FedPAQSettings(MethodSettings):
    bits: Annotated[int, whole(1, 16)] = 4
    """Bits of each value on the uplink, 1 to 16."""


class FedDQSettings(MethodSettings):
    step: Annotated[float, real(above=0)] = 0.01
    """The spacing of levels that sets each tensor's width."""


class DAdaQuantSettings(MethodSettings):
    psi: Annotated[float, real(at_least=0, below=1)] = 0.9
    """ψ, the weight of the past in the running average of the loss."""
    phi: Annotated[int | Literal["auto"], whole(2, word="auto")] = "auto"
    """φ, the rounds over which the loss must fall. `auto` is a tenth of the run, and 2 or more."""
    min_bits: Annotated[int, whole(1, 16)] = 1
    """The scheduled width at the start."""
    max_bits: Annotated[int, whole(1, 16)] = 4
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

    def tied_to_rounds(self, before: int, after: int) -> str | None:
        return "method.phi" if self.phi == _usual_phi(before) != _usual_phi(after) else None


def _usual_phi(rounds: int) -> int:
    return max(2, rounds // 10)


class FedBiFSettings(MethodSettings):
    bits: Annotated[int, whole(2, 8)] = 4
    """Bits of each weight on the downlink, 2 to 8."""
    active_bits: Annotated[int, whole(1, 8)] = 1
    """Bits of each weight that are trained and uploaded in a round."""
    virtual: Annotated[str, one_of("inherit", "redraw")] = "inherit"
    """Whether a client keeps its virtual bits' magnitudes (`inherit`) or not (`redraw`)."""
    virtual_dtype: Annotated[str, one_of(*VIRTUAL_BYTES)] = "float32"
    """How virtual bits are stored: `float32`, `float16`, `bfloat16` or `float8`."""
    quantize: Annotated[str, one_of("hidden", "all")] = "hidden"
    """Which convolutions and linear layers are quantized: `all`, or all but the last (`hidden`)."""

    @model_validator(mode="after")
    def _active_bits_exist(self) -> Self:
        if self.active_bits > self.bits:
            raise ConflictError("method.active_bits", f"must be at most method.bits ({self.bits})")
        return self

    def models_kept(self, turns: int) -> float:
        if self.virtual == "redraw":
            return 0
        return min(self.bits, turns * self.active_bits) * VIRTUAL_BYTES[self.virtual_dtype] / 4

    def leaner(self) -> Iterator[dict[str, Any]]:
        yield from (
            {"virtual_dtype": "float16"},
            {"virtual_dtype": "float8"},
            {"virtual": "redraw"},
        )
