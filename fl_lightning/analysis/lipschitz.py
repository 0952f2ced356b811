"""The Lipschitz constant of a classifier, as the FedBiF paper's appendix defines it."""

import torch
from torch import nn

from fl_lightning.data.batches import Normalise
from fl_lightning.data.examples import Examples


def lipschitz_constant(
    model: nn.Module, examples: Examples, normalise: Normalise, batch_size: int = 64
) -> float:
    """Return max ‖∂p_y/∂x‖₂ over the examples, for pixels x from 0 to 1 and the true class y."""
    model.eval()  # each output then depends on its own example alone, so one pass serves a batch
    largest = []
    for start in range(0, len(examples), batch_size):
        batch = examples[start : start + batch_size]
        stored = batch.images.float().requires_grad_()
        probabilities = model(normalise(stored)).softmax(1).gather(1, batch.labels[:, None])
        (gradient,) = torch.autograd.grad(probabilities.sum(), stored)
        largest.append(gradient.flatten(1).norm(dim=1).max())
    return 255 * float(torch.stack(largest).max())
