"""The forms that an example of a user's Dataset may take, and a batch of them likewise.

It is a sequence that ends in the label, or a mapping that has one of `LABEL_KEYS`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fl_lightning.errors import InputError

LABEL_KEYS = ("label", "labels", "target", "y")
_NO_INPUTS = ("id", "idx", "index")

Batch = Any


def label_key(item: Any) -> Any:
    """Return where in an example or a batch the label is."""
    if isinstance(item, Mapping):
        if key := next((key for key in LABEL_KEYS if key in item), None):
            return key
        raise InputError(f"an example has the keys {list(item)}, but none of {LABEL_KEYS}")
    if isinstance(item, tuple | list) and len(item) > 1:
        return -1
    raise InputError(f"an example must be (input, label) or a dict, not {type(item).__name__}")


def label_of(item: Any) -> int:
    label = item[label_key(item)]
    values = np.asarray(label.cpu() if isinstance(label, Tensor) else label)
    if values.size != 1 or values.dtype.kind not in "biuf" or values.item() % 1 or values < 0:
        raise InputError(f"a label must be a class number from 0, but one is {label!r:.60}")
    return int(values.item())


def as_tensors(value: Any) -> Any:
    """Turn an example's arrays, images and lists of numbers into tensors, floats as float32."""
    if isinstance(value, Image.Image):
        from torchvision.transforms.functional import to_tensor

        return to_tensor(value)
    if isinstance(value, Mapping):
        return {key: as_tensors(each) for key, each in value.items()}
    is_numbers = isinstance(value, list) and value and isinstance(value[0], int | float | np.number)
    if is_numbers or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        value = torch.from_numpy(np.array(value))
    if isinstance(value, Tensor):
        value = value.detach().as_subclass(Tensor).cpu()
        return value.float() if value.is_floating_point() else value
    return tuple(map(as_tensors, value)) if isinstance(value, tuple | list) else value


def inputs_of(item: Any) -> tuple[Sequence[Any], dict[str, Tensor]]:
    """Return a model's arguments. A mapping's tensors go by name, if there are several."""
    key = label_key(item)
    if not isinstance(item, Mapping):
        return item[:-1], {}
    skipped = (key, *_NO_INPUTS)
    named = {
        name: it for name, it in item.items() if name not in skipped and isinstance(it, Tensor)
    }
    return (list(named.values()), {}) if len(named) == 1 else ((), named)


def classify(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the logits and the labels."""
    positional, named = inputs_of(batch)
    output = model(*positional, **named)
    return getattr(output, "logits", output), batch[label_key(batch)]
