"""One or more numbers for each example, by the mean squared error."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from fl_lightning.tasks.base import Outcomes, Task, as_rows, summed_rows


class Regression(Task):
    """The loss is in the model's units, and the metrics in the user's: means over the targets."""

    def scores(self, output: Tensor) -> Tensor:
        return as_rows(output)

    def targets(self, labels: Tensor) -> Tensor:
        return as_rows(labels).float()

    @property
    def target_dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def wanted_shape(self, scores: Tensor, targets: Tensor) -> tuple[int, ...]:
        return tuple(targets.shape)

    def summed_losses(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return summed_rows((scores - targets).square())

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        return (student - teacher.detach()).square().mean(1)

    def outcomes(self, scores: Tensor, targets: Tensor, metrics: Collection[str]) -> Outcomes:
        return {"prediction": scores, "target": targets}

    def metric(self, name: str, outcomes: Outcomes) -> float:
        from torchmetrics.functional import regression

        # No metric depends on the mean that was taken off.
        scale = torch.tensor(self.spec.target_std or 1.0, dtype=torch.float64)
        prediction, target = (outcomes[key].double() * scale for key in ("prediction", "target"))
        if name == "mae":
            return float(regression.mean_absolute_error(prediction, target))
        squares = regression.mean_squared_error(prediction, target, num_outputs=target.shape[1])
        if name == "rmse":
            return float(squares.sqrt().mean())
        # torchmetrics' R² takes any sum of squares below 1e-4 for zero, whatever the unit.
        variances = target.var(0, correction=0)
        return float((1 - squares / variances)[variances > 0].mean())
