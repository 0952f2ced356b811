"""What Thrift adds to a client's round for 11M values: python -m benchmarks.large_layer.

The model is given as an instance and as a function. Times are in plain copies of its large layer.
"""

import csv
import statistics
import tempfile
import timeit
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
from torch import nn

import fl_lightning

WIDTH, CLIENTS = 3317, 2
JOB = {"engine.name": "local", "data.clients": CLIENTS, "train.rounds": 7, "train.local_steps": 1}


def wide() -> nn.Module:
    layers = nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(WIDTH, 10))


def round_seconds(method: str, model: nn.Module | Callable[[], nn.Module]) -> float:
    with tempfile.TemporaryDirectory() as temporary:
        out = Path(temporary, "run")
        fl_lightning.run("digits", JOB | {"method.name": method}, model=model, out=out)
        rows = csv.DictReader((out / "metrics.csv").read_text().splitlines())
        return statistics.median(b - a for a, b in pairwise(float(x["wall_seconds"]) for x in rows))


def main() -> None:
    source, target = np.ones((2, WIDTH**2), np.float32)
    copy = statistics.median(timeit.repeat(lambda: np.copyto(target, source), number=1, repeat=25))
    for name, model in ("An instance", wide()), ("A function", wide):
        added = round_seconds("thrift", model) - round_seconds("fedavg", model)
        print(f"{name}: {added / copy / CLIENTS:.0f} copies a client, of {copy * 1e3:.1f} ms each")


if __name__ == "__main__":
    main()
