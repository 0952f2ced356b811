"""The split server's loss terms. Each returns one value an example."""

import torch
import torch.nn.functional as F
from torch import Tensor


def calibration_offsets(counts: Tensor, tau: float, floor: float) -> Tensor:
    """Return τ · n_c^(−¼) for a client's class counts (Zhang et al., 2022)."""
    return tau * counts.float().clamp(min=floor) ** -0.25


def calibrated_loss(logits: Tensor, labels: Tensor, offsets: Tensor) -> Tensor:
    return F.cross_entropy(logits - offsets, labels, reduction="none")


def distillation(student: Tensor, teacher: Tensor) -> Tensor:
    """Return KL(teacher ‖ student). The teacher gets no gradient."""
    target = teacher.detach().log_softmax(1)
    return (target.exp() * (target - student.log_softmax(1))).sum(1)


def distillation_over(classes: Tensor, student: Tensor, teacher: Tensor) -> Tensor:
    """Return `distillation` over the masked classes, with all others merged into one bucket."""
    if classes.all():  # the mask is on the host
        return distillation(student, teacher)
    order = (~classes).argsort(stable=True).to(student.device, non_blocking=True)
    count = int(classes.sum())

    def bucketed(logits: Tensor) -> Tensor:
        logits = logits.index_select(1, order)
        return torch.cat([logits[:, :count], logits[:, count:].logsumexp(1, keepdim=True)], 1)

    return distillation(bucketed(student), bucketed(teacher))


def under_represented(held: Tensor, total: Tensor, theta: float) -> Tensor:
    """Return which classes some clients hold less than θ of, given their counts and everyone's."""
    return held.double() / total < theta
