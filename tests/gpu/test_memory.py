"""A job's GPU memory: measured before it trains, and given back after."""

import gc
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fl_lightning import InputError
from fl_lightning.engines import placement
from fl_lightning.runs.folder import RunFolder
from fl_lightning.sweeps import checks
from fl_lightning.sweeps.plan import Planned
from fl_lightning.tasks.base import build_task
from fl_lightning.tasks.spec import TaskSpec
from fl_lightning.training.evaluation import evaluate
from fl_lightning.training.footprint import estimate, measure_gpu, require_room
from fl_lightning.training.reopening import reopen_config
from tests.gpu.jobs import CUDA, TINY
from tests.jobs import small_config, small_job, small_run
from tests.own import things

PAIRS = 4 * 512 * 512
"""The bytes of one example's attention weights."""


class Attending(nn.Module):
    """As in a transformer, its largest tensors are no layer's output."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(8, 512), nn.Linear(512, 3)

    def forward(self, x):
        tokens = self.embed(x)[:, :, None]
        return self.head(((tokens @ tokens.mT).softmax(2) @ tokens)[:, :, 0])


ATTENDING = {"method.name": "fedavg", "model.name": Attending, "data.name": things.clouds}


def needs(measure, overrides):
    job = small_job(ATTENDING | overrides)
    return measure(job.config, job.federation)


def room_for(overrides):
    job = small_job(ATTENDING | CUDA | overrides)
    return require_room(job.config, job.federation, RunFolder(Path()))


def test_a_step_is_measured_with_all_that_it_holds_and_leaves_nothing(gpu):
    needs(measure_gpu, CUDA)  # cuBLAS keeps its workspace
    before = torch.cuda.memory_allocated()
    small, large = (needs(measure_gpu, CUDA | {"train.batch_size": n}) for n in (2, 10))
    assert 2 * PAIRS <= (large - small) / 8 <= 5 * PAIRS
    assert torch.cuda.memory_allocated() == before


def test_the_hosts_estimate_counts_what_autograd_keeps():
    small, large = (needs(estimate, {"train.batch_size": n}).memory for n in (2, 10))
    assert 2 * PAIRS <= (large - small) / 8 <= 5 * PAIRS


def test_a_job_is_warned_of_when_all_that_it_holds_may_not_fit(simulated, caplog):
    simulated.memory = room_for({}).gpu_memory
    room_for({})
    assert not caplog.text
    simulated.memory -= 1
    room_for({})
    assert "of GPU memory, but the GPU has" in caplog.text


def test_a_job_whose_step_does_not_fit_is_refused_with_a_batch_that_does(simulated, monkeypatch):
    monkeypatch.setattr("fl_lightning.training.footprint._CUDA_BYTES", 0)
    simulated.memory = 20 * PAIRS
    with pytest.raises(InputError, match=r"one training step.*fit with train.batch_size=4$"):
        room_for({"train.batch_size": 16})


def test_the_driver_leaves_alone_a_gpu_that_a_worker_has_to_itself(simulated):
    assert room_for({"engine.name": "ray"}).gpu_memory == 0
    assert not simulated.has_context
    shared = room_for({"engine.name": "ray", "engine.workers": 2}).gpu_memory
    assert shared == pytest.approx(2 * room_for({}).gpu_memory, rel=0.01)


@pytest.mark.parametrize(("cpus", "gigabytes", "runs"), [(16, 10, 5), (4, 10, 4), (16, 70, 1)])
def test_a_sweep_fills_a_gpu_as_far_as_its_memory_and_the_cores_allow(
    simulated, monkeypatch, cpus, gigabytes, runs
):
    """The runs may take 70% of its 80 GB."""
    monkeypatch.setattr(placement, "usable_cpus", lambda: cpus)
    run = Planned("run", {}, small_config(CUDA), {})
    assert checks.runs_at_a_time([checks.Checked(run, "", 1, gigabytes * 10**9)]) == runs


@pytest.mark.parametrize("method", ["fedavg", "sfl"])
def test_a_finished_run_leaves_the_gpu_empty_without_a_collection(simulated, method):
    gc.disable()
    try:
        small_run(TINY | CUDA | {"method.name": method})
        assert simulated.allocated == 0
    finally:
        gc.enable()


def test_a_model_is_tested_in_batches_that_fit_in_training(simulated):
    small_run(TINY | ATTENDING | CUDA | {"train.batch_size": 2, "train.rounds": 1})
    assert simulated.peak < 12 * PAIRS


def test_evaluate_holds_one_model_at_a_time(simulated):
    def wide():
        return nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 512), nn.Linear(512, 3))

    objects = {"model.name": wide, "data.name": things.clouds}
    job = TINY | ATTENDING | objects | {"data.test_size": 4, "train.rounds": 1}
    folder = RunFolder.existing(small_run(job | CUDA).folder)
    torch.cuda.reset_peak_memory_stats()
    evaluate(folder, reopen_config(folder, objects, may_extend=False))
    assert 1 < simulated.peak / (4 * 512 * 512) < 1.9


def test_masks_of_many_classes_are_counted_in_less_memory_than_their_scores(simulated):
    classes = tuple(map(str, range(150)))
    task = build_task(TaskSpec(8, 8, classes, (), (), name="segmentation", label_shape=(8, 8)))
    scores = task.scores(torch.randn(2, 150, 8, 8, device="cuda"))
    masks = task.targets(torch.randint(150, (2, 8, 8), device="cuda"))
    sizes = []

    class Watching(TorchDispatchMode):  # the host's tensors too
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(getattr(result, "nbytes", 0))
            return result

    with Watching():
        task.outcomes(scores, masks, ["iou", "accuracy"])
    assert 0 < max(sizes) < scores.nbytes
