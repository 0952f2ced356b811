"""Peak memory and disk of real runs, beside the estimate that is made before training.

    python benchmarks/memory.py fedbif/cifar10 "" "method.virtual=inherit"

Each case is a quoted list of overrides. The data is random images of CIFAR's shape. Memory is PSS,
summed over the command and all its descendants, Ray's included. Linux only.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from speed.jobs import write_images

from fl_lightning.data.federation import load_federation
from fl_lightning.settings.reader import parse_overrides, read_config
from fl_lightning.training.footprint import estimate


def watch(arguments: list[str], out: Path, interval: float = 0.2) -> Iterator[int]:
    """Run `fl-lightning run`, yielding its memory in bytes every `interval` seconds."""
    command = [sys.executable, "-m", "fl_lightning", "run", *arguments, "--out", str(out)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            memory = 0
            with suppress(psutil.Error):
                for member in (process, *process.children(recursive=True)):
                    with suppress(psutil.Error):
                        memory += member.memory_full_info().pss
            yield memory
            time.sleep(interval)
    if process.returncode:
        sys.exit(process.returncode)


def folder_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):
            total += path.stat().st_size
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--images", type=int, default=640, help="training images")
    args = parser.parse_args()

    for case in args.cases:
        with tempfile.TemporaryDirectory() as temporary:
            words = write_images(Path(temporary, "images.npz"), args.images, test=128)
            words += ["train.rounds=5", "train.local_epochs=1", *shlex.split(case)]
            config = read_config(args.job, parse_overrides(words))
            expected = estimate(config, load_federation(config))
            out = Path(temporary, "run")
            samples = [
                (memory, folder_bytes(out), folder_bytes(out / "scratch"))
                for memory in watch([args.job, *words], out)
            ]
        memory, disk, state = (max(column) / 2**30 for column in zip(*samples, strict=True))
        print(
            f"{case or args.job}\n"
            f"  memory {memory:.2f} GiB (estimate {expected.memory / 2**30:.2f})"
            f"  disk {disk:.2f} GiB (estimate {expected.disk / 2**30:.2f})"
            f"  of which clients' state {state:.2f} GiB",
            flush=True,
        )


if __name__ == "__main__":
    main()
