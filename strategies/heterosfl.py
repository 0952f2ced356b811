"""HeteroSFL: nested bottlenecks, with knowledge shared both ways between neighbouring widths.

For an example from a client of width w, the loss is the calibrated loss at w plus, for each pair of
neighbouring widths up to w,

    KL(wide ‖ narrow) + α · KL(narrow ‖ wide, over the wider width's under-represented classes)

on calibrated logits, with the teacher detached in each. That is Eq. 9 to 11 of the paper's
appendix, for any number of groups. A task without classes uses its own divergence for both terms.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_lightning.models.split import as_input, width_last
from fl_lightning.settings.split import HeteroSFLSettings
from fl_lightning.tasks.base import Task, kl_divergence

from .split import JoinedBatch, SplitLearning, calibrated


def distillation_over(classes: Tensor, student: Tensor, teacher: Tensor) -> Tensor:
    """Return KL(teacher ‖ student) over the masked classes, with all others as one bucket."""
    if classes.all():  # the mask is on the host
        return kl_divergence(student, teacher)
    order = (~classes).argsort(stable=True).to(student.device, non_blocking=True)
    count = int(classes.sum())

    def bucketed(logits: Tensor) -> Tensor:
        logits = logits.index_select(1, order)
        return torch.cat([logits[:, :count], logits[:, count:].logsumexp(1, keepdim=True)], 1)

    return kl_divergence(bucketed(student), bucketed(teacher))


def under_represented(held: Tensor, total: Tensor, theta: float) -> Tensor:
    """Return which classes some clients hold less than θ of, given their counts and everyone's."""
    return held.double() / total < theta


def shared_losses(
    logits: Mapping[int, Tensor],
    batch: JoinedBatch,
    rare: Mapping[int, Tensor],
    settings: HeteroSFLSettings,
    task: Task,
) -> Tensor:
    """`logits[w]` covers the examples of width w and of all wider ones, which end the batch."""
    own = []
    for width, values in logits.items():
        rows = batch.rows[width]
        count = rows.stop - rows.start
        if count:
            scores = calibrated(values[:count], batch.offsets[rows])
            own.append(task.example_losses(scores, batch.labels[rows]))
    losses = torch.cat(own)
    for narrower, wider in pairwise(logits):
        labels, offsets = (t[batch.rows[wider].start :] for t in (batch.labels, batch.offsets))
        wide, narrow = (calibrated(logits[w][-len(labels) :], offsets) for w in (wider, narrower))
        if settings.w2n:
            terms = task.divergence(student=narrow, teacher=wide)
        else:
            terms = task.example_losses(narrow, labels)
        if task.spec.has_classes:
            back = distillation_over(rare[wider], student=wide, teacher=narrow)
        else:
            back = task.divergence(student=wide, teacher=narrow)
        terms = terms + settings.alpha * back
        losses = losses + F.pad(terms, (len(losses) - len(terms), 0))
    return losses


class HeteroSFL(SplitLearning):
    def losses(self, batch: JoinedBatch) -> Tensor:
        logits = {}
        for width, rows in batch.rows.items():
            if rows.start < len(batch.labels):
                # A narrower width is a slice of what arrived, so it costs no traffic.
                held = torch.arange(self.widths[-1], device=self.device) < width
                inputs = as_input(width_last(batch.activations[rows.start :]) * held)
                logits[width] = self.scores(inputs, width)
        rare = {width: self.rare_classes(width) for width in list(logits)[1:]}
        return shared_losses(
            logits, batch, rare, cast(HeteroSFLSettings, self.settings), self.objective
        )

    def rare_classes(self, width: int) -> Tensor:
        """Return which classes are under-represented among the clients that reach `width`."""
        counts = torch.stack(list(self.counts.values()))
        reach = [self.width_of[client] >= width for client in self.counts]
        theta = cast(HeteroSFLSettings, self.settings).theta
        return under_represented(counts[reach].sum(0), counts.sum(0), theta)
