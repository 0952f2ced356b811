"""What encoding and decoding add to a round: each case's time over the first case's.

    python benchmarks/coding_cost.py reference "method.name=fedavg" "method.name=thrift"

The cases take turns on one engine, a few rounds each. The first round of a turn is left out, since
it warms caches and has no difference to decode.
"""

import argparse
import shlex
import statistics
from contextlib import closing

import torch

from fl_lightning.data.federation import load_federation
from fl_lightning.engines.worker import Job
from fl_lightning.settings.reader import parse_overrides, read_config
from fl_lightning.training.loop import Training
from fl_lightning.training.runner import open_engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("cases", nargs="+", help="they must differ in [method] alone")
    parser.add_argument("--engine", choices=["ray", "local"], default="ray")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=4, help="timed rounds in a turn")
    args = parser.parse_args()

    configs = [
        read_config(args.job, parse_overrides(shlex.split(case)) | {"engine.name": args.engine})
        for case in args.cases
    ]
    torch.set_num_threads(configs[0].engine.threads)
    federation = load_federation(configs[0])
    seconds: list[list[float]] = [[] for _ in configs]
    with closing(open_engine(Job(configs[0], federation))) as engine:
        for _ in range(args.turns):
            for config, times in zip(configs, seconds, strict=True):
                engine.take(Job(config, federation))
                training = Training(engine)
                training.run_round()
                for _ in range(args.rounds):
                    training.run_round()
                    times.append(training.last_round_seconds)
    for case, times in zip(args.cases, seconds, strict=True):
        low, median, high = statistics.quantiles(times)
        ratio = median / statistics.median(seconds[0])
        print(f"{case}\n  {median:.3f} s a round (quartiles {low:.3f}, {high:.3f})  {ratio:.3f}x")


if __name__ == "__main__":
    main()
