"""All that needs a GPU, in one command and one report: make gpu-check. See docs/gpus.md."""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path

import torch

from benchmarks.gpu_check import batching, families, timing
from benchmarks.gpu_check.report import Section
from fl_lightning.machine import processor_name, usable_cpus
from fl_lightning.models.devices import gpu_problem

REPOSITORY = Path(__file__).parents[2]
TEST_SECONDS = 240


def run_tests(selection: str) -> Iterator[Section]:
    """Run tests/gpu in a process of its own, which picks the real GPU if there is one."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/gpu", "-k", selection]
    if importlib.util.find_spec("xdist"):
        command += ["--numprocesses", str(min(4, usable_cpus()))]
    done = subprocess.run(
        [*command, "-m", "not slow"],
        cwd=REPOSITORY,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TEST_SECONDS,
    )
    shown = done.stdout[-20_000:] if done.returncode else done.stdout.splitlines()[-1]
    yield Section("Tests", f"```\n{shown}\n```", passed=done.returncode == 0)


def guarded(title: str, part: Callable[[], Iterator[Section]]) -> Iterator[Section]:
    """Report a part that crashes, and go on: time on a GPU may be too scarce to try again."""
    try:
        yield from part()
    except Exception:
        yield Section(title, f"```\n{traceback.format_exc()}```", passed=False)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"), help="the report")
    parser.add_argument(
        "--simulated", action="store_true", help="rehearse on the simulated GPU, with tiny jobs"
    )
    parser.add_argument("--tests", default="", help="run only these tests, as pytest's -k")
    parser.add_argument(
        "--configs", default="", help="time only the paper configs that match this expression"
    )
    return parser.parse_args()


def main() -> int:
    arguments, began = parse_arguments(), time.perf_counter()
    if arguments.simulated:
        from tests.gpu.simulated import simulated_gpu

        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        device = simulated_gpu()
    elif (problem := gpu_problem()) or not torch.cuda.device_count():
        print(
            f"error: gpu-check needs a GPU, but {problem or 'torch sees none'}; "
            "`make gpu-check ARGS=--simulated` rehearses it without one",
            file=sys.stderr,
        )
        return 1
    else:
        device = nullcontext()

    with device, tempfile.TemporaryDirectory() as folder, arguments.out.open("w") as report:
        scale = timing.REHEARSAL if arguments.simulated else timing.FULL
        configs = [name for name in timing.paper_configs() if re.search(arguments.configs, name)]
        parts = {
            "Tests": lambda: run_tests(arguments.tests),
            "Repeating": lambda: families.check(Path(folder), arguments.simulated),
            "Batching": lambda: batching.check(Path(folder), scale),
            "Timing": lambda: timing.check(Path(folder), configs, scale),
        }

        def write(text: str) -> None:
            for file in (report, sys.stdout):
                print(text, file=file, flush=True)

        machine = f"{torch.cuda.get_device_name(0)}, {processor_name()}, torch {torch.__version__}"
        write(f"# GPU check\n\nOn: {machine}.\n")
        if arguments.simulated:
            write("**This is a rehearsal. Its times say nothing about a GPU.**\n")
        failed = []
        for title, part in parts.items():
            for section in guarded(title, part):
                write(section.markdown())
                failed += [] if section.passed else [section.title]
        verdict = f"FAILED: {', '.join(failed)}" if failed else "Passed"
        write(f"{verdict}, in {time.perf_counter() - began:.0f} s.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
