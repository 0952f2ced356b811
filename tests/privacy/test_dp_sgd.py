import csv
import json
import logging
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

import fl_lightning
from fl_lightning import InputError
from fl_lightning.data.federation import load_federation
from fl_lightning.flower.deployment.run_config import read_job
from fl_lightning.models.build import build_model
from fl_lightning.models.inspection import inspect_model
from fl_lightning.privacy.accountant import Budget, opacus
from fl_lightning.privacy.dp_sgd import PrivateBatches
from tests.jobs import (
    SMALL,
    finish,
    outcome,
    record_payloads,
    small_config,
    small_run,
    small_training,
)

PRIVATE = {
    "method.name": "fedavg",
    "model.name": "mlp",
    "privacy.epsilon": 3,
    "train.batch_size": 32,
}


def one_client(overrides=None):
    training = small_training(PRIVATE | {"data.clients": 1} | (overrides or {}))
    (node,) = training.engine._worker._nodes.values()
    return training, node


def test_a_round_is_what_opacus_makes_of_the_same_batches_and_noise():
    training, node = one_client({"privacy.clip_norm": 0.3, "train.momentum": 0.5})
    model = build_model(training.config, training.task)
    batches, sigma = (
        PrivateBatches(node.shard, 1),
        Budget.of(training.config, 0, 100).noise_multiplier,
    )
    optimizer = opacus().optimizers.DPOptimizer(
        torch.optim.SGD(model.parameters(), 0.1, 0.5),
        noise_multiplier=0,
        max_grad_norm=0.3,
        expected_batch_size=25,
    )
    wrapped = opacus().GradSampleModule(model)
    for ((inputs, labels),) in batches:
        optimizer.zero_grad()
        cross_entropy(wrapped(inputs.requires_grad_()), labels).backward()
        optimizer.pre_step()
        for each in model.parameters():
            noise = torch.special.ndtri(torch.from_numpy(batches._stream.uniform(each.numel())))
            each.grad += (noise * sigma * 0.3 / 25).view(each.shape)
        optimizer.original_optimizer.step()
    training.run_round()
    for name, values in model.named_parameters():
        torch.testing.assert_close(training.strategy.weights[name], values)


