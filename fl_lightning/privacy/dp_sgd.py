"""DP-SGD (Abadi et al., 2016), with Opacus's gradient for each example.

    g = (Σ_i g_i · min(1, C / ‖g_i‖) + N(0, σ²C²)) / (the expected size of a batch)

Each example is in each batch by chance. That chance and the noise come from a cipher's stream,
since torch's generator on the CPU has a seed of only 32 bits.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fl_lightning.data.batches import Batches, Shard
from fl_lightning.data.items import Batch, predict
from fl_lightning.errors import InputError
from fl_lightning.privacy.accountant import Budget, opacus
from fl_lightning.privacy.primitives import Stream
from fl_lightning.seeding import Draw
from fl_lightning.tasks.base import Task


class PrivateBatches(Batches):
    """A client's round of DP-SGD: its batches, of which an empty one is None, and their noise."""

    def __init__(self, shard: Shard, round_: int) -> None:
        super().__init__(shard, round_)
        budget = Budget.of(shard.config, shard.client, len(shard))
        self._stream = Stream(f"{shard.seed}/{round_}/{shard.client}".encode())
        chances = (self._stream.uniform(len(shard)) for _ in range(budget.steps))
        self._rows = [np.flatnonzero(each < budget.rate) for each in chances]
        self.sizes = [len(rows) for rows in self._rows]
        self._norm, self._expected = shard.config.privacy.clip_norm, budget.rate * len(shard)
        self._deviation = budget.noise_multiplier * self._norm
        self._size = 0

    def rows(self, step: int) -> np.ndarray:
        return self._rows[step]

    def __getitem__(self, step: int) -> Batch:
        self._size = self.sizes[step]
        return super().__getitem__(step) if self._size else None

    def privatise(self, parameters: Mapping[str, Tensor]) -> None:
        """Replace each gradient of the latest batch by its clipped and noisy one."""
        samples = {name: _taken(name, each, self._size) for name, each in parameters.items()}
        norms = torch.stack([each.norm(dim=1) for each in samples.values()]).norm(dim=0)
        factors = (self._norm / (norms + 1e-6)).clamp(max=1)
        for name, parameter in parameters.items():
            noise = torch.special.ndtri(torch.from_numpy(self._stream.uniform(parameter.numel())))
            total = noise.mul_(self._deviation).add_((factors @ samples.pop(name)).cpu())
            parameter.grad = total.div_(self._expected).view(parameter.shape).to(parameter)


def _taken(name: str, parameter: Any, size: int) -> Tensor:
    """Return a row for each example's gradient. One that is not finite must not show, either."""
    rows, parameter.grad_sample = parameter.grad_sample, None
    if rows is None:
        return torch.zeros(size, parameter.numel(), device=parameter.device)
    if not (isinstance(rows, Tensor) and len(rows) == size):
        raise InputError(f"privacy.epsilon: the inputs of {name} are not one row for each example")
    return rows.reshape(size, -1).float().nan_to_num_(0, 0, 0)


def example_losses(model: nn.Module, batch: Batch, task: Task) -> Tensor:
    if batch is None:
        return torch.zeros(0, requires_grad=True)
    return task.example_losses(*predict(model, batch, task))


@contextmanager
def example_gradients(model: nn.Module) -> Iterator[Any]:
    """Have a summed loss give each parameter a `grad_sample`. Yield Opacus's wrapper.

    Raises an InputError if the block changes a buffer, which would then tell of the examples.
    """
    in_place = [layer for layer in model.modules() if vars(layer).get("inplace") is True]
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    wrapper = opacus().GradSampleModule(model, loss_reduction="sum", strict=False)
    try:
        for layer in in_place:
            vars(layer)["inplace"] = False  # Opacus's hooks need each layer's output as it was
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            yield wrapper
    finally:
        wrapper.to_standard_module()
        for layer in in_place:
            vars(layer)["inplace"] = True
    _require_unchanged(buffers, dict(model.named_buffers()))


def _require_unchanged(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> None:
    for name, values in after.items():
        if name not in before or not torch.equal(values, before[name]):
            raise InputError(
                f"privacy.epsilon: {name} changes with the examples and without a gradient, and so "
                "cannot be made private"
            )


def require_private(model: nn.Module, task: Task, batch: Batch, other: Batch) -> None:
    """Raise an InputError unless DP-SGD bounds what one example can do to a model in training mode.

    The two batches have the same shapes and the same first example.
    """
    for name, layer in model.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training:
            raise InputError(
                f"privacy.epsilon: {name} is a BatchNorm, which mixes a batch's examples and so "
                "cannot be made private; give model.name=mlp, or a model with GroupNorm"
            )
    parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
    before = {name: each.detach().clone() for name, each in parameters.items()}
    with example_gradients(model) as wrapper:
        wrapper.disable_hooks()
        with Draw(0, "probe").as_every_default():
            alone = example_losses(model, other, task)[0]
        own = torch.autograd.grad(alone, [*parameters.values()], materialize_grads=True)
        wrapper.enable_hooks()
        with Draw(0, "probe").as_every_default():
            losses = example_losses(model, batch, task)
        losses.sum().backward()
        firsts = {name: _taken(name, each, len(losses))[0] for name, each in parameters.items()}
    _require_unchanged(before, parameters)
    size = torch.stack([each.norm() for each in firsts.values()]).norm()
    for (name, first), wanted in zip(firsts.items(), own, strict=True):
        if (first - wanted.to_dense().reshape(-1)).norm() > 1e-3 * size + 1e-6:
            raise InputError(
                f"privacy.epsilon: one example's gradient for {name} cannot be told apart, since "
                "the model mixes a batch's examples, or uses that tensor outside its layer"
            )
