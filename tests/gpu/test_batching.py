"""What a GPU changes: clients are batched, a split run needs no Ray, and its memory is counted."""

from pathlib import Path

import pytest
import torch

from benchmarks.split_step import CONFIGS, step_counts
from fl_lightning import InputError
from fl_lightning.engines import placement
from fl_lightning.engines.local import LocalEngine
from fl_lightning.runs.folder import RunFolder
from fl_lightning.sweeps import checks
from fl_lightning.sweeps.plan import Planned
from fl_lightning.training.footprint import estimate, require_room
from fl_lightning.training.runner import open_engine
from tests.gpu.jobs import CUDA, assert_works_on_the_gpu
from tests.jobs import small_config, small_job, small_run

SPLIT = CUDA | {"method.name": "heterosfl", "model.widths": [16, 4], "data.clients": 4}


@pytest.mark.slow
@pytest.mark.parametrize("config", CONFIGS.values())
def test_a_papers_step_takes_few_operations_and_waits(config):
    counts = step_counts(config, batched=True)
    assert 100 < counts["launch"] <= 600
    assert 0 < counts["wait"] <= 8


@pytest.mark.parametrize("method", ["heterosfl", "fedavg"])
def test_auto_batches_and_agrees_with_single_clients(gpu, method):
    job = SPLIT | {"method.name": method, "train.rounds": 1, "train.lr": 0.01}
    batched, single = small_run(job), small_run(job | {"engine.batch_clients": False})
    assert [run.summary["hardware"]["batched"] for run in (batched, single)] == [True, False]
    assert batched.metrics[0]["loss"] == pytest.approx(single.metrics[0]["loss"], rel=1e-4)
    assert batched.uplink_bytes == single.uplink_bytes


@pytest.mark.parametrize("method", ["split-topk", "thrift"])
def test_single_clients_still_work_there(gpu, method):
    job = {"method.name": method, "data.augment": True, "train.lr": 0.02}
    assert_works_on_the_gpu(job | {"engine.batch_clients": False})


def test_a_split_run_on_one_gpu_stays_in_the_commands_process(simulated):
    with open_engine(small_job(SPLIT | {"engine.name": "ray"})) as engine:
        assert isinstance(engine, LocalEngine)
        assert engine.devices() == [torch.cuda.get_device_name(0)]


def test_a_job_is_warned_of_above_the_gpus_memory_and_refused_far_above(simulated, caplog):
    job = small_job(CUDA | {"model.name": "resnet34", "method.name": "fedavg"})
    needed = estimate(job.config, job.federation).gpu_memory
    assert needed > 3 * 85e6  # the weights, their gradients and a change

    def check(memory):
        simulated.memory = memory
        require_room(job.config, job.federation, RunFolder(Path()))

    check(needed)
    assert not caplog.text
    check(needed - 1)
    assert "of GPU memory, but the GPU has" in caplog.text
    with pytest.raises(InputError, match="of GPU memory, but the GPU has"):
        check(needed // 3)


@pytest.mark.parametrize(("cpus", "gigabytes", "runs"), [(16, 10, 5), (4, 10, 4), (16, 70, 1)])
def test_a_sweep_fills_a_gpu_as_far_as_its_memory_and_the_cores_allow(
    simulated, monkeypatch, cpus, gigabytes, runs
):
    """The runs may take 70% of its 80 GB."""
    monkeypatch.setattr(placement, "usable_cpus", lambda: cpus)
    run = Planned("run", {}, small_config(CUDA), {})
    assert checks.runs_at_a_time([checks.Checked(run, "", 1, gigabytes * 10**9)]) == runs
