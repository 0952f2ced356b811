"""A model as named tensors."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

_WEIGHTED_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's own parameters and buffers (not copies), a tied one only once."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor))
    return dict(first_names.values())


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


def all_finite(tensors: Iterable[Tensor]) -> bool:
    # NaN and infinity survive a maximum, and the host waits for the device only once.
    peaks = [tensor.detach().float().abs().max() for tensor in tensors if tensor.numel()]
    return not peaks or bool(torch.stack(peaks).isfinite().all())


def share_equal(tensors: Sequence[Tensor], value: float) -> float:
    return sum(int((t == value).sum()) for t in tensors) / max(1, sum(t.numel() for t in tensors))


def trained_names(model: nn.Module) -> list[str]:
    return [name for name, tensor in model.named_parameters() if tensor.requires_grad]


def layer_weights(model: nn.Module, *, last: bool = True) -> list[str]:
    """Name the trained weights of the convolutions and linear layers, with the `last` or not."""
    names = {id(tensor): name for name, tensor in model.named_parameters()}
    weights = [layer.weight for layer in model.modules() if isinstance(layer, _WEIGHTED_LAYERS)]
    chosen = weights if last else weights[:-1]
    return list(dict.fromkeys(names[id(weight)] for weight in chosen if weight.requires_grad))
