"""The one description of what travels: each array's name, shape and role."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

from fl_lightning.codecs.backend import Array, is_floating

MEAN, VARIANCE = "running_mean", "running_var"


class Role(Enum):
    PARAMETER = auto()
    """Trained. Its change is coded, fed back and given to the server's optimizer."""
    STATISTIC = auto()
    """BatchNorm's running statistics, and counters. Their values are only averaged."""
    BUFFER = auto()
    """Any other float that training changes without a gradient."""


@dataclass(frozen=True)
class ModelSpec:
    shapes: Mapping[str, tuple[int, ...]]
    """By name, in the model's own order."""
    roles: Mapping[str, Role]

    @classmethod
    def of(cls, arrays: Mapping[str, Array], trained: Container[str] | None = None) -> Self:
        """Without `trained`, as for a Flower record, all but the statistics are parameters."""

        def role(name: str) -> Role:
            if trained is not None and name in trained:
                return Role.PARAMETER
            is_running = name.endswith((MEAN, VARIANCE)) and variance_name(name) in arrays
            if is_running or not is_floating(arrays[name]):
                return Role.STATISTIC
            return Role.PARAMETER if trained is None else Role.BUFFER

        shapes = {name: tuple(array.shape) for name, array in arrays.items()}
        return cls(shapes, {name: role(name) for name in arrays})

    def names(self, *roles: Role) -> list[str]:
        return [name for name, role in self.roles.items() if role in roles]

    def only(self, names: Iterable[str]) -> Self:
        kept = set(names)
        shapes = {name: shape for name, shape in self.shapes.items() if name in kept}
        return type(self)(shapes, {name: self.roles[name] for name in shapes})


def variance_name(name: str) -> str:
    """Name the running variance that belongs with a running mean, or with itself."""
    return name.removesuffix(MEAN).removesuffix(VARIANCE) + VARIANCE
