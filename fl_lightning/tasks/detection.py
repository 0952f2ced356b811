"""Telling the task from the labels."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from fl_lightning.errors import InputError
from fl_lightning.settings.fields import shortened
from fl_lightning.tasks.base import IGNORED
from fl_lightning.tasks.segmentation import VOID
from fl_lightning.tasks.spec import NO_TASK, TaskSpec

_MOST_CLASSES = 1_000_000
_MOST_FLOAT_CLASSES = 1000


class AmbiguousTaskError(InputError):
    """The labels do not say what is to be learnt."""


@dataclass
class LabelSurvey:
    """What a data set's labels have in common, gathered a batch at a time."""

    shape: tuple[int, ...] | None = None
    """Of the first, less a leading axis of one. It is None if there are no labels."""
    count: int = 0
    is_float: bool = False
    is_whole: bool = True
    is_one_hot: bool = True
    """Whether each is a row that adds up to 1."""
    lowest: float = math.inf
    highest: float = -math.inf
    pixels: np.ndarray = field(default_factory=lambda: np.zeros(VOID + 1, np.int64))
    """How many pixels of the masks have each value from 0 to 255."""
    highest_token: int = 0
    alignments: set[str] = field(default_factory=lambda: {"same", "next"})
    """How every label lies to its input's tokens: at the same position, or one further."""

    def add(self, labels: Tensor, tokens: Tensor | None = None) -> None:
        """Take in the labels of some examples, and their inputs if those could be tokens."""
        if not labels.numel():
            return
        shape = tuple(labels.shape[1:])
        if self.shape is None:
            self.shape = () if math.prod(shape) == 1 else shape[shape[0] == 1 and len(shape) > 2 :]
        self.count += len(labels)
        self.is_float |= labels.is_floating_point()
        values = labels.double().numpy()
        low, high = float(values.min()), float(values.max())
        if not math.isfinite(low + high):
            raise InputError("a label is NaN or infinite")
        self.lowest, self.highest = min(self.lowest, low), max(self.highest, high)
        self.is_whole = self.is_whole and bool((values // 1 == values).all())
        self.is_one_hot = self.is_one_hot and len(shape) == 1 and np.allclose(values.sum(1), 1)
        if len(shape) > 1:
            in_range = values[(values >= 0) & (values <= VOID)].astype(np.int64)
            self.pixels += np.bincount(in_range, minlength=VOID + 1)
        if tokens is None or tokens.shape != labels.shape or len(shape) != 1:
            self.alignments.clear()
            return
        self.highest_token = max(self.highest_token, int(tokens.max()), int(high))
        for name, ahead in (("same", 0), ("next", 1)):
            own = labels[:, : shape[0] - ahead]
            if not ((own == tokens[:, ahead:]) | (own == IGNORED)).all():
                self.alignments.discard(name)

    @property
    def _is_binary(self) -> bool:
        return self.is_whole and self.lowest >= 0 and self.highest <= 1

    def task_name(self, asked: str) -> str:
        """Return the task that was asked for, if the labels suit it, or else work one out."""
        if self.shape is None:
            raise AmbiguousTaskError(
                "the examples have no labels that are numbers: each must be (input, label) or a "
                "dict with the key label or data.target, unless a LightningModule trains and tests "
                "by its own steps"
            )
        name = self._guess(self.shape) if asked == "auto" else asked
        is_class = self.is_whole and self.lowest >= 0 and self.highest < _MOST_CLASSES
        suits, needs = {
            "classification": (
                is_class and (not self.shape or (self.is_one_hot and self._is_binary)),
                "a class number from 0",
            ),
            "multilabel": (self._is_binary and len(self.shape) < 2, "a row of zeros and ones"),
            "segmentation": (self.is_whole and bool(self.shape), "a map of class numbers"),
            "language-model": (self.is_whole and len(self.shape) == 1, "a row of token numbers"),
        }.get(name, (True, ""))
        if not suits:
            raise InputError(f"for task.name = {name} a label must be {needs}, but {self._facts()}")
        return name

    def _guess(self, shape: tuple[int, ...]) -> str:
        if not self.is_whole:
            if self.is_one_hot and shape and self.lowest >= 0:
                raise self._question("regression, or turn soft labels into classes")
            return "regression"
        if not shape:
            # Floats that are whole and large are prices or counts as often as classes.
            most = max(_MOST_FLOAT_CLASSES, self.count) if self.is_float else _MOST_CLASSES
            if self.lowest >= 0 and self.highest < most:
                return "classification"
            raise self._question("regression, or number the classes from 0")
        if self.alignments:
            return "language-model"
        if len(shape) > 1:
            if self.is_float and not self._is_binary:
                raise self._question("segmentation or regression")
            return "segmentation"
        if not self._is_binary:
            raise self._question("regression, segmentation or language-model")
        if self.is_one_hot:
            raise self._question("classification if they are one-hot, or else multilabel")
        return "multilabel"

    def _question(self, choices: str) -> AmbiguousTaskError:
        return AmbiguousTaskError(
            f"the task is unclear, as {self._facts()}; give task.name={choices}"
        )

    def _facts(self) -> str:
        kind = "whole numbers" if self.is_whole else "fractions"
        shape = f"of shape {self.shape} " if self.shape else ""
        return f"the labels are {kind} {shape}from {self.lowest:g} to {self.highest:g}"

    def described(self, spec: TaskSpec, name: str, known: list[str]) -> TaskSpec:
        """Return `spec` with all that follows from the labels. `known` may name the classes."""
        shape = self.shape or ()
        if name == NO_TASK:
            return replace(spec, name=name, label_shape=shape)
        if name == "language-model":
            return replace(
                spec,
                name=name,
                label_shape=shape,
                vocabulary=1 + max(self.highest_token, int(self.highest)),
                shifts_labels="same" in self.alignments,
            )
        if name == "segmentation":
            is_wide = self.highest > VOID or len(shape) == 1
            count = 1 + int(self.highest) if is_wide else self._mask_classes(len(known))
        elif name == "classification" and not shape:
            count = 1 + int(self.highest)
        else:
            count = shape[0] if shape else 1
        classes = known[:count] if len(known) >= count else map(str, range(count))
        return replace(spec, name=name, label_shape=shape, classes=tuple(classes))

    def _mask_classes(self, named: int) -> int:
        """Count the classes below 255. Refuse grey levels, whose white would be ignored."""
        used = np.flatnonzero(self.pixels[:VOID])
        count, void = 1 + int(used.max(initial=0)), self.pixels[VOID]
        is_sparse = count > min(16 * len(used), VOID - 16)
        is_mostly_void = self.pixels[1:VOID].sum() < 0.01 * void
        if void and (count == 1 or (named < count and (is_sparse or is_mostly_void))):
            raise InputError(
                f"the masks look like grey levels, with {shortened(str(used.tolist()), 60)} and "
                "255, which is ignored; number their classes from 0, as (mask > 127) does for two, "
                "and mark pixels to leave out as -1"
            )
        return count


def standardised(targets: Tensor, spec: TaskSpec) -> Tensor:
    """Return regression targets as the model is to give them."""
    mean, std = (torch.tensor(x, dtype=torch.float64) for x in (spec.target_mean, spec.target_std))
    return ((targets.double().reshape(len(targets), -1) - mean) / std).float()


def with_target_scale(spec: TaskSpec, targets: Tensor) -> TaskSpec:
    """Return `spec` with the mean and the deviation of these training targets."""
    rows = targets.double().reshape(len(targets), -1).numpy()
    means, deviations = zip(*map(mean_and_deviation, rows.T), strict=True)
    return replace(spec, target_mean=means, target_std=deviations)


def mean_and_deviation(values: np.ndarray) -> tuple[float, float]:
    return rounded_scale(values.mean(), values.std())


def rounded_scale(mean: float, deviation: float) -> tuple[float, float]:
    """Return both to 12 digits, on which machines agree. As in scikit-learn, a constant has 1."""
    mean, deviation = (float(f"{figure:.12g}") for figure in (mean, deviation))
    return mean, deviation if deviation > 1e-12 * abs(mean) else 1.0
