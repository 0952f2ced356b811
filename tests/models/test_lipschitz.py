import numpy as np
import pytest
import torch
from scipy.special import softmax
from torch import nn

from fl_lightning.data.batches import Normalise
from fl_lightning.models.build import build_model
from fl_lightning.models.lipschitz import lipschitz_constant
from tests.jobs import small_job


@pytest.fixture
def job():
    return small_job()


def constant_of(model, job, batch_size=64):
    normalise = Normalise(job.federation.task, torch.device("cpu"))
    return lipschitz_constant(
        model, job.federation.held_out["test"], normalise, job.federation.task, batch_size
    )


def test_it_matches_the_closed_form_for_a_linear_softmax_model(job):
    torch.manual_seed(0)
    linear, test, task = nn.Linear(64, 10), job.federation.held_out["test"], job.federation.task
    weight, bias, y = linear.weight.detach().numpy(), linear.bias.detach().numpy(), test.labels
    inputs = (test.inputs.numpy().reshape(-1, 64) / 255 - task.mean[0]) / task.std[0]
    p = softmax(inputs @ weight.T + bias, axis=1)
    # ∂p_y/∂x = p_y · (W_y − Σ_c p_c W_c) / std
    gradients = p[np.arange(len(y)), y, None] * (weight[y] - p @ weight) / task.std[0]
    expected = np.linalg.norm(gradients, axis=1).max()
    assert constant_of(nn.Sequential(nn.Flatten(), linear), job) == pytest.approx(
        expected, rel=1e-5
    )


def test_it_does_not_depend_on_the_batch_size(job):
    model = build_model(job.config, job.federation.task)
    constants = [constant_of(model.train(), job, size) for size in (1, 7, 60)]
    assert constants == pytest.approx([constants[0]] * 3, rel=1e-5)
