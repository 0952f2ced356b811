"""The Lipschitz constant of a classifier, as the FedBiF paper's appendix defines it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from fl_lightning.data.batches import InOrder, Normalise
from fl_lightning.data.examples import Examples
from fl_lightning.data.items import Batch, arguments_of, predict
from fl_lightning.seeding import Draw
from fl_lightning.tasks.base import build_task
from fl_lightning.tasks.spec import TaskSpec


def lipschitz_constant(
    model: nn.Module,
    examples: Examples,
    normalise: Normalise,
    task: TaskSpec,
    batch_size: int = 64,
    prepare: Callable[[Batch], Batch] = lambda batch: batch,
) -> float | None:
    """Return max ‖∂p_y/∂x‖₂ over the examples, for the true class y. None unless x is of floats.

    x is a user's input as it is, or else pixels from 0 to 1.
    """
    model.eval()  # each output then depends on its own example alone, so one pass serves a batch
    is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in model.modules())
    largest = []
    for batch in map(prepare, InOrder(examples, normalise, batch_size, Draw(0, "lipschitz"))):
        inputs = next(iter(arguments_of(model, batch, task.label_key)[0]), None)
        if not (isinstance(inputs, Tensor) and inputs.is_floating_point()):
            return None
        inputs.requires_grad_()
        with _without_cudnn() if is_recurrent else nullcontext():
            logits, labels = predict(model, batch, build_task(task))
        (gradient,) = torch.autograd.grad(
            logits.softmax(1).gather(1, labels[:, None]).sum(), inputs
        )
        largest.append(normalise.by_pixel(gradient).reshape(len(labels), -1).norm(dim=1).max())
    return float(torch.stack(largest).max())


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN's recurrent layers have no backward pass in evaluation mode, and torch's own do."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled
