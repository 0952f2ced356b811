"""`model.local`: tensors that stay with each client."""

import pytest
import torch
from lightning import LightningModule
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import TensorDataset

import fl_lightning
from fl_lightning.errors import InputError
from fl_lightning.models.personal import model_of, shared_and_local
from fl_lightning.runs.folder import RunFolder
from fl_lightning.settings.methods import METHODS
from fl_lightning.settings.model import ModelSettings
from fl_lightning.training.evaluation import evaluate
from fl_lightning.training.export import export_model
from tests.jobs import finish, outcome, record_payloads, small_config, small_run, small_training

NORMS = {"model.local": "batchnorm"}
WHOLE_MODEL = [name for name, row in METHODS.items() if not row.settings.splits_model]


def line():
    model = nn.Linear(1, 1)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    return model


def points(*pairs):
    return TensorDataset(*torch.tensor(pairs).T[:, :, None])


def run_line(test, model=line, **more):
    """Client 0 has the point (1, 2), and client 1 has (1, −4). Each takes one step a round."""
    job = {"method.name": "fedavg", "task.name": "regression", "data.clients": 2}
    job |= {"train.rounds": 2, "train.lr": 0.1, "engine.name": "local", "model.local": "bias"}
    train = [points((1.0, 2.0), (1.0, 2.0)), points((1.0, -4.0), (1.0, -4.0))]
    return fl_lightning.run("digits", job | more, model=model, data=(train, test))


def saved(result, file="model.safetensors"):
    return {name: tensor.item() for name, tensor in load_file(result.folder / file).items()}


def test_two_rounds_agree_with_a_hand_calculation():
    # Round 1 moves w and b by 0.4 and by −0.8, so w = −0.2. In round 2 the errors are −1.8 and 3.
    result = run_line(points((0.0, 0.0), (0.0, 1.0)))
    expected = {"weight": -0.32, "client_0/bias": 0.76, "client_1/bias": -1.4}
    assert saved(result) == pytest.approx(expected)
    losses = [(0.76**2 + 0.24**2) / 2, (1.4**2 + 2.4**2) / 2]
    assert result.metrics[-1]["loss"] == pytest.approx(sum(losses) / 2)
    assert (result.downlink_bytes, result.summary["saving"]) == (2 * 2 * 4, 1)


def test_a_client_with_test_rows_of_its_own_is_scored_on_those():
    tests = [points((0.0, 1.0)), points((0.0, -1.0), (0.0, -2.0))]
    row = run_line(tests, **{"task.score": "loss"}).metrics[-1]
    assert [row["loss_client_0"], row["loss_client_1"]] == pytest.approx([0.24**2, 0.52 / 2])
    assert row["loss"] == pytest.approx((0.24**2 + 0.52) / 3)


def test_each_client_is_validated_on_rows_held_out_of_its_own():
    result = run_line(points((0.0, 0.0), (0.0, 1.0)), **{"data.validation": 0.25})
    # If client 0 gives up a row, w = −0.64 and its b = 0.8. If client 1 does, w = 0 and b = −1.44.
    assert round(result.metrics[-1]["validation_loss"] ** 0.5, 4) in (1.84, 2.56)


