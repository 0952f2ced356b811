"""What crosses the cut in one step: a batch's activations and labels up, their gradients down.

Activations travel channels last. With top-k, only the largest of each example do, and
their positions are packed at the width that an example's size needs.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fl_lightning.codecs.base import ArrayCodec
from fl_lightning.codecs.packing import pack, position_bits
from fl_lightning.codecs.payload import Payload, WireError, expect_length, part
from fl_lightning.codecs.torch_backend import TorchBackend, unpack
from fl_lightning.tasks.base import Task
from fl_lightning.wire.stopwatch import coding


def label_shape(task: Task) -> tuple[int, ...]:
    """Return the shape of one example's targets."""
    spec = task.spec
    is_map = spec.name in ("segmentation", "language-model")
    return (
        () if spec.has_classes else spec.label_shape if is_map else (math.prod(spec.label_shape),)
    )


def label_bytes(task: Task) -> int:
    return math.prod(label_shape(task)) * task.target_dtype.itemsize


@dataclass(frozen=True)
class Received:
    """One client's batch at the server."""

    values: Tensor
    """What was sent, and so what a gradient is returned for."""
    activations: Tensor
    """Computed from `values`, in the shape in which they were sent."""
    labels: Tensor


@coding()
def write_batch(
    activations: Tensor,
    labels: Tensor,
    task: Task,
    kept: int | None,
    codec: ArrayCodec,
    generator: torch.Generator,
) -> tuple[Tensor, Payload]:
    """Return the values that are sent, still in the client's graph, and the payload."""
    values = activations.flatten(1)
    payload = {"labels": labels.cpu().numpy().astype(task.target_dtype).tobytes()}
    if kept is not None:
        positions = values.detach().abs().topk(kept, sorted=False).indices
        payload["positions"] = pack(positions, position_bits(values.shape[1]))
        values = values.gather(1, positions)
    return values, payload | {"activations": codec.encode(values.detach(), generator)}


@coding()
def read_batch(
    payload: Payload,
    count: int,
    shape: tuple[int, ...],
    task: Task,
    kept: int | None,
    codec: ArrayCodec,
    device: torch.device,
) -> Received:
    size, data = math.prod(shape), part(payload, "labels")
    expect_length(data, count * label_bytes(task), f"{count} labels")
    labels = np.frombuffer(data, task.target_dtype).reshape(count, *label_shape(task))
    labels = labels.astype(np.float32 if labels.dtype.kind == "f" else np.int64)
    if labels.dtype.kind != "f" and labels.max() >= max(2, task.spec.outputs):
        raise WireError("the labels are damaged")
    values = codec.decode(part(payload, "activations"), (count, kept or size), TorchBackend(device))
    dense = values.requires_grad_()
    if kept is not None:
        positions = unpack(part(payload, "positions"), count * kept, position_bits(size))
        if int(positions.max()) >= size:
            raise WireError("the positions are damaged")
        places = positions.to(device, torch.int64).view(count, kept)
        dense = values.new_zeros(count, size).scatter(1, places, values)
    return Received(values, dense.view(count, *shape), torch.from_numpy(labels).to(device))
