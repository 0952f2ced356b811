"""Four clinics learn to outline discs in noisy images, with a LightningModule's own loss and test.

python examples/segmentation.py
"""

import torch
import torch.nn.functional as F
from lightning import LightningModule
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import fl_lightning


class Outliner(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 5, padding=2), nn.ReLU(), nn.Conv2d(16, 1, 5, padding=2)
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, masks = batch
        return F.binary_cross_entropy_with_logits(self(images)[:, 0], masks.float())

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        images, masks = batch
        found = self(images)[:, 0] > 0
        self.log("dice", 2 * (found * masks).sum() / (found.sum() + masks.sum()))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def discs() -> TensorDataset:
    """Return images of 24 × 24 pixels, and the mask of the disc in each."""
    x, y, radius = torch.rand(3, 400, 1, 1)
    axis = torch.linspace(0, 1, 24)
    masks = torch.hypot(axis - x, axis[:, None] - y) < 0.15 + radius / 5
    return TensorDataset((masks + 0.7 * torch.randn(masks.shape))[:, None], masks.long())


if __name__ == "__main__":
    job = {"method.name": "thrift", "method.bits": 2, "task.score": "dice", "engine.name": "local"}
    job |= {"data.clients": 4, "train.rounds": 8, "train.batch_size": 8}
    print(fl_lightning.run("digits", job, model=Outliner, data=discs))