class LoggingLine(LightningModule):
    def __init__(self):
        super().__init__()
        self.line = line()

    def forward(self, x):
        return self.line(x)

    def training_step(self, batch):
        return nn.functional.mse_loss(self(batch[0]).flatten(), batch[1].flatten())

    def test_step(self, batch):
        self.log("offset", self.line.bias.sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_a_lightning_module_tests_itself_with_each_clients_own():
    tests = [points((0.0, 1.0)), points((0.0, -1.0), (0.0, -2.0))]
    row = run_line(tests, LoggingLine, **{"model.local": "*.bias"}).metrics[-1]
    assert row["offset"] == pytest.approx((0.76 - 2 * 1.4) / 3)


def test_local_tensors_start_from_the_first_weights(tmp_path):
    save_file({"weight": torch.zeros(1, 1), "bias": torch.ones(1)}, first := tmp_path / "first")
    job = {"model.weights": str(first), "train.rounds": 1}
    result = run_line(points((0.0, 0.0), (0.0, 1.0)), **job)
    assert saved(result) == pytest.approx(
        {"weight": -0.4, "client_0/bias": 1.2, "client_1/bias": 0}, abs=1e-6
    )
    longer = run_line(points((0.0, 0.0), (0.0, 1.0)), **job | {"train.rounds": 2})
    assert longer.summary["bytes_by_kind"]["downlink"] == {"first": 2 * 4, "plain": 2 * 2 * 4}


@pytest.mark.parametrize("method", WHOLE_MODEL)
def test_no_method_sends_them(method):
    def sent(local):
        job = {"method.name": method, "model.local": local, "train.rounds": 2}
        training = small_training(job)
        seen = record_payloads(training.engine)
        return training.models()[""], finish(training), training.models()[""], seen

    first, _, last, seen = sent(["batchnorm", "block1.conv"])
    local = [name.removeprefix("client_0/") for name in last if name.startswith("client_0/")]
    parts = {name for _, _, payload in seen for name in payload}
    assert "block1.conv.weight" in local
    assert not [part for part in parts for name in local if part.endswith(f"/{name}")]
    assert not [part for part in parts if part.startswith("statistics")]
    for name in (name for name in local if name.endswith(("weight", "mean"))):
        own, others = last[f"client_0/{name}"], last[f"client_1/{name}"]
        assert not torch.equal(own, others)
        assert not torch.equal(own, first[f"client_0/{name}"])


def test_a_run_resumes_restores_evaluates_and_exports_each_clients_model(tmp_path):
    job = NORMS | {"method.name": "thrift", "train.clients_per_round": 2, "data.validation": 0.2}
    whole = small_run(job, tmp_path / "whole")
    small_run(job | {"train.rounds": 1}, out := tmp_path / "resumed")
    fl_lightning.resume(out, {"train.rounds": 3})
    assert outcome(out) == outcome(whole.folder)
    best = (out / "best.safetensors").read_bytes()
    assert best == (whole.folder / "best.safetensors").read_bytes()
    (out / "model.safetensors").unlink()
    fl_lightning.resume(out)
    assert outcome(out) == outcome(whole.folder)
    folder = RunFolder.existing(out)
    assert evaluate(folder, small_config(job), 1)["accuracy"] == whole.accuracy

    with pytest.raises(InputError, match="give --client, from 0 to 2"):
        export_model(folder, tmp_path / "none", {})
    export_model(folder, tmp_path / "one", {}, client=1)
    exported = load_file(tmp_path / "one/model.safetensors")
    torch.testing.assert_close(exported, model_of(1, load_file(out / "model.safetensors")))
    with pytest.raises(InputError, match="a model for each client"):
        small_run({"model.weights": str(out)})


def tied():
    model = nn.ModuleDict(
        {"embed": nn.Embedding(2, 2), "body": nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))}
    )
    model["head"] = nn.Linear(2, 2)
    model["head"].weight = model["embed"].weight
    return model


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        ("body.0", "body.0.weight body.0.bias"),
        ("*.bias", "body.0.bias body.1.bias head.bias"),
        ("head", "embed.weight head.bias"),
        ("head.bias, *.running_*", "body.1.running_mean body.1.running_var head.bias"),
    ],
)
def test_patterns(patterns, names):
    assert list(shared_and_local(tied(), ModelSettings(local=patterns))[1]) == names.split()


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"model.local": ["batchnorm", "head"]}, "'head' matches no tensor"),
        ({"model.local": "*"}, "every parameter"),
        (NORMS | {"method.name": "sfl"}, "model.local.*not sfl"),
    ],
)
def test_what_makes_no_sense_is_refused(job, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        small_run(job, tmp_path / "run")
    assert not (tmp_path / "run").exists()
