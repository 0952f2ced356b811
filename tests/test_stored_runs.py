"""Run folders of each released format must open in every later release. Never regenerate them."""

import shutil
import zipfile
from pathlib import Path

import pytest
import torch

import fl_lightning
from fl_lightning.codecs.trees import load_tree
from fl_lightning.link.coder import Coder
from fl_lightning.runs.folder import RunFolder, deciding_settings
from fl_lightning.settings.reader import read_config
from fl_lightning.sweeps.file import read_sweep
from fl_lightning.sweeps.plan import plan
from fl_lightning.training.evaluation import evaluate
from fl_lightning.training.reopening import reopen_config
from tests.jobs import REPOSITORY, read_metrics
from tests.runs.stored import change, contents, zeroed

STORED = REPOSITORY / "tests/stored"
RUNS = sorted(str(path.parent.relative_to(STORED)) for path in STORED.glob("*/*/config.toml"))
FINISHED = [name for name in RUNS if name != "format-2/stopped"]


def copy(name):
    """Copy a stored run to `run`, and return the overrides that lead it to its data."""
    shutil.copytree(STORED / name, "run")
    return {"data.root": str(STORED / "table.csv")} if name.endswith("table") else {}


@pytest.mark.parametrize("name", FINISHED)
def test_a_stored_run_can_be_evaluated_and_extended(name):
    data, folder = copy(name), RunFolder.existing("run")
    before = folder.result().metrics
    measures = evaluate(folder, reopen_config(folder, data, may_extend=False))
    assert measures["loss"] == pytest.approx(before[-1]["loss"], rel=1e-4)

    after = fl_lightning.resume("run", data | {"train.rounds": len(before) + 1}).metrics
    assert [{key: row[key] for key in before[0]} for row in after[:-1]] == before
    assert after[-1]["train_loss"] < before[0]["train_loss"]


@pytest.mark.parametrize("name", FINISHED)
def test_a_stored_run_is_left_alone_if_intact_and_restored_if_not(name):
    data, stored = copy(name), contents(STORED / name)
    intact = fl_lightning.resume("run", data)
    assert contents("run").items() >= stored.items()

    for file in ("model.safetensors", "metrics.csv", "summary.json"):
        change(intact.folder / file, zeroed)
    restored = fl_lightning.resume("run", data)
    assert restored.metrics == intact.metrics
    assert restored.summary["saving"] == intact.summary["saving"]
    assert contents("run")["model.safetensors"] == stored["model.safetensors"]


def test_a_run_that_was_stopped_midway_goes_on_from_its_checkpoint():
    copy("format-2/stopped")
    first = read_metrics("run")[0]
    rows = fl_lightning.resume("run").metrics
    assert [row["round"] for row in rows] == [1, 2, 3, 4]
    assert rows[0]["wall_seconds"] == float(first["wall_seconds"])
    assert rows[-1]["train_loss"] < rows[0]["train_loss"]


def test_a_stored_sweep_is_finished_and_gives_the_table_that_it_gave(cli, monkeypatch):
    monkeypatch.setattr("fl_lightning.reports.writing.plots", lambda _: [])
    copy("format-2/sweep")
    states = cli("sweep", STORED / "sweep.toml", "--out", "run", "--dry-run")[1]
    assert states.count("finished") >= 4
    table = cli("report", "run")[1]
    assert all(cell in table for cell in ("18.3 ± 2.4", "15.8 ± 5.9", "-2.5 ± 3.5", "28.7×"))


def test_a_stored_sweep_keeps_the_defaults_that_it_began_with():
    copy("format-2/sweep")
    cases = """
        base = "digits"
        [cases.method]
        old = { method.name = "topk", train.optimizer = "adamw" }
        told = { method = { name = "topk", dense_up_to = 7 } }
        signs = { method.name = "fedavg", downlink.codec = "signsgd" }
        narrow = { method.name = "hetbl" }
    """
    Path("more.toml").write_text(cases)
    runs = plan(read_sweep("more.toml"), {}, Path("run"))
    old, told, signs, narrow = (run.config for run in runs)
    assert narrow.method.encoder_norm is False
    assert (old.method.error_feedback, old.method.dense_up_to) == (False, 0)
    assert old.train.keep_optimizer is False
    assert (told.method.dense_up_to, signs.downlink.step) == (7, 0.005)
    assert plan(read_sweep("more.toml"), {}, Path("new"))[0].config.method.error_feedback


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_config_starts_a_run_with_the_settings_that_it_had(name):
    data = copy(name)
    again = read_config("run/config.toml", data, is_new=True)
    had = reopen_config(RunFolder.existing("run"), data, may_extend=False)
    assert deciding_settings(again.to_dict()) == deciding_settings(had.to_dict())


@pytest.mark.parametrize("name", ["format-1/thrift", "format-2/thrift-sampled"])
def test_a_stored_thrift_runs_clients_are_sent_the_model_again_and_go_on_learning(name):
    copy(name)
    before = RunFolder.existing("run").result().metrics
    after = fl_lightning.resume("run", {"train.rounds": len(before) + 6}).metrics
    assert after[len(before)]["downlink_rate"] > 6
    assert after[-1]["loss"] < before[-1]["loss"]


def test_the_errors_that_a_stored_runs_clients_feed_back_are_kept(monkeypatch):
    copy("format-2/fedpaq-feedback")
    with zipfile.ZipFile(max(Path("run/checkpoint").iterdir())) as archive:
        stored = load_tree(archive.read("clients/0/uplink"))[1]["error"]
    drafts, prepare = [], Coder._prepare
    monkeypatch.setattr(Coder, "_prepare", lambda c, n, d: drafts.append(d) or prepare(c, n, d))
    fl_lightning.resume("run", {"train.rounds": len(read_metrics("run")) + 1})
    torch.testing.assert_close(drafts[0].error, stored, rtol=0, atol=0)


def test_a_run_from_before_a_setting_existed_cannot_go_on_with_another_value_of_it():
    shutil.copytree(REPOSITORY / "tests/stored/format-1/fedbif", "run")
    with pytest.raises(fl_lightning.InputError, match='the run has "float32"'):
        fl_lightning.resume("run", {"train.rounds": 3, "train.precision": "bf16"})
