"""The next token at each position, from logits of positions × vocabulary."""

from collections.abc import Collection

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from fl_lightning.tasks.base import IGNORED, Outcomes, Task, kl_divergence


class LanguageModel(Task):
    """The loss is the mean over all tokens but padding, and the perplexity its exponential."""

    def targets(self, labels: Tensor) -> Tensor:
        labels = labels.long()
        return F.pad(labels[:, 1:], (0, 1), value=IGNORED) if self.spec.shifts_labels else labels

    @property
    def target_dtype(self) -> np.dtype:
        return np.min_scalar_type(-self.spec.outputs)

    def wanted_shape(self, scores: Tensor, targets: Tensor) -> tuple[int, ...]:
        return *targets.shape, max(self.spec.outputs, scores.shape[2] if scores.dim() == 3 else 0)

    def summed_losses(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        losses = F.cross_entropy(scores.flatten(0, 1).float(), targets.flatten(), reduction="none")
        return losses.view(targets.shape).sum(1), (targets != IGNORED).sum(1)

    def scored_examples(self, targets: Tensor) -> Tensor:
        return (targets != IGNORED).any(1).sum()

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        return kl_divergence(student, teacher, dim=2).mean(1)

    def outcomes(self, scores: Tensor, targets: Tensor, metrics: Collection[str]) -> Outcomes:
        return {"right": (scores.argmax(2) == targets).sum(1)} if "accuracy" in metrics else {}

    def metric(self, name: str, outcomes: Outcomes) -> float:
        tokens = outcomes["terms"].sum().double()
        if name == "accuracy":
            return float(outcomes["right"].sum() / tokens)
        # torchmetrics' perplexity would need every logit, which is 200 kB a token for GPT-2.
        return float((outcomes["loss"].double().sum() / tokens).exp())
