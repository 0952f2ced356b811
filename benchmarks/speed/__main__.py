"""Time this project beside stock Flower, pfl-research and a bare loop. Linux only.

python benchmarks/speed [PART ...] [--pfl VENV/bin/python] [--device cuda] [--out DIR]
"""

import argparse
import json
import os
import sys
from functools import partial
from pathlib import Path

import measure
from jobs import JOBS
from tables import NAMES, print_tables

from fl_lightning.machine import processor_name

PARTS = {name: partial(measure.rounds, job) for name, job in JOBS.items()}
PARTS |= {"start-up": measure.start_up, "codecs": measure.codecs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--contestants", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument("--pfl", type=os.path.abspath, help="a Python that has pfl and torch")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--cores", type=int, default=2, help="and as many workers")
    parser.add_argument("--rounds", type=int, default=7, help="that are timed, after the first")
    parser.add_argument("--out", type=Path, help="keeps each finished part, which is then skipped")
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"{unknown.pop()} is not one of {', '.join(PARTS)}")
    if not 0 < args.cores <= len(cores) or args.rounds < 1:
        parser.error(f"--cores must be 1 to {len(cores)}, and --rounds at least 1")
    if args.device == "cuda":
        import torch

        if not torch.cuda.is_available():
            parser.error("--device cuda: torch sees no GPU")
    os.sched_setaffinity(0, cores[: args.cores])

    results = {}
    for part in args.parts or PARTS:
        kept = args.out and args.out / f"{part}-{args.device}-{args.cores}.json"
        if kept and kept.exists():
            results[part] = json.loads(kept.read_text())
            continue
        print(f"timing {part}", file=sys.stderr, flush=True)
        results[part] = PARTS[part](args)
        if kept:
            args.out.mkdir(parents=True, exist_ok=True)
            kept.write_text(json.dumps(results[part]))
    print(f"{args.cores} cores of {processor_name()}, on {args.device}: median (least to most)")
    print_tables(results)


if __name__ == "__main__":
    main()
