"""What every feature must do on a GPU."""

import pytest
import torch

import fl_lightning
from fl_lightning.runs.folder import RunFolder
from fl_lightning.training.evaluation import evaluate
from fl_lightning.training.reopening import reopen_config
from tests.jobs import outcome, small_run

TINY = {"data.clients": 2, "data.train_size": 48, "data.test_size": 32, "train.rounds": 2}
CUDA = {"engine.device": "cuda"}


def assert_works_on_the_gpu(overrides, tolerance=0.15):
    """Check that a job trains, resumes exactly and is evaluated, and ends near the CPU's loss.

    A GPU draws other random numbers than the CPU, so the `tolerance` must cover a job's noise.
    """
    job = TINY | overrides
    whole, stopped = small_run(job | CUDA), small_run(job | CUDA | {"train.rounds": 1})
    assert whole.summary["hardware"]["devices"] == [torch.cuda.get_device_name(0)]

    objects = {key: v for key, v in job.items() if key.endswith(".name") and not isinstance(v, str)}
    fl_lightning.resume(stopped.folder, objects | {"train.rounds": 2})
    assert outcome(stopped.folder) == outcome(whole.folder)

    folder, loss = RunFolder.existing(whole.folder), whole.metrics[-1]["loss"]
    measures = evaluate(folder, reopen_config(folder, objects, may_extend=False))
    assert measures["loss"] == loss
    assert loss == pytest.approx(small_run(job).metrics[-1]["loss"], rel=tolerance)
    return measures
