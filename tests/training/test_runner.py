import json

import pytest
import safetensors.torch

import fl_lightning
from fl_lightning import InputError, RunError
from fl_lightning.models.build import build_model
from fl_lightning.runs.folder import RunFolder
from fl_lightning.settings.methods import METHODS
from fl_lightning.tasks.spec import TaskSpec
from tests.jobs import outcome, read_metrics, small_config, small_run

COLUMNS = (
    "round accuracy loss train_loss uplink_bytes downlink_bytes simulated_seconds wall_seconds"
)


def test_the_folder_holds_the_run_and_its_config_repeats_it(tmp_path):
    result = small_run({"method.name": "fedavg"}, out="a")
    rows, summary = read_metrics("a"), json.loads((tmp_path / "a/summary.json").read_text())
    assert list(rows[0]) == COLUMNS.split()
    assert [row["round"] for row in rows] == ["1", "2", "3"]
    assert (summary["format"], summary["status"], summary["saving"]) == (1, "finished", 1.0)
    assert summary["accuracy"] == float(rows[-1]["accuracy"]) == result.accuracy
    assert summary["uplink_bytes"] == sum(int(row["uplink_bytes"]) for row in rows)
    # 678 parameters, 24 running statistics and 2 counters
    assert summary["downlink_bits_per_parameter"] == pytest.approx(32 * 704 / 678)

    model = build_model(small_config(), TaskSpec(**summary["task"]))
    model.load_state_dict(safetensors.torch.load_file("a/model.safetensors"), strict=True)
    fl_lightning.run("a/config.toml", out="b")
    assert outcome("a") == outcome("b")


def test_untested_rounds_have_empty_cells_and_the_last_is_tested():
    small_run({"train.evaluate_every": 2, "train.rounds": 5}, out="a")
    assert [row["round"] for row in read_metrics("a") if row["accuracy"]] == ["2", "4", "5"]


def test_simulated_time_is_the_slowest_clients():
    network = {"network.shares": [0.34, 0.66], "network.mbps": [2, 50], "network.latency_ms": 30}
    result = small_run({"method.name": "fedavg", **network})
    one_round = 2 * 0.030 + (2 * 704 * 4 + 8) * 8 / 2e6
    seconds = [row["simulated_seconds"] for row in result.metrics]
    assert seconds == pytest.approx([one_round, 2 * one_round, 3 * one_round])


@pytest.mark.parametrize("method", METHODS)
def test_a_run_in_which_no_client_replies_saves_nothing(method, caplog):
    job = {"method.name": method, "model.widths": [16, 8], "network.dropout": 1, "train.rounds": 2}
    small_run(job, out="a")
    summary = RunFolder.existing("a").read_summary()
    assert summary["saving"] is None
    assert summary.get("measured_reduction") is None
    assert "no client ever replied" in caplog.text


def test_a_run_is_never_overwritten():
    late = RunFolder.vacant("a", "digits", small_config())
    small_run(out="a")
    before = outcome("a")
    with pytest.raises(InputError, match=r"^a already holds a run"):
        small_run({"seed": 1}, out="a")
    with pytest.raises(InputError, match=r"^a already holds a run"):
        late.created(small_config()).__enter__()
    assert outcome("a") == before


def test_two_runs_in_one_second_get_their_own_folders(monkeypatch):
    monkeypatch.setattr("time.strftime", lambda _: "now")
    names = [small_run({"train.rounds": 1}).folder.name for _ in range(2)]
    assert names == ["digits-fedbif-now", "digits-fedbif-now-2"]


def test_a_failed_run_says_so(tmp_path):
    with pytest.raises(RunError, match=r"round 1: client 0 failed: .*NaN or infinity"):
        small_run({"method.name": "fedavg", "train.lr": 1e30}, out="a")
    assert json.loads((tmp_path / "a/summary.json").read_text())["status"] == "failed"
