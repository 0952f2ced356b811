"""A model as named tensors."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from fl_lightning.codecs.spec import ModelSpec

Tensors = dict[str, Tensor]
M = TypeVar("M", bound=nn.Module)


def is_thawed(parameter: Tensor) -> bool:
    """Return whether a parameter starts frozen, but is known to change in training."""
    return bool(vars(parameter).get("is_thawed"))


def frozen_parameters(model: nn.Module) -> Tensors:
    return {n: p for n, p in model.named_parameters() if not (p.requires_grad or is_thawed(p))}


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's own tensors (not copies) that training may change, a tied one only once.

    Frozen parameters and constant buffers are left out. Every process has built them for itself.
    """
    taken = set(map(id, frozen_parameters(model).values()))
    for layer in model.modules():
        taken |= {id(getattr(layer, name)) for name in vars(layer).get("constant_buffers", ())}
    tensors = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and id(tensor) not in taken:
            taken.add(id(tensor))
            tensors[name] = tensor
    return tensors


def named_tensors(model: nn.Module) -> Tensors:
    """Return every parameter and buffer, a tied one under each of its names."""
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])


def weights_of(model: nn.Module) -> Tensors:
    """Return those of `named_tensors` that all clients share: what travels or is frozen."""
    travelling = set(map(id, tensors_of(model).values()))
    return {
        name: tensor
        for name, tensor in named_tensors(model).items()
        if isinstance(tensor, nn.Parameter) or id(tensor) in travelling
    }


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Return the sum of each tensor's bits. Unlike its version, that shows a write to `.data`."""
    words = (t.detach().view(torch.int32) if t.itemsize == 4 else t for t in tensors.values())
    sums = [each.sum(dtype=torch.int32) for each in words]
    return dict(zip(tensors, torch.stack(sums).tolist() if sums else (), strict=True))


def copy_model(model: M, given: Mapping[int, Any] | None = None) -> M:
    """Return a deep copy, in which `given` stands in for some objects, by their ids.

    Torch refuses to copy a weight that a hook has computed, as `weight_norm` and pruning do. And
    `deepcopy` leaves a function as it is, so a lambda that uses `self` would reach the original.
    """
    held = [value for layer in model.modules() for value in vars(layer).values()]
    memo = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    memo |= given or {}
    held += [item for value in held if isinstance(value, dict) for item in value.values()]
    layers = set(map(id, model.modules()))
    cells: dict[int, tuple[CellType, Any]] = {}
    for function in (f for f in held if isinstance(f, FunctionType) and f.__closure__):
        closure = []
        for cell in function.__closure__ or ():
            content = cell.cell_contents if cell != CellType() else None
            if id(getattr(content, "__self__", content)) in layers:
                cell = cells.setdefault(id(cell), (CellType(), content))[0]
            closure.append(cell)
        memo[id(function)] = _with_closure(function, tuple(closure))
    copied = copy.deepcopy(model, memo)
    for cell, content in cells.values():
        cell.cell_contents = copy.deepcopy(content, memo)
    return copied


def _with_closure(function: FunctionType, closure: tuple[CellType, ...]) -> Any:
    new = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, closure
    )
    new.__kwdefaults__ = function.__kwdefaults__
    vars(new).update(vars(function))
    return new


def copy_on_host(model: M) -> M:
    """Return a copy on the CPU, without making one on the model's GPU first."""
    given: dict[int, Tensor] = {}
    for tensor in named_tensors(model).values():
        if not tensor.is_cpu:
            moved, is_parameter = tensor.detach().cpu(), isinstance(tensor, nn.Parameter)
            given[id(tensor)] = nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved
    copied = copy_model(model, given)
    move(copied, "cpu")
    return copied


def move(model: nn.Module, *arguments: Any, as_float32: bool = False, **options: Any) -> None:
    """Call `model.to`, and tie the buffers that layers share again: it copies each by itself."""
    owners = defaultdict(list)
    for layer in model.modules():
        for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False):
            owners[id(buffer)].append((layer, name))
    model.to(*arguments, **options)
    if as_float32:
        model.float()  # unlike `to`, this leaves complex numbers alone
    for first, *others in owners.values():
        for layer, name in others:
            setattr(layer, name, getattr(*first))


def mark_constants(model: nn.Module) -> None:
    """Take masks for constants: buffers that are boolean, complex or infinite are not averaged."""
    for layer in model.modules():
        vars(layer)["constant_buffers"] = [
            name
            for name, buffer in layer.named_buffers(recurse=False)
            if buffer.dtype == torch.bool or buffer.is_complex() or not buffer.isfinite().all()
        ]


def copy_of(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return row-major copies on the CPU."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


@torch.no_grad()
def assign(targets: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        targets[name].copy_(value)


def _in_memory_order(tensor: Tensor) -> Tensor:
    """Return a view that a reduction need not first copy into row-major order."""
    is_channels_last = tensor.dim() == 4 and not tensor.is_contiguous()
    return tensor.permute(0, 2, 3, 1) if is_channels_last else tensor


def all_finite(tensors: Iterable[Tensor]) -> bool:
    # NaN and infinity survive a minimum or maximum, and the host waits for the device only once.
    values = (_in_memory_order(t.detach().float()) for t in tensors if t.numel())
    peaks = [peak for each in values for peak in torch.aminmax(each)]
    return not peaks or all(map(math.isfinite, torch.stack(peaks).tolist()))


def share_equal(tensors: Sequence[Tensor], value: float) -> float:
    return sum(int((t == value).sum()) for t in tensors) / max(1, sum(t.numel() for t in tensors))


def trained_names(model: nn.Module) -> list[str]:
    return [
        name
        for name, tensor in model.named_parameters()
        if (tensor.requires_grad or is_thawed(tensor)) and tensor.numel()
    ]


def spec_of(model: nn.Module) -> ModelSpec:
    return ModelSpec.of(tensors_of(model), set(trained_names(model)))


def layer_weights(model: nn.Module, *, last: bool = True) -> list[str]:
    """Name the trained matrices, kernels and embeddings, with the `last` or not."""
    names = {id(tensor): name for name, tensor in model.named_parameters()}
    weights = [p for _, p in model.named_parameters(remove_duplicate=False) if p.dim() > 1]
    chosen = weights if last else weights[:-1]
    return list(dict.fromkeys(names[id(weight)] for weight in chosen if weight.requires_grad))


def bit_trained(model: nn.Module, quantize: str) -> list[str]:
    """Name what FedBiF quantizes in a first model. A tensor of zeros would have no grid."""
    names = layer_weights(model, last=quantize != "hidden")
    if quantize == "convolutions":
        kernels = {id(layer.weight) for layer in model.modules() if isinstance(layer, _ConvNd)}
        names = [name for name in names if id(model.get_parameter(name)) in kernels]
    return [name for name in names if model.get_parameter(name).any()]
