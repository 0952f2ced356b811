"""Unlike jobs, each plain and at Thrift's defaults: python -m benchmarks.harm.

A job passes if it ends within 2 points of accuracy or 10% of the error, and saves 10× where its
model has 10,000 values. Results are added to a file, from which an interrupted run goes on.
"""

import argparse
import json
import logging
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

from benchmarks.harm.jobs import TUNED
from benchmarks.harm.kinds import Outcome
from benchmarks.harm.later_jobs import LATER

JOBS = TUNED | LATER


def outcome_of(name: str, seed: int, codec: dict[str, float] | None, file: Path) -> Outcome:
    key, lines = [name, seed, codec], file.read_text().splitlines() if file.exists() else []
    for known, outcome in map(json.loads, lines):
        if known == key:
            return Outcome(*outcome)
    outcome = JOBS[name](seed, codec)
    with file.open("a") as stream:
        print(json.dumps([key, outcome]), file=stream)
    return outcome


def mean_of(outcomes: list[Outcome]) -> Outcome:
    score, saving = np.mean([(each.score, each.saving) for each in outcomes], 0)
    return outcomes[0]._replace(score=score, saving=saving)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(JOBS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--bits", type=float, help="in place of the default")
    parser.add_argument("--out", type=Path, default=Path("harm.jsonl"))
    arguments, failures = parser.parse_args(), 0
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| Job | | Values | Plain | Thrift | Saving | |\n|---|---|--:|--:|--:|--:|---|")
    for name in arguments.names:
        plain, ours = (
            mean_of([outcome_of(name, seed, codec, arguments.out) for seed in arguments.seeds])
            for codec in (None, {"bits": arguments.bits} if arguments.bits else {})
        )
        ours = ours._replace(saving=ours.saving / plain.saving)
        passes = ours.is_near(plain) and (ours.saving >= 10 or ours.values < 10_000)
        scores = (f"{x.score:.3f}" if x.is_error else f"{x.score:.1f}%" for x in (plain, ours))
        cells = name, JOBS[name].about, f"{ours.values:,}", *scores, f"{ours.saving:.1f}×"
        print("|", " | ".join(cells), "|" if passes else "| missed", "|", flush=True)
        failures += not passes
    return min(1, failures)


if __name__ == "__main__":
    sys.exit(main())
