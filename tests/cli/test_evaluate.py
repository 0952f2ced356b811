import json
import shutil

import pytest

from tests.jobs import small_run
from tests.runs.stored import AGES, change, original, stored_run, zeroed


def test_it_reproduces_the_last_round(cli):
    last = small_run(out="a").metrics[-1]
    status, output, _ = cli("evaluate", "a", "--json")
    measures = json.loads(output)
    assert status == 0
    assert measures.pop("lipschitz") > 0
    assert measures == {key: last[key] for key in ("accuracy", "loss", "sparsity")}
    assert cli("evaluate", "a")[1].split()[:2] == ["accuracy", f"{last['accuracy']:.2%}"]


@pytest.mark.parametrize(
    ("file", "edit", "cause"),
    [
        ("config.toml", None, "a is not a run folder"),
        ("model.safetensors", None, "a/model.safetensors is damaged"),
        ("model.safetensors", lambda data: data[:-9], "a/model.safetensors is damaged"),
        (
            "summary.json",
            lambda data: data.replace(b"finished", b"failed"),
            "summary.json has changed",
        ),
        ("summary.json", lambda data: data.replace(b'"format": 1', b'"format": 9'), "format 9"),
        ("config.toml", lambda data: data.replace(b"seed = 0", b"seed = 1"), "the run has 0"),
        ("model.safetensors", lambda data: data.replace(b"block1", b"blockA"), "not the model"),
    ],
)
def test_a_folder_that_cannot_be_evaluated_says_why(cli, file, edit, cause):
    change(stored_run() / file, edit)
    status, _, errors = cli("evaluate", "a")
    assert status == 2
    assert cause in errors


@pytest.mark.parametrize("age", AGES)
@pytest.mark.parametrize("job", ["whole", "split"])
def test_a_model_that_ends_in_zeros_is_refused(cli, age, job):
    folder = stored_run(age, job)
    assert cli("evaluate", "a")[0] == 0
    (folder / "measures.json").unlink()
    change(folder / "model.safetensors", zeroed)
    status, _, errors = cli("evaluate", "a")
    assert status == 2
    assert "a/model.safetensors is damaged" in errors
    assert "`fl-lightning resume a` restores it" in errors
    assert not (folder / "measures.json").exists()


def test_a_model_of_another_width_is_refused(cli):
    shutil.copy(stored_run(job="split") / "model.safetensors", "a/model_width_1.safetensors")
    assert "a/model_width_1.safetensors is damaged" in cli("evaluate", "a")[2]


def test_a_run_from_a_gpu_is_evaluated_where_there_is_none(cli, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    change(stored_run() / "config.toml", lambda data: data.replace(b'"cpu"', b'"cuda"'))
    measures = json.loads(cli("evaluate", "a", "--json")[1])
    assert measures["accuracy"] == original().accuracy


def test_a_split_run_is_evaluated_through_each_width(cli):
    job = {"method.name": "heterosfl", "method.channels": [1, 4], "data.train_size": 600}
    last = small_run(job, out="a").metrics[-1]
    measures = json.loads(cli("evaluate", "a", "--json")[1])
    for key in ("accuracy", "accuracy_width_1", "accuracy_width_4", "loss"):
        assert measures[key] == last[key]
    assert last["accuracy"] == last["accuracy_width_4"] != last["accuracy_width_1"]
