"""Averages over clients, built one reply at a time so that replies need not be held."""

from collections import Counter
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from fl_lightning.codecs.payload import Payload, decode_count, decode_number, part
from fl_lightning.models.tensors import Tensors

from .base import Metrics, Replies, reading


class WeightedMean:
    """Σ p_k · x_k for named tensors, with p_k a client's share among those that sent the tensor.

    Sums are in float64, so a value on which all clients agree comes back exactly. An integer
    tensor of `like` stays an integer.
    """

    def __init__(self) -> None:
        self._sums: Tensors = {}
        self._examples: Counter[str] = Counter()

    def add(self, tensors: Mapping[str, Tensor], examples: int) -> None:
        for name, tensor in tensors.items():
            if name not in self._sums:
                self._sums[name] = torch.zeros_like(tensor, dtype=torch.float64)
            self._sums[name].add_(tensor, alpha=examples)
            self._examples[name] += examples

    def result(self, like: Mapping[str, Tensor]) -> Tensors:
        means = {}
        for name, total in self._sums.items():
            mean, dtype = total / self._examples[name], like[name].dtype
            means[name] = (mean if dtype.is_floating_point else mean.round()).to(dtype)
        return means


def average_replies(
    replies: Replies, decode: Callable[[int, Payload], Tensors], like: Mapping[str, Tensor]
) -> tuple[Tensors, Metrics]:
    """Return the mean of the decoded replies and of their losses; both empty if none came."""
    mean, examples, loss = WeightedMean(), 0, 0.0
    for client, payload in replies:
        with reading(client):
            count = decode_count(part(payload, "examples"))
            mean.add(decode(client, payload), count)
            if "no-loss" not in payload:
                loss += count * decode_number(part(payload, "loss"))
                examples += count
    return mean.result(like), {"train_loss": loss / examples} if examples else {}
