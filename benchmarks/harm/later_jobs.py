"""The jobs that were written only after the rate controller had been tuned."""

from functools import partial

import torch
from flwr.clientapp.mod import adaptiveclipping_mod
from flwr.serverapp import strategy as flower
from torch import nn
from torch.optim import SGD, Adam, AdamW

from benchmarks.harm.jobs import OFF, small
from benchmarks.harm.kinds import App, Examples, Run
from benchmarks.harm.parts import cnn, digits, fashion, lenet, linear, mlp


def ratings() -> Examples:
    """Noisy ratings of rank 4, by 400 users of 300 items."""
    users, items = torch.randn(400, 4), torch.randn(300, 4)
    pairs = torch.stack([torch.randint(400, (44000,)), torch.randint(300, (44000,))], 1)
    y = (users[pairs[:, 0]] * items[pairs[:, 1]]).sum(1, keepdim=True)
    y += 0.3 * torch.randn_like(y)
    return Examples(pairs[:40000], y[:40000], pairs[40000:], y[40000:])


class Factors(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(400, 16), nn.Embedding(300, 16)
        for table in self.parameters():
            nn.init.normal_(table, std=0.1)

    def forward(self, pairs: torch.Tensor) -> torch.Tensor:
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1, keepdim=True)


class RowReader(nn.Module):
    """Reads an image a row at a time."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(28, 48, batch_first=True), nn.Linear(48, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(images[:, 0])[0][:, -1])


def pixels() -> Examples:
    x, _, test_x, _ = fashion()
    return Examples(x, x.flatten(1), test_x, test_x.flatten(1))


def two_digits() -> Examples:
    """Odd or even, from 24 pixels."""
    x, y, test_x, test_y = digits()
    return Examples(x[..., 2:6, 1:7], y % 2, test_x[..., 2:6, 1:7], test_y % 2)


LATER = {
    "tiny": App(
        "Logistic regression on two nodes", two_digits, partial(mlp, 24, 2), nodes=2, steps=20
    ),
    "large": App(
        "A wide network, fitted by Adam on two nodes",
        digits,
        partial(mlp, 64, 4400, 4400, 10),
        nodes=2,
        rounds=12,
        steps=2,
        batch=64,
        optimizer=partial(Adam, lr=1e-4),
    ),
    "hundred": Run(
        "10 of 100 Dirichlet clients a round",
        fashion,
        small,
        {"data.clients": 100, "data.partition": "dirichlet", "train.clients_per_round": 10}
        | {"train.rounds": 50, "train.lr": 0.03, "train.momentum": 0},
    ),
    "one-step": Run(
        "One step a round, with Nesterov's momentum on the server",
        fashion,
        small,
        {"data.clients": 4, "train.rounds": 150, "train.local_steps": 1, "train.lr": 0.02}
        | {"train.batch_size": 64, "server.nesterov": True, "server.momentum": 0.9},
    ),
    "many-epochs": Run(
        "Ten epochs a round of AdamW, with weight decay of 0.1",
        digits,
        partial(mlp, 64, 128, 32, 10),
        {"data.clients": 5, "train.rounds": 15, "train.local_epochs": 10, "train.lr": 0.01}
        | {"train.optimizer": "adamw", "train.weight_decay": 0.1},
    ),
    "ridge": App(
        "Ridge regression of 40 targets, with momentum on the server and sorted nodes",
        partial(linear, 300, 40, 6000),
        partial(mlp, 300, 40),
        nodes=3,
        rounds=40,
        batch=128,
        optimizer=partial(SGD, lr=1, weight_decay=1e-4),
        strategy=partial(flower.FedAvgM, server_momentum=0.5, **OFF),
        is_sorted=True,
    ),
    "embeddings": App(
        "Matrix factorization by AdamW",
        ratings,
        Factors,
        nodes=4,
        steps=20,
        batch=256,
        optimizer=partial(AdamW, lr=0.03),
    ),
    "fedbn": App(
        "Nodes that keep their first BatchNorm layer",
        fashion,
        partial(cnn, 16, 32, 48),
        nodes=4,
        steps=8,
        personal="1.",
    ),
    "advanced": App(
        "As Flower's advanced-pytorch: personal heads, half of the nodes, and evaluation",
        fashion,
        lenet,
        nodes=6,
        rounds=40,
        steps=10,
        optimizer=partial(SGD, lr=0.02, momentum=0.9),
        strategy=partial(flower.FedAvg, fraction_train=0.5, fraction_evaluate=0.5),
        personal="11.",
    ),
    "lstm": App(
        "An LSTM, with Yogi on the server",
        fashion,
        RowReader,
        nodes=4,
        optimizer=partial(Adam, lr=0.005),
        strategy=partial(flower.FedYogi, eta=0.02, **OFF),
    ),
    "autoencoder": App(
        "An autoencoder under a median",
        pixels,
        partial(mlp, 784, 24, 784),
        nodes=5,
        optimizer=partial(Adam, lr=0.003),
        strategy=partial(flower.FedMedian, **OFF),
    ),
    "adaptive-clipping": App(
        "Differential privacy with adaptive clipping, on 20 nodes",
        fashion,
        small,
        nodes=20,
        steps=3,
        strategy=lambda: flower.DifferentialPrivacyClientSideAdaptiveClipping(
            flower.FedAvg(**OFF), noise_multiplier=0.2, num_sampled_clients=20
        ),
        mods=[adaptiveclipping_mod],
    ),
}
