"""The simulated GPU must refuse what CUDA refuses, or the other tests here could not fail."""

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.usefixtures("gpu")


def on_gpu():
    return torch.ones(3, device="cuda")


def backward_through_an_lstm_in_evaluation_mode():
    outputs, _ = nn.LSTM(3, 2).cuda().eval()(on_gpu().view(1, 1, 3))
    outputs.sum().backward()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: on_gpu().numpy(), "can't convert cuda:0"),
        (lambda: on_gpu() + torch.ones(3), "same device"),
        (lambda: torch.stack([on_gpu().sum(), torch.tensor(0.0)]), "same device"),
        (lambda: nn.Linear(3, 1)(on_gpu()), "same device"),
        (lambda: torch.rand(3, generator=torch.Generator("cuda")), "type for generator"),
        (lambda: torch.rand(3, device="cuda", generator=torch.Generator()), "type for generator"),
        (backward_through_an_lstm_in_evaluation_mode, "only be called in training mode"),
    ],
)
def test_it_refuses_what_cuda_refuses(mistake, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake()


def test_results_and_gradients_stay_on_it_and_scalars_and_indices_may_come_from_the_host():
    weight = on_gpu().requires_grad_()
    (weight[torch.tensor([0, 0, 2])] * torch.tensor(2.0)).sum().backward()
    assert weight.grad.is_cuda
    assert weight.grad.cpu().numpy().tolist() == [4, 0, 2]


def test_autocast_runs_an_lstm_in_float16_whatever_was_asked_for():
    with torch.autocast("cuda", torch.bfloat16):
        outputs, _ = nn.LSTM(3, 2).cuda()(on_gpu().view(1, 1, 3))
    assert outputs.dtype == torch.float16


def test_a_tensor_takes_memory_while_it_lives():
    before = torch.cuda.memory_allocated()
    tensor = torch.zeros(1024, device="cuda")
    assert torch.cuda.memory_allocated() - before == 4096
    del tensor
    assert torch.cuda.memory_allocated() == before
