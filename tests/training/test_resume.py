import errno
import json
import shutil
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest

import fl_lightning
from fl_lightning import InputError, RunError
from fl_lightning.runs.folder import RunFolder
from fl_lightning.settings.methods import METHODS
from fl_lightning.training import checkpoints
from fl_lightning.training.checkpoints import Checkpoints
from fl_lightning.training.loop import Training
from tests.jobs import outcome, read_metrics, small_config, small_run, small_training
from tests.processes import (
    in_a_process,
    locked_out,
    run_until_signal,
    run_until_the_disk_is_full,
    strike,
)


def job(method="fedbif", **more):
    settings = {"model.widths": [16, 8], "train.rounds": 7, "train.momentum": 0.5}
    return {"method.name": method, **settings, "network.dropout": 0.2, **more}


def status(folder="stopped"):
    return json.loads(Path(folder, "summary.json").read_text())["status"]


def saved_rounds(folder="stopped"):
    return sorted(int(path.stem[6:]) for path in Path(folder).glob("checkpoint/round-*.zip"))


def assert_resumes_exactly(overrides, after, folder="stopped"):
    """`after` is the round that it must go on from, so that starting over cannot pass."""
    run_round, trained = Training.run_round, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Training, "run_round", lambda t: trained.append(len(t.rows)) or run_round(t))
        fl_lightning.resume(folder)
    assert trained[0] == after
    expected = small_run(overrides, out="undisturbed")
    assert outcome(folder) == outcome("undisturbed")
    assert RunFolder.existing(folder).result().uplink_bytes == expected.uplink_bytes
    assert status(folder) == "finished"


@pytest.fixture
def stop():
    def interrupt(_):
        raise KeyboardInterrupt

    def stopped_in_round_6(overrides):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            strike(patch.setattr, "round", 6, interrupt)
            small_run(overrides, out="stopped")

    return stopped_in_round_6


@pytest.mark.parametrize("method", METHODS)
def test_every_method_resumes_to_the_same_result(stop, method):
    stop(job(method))
    assert (status(), saved_rounds()) == ("interrupted", [4, 5])
    assert_resumes_exactly(job(method), after=5)


@pytest.mark.parametrize("method", ["fedbif", "signsgd", "heterosfl"])
@pytest.mark.parametrize("moment", ["round", "checkpoint"])
@pytest.mark.slow
def test_after_kill_9(method, moment):
    assert in_a_process(run_until_signal, job(method), moment, 6, signal.SIGKILL) == -9
    assert bool(list(Path("stopped/checkpoint").glob("*.partial"))) == (moment == "checkpoint")
    assert_resumes_exactly(job(method), after=5)
    assert list(Path("stopped").rglob("*.partial")) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_after_ctrl_c_or_sigterm(number):
    assert in_a_process(run_until_signal, job(), "round", 6, number) == 128 + number
    assert status() == "interrupted"
    assert_resumes_exactly(job(), after=5)


def test_after_a_full_disk():
    assert in_a_process(run_until_the_disk_is_full, job(), 6) == 1
    assert "fl-lightning resume stopped" in Path("stopped/summary.json").read_text()
    assert_resumes_exactly(job(), after=5)


def flip_a_bit(data):
    return data[:3000] + bytes([data[3000] ^ 1]) + data[3001:]


@pytest.mark.parametrize("damage", [flip_a_bit, lambda data: data[:-100], lambda data: b""])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(stop, caplog, damage):
    stop(job())
    newest = Path("stopped/checkpoint/round-0000005.zip")
    newest.write_bytes(damage(newest.read_bytes()))
    assert_resumes_exactly(job(), after=4)
    assert "round-0000005.zip is damaged" in caplog.text


def test_a_run_with_nothing_but_its_config_starts_over():
    with RunFolder(Path("stopped")).created(small_config(job())):
        pass
    assert_resumes_exactly(job(), after=0)


def test_a_project_folder_with_a_config_is_not_taken_for_a_run():
    Path("config.toml").write_text("seed = 1  # mine")
    with pytest.raises(InputError, match="is not a run folder"):
        fl_lightning.resume(".")
    assert [path.name for path in Path().iterdir()] == ["config.toml"]


