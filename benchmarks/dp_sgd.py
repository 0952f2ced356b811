"""DP-SGD at ε = 3: python -m benchmarks.dp_sgd {opacus,thrift} ROOT [SEED …].

opacus  one client, beside Opacus's own PrivacyEngine on the same examples and model
thrift  ten clients, with and without compression

ROOT is the folder of Fashion-MNIST.
"""

import sys
import tempfile
import warnings
from statistics import fmean
from typing import Any

import torch
from opacus import PrivacyEngine
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import fl_lightning
from fl_lightning.data.batches import Normalise
from fl_lightning.data.federation import load_federation
from fl_lightning.models.build import build_model
from fl_lightning.settings.reader import read_config

JOB = {
    "method.name": "fedavg",
    "data.name": "fashion-mnist",
    "data.test_size": 4000,
    "model.name": "mlp",
    "model.widths": [32],
    "train.batch_size": 128,
    "train.lr": 0.5,
    "privacy.epsilon": 3,
    "engine.name": "local",
}
ONE = {"data.clients": 1, "data.train_size": 5120, "train.rounds": 8}
TEN = {"data.clients": 10, "data.train_size": 20_000, "train.rounds": 20, "train.local_steps": 5}
CASES = {
    "uncompressed": {},
    "thrift": {"method.name": "thrift"},
    "secure aggregation": {"privacy.secure_aggregation": True},
}


def ours(settings: dict[str, Any], last: int) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory() as folder:
        result = fl_lightning.run("digits", settings, out=folder)
    accuracy = fmean(row["accuracy"] for row in result.metrics[-last:])
    return 100 * accuracy, result.summary["epsilon"], result.summary["saving"]


def directly(settings: dict[str, Any]) -> tuple[float, float, float]:
    config = read_config("digits", settings)
    federation, engine = load_federation(config), PrivacyEngine(accountant="rdp")
    train, test = federation.train, federation.held_out["test"]
    network, normalise = build_model(config, federation.task), Normalise(federation.task, "cpu")
    torch.manual_seed(config.seed)
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=network,
        optimizer=torch.optim.SGD(network.parameters(), config.train.lr),
        data_loader=DataLoader(
            TensorDataset(normalise(train.inputs), train.labels), config.train.batch_size
        ),
        target_epsilon=config.privacy.epsilon,
        target_delta=config.privacy.delta,
        epochs=config.train.rounds,
        max_grad_norm=config.privacy.clip_norm,
    )
    for _ in range(config.train.rounds):
        for inputs, labels in loader:
            optimizer.zero_grad()
            cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    hits = model.eval()(normalise(test.inputs)).argmax(1) == test.labels
    return 100 * float(hits.float().mean()), engine.get_epsilon(config.privacy.delta), 1.0


def main(what: str, root: str, *seeds: str) -> None:
    warnings.simplefilter("ignore")
    jobs = [JOB | {"data.root": root, "seed": int(seed)} for seed in seeds or "012"]
    cases = {"ours": lambda job: ours(job | ONE, 1), "Opacus": lambda job: directly(job | ONE)}
    if what == "thrift":
        cases = {n: lambda job, own=own: ours(job | TEN | own, 5) for n, own in CASES.items()}
    for name, run in cases.items():
        accuracies, epsilons, savings = zip(*map(run, jobs), strict=True)
        each = ", ".join(f"{accuracy:.1f}" for accuracy in accuracies)
        print(
            f"{name:18} {fmean(accuracies):.1f}% ({each})  ε = {max(epsilons):.4f}  "
            f"{fmean(savings):.1f}×",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
