"""The measurements as Markdown tables, and each target beside its measured ratio."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from jobs import JOBS

Results = dict[str, Any]
NAMES = {"ours": "fl-lightning", "stock": "stock Flower", "pfl": "pfl-research", "floor": "floor"}
# What is compared, where, which times over which, and the bound: at most, or at least if negative.
TARGETS = [
    ("FedAvg, 10 clients, over the floor", "cnn-10", "fedavg ours", "fedavg floor", 1.05),
    ("Stock Flower over that round", "cnn-10", "fedavg stock", "fedavg ours", -2.4),
    ("FedAvg, 50 clients, over the floor", "cnn-50", "fedavg ours", "fedavg floor", 1.12),
    ("Stock Flower over that round", "cnn-50", "fedavg stock", "fedavg ours", -3),
    ("FedBiF over our FedAvg, 10 clients", "cnn-10", "fedbif ours", "fedavg ours", 1.15),
    ("FedBiF over our FedAvg, 50 clients", "cnn-50", "fedbif ours", "fedavg ours", 1.15),
    ("HeteroSFL, 10 × 13, over the floor", "split-10", "heterosfl ours", "heterosfl floor", 1.2),
    ("Flower's runtime over that epoch", "split-10", "heterosfl stock", "heterosfl ours", -2.5),
    ("HeteroSFL, 50 × 3, over the floor", "split-50", "heterosfl ours", "heterosfl floor", 1.2),
    ("Flower's runtime over that epoch", "split-50", "heterosfl stock", "heterosfl ours", -2.5),
    ("FedAvg, ResNet-18, over the floor", "resnet-fedavg", "fedavg ours", "fedavg floor", 1.12),
    ("pfl-research over that round", "resnet-fedavg", "fedavg pfl", "fedavg ours", -1),
    ("FedBiF over our FedAvg, ResNet-18", "resnet-fedbif", "fedbif ours", "fedavg ours", 1.15),
    ("Command to first round over a bare import, `local`", "start-up", "local", "import", 1.2),
    ("The same, `ray`", "start-up", "ray", "import", 2),
    ("4-bit codec over a plain copy", "codecs", "4-bit quantizer", "plain copy", 15),
]


def _spread(values: Sequence[float], scale: float = 1) -> str:
    low, middle, high = (scale * pick(values) for pick in (min, median, max))
    return f"{middle:.3g} ({low:.3g} to {high:.3g})"


def _seconds(results: Results, part: str, name: str) -> list[float]:
    found = results.get(part, {})
    found = found.get("seconds", found).get(name, [])
    return found["seconds"] if isinstance(found, dict) else found


def _targets(results: Results) -> Iterator[Sequence[str]]:
    yield "Ratio", "Measured", "Target", "Met"
    for title, part, above, below, bound in TARGETS:
        times = [_seconds(results, part, name) for name in (above, below)]
        if all(times):
            ratio = median(times[0]) / median(times[1])
            is_met = ratio <= bound if bound > 0 else ratio >= -bound
            target = f"at most {bound}" if bound > 0 else f"at least {-bound}"
            yield title, f"{ratio:.2f}", target, "yes" if is_met else "**no**"


def _rounds(results: Results) -> Iterator[Sequence[str]]:
    yield "Job", "Method", "Who", "Seconds a round", "First round ends, s", "Peak memory, GB"
    for part, job in JOBS.items():
        for name, result in results.get(part, {}).items():
            method, who = name.split()
            if method in job.beside:
                continue
            figures = f"{result['first']:.1f}", f"{result['memory'] / 1e9:.2f}"
            yield job.title, f"`{method}`", NAMES[who], _spread(result["seconds"]), *figures


def _start_up(results: Results) -> Iterator[Sequence[str]]:
    yield "Start-up", "Seconds until round 1 begins", "Until it ends"
    if seconds := results.get("start-up"):
        yield "`import torch, lightning, flwr`", _spread(seconds["import"]), ""
        for name in ("local", "ray"):
            yield f"`digits` on `{name}`", _spread(seconds[name]), _spread(seconds[f"{name} ended"])


def _codecs(results: Results) -> Iterator[Sequence[str]]:
    yield "Codec", "Encode and decode, ms", "GB of floats a second"
    for name, seconds in results.get("codecs", {}).get("seconds", {}).items():
        rate = results["codecs"]["bytes"] / median(seconds) / 1e9
        yield name, _spread(seconds, 1000), f"{rate:.2f}"


def print_tables(results: Results) -> None:
    for table in (_targets, _rounds, _start_up, _codecs):
        head, *rows = table(results)
        if rows:
            lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
            print("", lines[0], "|---" * len(head) + "|", *lines[1:], sep="\n")
