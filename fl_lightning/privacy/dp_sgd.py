"""DP-SGD (Abadi et al., 2016), with Opacus's gradient for each example.

    g = (Σ_i g_i · min(1, C / ‖g_i‖) + N(0, σ²C²)) / (the expected size of a batch)

Each example is in each batch by chance. That chance and the noise come from a cipher's stream,
since torch's generator on the CPU has a seed of only 32 bits.

Where Opacus cannot tell a batch's examples apart, they go through the model one at a time.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fl_lightning.data.batches import Batches, Shard
from fl_lightning.data.examples import Examples
from fl_lightning.data.items import Batch, predict
from fl_lightning.data.lazy import LazyDataset
from fl_lightning.errors import InputError
from fl_lightning.privacy.accountant import Budget, opacus
from fl_lightning.privacy.primitives import Stream
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.tasks.base import Task


def takes_single_examples(model: nn.Module, config: Config, examples: Examples) -> bool:
    """Return whether each example must have a pass of its own.

    A user's `collate_fn` may pad to the longest example, which then bears on the others' gradients.
    Opacus's rule for embeddings ignores `padding_idx`, and fails on rows of positions.
    """
    if config.data.is_own and isinstance(examples.inputs, LazyDataset) and examples.inputs.collate:
        return True
    known = opacus().GradSampleModule.GRAD_SAMPLERS.keys() - {nn.Embedding, nn.EmbeddingBag}
    return any(
        type(layer) not in known and any(p.requires_grad for p in layer.parameters(recurse=False))
        for layer in model.modules()
    )


class PrivateBatches(Batches):
    """A client's round of DP-SGD: for each step, the batches that make it up, and its noise.

    A step has one batch, or one for each example if they go `singly`, or none if it is empty.
    """

    def __init__(self, shard: Shard, round_: int, *, singly: bool = False) -> None:
        super().__init__(shard, round_)
        budget = Budget.of(shard.config, shard.client, len(shard))
        self._stream = Stream(f"{shard.seed}/{round_}/{shard.client}".encode())
        chances = (self._stream.uniform(len(shard)) for _ in range(budget.steps))
        drawn = (np.flatnonzero(each < budget.rate) for each in chances)
        steps = [list(rows[:, None]) if singly else [rows] for rows in drawn]
        self._steps = list(pairwise(accumulate(map(len, steps), initial=0)))
        self._rows = [rows for step in steps for rows in step]
        self.sizes, self.singly = [len(rows) for rows in self._rows], singly
        self._norm, self._expected = shard.config.privacy.clip_norm, budget.rate * len(shard)
        self._deviation = budget.noise_multiplier * self._norm
        self._sums: dict[str, Tensor] = {}

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Iterator[Batch]]:
        for start, stop in self._steps:
            yield (self[number] for number in range(start, stop) if self.sizes[number])

    def rows(self, step: int) -> np.ndarray:
        return self._rows[step]

    @torch.no_grad()
    def clip(self, parameters: Mapping[str, Tensor], size: int) -> None:
        """Take the gradients of a batch's examples, and add them to the step's sum, clipped."""
        samples = {n: _taken(n, each, size, singly=self.singly) for n, each in parameters.items()}
        norms = torch.stack([each.norm(dim=1) for each in samples.values()]).norm(dim=0)
        factors = (self._norm / (norms + 1e-6)).clamp(max=1)
        for name in parameters:
            self._sums[name] = (factors @ samples.pop(name)).add_(self._sums.get(name, 0))

    def privatise(self, parameters: Mapping[str, Tensor]) -> None:
        """Give each parameter the step's noisy gradient."""
        for name, parameter in parameters.items():
            noise = torch.special.ndtri(torch.from_numpy(self._stream.uniform(parameter.numel())))
            total = noise.mul_(self._deviation).add_(self._sums.pop(name, torch.zeros(())).cpu())
            parameter.grad = total.div_(self._expected).view(parameter.shape).to(parameter)


def _taken(name: str, parameter: Any, size: int, *, singly: bool = False) -> Tensor:
    """Return a row for each example's gradient. One that is not finite must not show, either."""
    if singly:
        rows = None if parameter.grad is None else parameter.grad.to_dense()[None]
    else:
        rows, parameter.grad_sample = parameter.grad_sample, None
    parameter.grad = None
    if rows is None:
        return torch.zeros(size, parameter.numel(), device=parameter.device)
    if not (isinstance(rows, Tensor) and len(rows) == size):
        raise InputError(f"privacy.epsilon: the inputs of {name} are not one row for each example")
    return rows.reshape(size, -1).float().nan_to_num_(0, 0, 0)


@contextmanager
def example_gradients(model: nn.Module, *, singly: bool) -> Iterator[None]:
    """Have a summed loss give each parameter a `grad_sample`, unless examples go `singly`.

    Raises an InputError if the block changes a buffer, which would then tell of the examples.
    """
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with nullcontext() if singly else _opacus_hooks(model):
        yield
    _require_unchanged(buffers, dict(model.named_buffers()))


@contextmanager
def _opacus_hooks(model: nn.Module) -> Iterator[None]:
    in_place = [layer for layer in model.modules() if vars(layer).get("inplace") is True]
    wrapper = opacus().GradSampleModule(model, loss_reduction="sum", strict=False)
    try:
        for layer in in_place:
            vars(layer)["inplace"] = False  # Opacus's hooks need each layer's output as it was
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            yield
    finally:
        wrapper.to_standard_module()
        for layer in in_place:
            vars(layer)["inplace"] = True


def _require_unchanged(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> None:
    for name, values in after.items():
        if name not in before or not torch.equal(values, before[name]):
            raise _changes_unclipped(name)


def _changes_unclipped(name: str) -> InputError:
    return InputError(
        f"privacy.epsilon: {name} changes with the examples and without a gradient, and so cannot "
        "be made private"
    )


def require_private(
    model: nn.Module, task: Task, batch: Batch, other: Batch, *, singly: bool
) -> None:
    """Raise an InputError unless DP-SGD bounds what one example can do to a model in training mode.

    The two batches have the same shapes and the same first example.
    """
    for name, layer in model.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training:
            raise InputError(
                f"privacy.epsilon: {name} is a BatchNorm, which mixes a batch's examples and so "
                "cannot be made private; give model.name=mlp, or a model with GroupNorm"
            )
    if task.spec.thawed:
        raise _changes_unclipped(task.spec.thawed[0])
    parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
    before = {name: each.detach().clone() for name, each in parameters.items()}

    def first_gradient(examples: Batch, *, singly: bool) -> dict[str, Tensor]:
        with example_gradients(model, singly=singly), Draw(0, "probe").as_every_default():
            losses = task.example_losses(*predict(model, examples, task))
            counted = losses[:1] if singly else losses
            counted.sum().backward()
            return {n: _taken(n, p, len(counted), singly=singly)[0] for n, p in parameters.items()}

    wanted, found = first_gradient(other, singly=True), first_gradient(batch, singly=singly)
    _require_unchanged(before, parameters)
    size = torch.stack([each.norm() for each in found.values()]).norm()
    for name in parameters:
        if (found[name] - wanted[name]).norm() > 1e-3 * size + 1e-6:
            raise InputError(
                f"privacy.epsilon: one example's gradient for {name} cannot be told apart, since "
                "the model mixes a batch's examples, or uses that tensor outside its layer"
            )
