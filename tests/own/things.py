"""Models and data as users write them."""

import random

import lightning
import numpy as np
import pytorch_lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, TensorDataset


def points(count=240, seed=0):
    """Three clouds in eight dimensions."""
    labels = torch.arange(count) % 3
    noise = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(noise + 3 * F.one_hot(labels, 8), labels)


def clouds():
    return points(), points(60, seed=1)


def sentences():
    """Six tokens, of which all but the first tell the class."""

    def made(count):
        labels = torch.arange(count) % 3
        tokens = torch.randint(4, (count, 6)) + 4 * labels[:, None]
        tokens[:, 0] = torch.randint(12, (count,))
        return TensorDataset(tokens, labels)

    return made(240), made(60)


def mlp(num_classes):
    relu = nn.ReLU()
    layers = [nn.Linear(8, 32), nn.BatchNorm1d(32), relu, nn.Linear(32, 24), relu]
    return nn.Sequential(*layers, nn.Linear(24, num_classes))


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


def token_layers():
    return nn.Sequential(
        nn.Embedding(12, 16), nn.Linear(16, 16), nn.Tanh(), Mean(), nn.Linear(16, 3)
    )


class Awkward(nn.Module):
    """Tied, frozen, unused and all-zero parameters, masks, an embedding, and no BatchNorm."""

    def __init__(self):
        super().__init__()
        self.embedding, self.frozen = nn.Embedding(12, 16), nn.Linear(16, 16).requires_grad_(False)
        self.first, self.second, self.unused = (nn.Linear(16, 16) for _ in range(3))
        self.second.weight = self.first.weight
        self.adapter = nn.Parameter(torch.zeros(16, 16))
        self.register_buffer("counted", torch.arange(6) > 0)
        self.register_buffer("bias", torch.tensor([-torch.inf, 0, 0, 0, 0, 0]))
        self.head = nn.Linear(16, 3)

    def forward(self, tokens):
        x = (self.embedding(tokens) * (self.bias.softmax(0) * self.counted)[:, None]).sum(1)
        x = x + self.frozen(x) + x @ self.adapter
        return self.head(x + self.second(self.first(x).tanh()))


class Viewing(nn.Module):
    """Its `view` fails on channels-last memory."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 4, 3), nn.LazyLinear(10)

    def forward(self, images):
        return self.head(self.conv(images).relu().view(len(images), -1))


class _Stepping:
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(8, 16), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.hidden(x).relu())

    def training_step(self, batch, batch_idx):
        loss = F.multi_margin_loss(self(batch[0]), batch[1])
        self.log("loss", loss)
        return {"loss": loss}

    def validation_step(self, batch, batch_idx):
        raise AssertionError("testing is the server's")

    def configure_optimizers(self):
        adam = torch.optim.Adam(self.parameters(), lr=0.01)
        return [adam], [torch.optim.lr_scheduler.StepLR(adam, 1, gamma=0.5)]


class Lit(_Stepping, lightning.LightningModule):
    pass


class OldLit(_Stepping, pytorch_lightning.LightningModule):
    pass


class Jittered(Dataset):
    """Dicts, with a transform that draws from all three global generators."""

    def __init__(self, count):
        self.points = points(count)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, row):
        x, y = self.points[row]
        noise = random.random() + np.random.rand() + torch.rand(()).item()
        return {"x": x.double().numpy() + noise / 10, "name": f"row {row}", "label": int(y)}


def jittered():
    return Jittered(240), Jittered(60)
