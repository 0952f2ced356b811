"""Run folders of each released format must open in every later release. Never regenerate them."""

import shutil
import zipfile

import pytest
import torch
from fl_lightning.strategies.fedavg import FedAvg

import fl_lightning
from fl_lightning.codecs.trees import load_tree
from fl_lightning.runs.folder import RunFolder
from fl_lightning.training.evaluation import evaluate
from fl_lightning.training.reopening import reopen_config
from tests.jobs import REPOSITORY
from tests.runs.stored import change, contents, zeroed

STORED = sorted(REPOSITORY.glob("tests/stored/format-*/*"))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_run_can_be_evaluated_and_extended(stored):
    folder = RunFolder.existing(shutil.copytree(stored, "run"))
    before = folder.result().metrics
    measures = evaluate(folder, reopen_config(folder, {}, may_extend=False))
    assert measures["loss"] == pytest.approx(before[-1]["loss"], rel=1e-4)

    after = fl_lightning.resume("run", {"train.rounds": len(before) + 1}).metrics
    assert after[:-1] == before
    assert after[-1]["train_loss"] < before[0]["train_loss"]


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_run_is_left_alone_if_intact_and_restored_if_not(stored):
    folder = RunFolder.existing(shutil.copytree(stored, "run"))
    intact = fl_lightning.resume("run")
    assert contents("run") == contents(stored)

    for name in ("model.safetensors", "metrics.csv", "summary.json"):
        change(folder.path / name, zeroed)
    restored = fl_lightning.resume("run")
    assert restored.metrics == intact.metrics
    assert restored.summary["saving"] == intact.summary["saving"]
    assert contents("run")["model.safetensors"] == contents(stored)["model.safetensors"]


def test_thrifts_stored_differences_decode_to_the_model_that_they_were_made_for():
    shutil.copytree(REPOSITORY / "tests/stored/format-1/thrift", "run")
    with zipfile.ZipFile("run/checkpoint/round-0000002.zip") as before:
        replica = load_tree(before.read("server"))["strategy"]["replicas"][1]
    fl_lightning.resume("run", {"train.rounds": 3})
    with zipfile.ZipFile("run/checkpoint/round-0000003.zip") as after:
        torch.testing.assert_close(load_tree(after.read("clients/1/model"))["weights"], replica)


@pytest.mark.parametrize(("name", "is_exact"), [("thrift", True), ("thrift-sampled", False)])
def test_a_stored_thrift_run_says_if_it_is_no_longer_exact_and_keeps_its_clients_copies(
    name, is_exact, caplog, monkeypatch
):
    run = shutil.copytree(REPOSITORY / "tests/stored/format-1" / name, "run")
    before = RunFolder.existing(run).result().metrics
    monkeypatch.setattr(FedAvg, "forget", lambda *_: pytest.fail("a client's copy was of no use"))
    after = fl_lightning.resume(run, {"train.rounds": len(before) + 6}).metrics
    assert ("Thrift now codes" in caplog.text) != is_exact
    assert after[-1]["loss"] < before[-1]["loss"]


def test_a_run_from_before_a_setting_existed_cannot_go_on_with_another_value_of_it():
    shutil.copytree(REPOSITORY / "tests/stored/format-1/fedbif", "run")
    with pytest.raises(fl_lightning.InputError, match='the run has "float32"'):
        fl_lightning.resume("run", {"train.rounds": 3, "train.precision": "bf16"})