def test_batches_are_poisson_and_an_empty_one_still_gets_its_noise():
    _, node = one_client({"train.batch_size": 1, "train.local_epochs": 20})
    batches = PrivateBatches(node.shard, 1)
    assert np.mean(batches.sizes) == pytest.approx(1, abs=0.1)
    assert np.mean(np.equal(batches.sizes, 0)) == pytest.approx(math.exp(-1), abs=0.05)
    assert not list(list(batches)[batches.sizes.index(0)])
    weight = torch.zeros(100_000)
    batches.privatise({"weight": weight})
    sigma = Budget.of(node.shard.config, 0, 100).noise_multiplier
    assert float(weight.grad.std()) == pytest.approx(sigma, rel=0.02)


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_epsilon_is_opacuss_and_cannot_be_exceeded_by_more_rounds():
    whole = small_run(PRIVATE | {"data.clients": 1}, "run")
    sigma = opacus().accountants.utils.get_noise_multiplier(
        target_epsilon=3, target_delta=1e-5, sample_rate=1 / 4, epochs=3
    )
    accountant = opacus().accountants.RDPAccountant()
    for _ in range(12):
        accountant.step(noise_multiplier=sigma, sample_rate=1 / 4)
    assert whole.summary["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5))
    assert 2.98 < whole.summary["epsilon"] <= 3
    for settings in ({"train.rounds": 4}, {"privacy.epsilon": 4}, {"privacy.epsilon": "off"}):
        with pytest.raises(InputError, match=next(iter(settings))):
            fl_lightning.resume("run", settings)
    Path("run/config.toml").write_text(
        Path("run/config.toml").read_text().replace("rounds = 3", "rounds = 9")
    )
    with pytest.raises(InputError, match=r"laid out to spend privacy.epsilon = 3 in 3 rounds"):
        fl_lightning.resume("run")


def test_a_client_that_is_drawn_less_often_needs_less_noise_and_one_that_is_away_spends_less():
    job = PRIVATE | {"train.rounds": 4, "train.local_steps": 1, "train.batch_size": 50}
    sampled = small_run(job | {"train.clients_per_round": 1}).summary
    assert 2.98 < sampled["epsilon"] <= 3
    config = small_config(job | {"train.clients_per_round": 1})
    assert [Budget.of(config, k, 33).turns for k in range(3)] == sampled["replies"]
    away = small_run(job | {"network.dropout": 0.6}).summary
    assert max(away["replies"]) < 4
    assert away["epsilon"] == Budget.of(small_config(job), 0, 33).spent(max(away["replies"])) < 2.9


@pytest.mark.parametrize(
    "more",
    [
        pytest.param({"method.name": "thrift", "train.precision": "bf16"}, marks=pytest.mark.slow),
        {"privacy.secure_aggregation": True},
        {"method.name": "sparseloco", "train.optimizer": "adamw"},
        {"method.name": "signsgd", "train.buffer": 2, "engine.batch_clients": True},
    ],
)
def test_no_loss_leaves_a_client(more):
    training = small_training(PRIVATE | more)
    seen = record_payloads(training.engine)
    assert [row["train_loss"] for row in finish(training)] == [None] * 3
    assert not any("loss" in payload for *_, payload in seen)
    assert min(training.replies) > 0


def test_no_training_row_shapes_the_inputs():
    tasks = []
    for age, ward in ((40, "A"), (4000, "Rare")):
        Path("table").mkdir(exist_ok=True)
        for name, odd in (("train", [(age, ward, 0.5)] * 3), ("test", [])):
            with Path(f"table/{name}.csv").open("w") as file:
                rows = [(30 + 1.5 * k, "AB"[k % 2], k / 7) for k in range(30)]
                csv.writer(file).writerows([("age", "ward", "stay"), *rows, *odd])
        job = {"data.name": "csv", "data.root": "table", "data.target": "stay", "train.rounds": 1}
        job |= {"data.train_size": "all", "data.test_size": "all"}
        tasks.append(small_run(PRIVATE | job).summary["task"])
    assert tasks[0] == tasks[1]
    assert tasks[0]["columns"][0]["mean"] == 30 + 1.5 * 14.5


@pytest.mark.parametrize("name", ["npz", "folder"])
def test_no_training_image_sets_the_window_of_16_bit_pixels(name):
    x = {"train": np.full((4, 2, 2), 9000, "u2"), "test": np.full((4, 2, 2), 300, "u2")}
    x["test"][0] = 500
    arrays = {f"x_{s}": x[s] for s in x} | {f"y_{s}": np.arange(4) % 2 for s in x}
    np.savez("scans.npz", **arrays)
    for split, k in ((split, k) for split in x for k in range(4)):
        Path(f"scans/{split}/{k % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(x[split][k]).save(f"scans/{split}/{k % 2}/{k}.png")
    job = {"data.name": name, "data.root": "scans.npz" if name == "npz" else "scans"}
    job |= {"data.train_size": "all", "data.test_size": "all"}
    assert load_federation(small_config(PRIVATE | job)).task.window == (300, 501)


@pytest.mark.slow
def test_the_report_gives_epsilon_and_the_folder_no_counts_of_classes(cli):
    small_run(PRIVATE, "run")
    epsilon = json.loads(Path("run/summary.json").read_text())["epsilon"]
    status, output, _ = cli("report", "run")
    assert (status, "ε spent" in output, f"{epsilon:.2f}" in output) == (0, True, True)
    assert Path("run/clients.csv").read_text().splitlines()[0] == "client,group,examples"


class Network(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.between, self.last = nn.Linear(64, 8), between, nn.Linear(8, 10)

    def forward(self, x):
        return self.last(self.between(self.first(x.flatten(1))))


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x.detach().sum()
        return x


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(8), requires_grad=False)

    def forward(self, x):
        if self.training:
            self.mean.data.lerp_(x.detach().mean(0), 0.1)
        return x


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.half_layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.half_layer(x.reshape(-1, 4)).reshape(x.shape)


class Module(Network, LightningModule):
    def training_step(self, batch):
        return cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def run_own(model):
    job = SMALL | PRIVATE | {"train.rounds": 2}
    del job["model.widths"], job["model.name"]
    return fl_lightning.run("digits", job, model=model)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Network(nn.BatchNorm1d(8, affine=False)), "between is a BatchNorm"),
        (Network(Centred()), "first.weight cannot be told apart"),
        (nn.Sequential(Centred(), Network(nn.ReLU())), "first.weight cannot be told apart"),
        (Network(Counting()), "between.total changes with the examples"),
        (Network(Averaging()), "between.mean changes with the examples"),
        (Network(nn.Sequential(Centred(), nn.PReLU())), "first.weight cannot be told apart"),
        (Network(Halves()), "half_layer.weight are not one row for each example"),
        (Module(nn.ReLU()), "has a training_step"),
    ],
)
def test_a_layer_that_cannot_be_made_private_is_refused_by_name(model, message):
    with pytest.raises(InputError, match=message):
        run_own(model)


