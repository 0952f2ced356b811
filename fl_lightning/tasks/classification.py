"""One class for each example, from a logit for each class or from one logit for two."""

from collections.abc import Collection

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fl_lightning.tasks.base import (
    Outcomes,
    Task,
    kl_divergence,
    mean_auroc,
    summed_rows,
    with_two_logits,
)


class Classification(Task):
    """F1 and AUROC are the second class's where there are two, and else the mean over classes."""

    def scores(self, output: Tensor) -> Tensor:
        output = output[:, None] if output.dim() == 1 else output
        return with_two_logits(output) if self.spec.outputs <= 2 else output

    def targets(self, labels: Tensor) -> Tensor:
        if self.spec.label_shape:  # one-hot
            return labels.float().argmax(1)
        is_ready = labels.dim() == 1 and labels.dtype == torch.int64
        return labels if is_ready else labels.reshape(-1).long()

    @property
    def target_dtype(self) -> np.dtype:
        return np.min_scalar_type(self.spec.outputs - 1)

    def wanted_shape(self, scores: Tensor, targets: Tensor) -> tuple[int, ...]:
        return len(targets), max(self.spec.outputs, scores.shape[1] if scores.dim() == 2 else 0)

    def summed_losses(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return summed_rows(self.example_losses(scores, targets))

    def example_losses(self, scores: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(scores, targets, reduction="none")

    def loss(self, scores: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(scores, targets)

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        return kl_divergence(student, teacher)

    def outcomes(self, scores: Tensor, targets: Tensor, metrics: Collection[str]) -> Outcomes:
        outcomes = {"prediction": scores.argmax(1), "target": targets}
        return outcomes | {"logits": scores} if "auroc" in metrics else outcomes

    def metric(self, name: str, outcomes: Outcomes) -> float:
        prediction, target = outcomes["prediction"], outcomes["target"]
        if name == "accuracy":  # torchmetrics would round it to float32
            return int((prediction == target).sum()) / len(target)
        is_binary = self.spec.outputs <= 2
        if name == "auroc":
            chances = outcomes["logits"].double().log_softmax(1)
            truths = F.one_hot(target, chances.shape[1]).bool()
            columns = slice(1, 2) if is_binary else slice(None)
            return mean_auroc(chances[:, columns], truths[:, columns])
        from torchmetrics.functional.classification import binary_f1_score, multiclass_f1_score

        if is_binary:
            return float(binary_f1_score(prediction == 1, target))
        seen, numbers = torch.stack([prediction, target]).unique(return_inverse=True)
        return float(multiclass_f1_score(numbers[0], numbers[1], max(2, len(seen)), "macro"))
