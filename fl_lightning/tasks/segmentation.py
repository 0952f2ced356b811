"""One class for each pixel or voxel, from logits of classes × height × width."""

from collections.abc import Collection

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fl_lightning.tasks.base import IGNORED, Outcomes, Task, as_rows, kl_divergence, with_two_logits

VOID = 255
"""Marks the pixels to leave out in Pascal VOC and Cityscapes. So does any negative number."""


class Segmentation(Task):
    """IoU and F1 (Dice) count over all pixels. They are the second class's where there are two,
    and else the mean over the classes that occur or are predicted."""

    def scores(self, output: Tensor) -> Tensor:
        output = output[:, None] if output.dim() == len(self.spec.label_shape) + 1 else output
        return with_two_logits(output) if self.spec.outputs <= 2 else output

    def targets(self, labels: Tensor) -> Tensor:
        has_channel = labels.dim() > len(self.spec.label_shape) + 1
        labels = (labels[:, 0] if has_channel else labels).long()
        return labels.masked_fill((labels < 0) | (labels >= max(self.spec.outputs, VOID)), IGNORED)

    @property
    def target_dtype(self) -> np.dtype:
        return np.min_scalar_type(-self.spec.outputs)

    def wanted_shape(self, scores: Tensor, targets: Tensor) -> tuple[int, ...]:
        is_map = scores.dim() == targets.dim() + 1
        classes = max(self.spec.outputs, scores.shape[1] if is_map else 0)
        return len(targets), classes, *targets.shape[1:]

    def summed_losses(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        # As rows of logits, since CUDA has no deterministic loss for maps of them.
        pixels = scores.movedim(1, -1).reshape(-1, scores.shape[1])
        losses = F.cross_entropy(pixels, targets.reshape(-1), reduction="none")
        return losses.view(len(targets), -1).sum(1), as_rows(targets != IGNORED).sum(1)

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        return as_rows(kl_divergence(student, teacher)).mean(1)

    def outcomes(self, scores: Tensor, targets: Tensor, metrics: Collection[str]) -> Outcomes:
        # Not torchmetrics, which under deterministic algorithms takes pixels × classes² bytes.
        predictions, classes = as_rows(scores.argmax(1)).cpu(), scores.shape[1]
        counts = []
        for predicted, truth in zip(predictions, as_rows(targets).cpu(), strict=True):
            predicted, truth = predicted[truth != IGNORED], truth[truth != IGNORED]
            groups = truth[predicted == truth], predicted, truth
            counts.append(torch.stack([each.bincount(minlength=classes) for each in groups], 1))
        return {"counts": torch.stack(counts)}

    def metric(self, name: str, outcomes: Outcomes) -> float:
        hits, predicted, pixels = outcomes["counts"].sum(0).double().T
        if name == "accuracy":
            return float(hits.sum() / pixels.sum())
        both = predicted + pixels
        shares = 2 * hits / both if name == "f1" else hits / (both - hits)
        return float(shares[1] if self.spec.outputs <= 2 else shares.nanmean())
