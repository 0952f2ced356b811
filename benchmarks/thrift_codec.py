"""Thrift's codec against a plain copy, in time and memory: python benchmarks/thrift_codec.py."""

import statistics
import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np

from fl_lightning.codecs.rotated import RotatedCode
from fl_lightning.machine import keep_freed_memory, usable_cpus
from fl_lightning.models.resnet import resnet
from fl_lightning.tasks.spec import TaskSpec

BITS = 0.45


def gaussian(counts: list[int]) -> list[np.ndarray]:
    return [np.random.default_rng(0).standard_normal(count, np.float32) for count in counts]


def copies(counts: list[int], threads: int, turns: int = 7) -> tuple[float, float]:
    """Return the median time of encoding and of decoding, each over that of a copy."""
    vectors, targets = gaussian(counts), gaussian(counts)
    code = RotatedCode(BITS, counts, key=0, has_blocks=True, threads=threads)
    encode = partial(code.encode, vectors, [1] * len(counts))
    cases: list[Callable[[], object]] = [
        lambda: [np.copyto(*pair) for pair in zip(targets, vectors, strict=True)],
        encode,
        partial(code.decode, encode()[0]),
    ]
    seconds: list[list[float]] = [[] for _ in cases]
    for _ in range(turns):
        for case, times in zip(cases, seconds, strict=True):
            began = time.perf_counter()
            case()
            times.append(time.perf_counter() - began)
    copy, encoding, decoding = map(statistics.median, seconds)
    return encoding / copy, decoding / copy


def extra_memory(counts: list[int]) -> float:
    """Return encoding's peak beyond its input and the decoded change, in copies of the model."""
    vectors = gaussian(counts)
    tracemalloc.start()
    RotatedCode(BITS, counts, key=0, has_blocks=True).encode(vectors, [1] * len(counts))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / (4 * sum(counts)) - 1


if __name__ == "__main__":
    keep_freed_memory()
    model = resnet(TaskSpec(32, 32, tuple("0123456789"), (0.5,) * 3, (0.5,) * 3), (2, 2, 2, 2))
    resnet18 = [parameter.numel() for parameter in model.parameters()]
    print("| Tensors | Threads | Encode | Decode |\n|---|---|---|---|")
    for name, counts, threads in (
        ("ResNet-18's", resnet18, 1),
        ("ResNet-18's", resnet18, usable_cpus()),
        ("BERT's embedding, 30,522 × 384", [30_522 * 384], 1),
        ("One of a prime length, 10,000,019", [10_000_019], 1),
        ("A hundred of a prime length, 100,003", [100_003] * 100, 1),
    ):
        print(f"| {name} | {threads} |", "{:.0f} | {:.1f} |".format(*copies(counts, threads)))
    print(f"Extra memory at 100 million values: {extra_memory([10**7] * 10):.2f} copies")
