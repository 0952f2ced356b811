"""Any number of labels for each example, from a logit for each label."""

from collections.abc import Collection

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fl_lightning.tasks.base import Outcomes, Task, as_rows, kl_divergence, mean_auroc, summed_rows


class Multilabel(Task):
    """F1 and AUROC are means over the labels. Accuracy asks for all labels to be right."""

    def scores(self, output: Tensor) -> Tensor:
        return as_rows(output)

    def targets(self, labels: Tensor) -> Tensor:
        return as_rows(labels)

    @property
    def target_dtype(self) -> np.dtype:
        return np.dtype(np.uint8)

    def wanted_shape(self, scores: Tensor, targets: Tensor) -> tuple[int, ...]:
        return tuple(targets.shape)

    def summed_losses(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        losses = F.binary_cross_entropy_with_logits(scores, targets.float(), reduction="none")
        return summed_rows(losses)

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        student, teacher = (torch.stack([torch.zeros_like(z), z]) for z in (student, teacher))
        return kl_divergence(student, teacher, dim=0).mean(1)

    def outcomes(self, scores: Tensor, targets: Tensor, metrics: Collection[str]) -> Outcomes:
        return {"logits": scores, "target": targets.bool()}

    def metric(self, name: str, outcomes: Outcomes) -> float:
        from torchmetrics.functional import classification

        logits, target = outcomes["logits"], outcomes["target"]
        if name == "auroc":
            return mean_auroc(logits, target)
        if name == "accuracy":
            return int(((logits > 0) == target).all(1).sum()) / len(target)
        pairs = zip((logits > 0).T, target.T, strict=True)
        return float(np.mean([float(classification.binary_f1_score(*pair)) for pair in pairs]))
