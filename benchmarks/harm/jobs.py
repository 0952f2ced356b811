"""The jobs on which the rate controller was tuned."""

from functools import partial

from flwr.clientapp.mod import fixedclipping_mod
from flwr.serverapp import strategy as flower
from torch.optim import SGD

from benchmarks.harm.kinds import App, Run
from benchmarks.harm.parts import cnn, digits, fashion, lenet, linear, mlp

OFF = {"fraction_evaluate": 0}
small = partial(mlp, 784, 32, 10)

TUNED = {
    "regression": Run(
        "Linear regression, 10 clients",
        partial(linear, 100),
        partial(mlp, 100, 1),
        {"data.clients": 10, "train.rounds": 20},
    ),
    "wide-regression": App(
        "Linear regression of 50 targets, nearly solved in each round",
        partial(linear, 200, 50, 8000),
        partial(mlp, 200, 50),
        nodes=4,
        batch=256,
        steps=10,
        optimizer=partial(SGD, lr=5),
    ),
    "softmax": App(
        "Softmax regression on nodes that hold one or two classes",
        fashion,
        partial(mlp, 784, 10),
        rounds=60,
        optimizer=partial(SGD, lr=0.01),
        is_sorted=True,
    ),
    "weight-decay": Run(
        "BatchNorm, momentum, weight decay of 0.005 and 78 steps a round",
        digits,
        partial(cnn, 32, 48),
        {"data.clients": 3, "train.rounds": 12, "train.local_steps": 78, "train.batch_size": 16}
        | {"train.momentum": 0.9, "train.weight_decay": 5e-3},
    ),
    "personal-head": App(
        "Two nodes that keep their own last layer",
        digits,
        partial(mlp, 64, 64, 10),
        nodes=2,
        rounds=40,
        steps=20,
        batch=12,
        personal="3.",
    ),
    "fedadam": App(
        "Adam on the server",
        fashion,
        small,
        strategy=partial(flower.FedAdam, eta=0.01, **OFF),
    ),
    "krum": App(
        "Krum, with one wild node",
        fashion,
        small,
        steps=10,
        optimizer=partial(SGD, lr=0.03),
        strategy=partial(flower.Krum, num_malicious_nodes=1, **OFF),
        wild={0: range(99)},
    ),
    "trimmed-mean": App(
        "A trimmed mean, with two wild replies",
        fashion,
        small,
        nodes=5,
        strategy=partial(flower.FedTrimmedAvg, beta=0.2, **OFF),
        wild={0: range(3, 4), 1: range(6, 7)},
    ),
    "private": App(
        "Differential privacy with clipping on the nodes",
        fashion,
        small,
        strategy=lambda: flower.DifferentialPrivacyClientSideFixedClipping(
            flower.FedAvg(**OFF), noise_multiplier=0.05, clipping_norm=0.5, num_sampled_clients=8
        ),
        mods=[fixedclipping_mod],
    ),
    "scaffold": Run(
        "SCAFFOLD on Dirichlet clients",
        fashion,
        small,
        {"method.name": "scaffold", "data.clients": 6, "data.partition": "dirichlet"}
        | {"train.rounds": 25, "train.local_steps": 10, "train.lr": 0.03},
    ),
    "quickstart": App(
        "As Flower's quickstart-pytorch, with evaluation on the nodes in each round",
        fashion,
        lenet,
        nodes=4,
        steps=10,
        optimizer=partial(SGD, lr=0.02, momentum=0.9),
        strategy=flower.FedAvg,
    ),
}
