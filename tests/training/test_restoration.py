import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fl_lightning
from fl_lightning import InputError
from fl_lightning.runs.result import Observer
from fl_lightning.sweeps.checks import Checked
from fl_lightning.sweeps.folders import State, state_of
from fl_lightning.sweeps.one_run import KeptRay, complete
from fl_lightning.sweeps.plan import Planned
from fl_lightning.sweeps.runner import _needs_work
from tests.jobs import outcome, small_config, small_run
from tests.runs.stored import AGES, JOBS, change, contents, cut, original, stored_run, zeroed


def replacing(old, new):
    return lambda data: data.replace(old, new)


DAMAGE = [
    *(
        (name, edit)
        for name in ("model.safetensors", "summary.json", "metrics.csv")
        for edit in (None, cut, zeroed)
    ),
    ("metrics.csv", replacing(b"\n2,0", b"\n2,1")),
    ("summary.json", replacing(b'"saving": ', b'"saving": 1')),
    ("summary.json", replacing(b'"accuracy": ', b'"accuracy": 1')),
    ("summary.json", replacing(b'"lr": 0.1', b'"lr": 0.2')),
    ("summary.json", replacing(b'"rounds": 4', b'"rounds": 3')),
    ("summary.json", lambda _: b"{}"),
]


@pytest.mark.parametrize("age", AGES[:2])
@pytest.mark.parametrize(("name", "edit"), DAMAGE)
def test_a_damaged_file_is_restored_and_kept_beside_it(age, name, edit, caplog):
    change(stored_run(age) / name, edit)
    damaged, expected = contents(), contents(original().folder)
    result = fl_lightning.resume("a")
    after, timing = contents(), {"checkpoint_seconds": None}
    assert result.summary | timing == original().summary | timing
    assert all(after[file] == expected[file] for file in ("metrics.csv", "model.safetensors"))
    kept = {file: data for file, data in after.items() if file.endswith(".damaged")}
    assert kept == ({f"{name}.damaged": damaged[name]} if edit else {})
    assert f"a/{name} was" in caplog.text
    fl_lightning.resume("a")
    assert contents() == after


@pytest.mark.parametrize("age", AGES[:2])
def test_swapped_models_of_a_split_run_are_restored_and_their_measures_dropped(age):
    folder = stored_run(age, "split")
    shutil.copy(folder / "model.safetensors", folder / "model_width_1.safetensors")
    (folder / "measures.json").write_text("{}")
    (folder / "model_width_1.safetensors.damaged").write_text("from an earlier time")
    fl_lightning.resume("a")
    after, expected = contents(), contents(original("split").folder)
    assert after["model_width_1.safetensors"] == expected["model_width_1.safetensors"]
    assert after["model_width_1.safetensors.damaged"] == b"from an earlier time"
    assert after["model_width_1.safetensors.2.damaged"] == expected["model.safetensors"]
    assert "measures.json" not in after


def test_without_the_last_checkpoint_the_rounds_since_an_earlier_one_are_trained_again():
    folder = stored_run()
    change(folder / "model.safetensors", zeroed)
    change(folder / "checkpoint/round-0000004.zip", cut)
    fl_lightning.resume("a")
    assert outcome("a") == outcome(original().folder)


@pytest.mark.parametrize("name", ["model.safetensors", "summary.json", "metrics.csv"])
@pytest.mark.parametrize("edit", [None, cut])
def test_with_nothing_to_restore_from_nothing_is_lost(name, edit):
    change(stored_run(AGES[2]) / name, edit)
    before = contents()
    with pytest.raises(InputError, match=f"cannot restore a/{name}: .* no checkpoint"):
        fl_lightning.resume("a")
    assert contents() == before


def test_a_summary_of_a_newer_format_is_refused_and_not_replaced():
    change(stored_run() / "summary.json", replacing(b'"format": 1', b'"format": 2'))
    before = contents()
    with pytest.raises(InputError, match="has format 2"):
        fl_lightning.resume("a")
    assert contents() == before


def test_an_intact_run_needs_no_data_and_a_damaged_one_loses_nothing_without_it():
    x, y = np.random.default_rng(0).integers(256, size=(100, 8, 8), dtype="u1"), np.arange(100) % 2
    np.savez("set.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    result = small_run({"data.name": "npz", "data.root": "set.npz", "train.rounds": 1}, out="a")
    Path("set.npz").unlink()
    assert fl_lightning.resume("a") == result
    Path("a/record.json").unlink()
    assert fl_lightning.resume("a") == result
    change(Path("a/model.safetensors"), zeroed)
    before = contents()
    with pytest.raises(InputError, match=r"set\.npz"):
        fl_lightning.resume("a")
    assert contents() == before


def test_a_record_that_release_0_2_left_behind_when_extending_is_ignored():
    stale = (stored_run() / "record.json").read_bytes()
    extended = fl_lightning.resume("a", {"train.rounds": 5})
    Path("a/record.json").write_bytes(stale)
    before = contents()
    assert fl_lightning.resume("a") == extended
    assert contents() | {"record.json": stale} == before


@pytest.mark.parametrize("age", AGES[:2])
@pytest.mark.parametrize("name", ["model.safetensors", "summary.json", "metrics.csv"])
def test_a_sweep_restores_a_run_instead_of_skipping_or_repeating_it(age, name):
    folder, config = stored_run(age), small_config(JOBS["whole"])
    run = Planned(name="a", labels={}, config=config, code={})
    checked = Checked(run, original().summary["data_fingerprint"], 0)
    (folder / "measures.json").write_text('{"format": 1, "rounds": 4, "measures": {"loss": 9}}')
    assert not _needs_work(folder, checked)
    change(folder / name, zeroed)
    assert _needs_work(folder, checked)
    complete(folder, config, {}, Observer(), KeptRay())
    assert state_of(folder, run) == State.FINISHED
    assert contents()["metrics.csv"] == contents(original().folder)["metrics.csv"]
    measures = json.loads(contents()["measures.json"])["measures"]
    assert measures["loss"] == original().metrics[-1]["loss"]