class Reader(nn.Module):
    """Opacus has no rule for its LSTM, nor for positions that all examples share."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(5, 2, padding_idx=0), nn.Embedding(9, 2)
        self.lstm = nn.LSTM(2, 2, batch_first=True)

    def forward(self, x):
        return self.lstm(self.words(x) + self.places(torch.arange(x.shape[1])))[0][:, -1]


class Pooling(nn.Module):
    """Padding changes its mean, so that a long example would bear on its whole batch."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(1, 2)

    def forward(self, x):
        return self.head(x.float().mean(1, keepdim=True))


class Sequences(list):
    @staticmethod
    def collate_fn(items):
        inputs, labels = zip(*items, strict=True)
        return pad_sequence(list(inputs), batch_first=True), torch.tensor(labels)


@pytest.mark.parametrize("kind", [Reader, Pooling])
def test_a_step_is_the_sum_of_each_examples_own_clipped_gradient(kind, monkeypatch):
    monkeypatch.setattr(Budget, "noise_multiplier", 0)
    lengths, dataset = ((5, 5, 5, 5), list) if kind is Reader else ((1, 9, 2, 4), Sequences)
    data = dataset(((torch.arange(n) + k + 1) % 5, k % 2) for k, n in enumerate(lengths))
    job = {"method.name": "fedavg", "privacy.epsilon": 3, "privacy.clip_norm": 0.05}
    job |= {"engine.name": "local", "data.clients": 1, "train.rounds": 1, "train.lr": 1}
    result = fl_lightning.run("digits", job, model=(model := kind()), data=(data, data))
    wanted = {name: each.detach().clone() for name, each in model.named_parameters()}
    for inputs, label in data:
        model.zero_grad()
        cross_entropy(model(inputs[None]), torch.tensor([label])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        for name, each in model.named_parameters():
            wanted[name] -= each.grad / len(data)
    torch.testing.assert_close(load_file(result.folder / "model.safetensors"), wanted)


@pytest.mark.slow
def test_ordinary_layers_train_and_the_run_repeats():
    layers = nn.Sequential(nn.ReLU(inplace=True), nn.GroupNorm(2, 8), nn.Dropout(), nn.LayerNorm(8))
    model, handlers = Network(layers), list(logging.root.handlers)
    assert outcome(run_own(model).folder) == outcome(run_own(model).folder)
    assert logging.root.handlers == handlers


def test_what_the_accounting_does_not_cover_is_refused():
    with pytest.raises(InputError, match=r"block1.norm is a BatchNorm"):
        small_run(PRIVATE | {"model.name": "cnn"})
    for name in ("sfl", "fedbif", "dadaquant"):
        with pytest.raises(InputError, match=f"what {name} sends is not covered"):
            small_config(PRIVATE | {"method.name": name})
    with pytest.raises(InputError, match=r"privacy.epsilon = 0: must be"):
        small_config({"privacy.epsilon": 0})
    with pytest.raises(InputError, match="a node of Flower's runtimes forgets"):
        read_job({"set": "method.name=fedavg privacy.epsilon=3"})


@pytest.mark.parametrize(("delta", "warns"), [(0.03, True), (0.02, False)])
def test_a_delta_of_one_over_a_clients_examples_is_warned_of(delta, warns, caplog):
    config = small_config(PRIVATE | {"privacy.delta": delta})
    inspect_model(config, load_federation(config))
    assert ("whole examples to leak from a client that has 34" in caplog.text) == warns
