from pathlib import Path
from types import SimpleNamespace

import pytest

from fl_lightning import InputError
from fl_lightning.runs.folder import RunFolder
from fl_lightning.training import footprint
from fl_lightning.training.footprint import estimate, require_room
from fl_lightning.training.loop import Training
from tests.jobs import outcome, small_job, small_run

LARGE = {"model.name": "resnet34", "data.clients": 50, "train.rounds": 200}


def machine(monkeypatch, memory, disk):
    monkeypatch.setattr(footprint, "available_memory", lambda: memory)
    monkeypatch.setattr(footprint.shutil, "disk_usage", lambda _: SimpleNamespace(free=disk))


def refusal(overrides):
    job = small_job(overrides)
    with pytest.raises(InputError) as error:
        require_room(job.config, job.federation, RunFolder(Path()))
    return str(error.value)


def test_fifty_resnets_magnitudes_are_on_disk_and_not_in_memory():
    job = small_job(LARGE)
    expected = estimate(job.config, job.federation)
    assert expected.disk > 17e9
    assert expected.memory < 4e9


@pytest.mark.parametrize(
    ("overrides", "memory", "disk", "shortage", "remedy"),
    [
        (LARGE, 16e9, 20e9, "of disk", "method.virtual_dtype="),
        (LARGE, 16e9, 1e9, "of disk", "method.virtual=redraw"),
        (LARGE | {"engine.name": "ray", "engine.workers": 16}, 8e9, 1e12, "of memory", "workers="),
    ],
)
def test_a_refusal_names_settings_that_do_fit(
    monkeypatch, overrides, memory, disk, shortage, remedy
):
    machine(monkeypatch, memory, disk)
    message = refusal(overrides)
    assert shortage in message
    assert remedy in message
    for option in message.partition("it would fit with ")[2].split(", or "):
        job = small_job(overrides | dict(word.split("=") for word in option.split()))
        require_room(job.config, job.federation, RunFolder(Path()))


def test_a_hopeless_job_is_refused_before_its_folder_is_made(monkeypatch):
    machine(monkeypatch, memory=1e6, disk=1e12)
    with pytest.raises(InputError, match=r"but 1 MB is free; choose a smaller model\.name"):
        small_run(out="a")
    assert not Path("a").exists()


@pytest.mark.parametrize("method", ["fedbif", "signsgd", "thrift"])
def test_state_on_disk_gives_the_same_run_and_is_cleared_away(monkeypatch, method):
    job = {"method.name": method, "train.rounds": 6}
    small_run(job, out="in memory")
    monkeypatch.setattr(footprint, "MAX_STATE_IN_MEMORY_BYTES", 0)
    counts, run_round = [], Training.run_round

    def counting(training):
        counts.append(training.engine._worker._nodes[0].state._scratch.file.seek(0, 2))
        return run_round(training)

    monkeypatch.setattr(Training, "run_round", counting)
    small_run(job, out="on disk")
    assert counts[-1] > 0
    assert outcome("on disk") == outcome("in memory")
    assert not Path("on disk/scratch").exists()
