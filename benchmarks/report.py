"""Time `fl-lightning report` on 200 runs of 200 rounds: copies of one, under other settings."""

import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fl_lightning
from fl_lightning.runs.folder import RunFolder
from fl_lightning.runs.record import write_record
from fl_lightning.settings.reader import read_config

JOB = {"data.clients": 2, "data.train_size": 40, "data.test_size": 50, "model.widths": [4]}
JOB |= {"train.rounds": 200, "engine.name": "local"}
METHODS = ["fedavg", "fedpaq", "fedbif", "thrift", "signsgd"]


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        real = fl_lightning.run("digits", JOB, out=Path(temporary, "real"))
        for seeds in (5, 1):
            runs = Path(temporary, f"runs-{seeds}")
            grid = itertools.product(METHODS, range(1, 40 // seeds + 1), range(seeds))
            for index, (method, rate, seed) in enumerate(grid):
                settings = {"method.name": method, "train.lr": rate / 100, "seed": seed}
                config = read_config("digits", JOB | settings)
                copy = RunFolder(shutil.copytree(real.folder, runs / str(index)))
                copy.write_config(config)
                copy.write_summary(summary := {**real.summary, "config": config.to_dict()})
                write_record(copy.path, summary, real.metrics, ["model.safetensors"])
            command = [sys.executable, "-m", "fl_lightning", "report", runs, "--target", "50%"]
            began = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            print(f"{200 // seeds} groups: {time.perf_counter() - began:.1f} s (target: 15 s)")


if __name__ == "__main__":
    main()
