"""Choosing a model on validation data, and starting a run from one."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import fl_lightning
from fl_lightning import InputError
from fl_lightning.models.tensors import copy_of
from fl_lightning.settings.methods import METHODS
from fl_lightning.sweeps.file import read_sweep
from fl_lightning.sweeps.folders import State, state_of
from fl_lightning.sweeps.plan import plan
from tests.jobs import SMALL, outcome, small_run
from tests.runs.stored import change, contents, original, stored_run, zeroed
from tests.tasks import jobs as tasks

# Three validation examples, so that the best round comes early and stays.
JOB = {"method.name": "fedavg", "data.validation": 0.03, "train.rounds": 8}


def best_of(folder):
    return Path(folder, "best.safetensors").read_bytes()


def test_the_best_model_is_that_of_a_run_that_ends_at_the_best_round(cli):
    result = small_run(JOB, out="a")
    chosen = max(result.metrics, key=lambda row: row["validation_accuracy"])
    assert result.summary["best_round"] == chosen["round"] < 8
    assert result.summary["best_accuracy"] == chosen["accuracy"]
    assert chosen["accuracy"] < max(row["accuracy"] for row in result.metrics)
    small_run(JOB | {"train.rounds": chosen["round"]}, out="short")
    assert best_of("a") == Path("short/model.safetensors").read_bytes()
    assert f"in round {chosen['round']}, chosen on the validation set" in cli("resume", "a")[1]

    change(Path("a/best.safetensors"), zeroed)
    assert "best.safetensors is damaged" in cli("export", "a", "--best", "--out", "out")[2]
    fl_lightning.resume("a")
    assert best_of("a") == best_of("short")
    assert cli("export", "a", "--best", "--out", "out")[0] == 0
    torch.testing.assert_close(
        load_file("out/model.safetensors"), load_file("short/model.safetensors")
    )


def test_an_extended_run_keeps_the_best_model_of_one_that_never_stopped():
    # The loss falls, so each test is the best yet. The longer run has none in round 3.
    job = JOB | {"task.score": "loss", "data.validation": 0.3, "train.evaluate_every": 2}
    assert small_run(job | {"train.rounds": 3}, out="a").summary["best_round"] == 3
    assert fl_lightning.resume("a", {"train.rounds": 4}).summary["best_round"] == 4
    small_run(job | {"train.rounds": 4}, out="b")
    assert (best_of("a"), outcome("a")) == (best_of("b"), outcome("b"))


def test_without_validation_data_there_is_no_best(cli):
    summary = original().summary
    assert (summary["best_accuracy"], summary["best_round"]) == (None, None)
    assert "best" not in cli("resume", stored_run())[1]
    assert "kept no best model" in cli("export", "a", "--best", "--out", "out")[2]
    with pytest.raises(InputError, match=r"train\.patience = 2: .* data\.validation"):
        small_run({"train.patience": 2}, out="b")
    assert not Path("b").exists()


def test_patience_finishes_a_run_and_more_of_it_lets_the_run_go_on(cli):
    # Nothing is learnt, so the first test stays the best.
    job = JOB | {"network.dropout": 1, "train.evaluate_every": 2, "train.patience": 2}
    result = small_run(job | {"train.rounds": 20}, out="a")
    assert (result.summary["status"], result.summary["best_round"]) == ("finished", 2)
    assert len(result.metrics) == 6
    before = contents()
    assert "6, ended by train.patience" in cli("resume", "a")[1]
    assert contents() == before
    assert cli("evaluate", "a")[0] == 0

    for name in ("record.json", "summary.json", "best.safetensors"):
        Path("a", name).unlink()
    assert fl_lightning.resume("a").metrics == result.metrics
    assert best_of("a") == before["best.safetensors"]
    with pytest.raises(InputError, match="can only be raised"):
        fl_lightning.resume("a", {"train.patience": 1})
    assert len(fl_lightning.resume("a", {"train.patience": 3}).metrics) == 8


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    job = {"method.name": "fedavg", "train.rounds": 3, "train.local_epochs": 15}
    return small_run(job | {"train.batch_size": 8}, out=tmp_path_factory.mktemp("first") / "run")


# A bottleneck has tensors that no whole model has.
@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"idbl", "hetbl", "heterosfl"}))
def test_every_methods_clients_start_from_the_given_weights(method, trained):
    job = {"method.name": method, "train.rounds": 1, "train.lr": 1e-6, "seed": 0}
    loaded = small_run(job | {"model.weights": trained.folder})
    assert loaded.metrics[0]["train_loss"] < 0.6 * 2.3  # chance is ln(10)
    assert loaded.accuracy > trained.accuracy - 0.25 > 0.3


def test_a_run_needs_its_first_weights_only_until_its_first_checkpoint(trained, cli, caplog):
    job = {"method.name": "thrift", "model.weights": "first.safetensors"}
    shutil.copy(trained.folder / "model.safetensors", "first.safetensors")
    small_run(job | {"train.rounds": 2}, out="whole")
    for name in "ab":
        small_run(job | {"train.rounds": 1}, out=name)
    change(Path("b/checkpoint/round-0000001.zip"), zeroed)
    for name in ("record.json", "summary.json", "model.safetensors"):
        Path("b", name).unlink()
    fl_lightning.resume("b", {"train.rounds": 2})
    Path("first.safetensors").unlink()
    fl_lightning.resume("a", {"train.rounds": 2})
    assert outcome("a") == outcome("b") == outcome("whole")
    assert "no longer be exact" not in caplog.text
    assert cli("evaluate", "a")[0] == 0


@pytest.mark.parametrize("lora", [0, 2])
def test_a_hugging_face_run_goes_on_from_an_earlier_ones_weights(lora, tmp_path):
    job = tasks.text_job(tmp_path, "gpt2", lora) | {"train.rounds": 1}
    first = tasks.run(job)
    second = tasks.run(job | {"model.weights": first.folder, "train.lr": 1e-12})
    assert second.metrics[0]["loss"] == pytest.approx(first.metrics[0]["loss"], rel=1e-5)
    assert second.summary["saving"] == 1


@pytest.mark.parametrize("target", ["label", "price"])
def test_weights_from_a_run_keep_their_columns_classes_and_scales(target):
    table = tasks.sentences(60).drop(columns="text")
    job = {"model.name": "mlp", "data.target": target, "train.rounds": 1}
    test = table[table.label != "cat"]
    first = tasks.run(job, data=(table, test))
    # Other shares of the categories, another mean, a class fewer, and the columns reversed.
    data = test.sort_values("site")[8:].iloc[:, ::-1], test
    job |= {"model.weights": first.folder, "train.lr": 1e-12}
    second = tasks.run(job, data=data)
    rows = fl_lightning.resume(second.folder, {"train.rounds": 2}, data=data).metrics
    assert [row["loss"] for row in rows] == pytest.approx([first.metrics[0]["loss"]] * 2, rel=1e-5)
    with pytest.raises(InputError, match=r"other columns.*only one has place"):
        tasks.run(job, data=table.rename(columns={"site": "place"}))


def test_weights_that_were_trained_on_the_held_out_fifth_are_refused():
    table = tasks.sentences(60).drop(columns="text")
    job = {"model.name": "mlp", "data.target": "label", "train.rounds": 1, "seed": 4}
    first = tasks.run(job, data=table)
    job |= {"model.weights": first.folder, "train.lr": 1e-12}
    same = tasks.run(job, data=table)
    assert same.metrics[0]["loss"] == pytest.approx(first.metrics[0]["loss"], rel=1e-5)
    with pytest.raises(InputError, match=r"trained on this job's test examples; give seed=4"):
        tasks.run(job | {"seed": 5}, data=table)
    assert tasks.run(job | {"seed": 5}, data=(table, table[:9])).summary["status"] == "finished"


def test_weights_from_a_run_keep_the_scale_of_their_pixels(trained):
    job = {"method.name": "fedavg", "train.rounds": 1, "train.lr": 1e-12, "data.train_size": 20}
    task = small_run(job | {"model.weights": trained.folder}).summary["task"]
    assert task == trained.summary["task"] != small_run(job).summary["task"]


def test_export_says_how_to_load_a_model_that_was_given_as_an_object(cli):
    folder = small_run(JOB | {"model.name": partly_frozen, "train.rounds": 1}).folder
    assert "best.safetensors into it" in str(cli("export", str(folder), "--best", "--out", "x"))


def test_a_sweep_notices_other_weights_under_the_same_name(trained):
    shutil.copy(trained.folder / "model.safetensors", "first.safetensors")
    Path("mine.toml").write_text('base = "digits"\n[grid]\nseed = [0]')
    job = {"model.weights": "first.safetensors", "train.rounds": 1}
    folder = small_run(job).folder
    assert state_of(folder, *plan(read_sweep("mine.toml"), SMALL | job)) == State.FINISHED
    shutil.copy(folder / "model.safetensors", "first.safetensors")
    assert state_of(folder, *plan(read_sweep("mine.toml"), SMALL | job)) == State.CHANGED


def partly_frozen():
    layers = nn.Linear(64, 4).requires_grad_(False), nn.Linear(4, 10)
    nn.init.ones_(layers[0].weight), nn.init.zeros_(layers[0].bias)
    return nn.Sequential(nn.Flatten(), *layers)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"2.bias": None}, "it lacks 2.bias"),
        ({"2.bias": torch.zeros(3)}, r"2.bias has shape \(3,\), but the model's has \(10,\)"),
        ({"2.bias": torch.full([10], torch.nan)}, "2.bias holds NaN"),
        ({"3.bias": torch.zeros(3)}, "the model has no tensor 3.bias"),
        ({"1.bias": torch.ones(4)}, "1.bias is frozen, and differs"),
    ],
)
def test_weights_that_do_not_fit_are_refused_before_anything_is_written(changes, cause):
    state = copy_of(partly_frozen().state_dict()) | changes
    save_file({name: value for name, value in state.items() if value is not None}, "w.safetensors")
    with pytest.raises(InputError, match=f"^model.weights = .*: {cause}"):
        small_run({"model.name": partly_frozen, "model.weights": "w.safetensors"}, out="a")
    assert not Path("a").exists()


def test_what_holds_no_sound_weights_is_refused():
    change(stored_run() / "model.safetensors", zeroed)
    torch.save({}, "model.pt")
    for path, cause in {
        "nowhere": "no such file",
        ".": "not a run folder",
        "model.pt": "not a readable safetensors file",
        "a": "is damaged",
        "a/model.safetensors": "is damaged",
    }.items():
        with pytest.raises(InputError, match=cause):
            small_run({"model.weights": path})
