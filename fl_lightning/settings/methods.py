"""The method table: a name, its settings, and where its strategy and client live."""

from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import model_validator

from fl_lightning.settings.fields import ConflictError, Section, one_of, whole


class MethodSettings(Section):
    name: str
    """The method."""


class FedBiFSettings(MethodSettings):
    bits: Annotated[int, whole(2, 8)] = 4
    """Bits of each weight on the downlink, 2 to 8."""
    active_bits: Annotated[int, whole(1, 8)] = 1
    """Bits of each weight that are trained and uploaded in a round."""
    virtual: Annotated[str, one_of("inherit", "redraw")] = "inherit"
    """Whether a client keeps its virtual bits' magnitudes (`inherit`) or not (`redraw`)."""
    virtual_dtype: Annotated[str, one_of("float32", "float16", "bfloat16", "float8")] = "float32"
    """How virtual bits are stored: `float32`, `float16`, `bfloat16` or `float8`."""
    quantize: Annotated[str, one_of("hidden", "all")] = "hidden"
    """Which convolutions and linear layers are quantized: `all`, or all but the last (`hidden`)."""

    @model_validator(mode="after")
    def _active_bits_exist(self) -> Self:
        if self.active_bits > self.bits:
            raise ConflictError("method.active_bits", f"must be at most method.bits ({self.bits})")
        return self


@dataclass(frozen=True)
class Method:
    """One row of the table. The two halves are import paths, so that reading it loads no torch."""

    description: str
    settings: type[MethodSettings]
    strategy: str
    client: str


METHODS = {
    "fedavg": Method(
        "float32 models both ways, averaged",
        MethodSettings,
        "strategies.fedavg:FedAvg",
        "clients.fedavg:FedAvgClient",
    ),
    "fedbif": Method(
        "clients train and upload one bit of each weight",
        FedBiFSettings,
        "strategies.fedbif:FedBiF",
        "clients.fedbif:FedBiFClient",
    ),
}
