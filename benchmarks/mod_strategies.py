"""Each of Flower's strategies with the mod and without: python -m benchmarks.mod_strategies."""

import argparse
import logging

import numpy as np

from tests.flower.compression.digits import STRATEGIES, compare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(STRATEGIES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    print("| Strategy | Test loss | With the mod | Difference | Saving |\n|---|---|---|---|---|")
    for name in arguments.names:
        runs = [compare(name, seed, arguments.rounds) for seed in arguments.seeds]
        plain, ours, saving = np.mean(runs, 0)
        cells = name, f"{plain:.3f}", f"{ours:.3f}", f"{ours / plain - 1:+.1%}", f"{saving:.1f}×"
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
