"""The three kinds of measurement: rounds, start-up and codecs."""

import json
import os
import re
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from jobs import Job
from turns import Contestant

from fl_lightning.offline import confine_ray

HERE = Path(__file__).parent.absolute()
OURS = [sys.executable, "-m", "fl_lightning", "run"]
PATIENCE_SECONDS = 45
"""A contestant that has been timed for this long, over three rounds or more, has no more turns."""


@contextmanager
def _workplace(args: Namespace) -> Iterator[tuple[Path, dict[str, str]]]:
    """Yield a folder, and an environment in which no contestant calls out or leaves files."""
    confine_ray()
    with tempfile.TemporaryDirectory(
        prefix="fl-", dir="/tmp"
    ) as folder:  # short, for Ray's sockets
        # Without this file, a stock Ray asks cloud metadata addresses where it is.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        env = {**os.environ, "HOME": folder, "TMPDIR": folder, "PYTHONUNBUFFERED": "1"}
        yield Path(folder), env | ({"CUDA_VISIBLE_DEVICES": ""} if args.device == "cpu" else {})


def _commands(path: Path, args: Namespace) -> dict[str, list[Any]]:
    commands = {
        "ours": [*OURS, path],
        "floor": [sys.executable, HERE / "floor.py", path],
        "stock": [sys.executable, HERE / "stock.py"],
    }
    if args.pfl and path.stem == "fedavg":
        ranks = 1 if args.device == "cuda" else args.cores  # its ranks cannot share a GPU
        launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        commands["pfl"] = [args.pfl, *launch, f"--nproc-per-node={ranks}", HERE / "pfl_fedavg.py"]
    return {who: command for who, command in commands.items() if who in args.contestants}


def rounds(job: Job, args: Namespace) -> dict[str, Any]:
    """Start the contestants one by one, then give each a round in turn."""
    with _workplace(args) as (folder, env), ExitStack() as stack:
        field, results = {}, {}
        for method in (*job.methods, *job.beside):
            path = job.write(folder, method, args.device, args.cores)
            own = env | {"BENCHMARK_JOB": str(path), "PYTHONPATH": str(HERE)}
            for who, command in _commands(path, args).items():
                if method in job.beside and who != "ours":
                    continue
                name = f"{method} {who}"
                field[name] = stack.enter_context(closing(Contestant(command, folder / name, own)))
                results[name] = {"first": field[name].start(), "seconds": []}
        for _ in range(args.rounds):
            for name, contestant in field.items():
                seconds = results[name]["seconds"]
                if len(seconds) < 3 or sum(seconds) < PATIENCE_SECONDS:
                    seconds.append(contestant.next_round())
        return {name: results[name] | {"memory": field[name].peak_memory} for name in field}


def start_up(args: Namespace) -> dict[str, list[float]]:
    """Time the `digits` config to its first round's start and end, beside a bare import."""
    commands = {"import": [sys.executable, "-c", "import torch, lightning, flwr; print('done')"]}
    for engine in ("local", "ray"):
        commands[engine] = [
            *OURS,
            "digits",
            f"engine.name={engine}",
            f"engine.device={args.device}",
        ]
    seconds: dict[str, list[float]] = {}
    with _workplace(args) as (folder, env):
        for _ in range(args.rounds):
            for name, command in commands.items():
                with closing(Contestant(command, folder / name, env)) as contestant:
                    seconds.setdefault(name, []).append(began := contestant.start(re.compile(".")))
                    if name != "import":
                        ended = began + contestant.next_round()
                        seconds.setdefault(f"{name} ended", []).append(ended)
    return seconds


def codecs(args: Namespace) -> dict[str, Any]:
    return json.loads(
        subprocess.check_output([sys.executable, HERE / "codec_times.py", args.device])
    )
