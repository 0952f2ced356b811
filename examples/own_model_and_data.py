"""Four hospitals learn to classify tumours from a table, uploading 2 bits a parameter.

python examples/own_model_and_data.py
"""

import torch
import torch.nn.functional as F
from lightning import LightningModule
from sklearn.datasets import load_breast_cancer
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset, random_split

import fl_lightning


class Net(LightningModule):
    def __init__(self, input_shape: tuple[int], num_classes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(*input_shape, 64), nn.ReLU(), nn.Linear(64, num_classes)
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        features, labels = batch
        return F.cross_entropy(self(features), labels, label_smoothing=0.1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def hospitals(clients: int) -> tuple[list[Dataset], Dataset]:
    """Return a training set for each client, and the test set."""
    features, labels = map(torch.tensor, load_breast_cancer(return_X_y=True))
    table = TensorDataset((features - features.mean(0)) / features.std(0), labels)
    train, test = random_split(table, [0.8, 0.2])
    return random_split(train, [1 / clients] * clients), test


if __name__ == "__main__":
    print(fl_lightning.run(__file__.replace(".py", ".toml"), model=Net, data=hospitals))
