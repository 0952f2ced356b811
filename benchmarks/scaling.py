"""Memory over a long run, time and memory over many clients, and what checkpoints cost.

    python benchmarks/scaling.py [--methods fedbif heterosfl] [key=value ...]

Every client holds the same number of random 8×8 images, so the work grows as the clients do.
Exits with 1 if a target is missed. Run it on an idle machine; Linux only.
"""

import argparse
import csv
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

from memory import watch
from speed.jobs import write_images

EXAMPLES_A_CLIENT = 16
TURNS = 7500
"""Of clients in each of the two runs whose times are compared, which so last about as long."""


def measure(words: list[str], clients: int, rounds: int) -> tuple[dict[int, list[int]], dict]:
    """Return the memory samples taken after each number of rounds, and the run's summary."""
    with tempfile.TemporaryDirectory() as temporary:
        data = write_images(Path(temporary, "images.npz"), clients * EXAMPLES_A_CLIENT, 64, side=8)
        sizes = [f"data.clients={clients}", f"train.rounds={rounds}", "train.lr=0.01"]
        out, samples = Path(temporary, "run"), {}
        for memory in watch(["digits", *data, *sizes, *words], out, interval=0.5):
            metrics = out / "metrics.csv"
            done = metrics.read_text().count("\n") - 1 if metrics.exists() else 0
            samples.setdefault(done, []).append(memory)
        with (out / "metrics.csv").open() as file:
            ends = [float(row["wall_seconds"]) for row in csv.DictReader(file)]
        return samples, json.loads((out / "summary.json").read_text()) | {"round_ends": ends}


def report(name: str, detail: str, ratio: float, limit: float) -> bool:
    verdict = "" if ratio <= limit else "  MISSED"
    print(f"  {name:34} {ratio:6.3f} (at most {limit:g})  {detail}{verdict}", flush=True)
    return ratio <= limit


def check(words: list[str]) -> list[bool]:
    samples, summary = measure(words, clients=10, rounds=510)
    early, late = (
        statistics.median(m for done in range(at - 9, at + 10) for m in samples.get(done, ())) / 1e6
        for at in (50, 500)
    )
    saving, total = summary["checkpoint_seconds"], summary["wall_seconds"]
    met = [
        report(
            "memory, round 500 over round 50", f"{early:.0f}, {late:.0f} MB", late / early, 1.05
        ),
        report(
            "checkpoints' share of that run", f"{saving:.1f} of {total:.1f} s", saving / total, 0.05
        ),
    ]
    runs = [measure(words, clients, TURNS // clients) for clients in (50, 500)]
    few, many = (median_round(summary) for _, summary in runs)
    met.append(report("time, 500 clients over 50", f"{few:.2f}, {many:.2f} s", many / few, 10))
    few, many = (max(map(max, samples.values())) / 1e6 for samples, _ in runs)
    met.append(report("memory, 500 clients over 50", f"{few:.0f}, {many:.0f} MB", many / few, 10))
    runs = [measure([*words, "train.clients_per_round=10"], n, rounds=100) for n in (100, 10_000)]
    few, many = (median_round(summary) for _, summary in runs)
    met.append(
        report("time, 10 of 10,000 over 10 of 100", f"{few:.3f}, {many:.3f} s", many / few, 1.5)
    )
    return met


def median_round(summary: dict) -> float:
    return statistics.median(b - a for a, b in itertools.pairwise(summary["round_ends"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--methods", nargs="+", default=["fedbif", "heterosfl"])
    args = parser.parse_args()
    met = []
    for method in args.methods:
        print(method, flush=True)
        met += check([f"method.name={method}", *args.overrides])
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
