"""What a GPU changes: clients are batched, and a split run needs no Ray."""

import pytest
import torch

from benchmarks.split_step import CONFIGS, step_counts
from fl_lightning.engines.local import LocalEngine
from fl_lightning.training.runner import open_engine
from tests.gpu.jobs import CUDA, assert_works_on_the_gpu
from tests.jobs import small_job, small_run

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
