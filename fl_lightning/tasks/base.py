"""What every task defines. Nothing else knows about classes or logits."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor

from fl_lightning.plugins.loading import import_object
from fl_lightning.settings.tasks import TASKS
from fl_lightning.tasks.spec import TaskSpec

IGNORED = -100
"""The target of a pixel or a position that counts in no loss and no metric."""

Outcomes = Mapping[str, Tensor]
"""Tensors with a row for each example, from which metrics can be worked out for any subset."""


class Task(ABC):
    """The other methods take what `scores` makes of an output, and `targets` of labels."""

    def __init__(self, spec: TaskSpec) -> None:
        self.spec = spec

    def scores(self, output: Tensor) -> Tensor:
        return output

    def targets(self, labels: Tensor) -> Tensor:
        return labels

    @property
    @abstractmethod
    def target_dtype(self) -> np.dtype:
        """The smallest type that holds a target, in which a split method sends it."""

    @abstractmethod
    def wanted_shape(self, scores: Tensor, targets: Tensor) -> tuple[int, ...]:
        """Return the shape that `scores` should have. It is their own if they suit the targets."""

    @abstractmethod
    def summed_losses(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sum of each example's losses, and the number of terms in each sum."""

    @abstractmethod
    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Return how far each example's scores are from a teacher's, which get no gradient."""

    @abstractmethod
    def outcomes(self, scores: Tensor, targets: Tensor, metrics: Collection[str]) -> Outcomes:
        """Return the least that these metrics need of a batch."""

    @abstractmethod
    def metric(self, name: str, outcomes: Outcomes) -> float:
        """Return one metric, or NaN if it is undefined. There are also ``loss`` and ``terms``."""

    def loss(self, scores: Tensor, targets: Tensor) -> Tensor:
        """Return a batch's mean loss."""
        sums, terms = self.summed_losses(scores, targets)
        return sums.sum() / terms.sum().clamp(min=1)

    def scored_examples(self, targets: Tensor) -> Tensor | int:
        """Return how many of a batch's examples count in its loss."""
        return len(targets)

    def example_losses(self, scores: Tensor, targets: Tensor) -> Tensor:
        sums, terms = self.summed_losses(scores, targets)
        return sums / terms.clamp(min=1)


def build_task(spec: TaskSpec) -> Task:
    task: Task = import_object(TASKS[spec.name].path)(spec)
    return task


def with_two_logits(output: Tensor) -> Tensor:
    """Turn one logit z into the pair (0, z), whose cross-entropy is the binary one of z."""
    return torch.cat([torch.zeros_like(output), output], 1) if output.shape[1] == 1 else output


def kl_divergence(student: Tensor, teacher: Tensor, dim: int = 1) -> Tensor:
    """Return KL(teacher ‖ student) along an axis of logits. The teacher gets no gradient."""
    target = teacher.detach().log_softmax(dim)
    return (target.exp() * (target - student.log_softmax(dim))).sum(dim)


def as_rows(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1)


def summed_rows(losses: Tensor) -> tuple[Tensor, Tensor]:
    """Return `summed_losses` where every term counts."""
    rows = as_rows(losses)
    return rows.sum(1), rows.new_full((len(rows),), rows.shape[1])


def mean_auroc(scores: Tensor, truths: Tensor) -> float:
    """Return the mean area under the ROC curve, over the columns with both kinds of example."""
    from torchmetrics.functional.classification import binary_auroc

    areas = []
    for column, truth in zip(scores.T, truths.T, strict=True):
        if truth.any() and not truth.all():
            # Ranks, since torchmetrics passes other scores through a sigmoid, which makes ties.
            ranks = column.unique(return_inverse=True)[1].double() / len(column)
            areas.append(float(binary_auroc(ranks, truth.long())))
    return float(np.mean(areas)) if areas else np.nan
