"""The description of a job's data that its model, its clients and its run folder share."""

from dataclasses import MISSING, dataclass, fields
from typing import Any, Self

import torch
from torch import Tensor

NO_TASK = "none"
"""For data whose labels fit no task. A LightningModule must then train and test by itself."""


@dataclass(frozen=True)
class TaskSpec:
    """What a model and its input pipeline need to know about the data."""

    height: int
    width: int
    classes: tuple[str, ...]
    """The name of each of the model's outputs: a class, a label or a regression target."""
    mean: tuple[float, ...]
    """Of the training pixels, for each channel, on a scale of 0 to 1; `std` likewise."""
    std: tuple[float, ...]
    shape: tuple[int, ...] | None = None
    """Of one input that is not one of our images; empty if that is not one tensor."""
    dtype: str = "float32"
    name: str = "classification"
    label_key: str = ""
    """Where a dict example has its label, if that is none of the usual keys."""
    label_shape: tuple[int, ...] = ()
    keeps_labels: bool = False
    """Whether a classifier's own step gets labels as its Dataset gives them, and not as int64."""
    final_layer: str = ""
    """``softmax`` or ``sigmoid``, where a module with a loss of its own returns probabilities."""
    thawed: tuple[str, ...] = ()
    """The parameters that a module starts with frozen, but changes in training."""
    vocabulary: int = 0
    """A language model's outputs, which have no names."""
    shifts_labels: bool = False
    """Whether a language model's labels are its input, and not yet each position's next token."""
    target_mean: tuple[float, ...] = ()
    """Where regression targets have been standardised, their mean; `target_std` likewise."""
    target_std: tuple[float, ...] = ()
    columns: tuple[dict[str, Any], ...] = ()
    """How each column of a table becomes inputs."""
    window: tuple[int, ...] = ()
    """The values of 16-bit pixels that became 0 and 256, unless those are 0 and 65,536."""
    fills_alpha: bool = False
    """Whether images with an alpha channel were put on a background."""

    @classmethod
    def of_tensors(cls, first: Tensor | None, classes: tuple[str, ...]) -> Self:
        """Describe data by its first input. Only an image has a height and a width."""
        if first is None:
            return cls(0, 0, classes, (), (), ())
        shape, dtype = tuple(first.shape), str(first.dtype).removeprefix("torch.")
        channels, height, width = shape if len(shape) == 3 and dtype == "float32" else (0, 0, 0)
        return cls(height, width, classes, (0.0,) * channels, (1.0,) * channels, shape, dtype)

    @classmethod
    def from_dict(cls, entries: dict[str, Any]) -> Self:
        values: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in entries.items()
        }
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """Leave out what is as it always was for an image classifier."""
        return {
            field.name: value
            for field in fields(self)
            if (value := getattr(self, field.name)) != field.default
            or field.default is MISSING
            or (field.name == "dtype" and self.shape is not None)
        }

    @property
    def outputs(self) -> int:
        """How many values a model gives for each example, pixel or position."""
        return self.vocabulary or len(self.classes)

    @property
    def has_classes(self) -> bool:
        """Whether each example belongs to one class."""
        return self.name == "classification"

    @property
    def column_names(self) -> set[str]:
        return {column["name"] for column in self.columns}

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of one example, as the model gets it."""
        return (self.channels, self.height, self.width) if self.shape is None else self.shape

    def probe(self) -> Tensor:
        """Return a batch of two blank inputs, to find shapes with."""
        return torch.zeros(2, *self.input_shape, dtype=getattr(torch, self.dtype))

    @property
    def channels(self) -> int:
        return len(self.mean)