def test_a_users_own_scratch_folder_survives_a_run():
    Path("a/scratch").mkdir(parents=True)
    Path("a/scratch/notes.txt").write_text("mine")
    small_run(out="a")
    assert Path("a/scratch/notes.txt").read_text() == "mine"


def test_a_passing_read_error_costs_no_checkpoint(stop, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    stop(job())
    with monkeypatch.context() as patch, pytest.raises(RunError, match="Input/output error"):
        patch.setattr(zipfile.ZipFile, "read", fail)
        fl_lightning.resume("stopped")
    assert_resumes_exactly(job(), after=5)


def test_a_finished_run_without_checkpoints_is_not_wiped_by_extending_it():
    small_run(out="a")
    before = outcome("a")
    shutil.rmtree("a/checkpoint")
    with pytest.raises(InputError, match="no checkpoint left"):
        fl_lightning.resume("a", {"train.rounds": 5})
    assert outcome("a") == before


def test_a_checkpoint_holds_no_pickle_and_a_newer_format_is_left_alone(stop, monkeypatch):
    monkeypatch.setattr(checkpoints, "CHECKPOINT_FORMAT", 4)
    stop(job())
    with zipfile.ZipFile("stopped/checkpoint/round-0000005.zip") as archive:
        starts = {archive.read(name)[8:10] for name in archive.namelist() if "." not in name}
    assert starts == {b'{"'}  # a safetensors header
    monkeypatch.setattr(checkpoints, "CHECKPOINT_FORMAT", 3)
    with pytest.raises(InputError, match="has format 4"):
        fl_lightning.resume("stopped")
    assert saved_rounds() == [4, 5]


def test_a_moved_folder_with_a_torn_row_resumes(stop):
    stop(job())
    shutil.move("stopped", "else where é")
    with Path("else where é/metrics.csv").open("a") as file:
        file.write("6,0.3")
    assert_resumes_exactly(job(), after=5, folder="else where é")


def test_a_finished_run_is_left_as_it_is_or_extended():
    overrides = job(**{"train.evaluate_every": 2})
    short = small_run(overrides | {"train.rounds": 3}, out="a")
    assert fl_lightning.resume("a") == short
    fl_lightning.resume("a", {"train.rounds": 7})
    small_run(overrides, out="b")
    assert outcome("a") == outcome("b")
    assert Path("a/config.toml").read_text() == Path("b/config.toml").read_text()
    walls = [float(row["wall_seconds"]) for row in read_metrics("a")]
    assert walls == sorted(walls)


@pytest.mark.parametrize(("stopped_in", "end"), [(4, 3), (6, 5), (6, 7)])
def test_an_extension_can_be_taken_back_to_any_end_from_the_rounds_done(stopped_in, end):
    def interrupt(_):
        raise KeyboardInterrupt

    overrides = job(**{"train.evaluate_every": 2})
    small_run(overrides | {"train.rounds": 3}, out="a")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        strike(patch.setattr, "round", stopped_in, interrupt)
        fl_lightning.resume("a", {"train.rounds": 8000})
    result = fl_lightning.resume("a", {"train.rounds": end})
    expected = small_run(overrides | {"train.rounds": end}, out="b")
    assert outcome("a") == outcome("b")
    assert result.summary["config"] == expected.summary["config"]
    assert result.accuracy == expected.accuracy
    assert list(Path("a").glob("*.damaged")) == []

    # The last checkpoint must have the new end too, since a damaged run is restored from it.
    Path("a/record.json").unlink()
    Path("a/metrics.csv").unlink()
    assert fl_lightning.resume("a") == result


def test_the_rounds_done_by_a_killed_run_are_those_of_its_checkpoint(stop):
    stop(job())
    summary = RunFolder(Path("stopped")).read_summary()
    RunFolder(Path("stopped")).write_summary(summary | {"status": "running", "rounds": 0})
    with pytest.raises(InputError, match="give at least 5"):
        fl_lightning.resume("stopped", {"train.rounds": 4})


def test_a_stopped_run_with_a_damaged_summary_and_sorted_metrics_resumes(stop):
    stop(job())
    Path("stopped/summary.json").write_bytes(bytes(100))
    lines = Path("stopped/metrics.csv").read_text().splitlines(keepends=True)
    Path("stopped/metrics.csv").write_text("".join(lines[::-1]))
    assert_resumes_exactly(job(), after=5)
    assert len(list(Path("stopped").glob("*.damaged"))) == 2


@pytest.mark.parametrize(
    ("overrides", "change", "cause"),
    [
        (job(), {"train.lr": 0.5}, "train.lr = 0.5: the run has 0.1"),
        (job(), {"method.name": "fedavg"}, "method.name"),
        (
            job(),
            {"train.rounds": 4},
            "train.rounds = 4: the run has done 5 rounds; give at least 5",
        ),
        (job(**{"train.schedule": "cosine"}), {"train.rounds": 6}, "train.schedule is laid out"),
        (job(**{"train.schedule": "cosine"}), {"train.rounds": 9}, "train.schedule is laid out"),
        (job("dadaquant"), {"train.rounds": 40}, "method.phi is laid out"),
    ],
)
def test_any_other_change_is_refused(stop, overrides, change, cause):
    stop(overrides)
    before = {path: path.read_bytes() for path in Path("stopped").rglob("*.*")}
    with pytest.raises(InputError, match=cause):
        fl_lightning.resume("stopped", change)
    assert before == {path: path.read_bytes() for path in Path("stopped").rglob("*.*")}


@pytest.mark.parametrize("keep_summary", [True, False])
def test_an_edited_config_is_refused(stop, keep_summary):
    stop(job())
    if not keep_summary:
        Path("stopped/summary.json").unlink()
    config = Path("stopped/config.toml")
    config.write_text(config.read_text().replace("lr = 0.1", "lr = 0.2"))
    with pytest.raises(InputError, match=r"train\.lr = 0\.2"):
        fl_lightning.resume("stopped")


def test_data_may_move_but_not_change(stop):
    x, y = np.random.default_rng(0).integers(256, size=(100, 8, 8), dtype="u1"), np.arange(100) % 2
    np.savez("set.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    stop(job(**{"data.name": "npz", "data.root": "set.npz"}))
    shutil.copy("set.npz", "moved.npz")
    np.savez("set.npz", x_train=x, y_train=y[::-1], x_test=x, y_test=y)
    with pytest.raises(InputError, match="has changed"):
        fl_lightning.resume("stopped")
    assert len(fl_lightning.resume("stopped", {"data.root": "moved.npz"}).metrics) == 7


def test_another_thread_count_says_that_it_gives_up_exactness(stop, caplog):
    stop(job())
    fl_lightning.resume("stopped", {"engine.threads": 2})
    assert "no longer be exact: engine.threads was 1 and is 2" in caplog.text


def test_two_processes_cannot_write_one_folder(monkeypatch):
    statuses = []
    strike(monkeypatch.setattr, "round", 2, lambda _: statuses.append(in_a_process(locked_out)))
    small_run(out="stopped")
    assert statuses == [0]


def test_nan_stops_the_run_at_its_round_and_keeps_the_last_good_checkpoint(monkeypatch):
    def poison(engine):
        engine._worker._normalise._scale.fill_(float("nan"))

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"round 4: client \d .*NaN"):
        strike(patch.setattr, "checkpoint", 3, poison)
        small_run(job(), out="stopped")
    assert (status(), saved_rounds(), len(read_metrics("stopped"))) == ("failed", [2, 3], 3)
    assert_resumes_exactly(job(), after=3)


def test_checkpoints_are_spaced_by_what_they_cost(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(checkpoints.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(checkpoints, "dump_tree", lambda _: clock.append(clock.pop() + 2) or b"")
    folder = RunFolder(Path())
    spaced, training = Checkpoints(folder, expected_bytes=200e6), small_training()
    for _ in range(1000):
        clock[0] += 1
        if spaced.due():
            spaced.save(training)
    assert 0.025 < spaced.seconds / clock[0] < 0.035
