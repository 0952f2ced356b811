"""Thrift's codec against a plain copy: python benchmarks/thrift_codec.py."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from fl_lightning.codecs.base import Context
from fl_lightning.codecs.spec import ModelSpec
from fl_lightning.codecs.thrift.codec import Thrift
from fl_lightning.machine import keep_freed_memory, usable_cpus
from fl_lightning.models.architectures import resnet
from fl_lightning.tasks.spec import TaskSpec

BITS = 0.45


def gaussian(counts: list[int]) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {str(number): rng.standard_normal(n, np.float32) for number, n in enumerate(counts)}


def copies(counts: list[int], turns: int = 7) -> tuple[float, float]:
    """Return the median time of encoding and of decoding, each over that of a copy."""
    change, targets = gaussian(counts), gaussian(counts)
    context = Context(0, ModelSpec.of(change))
    encode = partial(Thrift(BITS).encode, change, None, context)
    cases: list[Callable[[], object]] = [
        lambda: [np.copyto(targets[name], values) for name, values in change.items()],
        encode,
        partial(Thrift().decode, encode()[0], None, context),
    ]
    seconds: list[list[float]] = [[] for _ in cases]
    for _ in range(turns):
        for case, times in zip(cases, seconds, strict=True):
            began = time.perf_counter()
            case()
            times.append(time.perf_counter() - began)
    copy, encoding, decoding = map(statistics.median, seconds)
    return encoding / copy, decoding / copy


if __name__ == "__main__":
    keep_freed_memory()
    model = resnet(TaskSpec(32, 32, tuple("0123456789"), (0.5,) * 3, (0.5,) * 3), (2, 2, 2, 2))
    resnet18 = [parameter.numel() for parameter in model.parameters()]
    print(f"On {usable_cpus()} cores\n\n| Tensors | Encode | Decode |\n|---|---|---|")
    for name, counts in (
        ("ResNet-18's", resnet18),
        ("BERT's embedding, 30,522 × 384", [30_522 * 384]),
        ("One of a prime length, 10,000,019", [10_000_019]),
        ("A hundred of a prime length, 100,003", [100_003] * 100),
    ):
        print(f"| {name} |", "{:.0f} | {:.1f} |".format(*copies(counts)))
