"""The split server's loss terms. Each returns one value an example."""

import torch
from torch import Tensor

from fl_lightning.tasks.base import kl_divergence


def calibration_offsets(counts: Tensor, tau: float, floor: float) -> Tensor:
    """Return τ · n_c^(−¼) for a client's class counts (Zhang et al., 2022)."""
    return tau * counts.float().clamp(min=floor) ** -0.25


def calibrated(scores: Tensor, offsets: Tensor) -> Tensor:
    """Only a task with classes has offsets."""
    return scores - offsets if offsets.numel() else scores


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
