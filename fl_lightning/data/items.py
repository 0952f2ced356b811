"""The forms that an example of a user's Dataset may take, and a batch of them likewise.

It is a sequence that ends in the label, or a mapping that has one of `LABEL_KEYS`. Anything else
has no label, except that tokens under ``input_ids`` are their own.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fl_lightning.errors import InputError
from fl_lightning.tasks.base import IGNORED, Task

LABEL_KEYS = ("label", "labels", "target", "y", "fine_label")
_NO_INPUTS = ("id", "idx", "index")

BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
"""Those by which a LightningModule or a LightningDataModule changes a batch, in order."""
_LIGHTNINGS = ("lightning.pytorch.core", "pytorch_lightning.core")

Batch = Any


def lightning_base(value: object, *names: str) -> type | None:
    """Return an object's base class of one of these names, in either of Lightning's packages."""
    bases = (cls for cls in type(value).__mro__ if cls.__module__.startswith(_LIGHTNINGS))
    return next((cls for cls in bases if cls.__name__ in names), None)


def overrides(value: object, hook: str) -> bool:
    """Return whether this is a LightningModule or a LightningDataModule that defines a hook."""
    base = lightning_base(value, "LightningModule", "LightningDataModule")
    return base is not None and getattr(type(value), hook) is not getattr(base, hook)


def label_key(item: Any, named: str = "") -> Any:
    """Return where in an example or a batch the label is, or None. The user may have `named` it."""
    if isinstance(item, Mapping):
        return next((key for key in (named, *LABEL_KEYS) if key in item), None)
    return -1 if isinstance(item, tuple | list) and len(item) > 1 else None


def labels_of(item: Any, named: str = "") -> Any:
    """Return the label of an example or the labels of a batch, or None."""
    if (key := label_key(item, named)) is not None:
        return item[key]
    if isinstance(item, Mapping) and isinstance(tokens := item.get("input_ids"), Tensor):
        mask = item.get("attention_mask")
        return tokens if mask is None else tokens.masked_fill(mask == 0, IGNORED)
    return None


def as_tensors(value: Any) -> Any:
    """Turn an example's arrays, images and lists of numbers into tensors, floats as float32."""
    if isinstance(value, Image.Image):
        if value.mode.startswith("I"):  # torchvision would read 16 bits as signed, and unscaled
            return torch.from_numpy(np.asarray(value).astype(np.float32) / 65535)[None]
        from torchvision.transforms.functional import to_tensor

        return to_tensor(value)
    if isinstance(value, Mapping):
        return {key: as_tensors(each) for key, each in value.items()}
    is_numbers = isinstance(value, list) and value and isinstance(value[0], int | float | np.number)
    if is_numbers or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
        value = torch.from_numpy(np.array(value))
    if isinstance(value, Tensor):
        value = value.detach().as_subclass(Tensor).cpu()
        if value.dtype in (torch.uint16, torch.uint32):  # which torch can hardly compute with
            return value.long()
        return value.float() if value.is_floating_point() else value
    return tuple(map(as_tensors, value)) if isinstance(value, tuple | list) else value


def as_example(item: Any, named: str = "") -> Any:
    """Return `as_tensors` of an example. A label that is an image is a mask of class numbers."""
    if (key := label_key(item, named)) is not None and isinstance(item[key], Image.Image):
        item = dict(item) if isinstance(item, Mapping) else list(item)
        item[key] = np.asarray(item[key]).astype(np.int64)
    return as_tensors(tuple(item) if key == -1 else item)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each)


def inputs_of(item: Any, named: str = "") -> tuple[Sequence[Any], dict[str, Tensor]]:
    """Return an example's inputs. A mapping's tensors go by name, if there are several."""
    key = label_key(item, named)
    if isinstance(item, tuple | list):
        return item if key is None else item[:-1], {}
    if not isinstance(item, Mapping):
        return (item,), {}
    skipped = (key, *_NO_INPUTS)
    tensors = {k: it for k, it in item.items() if k not in skipped and isinstance(it, Tensor)}
    return (list(tensors.values()), {}) if len(tensors) == 1 else ((), tensors)


def arguments_of(
    model: nn.Module, batch: Batch, named: str = ""
) -> tuple[Sequence[Any], dict[str, Tensor]]:
    """Return a batch's inputs, less those columns that the model's `forward` does not take."""
    positional, tensors = inputs_of(batch, named)
    if not tensors or (taken := _parameters(type(model).forward)) is None:
        return positional, tensors
    if taken & tensors.keys():
        return (), {name: it for name, it in tensors.items() if name in taken}
    # It takes one input under another name. A lone number for each example is an id or the like.
    large = [it for it in tensors.values() if it.dim() > 1]
    return (large, {}) if len(large) == 1 else ((), tensors)


@cache
def _parameters(forward: Any) -> frozenset[str] | None:
    """Name the arguments of a class's `forward`, unless it takes any."""
    parameters = inspect.signature(forward).parameters
    is_open = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return None if is_open else frozenset(parameters)


def output_of(model: nn.Module, batch: Batch, named: str = "") -> Tensor:
    """Return what a model computes, from within the objects of transformers or torchvision too."""
    positional, tensors = arguments_of(model, batch, named)
    output = model(*positional, **tensors)
    if isinstance(output, Tensor):
        return output
    found = getattr(output, "logits", None)
    if found is None and isinstance(output, Mapping):
        found = output.get("logits", output.get("out"))
    if not isinstance(found, Tensor):
        raise InputError(
            f"forward returns a {type(output).__name__}; it must return one tensor or an object "
            "with logits, unless the model has a training_step of its own"
        )
    return found


def predict(model: nn.Module, batch: Batch, task: Task) -> tuple[Tensor, Tensor]:
    """Return a batch's scores and targets."""
    named = task.spec.label_key
    output = output_of(model, batch, named)
    if task.spec.final_layer == "softmax":
        output = output.clamp(min=torch.finfo(output.dtype).tiny).log()
    elif task.spec.final_layer == "sigmoid":
        output = output.logit(torch.finfo(output.dtype).eps)
    return task.scores(output), task.targets(labels_of(batch, named))
