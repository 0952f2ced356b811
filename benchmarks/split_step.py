"""What a HeteroSFL step costs beside its arithmetic, with its clients batched and not.

    python -m benchmarks.split_step

It counts a step's operations on the simulated GPU, and times one on the CPU with a model that is
too small to matter. Neither is a time on a GPU.
"""

import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.speed.jobs import write_images
from fl_lightning.data.federation import load_federation
from fl_lightning.engines.local import LocalEngine
from fl_lightning.engines.worker import Job
from fl_lightning.models.devices import torch_settings_restored
from fl_lightning.settings.reader import read_config
from fl_lightning.training.loop import Training
from tests.gpu.simulated import simulated_gpu

CONFIGS = {"10 × 13": "heterosfl/cifar10", "50 × 3": "heterosfl/cifar10-50-clients"}
TINY_MODEL = {"model": {"name": "cnn", "widths": [2, 2], "cut": 1}, "method.channels": [1, 2]}


@contextmanager
def training_of(name: str, steps: int, side: int, overrides: dict[str, Any]) -> Iterator[Training]:
    """Yield a paper's job on random images, with that many steps a round and no test pass."""
    paper = read_config(name)
    with tempfile.TemporaryDirectory() as folder:
        images = Path(folder, "images.npz")
        write_images(images, paper.data.clients * paper.train.batch_size * steps, 16, side)
        job = {
            "data": {"name": "npz", "root": images, "partition": "iid"},
            "train": {"lr": 1e-3, "server_lr": 1e-3, "evaluate_every": 1000},
            "engine.name": "local",
        }
        config = read_config(name, job | overrides)
        with (
            torch_settings_restored(config.engine),
            LocalEngine(Job(config, load_federation(config))) as engine,
        ):
            yield Training(engine)


def step_counts(name: str, *, batched: bool, side: int = 32) -> Counter[str]:
    """Return what a round of two steps takes of the GPU, less one of a single step."""
    counts = []
    for steps in (1, 2):
        job = {"engine.device": "cuda", "engine.batch_clients": batched}
        with simulated_gpu() as gpu, training_of(name, steps, side, job) as training:
            gpu.counts.clear()
            training.run_round()
            counts.append(gpu.counts.copy())
    return counts[1] - counts[0]


def host_seconds(name: str, steps: int = 100, rounds: int = 5) -> list[float]:
    """Return the median time of a step, unbatched and batched. Rounds take turns."""
    jobs = [TINY_MODEL | {"engine.device": "cpu", "engine.batch_clients": b} for b in (False, True)]
    with (
        training_of(name, steps, 4, jobs[0]) as plain,
        training_of(name, steps, 4, jobs[1]) as fast,
    ):

        def seconds(training: Training) -> float:
            began = time.perf_counter()
            training.run_round()
            return (time.perf_counter() - began) / steps

        _, *turns = ([seconds(plain), seconds(fast)] for _ in range(1 + rounds))
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def main() -> None:
    print("| Clients × batch | Batched | Operations | Waits | Copies | Host time, ms |")
    print("|---" * 6 + "|")
    for title, name in CONFIGS.items():
        for batched, seconds in zip((False, True), host_seconds(name), strict=True):
            counts = step_counts(name, batched=batched)
            figures = counts["launch"], counts["wait"], counts["to_gpu"] + counts["to_host"]
            cells = title, "yes" if batched else "no", *figures, f"{1000 * seconds:.1f}"
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
