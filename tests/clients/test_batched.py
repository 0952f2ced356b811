"""Batched clients against the same clients trained one at a time."""

import logging

import pytest
import torch
from torch import nn

import fl_lightning
from fl_lightning.errors import InputError, RunError
from fl_lightning.settings.methods import METHODS
from tests.jobs import finish, outcome, small_config, small_run, small_training

SPLIT = [name for name, row in METHODS.items() if row.client == "clients.split:SplitClient"]
UNEVEN = {
    "data.clients": 6,
    "data.train_size": 90,
    "data.test_size": 16,
    "data": {"partition": "dirichlet", "alpha": 2, "augment": True},
    "model.widths": [16, 4],
    "train": {"batch_size": 6, "lr": 0.01, "momentum": 0.9, "weight_decay": 0.01},
    "network.dropout": 0.25,
}
ON, OFF = {"engine.batch_clients": True}, {"engine.batch_clients": False}


def own_images():
    shared = nn.Conv2d(4, 4, 3, padding=1, groups=2)
    frozen = nn.Conv2d(1, 4, 3).requires_grad_(False)
    layers = [frozen, nn.BatchNorm2d(4), nn.GELU(), shared, nn.GroupNorm(2, 4), shared]
    layers += [nn.AvgPool2d(2), nn.Flatten(2), nn.Conv1d(4, 3, 2), nn.Linear(8, 5), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(15, 16), nn.Tanh(), nn.Linear(16, 10))


OPTIONS = {
    "adamw": {"train.optimizer": "adamw", "train.lr": 1e-4, "train.momentum": 0},
    "clipped": {"train.clip_norm": 0.05, "train.lr": 0.3},
    "sampled": {"train.clients_per_round": 4, "train.local_epochs": 2, "train.lr": 0.002},
    "mlp": {"model.name": "mlp"},
    "own": {"model.name": own_images, "model.cut": 13},
    "resnet": {
        "model.name": "resnet20",
        "train.rounds": 1,
        "train.lr": 2e-5,
        "data.train_size": 40,
    },
}


def assert_agree(job, tolerance=2e-5):
    plain, batched = small_training(job | OFF), small_training(job | ON)
    first = {name: tensor.clone() for name, tensor in plain.strategy.models()[""].items()}
    rows = zip(finish(plain), finish(batched), strict=True)
    assert max(map(len, batched.engine.job.batching.teams)) > 1
    for one, other in rows:
        assert other["train_loss"] == pytest.approx(one["train_loss"], rel=1e-3)
        for column in ("uplink_bytes", "downlink_bytes"):
            assert other[column] == one[column]
    expected, found = plain.strategy.models()[""], batched.strategy.models()[""]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=1e-3)
    trained = [name for name in first if name.endswith("weight")]
    assert max((expected[name] - first[name]).abs().max() for name in trained) > 5 * tolerance


@pytest.mark.parametrize("method", [*SPLIT, "fedavg"])
def test_batched_clients_train_as_single_ones_do(method):
    assert_agree(UNEVEN | {"method.name": method})


@pytest.mark.parametrize("method", ["heterosfl", "fedavg"])
@pytest.mark.parametrize("option", OPTIONS)
def test_with_other_settings_and_models(method, option):
    tolerance = 2e-6 if option == "resnet" else 2e-5
    assert_agree(UNEVEN | {"method.name": method} | OPTIONS[option], tolerance)


@pytest.mark.parametrize(
    "job",
    [
        {"method.name": "heterosfl", "method.activation_bits": 12},
        {"method.name": "fedpaq", "method.bits": 12, "method.error_feedback": True},
        {"method.name": "fedavg", "downlink.codec": "float16"},
    ],
    ids=["split", "uplink", "downlink"],
)
def test_with_coded_messages(job):
    assert_agree(UNEVEN | job, tolerance=3e-4)


@pytest.mark.parametrize("method", ["heterosfl", "thrift"])
def test_a_batched_run_resumes_exactly(method):
    job = UNEVEN | ON | {"method.name": method}
    whole, stopped = small_run(job), small_run(job | {"train.rounds": 1})
    assert len(stopped.metrics) == 1
    fl_lightning.resume(stopped.folder, {"train.rounds": 3})
    assert outcome(stopped.folder) == outcome(whole.folder)


@pytest.mark.parametrize(("first", "then"), [(ON, OFF), (OFF, ON)], ids=["to off", "to on"])
@pytest.mark.parametrize("option", ["sampled", "adamw"])
def test_a_checkpoint_opens_in_the_other_mode(first, then, option, caplog):
    job = UNEVEN | OPTIONS[option] | {"method.name": "heterosfl"}
    whole, stopped = small_run(job | first), small_run(job | first | {"train.rounds": 1})
    resumed = fl_lightning.resume(stopped.folder, then | {"train.rounds": 3})
    assert resumed.metrics[-1]["loss"] == pytest.approx(whole.metrics[-1]["loss"], rel=1e-4)
    assert "no longer be exact: the batching of clients was" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("method", ["heterosfl", "fedavg"])
def test_the_workers_do_not_change_a_batched_result(method):
    job = UNEVEN | ON | {"method.name": method}
    on_ray = small_run(job | {"engine.name": "ray", "engine.workers": 2})
    assert outcome(on_ray.folder) == outcome(small_run(job).folder)


class Mixer(nn.Module):
    def forward(self, x):
        return x - x.mean(1, keepdim=True)


def around(layer):
    return lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(64, 8), layer, nn.Linear(8, 8), nn.Linear(8, 10)
    )


def hooked():
    layer = nn.ReLU()
    layer.register_forward_hook(lambda _, __, output: output.flip(1))
    return layer


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        ({"model.name": around(nn.Dropout())}, "layer 2 (Dropout) has no batched form"),
        ({"model.name": around(Mixer())}, "layer 2 (Mixer) has no batched form"),
        ({"model.name": around(hooked())}, "layer 2 (ReLU) has hooks"),
        ({"model.name": around(nn.MaxPool1d(3, 1, 1))}, "MaxPool1d of it gets inputs without"),
        ({"method.name": "fedbif"}, "this method's clients have no batched form"),
        ({"method.name": "fedavg", "train.proximal": 0.1}, "train.proximal"),
    ],
)
def test_what_cannot_be_batched_takes_the_plain_path_and_says_why(job, reason, caplog):
    job = {"method.name": "sfl", "train.rounds": 1} | job
    with caplog.at_level(logging.WARNING):
        result = small_run(job | ON)
    assert caplog.text.count("the clients train one at a time") == 1
    assert reason in caplog.text
    assert outcome(result.folder) == outcome(small_run(job | OFF).folder)


def test_auto_leaves_the_cpu_alone():
    assert small_training(UNEVEN | {"method.name": "sfl"}).engine.job.batching.teams == ()


def test_teams_bound_the_examples_of_a_step():
    job = ON | {"method.name": "fedavg", "data.clients": 20, "train.batch_size": 128}
    assert [*map(len, small_training(job).engine.job.batching.teams)] == [8, 8, 4]


def test_a_batched_client_that_diverges_says_so():
    with pytest.raises(RunError, match=r"NaN .* try a smaller train"):
        small_run(ON | {"method.name": "sfl", "train.lr": 1e30, "train.batch_size": 4})


def test_the_setting_takes_a_switch_or_auto():
    spellings = [small_config({"engine.batch_clients": s}) for s in ("True", "off", "Auto")]
    assert [config.engine.batch_clients for config in spellings] == [True, False, "auto"]
    with pytest.raises(InputError, match='must be true or false, or "auto"'):
        small_config({"engine.batch_clients": 4})
