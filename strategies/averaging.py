"""Averages over clients, built one reply at a time so that replies need not be held."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping

import torch
from torch import Tensor

from fl_lightning.codecs.payload import Payload, decode_count, decode_number, part
from fl_lightning.models.tensors import Tensors
from fl_lightning.wire.messages import reading

from .base import Metrics, Replies

Named = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


class WeightedMean:
    """Σ p_k · x_k for named tensors, with p_k a client's share among those that sent the tensor.

    Sums are in float64, so a value on which all clients agree comes back exactly. Those of
    `changes` need no more than their own type, which halves the server's memory.
    """

    def __init__(self, changes: Container[str] = ()) -> None:
        self._sums: Tensors = {}
        self._types: dict[str, torch.dtype] = {}
        self._changes, self._examples = changes, Counter[str]()

    def add(self, tensors: Named, examples: int) -> None:
        for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
            if name not in self._sums:
                dtype = tensor.dtype if name in self._changes else torch.float64
                self._sums[name] = torch.zeros_like(tensor, dtype=dtype)
                self._types[name] = tensor.dtype
            self._sums[name].add_(tensor, alpha=examples)
            self._examples[name] += examples

    def result(self, like: Mapping[str, Tensor] | None = None) -> Tensors:
        """Use the sums up. The means have the types of `like`, or else of what was added."""
        means = {}
        for name in list(self._sums):
            mean = self._sums.pop(name).div_(self._examples[name])
            dtype = self._types[name] if like is None else like[name].dtype
            means[name] = (mean if dtype.is_floating_point else mean.round()).to(dtype)
        return means


def average_replies(
    replies: Replies,
    decode: Callable[[int, Payload], Named],
    like: Mapping[str, Tensor] | None,
    changes: Container[str] = (),
) -> tuple[Tensors, Metrics]:
    """Return the mean of the decoded replies and of their losses; both empty if none came.

    The means have the types of `like`. Those named in `changes` are summed in float32.
    """
    mean, examples, loss = WeightedMean(changes), 0, 0.0
    for client, payload in replies:
        with reading(client):
            count = decode_count(part(payload, "examples"))
            mean.add(decode(client, payload), count)
            if "no-loss" not in payload:
                loss += count * decode_number(part(payload, "loss"))
                examples += count
    return mean.result(like), {"train_loss": loss / examples} if examples else {}
