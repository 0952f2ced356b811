"""What split learning sends: in each step a batch's activations and labels up and their gradients
down, and in each round the model's front.

Activations travel channels last. With top-k, only the largest of each example do, and their
positions are packed at the width that an example's size needs. All coding is on the host, so that
one copy to or from a device can serve many clients.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fl_lightning.codecs.backend import TORCH
from fl_lightning.codecs.base import ArrayCodec
from fl_lightning.codecs.floats import Float32
from fl_lightning.codecs.packing import pack, position_bits, unpack
from fl_lightning.codecs.payload import (
    Payload,
    WireError,
    expect_length,
    part,
    plain_view,
    read_plain,
    write_plain,
)
from fl_lightning.link.meter import coding
from fl_lightning.models.tensors import Tensors
from fl_lightning.seeding import Draw
from fl_lightning.tasks.base import Task


def label_shape(task: Task) -> tuple[int, ...]:
    """Return the shape of one example's targets."""
    spec = task.spec
    is_map = spec.name in ("segmentation", "language-model")
    return (
        () if spec.has_classes else spec.label_shape if is_map else (math.prod(spec.label_shape),)
    )


def label_bytes(task: Task) -> int:
    return math.prod(label_shape(task)) * task.target_dtype.itemsize


def select(activations: Tensor, kept: int | None) -> list[Tensor]:
    """Return a row of values to send for each example, and with top-k a row of their positions."""
    values = activations.flatten(1)
    if kept is None:
        return [values]
    positions = values.detach().abs().topk(kept, sorted=False).indices
    return [values.gather(1, positions), positions]


def read_values(codec: ArrayCodec, data: bytes, shape: tuple[int, int]) -> np.ndarray:
    """Return activations or gradients for a reader that joins them, and so may be read-only."""
    return plain_view(data, shape) if type(codec) is Float32 else codec.decode(data, shape)


class SentBatch(NamedTuple):
    labels: np.ndarray
    values: np.ndarray
    positions: np.ndarray | None = None

    def spread(self, size: int) -> np.ndarray:
        """Return all `size` activations of each example, with zeros for those not sent."""
        if self.positions is None:
            return self.values
        dense = np.zeros((len(self.values), size), np.float32)
        np.put_along_axis(dense, self.positions, self.values, 1)
        return dense

    def own_part(self, gradients: np.ndarray) -> np.ndarray:
        """Return the gradients of the values that were sent."""
        if self.positions is None:
            return gradients
        return np.take_along_axis(gradients.reshape(len(gradients), -1), self.positions, 1)


@dataclass(frozen=True)
class CutFormat:
    """All that the server and the clients must agree on to read a step's messages."""

    task: Task
    codec: ArrayCodec

    @cached_property
    def _labels(self) -> tuple[np.dtype, tuple[int, ...]]:
        return self.task.target_dtype, label_shape(self.task)

    def generator(self, draw: Draw) -> torch.Generator | None:
        """Return the generator that `write_values` takes. Float32 needs none."""
        return None if type(self.codec) is Float32 else draw.for_torch()

    def write_values(self, values: np.ndarray, generator: torch.Generator | None) -> bytes:
        if generator is None:
            return values.tobytes()
        return self.codec.encode(torch.from_numpy(values), generator)

    def write_batch(self, batch: SentBatch, size: int, draw: Draw) -> Payload:
        """`size` is the number of an example's activations, sent or not."""
        payload = {"labels": batch.labels.astype(self._labels[0]).tobytes()}
        if batch.positions is not None:
            payload["positions"] = pack(batch.positions, position_bits(size))
        return payload | {"activations": self.write_values(batch.values, self.generator(draw))}

    def read_batch(self, payload: Payload, count: int, size: int, kept: int | None) -> SentBatch:
        (dtype, shape), data = self._labels, part(payload, "labels")
        expect_length(data, count * math.prod(shape) * dtype.itemsize, f"{count} labels")
        labels = np.frombuffer(data, dtype).reshape(count, *shape)
        if dtype.kind != "f" and labels.max() >= max(2, self.task.spec.outputs):
            raise WireError("the labels are damaged")
        values = read_values(self.codec, part(payload, "activations"), (count, kept or size))
        if kept is None:
            return SentBatch(labels, values)
        positions = unpack(part(payload, "positions"), count * kept, position_bits(size))
        if positions.max() >= size:
            raise WireError("the positions are damaged")
        return SentBatch(labels, values, positions.reshape(count, kept))


@dataclass(frozen=True)
class Fronts:
    """Quantized, the parameters go down as they are and come back as their change.

    The server adds that change to its own float32 front, so the downlink's rounding never builds
    up. Running statistics, and everything in an unquantized front, travel as float32 values.
    """

    codec: ArrayCodec
    trained: Collection[str]

    @property
    def coded(self) -> Collection[str]:
        return () if isinstance(self.codec, Float32) else self.trained

    @coding()
    def write(
        self,
        front: Mapping[str, Tensor],
        generator: torch.Generator,
        since: Mapping[str, Tensor] | None = None,
    ) -> Payload:
        payload = write_plain(front, [name for name in front if name not in self.coded])
        for name in self.coded:
            values = front[name].detach()
            values = values if since is None else values - since[name]
            payload[f"codes/{name}"] = self.codec.encode(values, generator)
        return payload

    @coding()
    def read(self, payload: Payload, like: Mapping[str, Tensor], add: bool = False) -> Tensors:
        """The result is on the host. With `add`, the payload holds changes to `like`."""
        front = read_plain(payload, like, [name for name in like if name not in self.coded])
        for name in self.coded:
            data = part(payload, f"codes/{name}")
            values = self.codec.decode(data, like[name].shape, TORCH)
            front[name] = like[name] + values if add else values
        return front
