"""The papers' configs timed beside their bare loops, and the time that each sweep would take.

A full round would take too long, so each config is timed on random images with few and with more
steps a client. The two give the cost of a step and the fixed cost of a round.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.gpu_check.report import Section, table
from benchmarks.speed.floor import Bench, split_rounds, whole_model_rounds
from benchmarks.speed.jobs import write_images
from fl_lightning.data.federation import load_federation
from fl_lightning.engines.local import LocalEngine
from fl_lightning.engines.worker import Job
from fl_lightning.settings.config import Config
from fl_lightning.settings.files import shipped_configs, shipped_sweeps
from fl_lightning.settings.reader import read_config
from fl_lightning.settings.split import SplitSettings
from fl_lightning.sweeps.file import read_sweep
from fl_lightning.sweeps.plan import plan
from fl_lightning.training.loop import Training

PAPERS = ("fedbif/", "heterosfl/")
SIZES = {"cifar10": (50_000, 10_000), "cifar100": (50_000, 10_000), "svhn": (73_257, 26_032)}
"""The training and test examples of each data set."""


@dataclass(frozen=True)
class Scale:
    """How much of a paper's job is timed."""

    steps: tuple[int, int]
    """A client's steps in the shorter and in the longer round."""
    repeats: int
    test_size: int
    side: int = 32
    is_tiny: bool = False
    """Whether to use the fewest clients and the smallest batches, and not the paper's."""


FULL = Scale(steps=(2, 10), repeats=2, test_size=2048)
REHEARSAL = Scale(steps=(1, 3), repeats=1, test_size=8, side=8, is_tiny=True)


@dataclass(frozen=True)
class Cost:
    """Seconds, measured. A step is one batch of every client."""

    step: float
    fixed: float
    bare_step: float
    test_example: float

    def round_seconds(self, config: Config) -> float:
        """Project a round of the full job, with its share of the test passes."""
        train, test = SIZES[config.data.name]
        batches = math.ceil(train / config.data.clients / config.train.batch_size)
        steps = config.train.local_epochs * batches
        return (
            self.fixed + steps * self.step + test * self.test_example / config.train.evaluate_every
        )


def paper_configs() -> list[str]:
    """Name the papers' jobs that need a GPU."""
    names = [name for name in shipped_configs() if name.startswith(PAPERS)]
    return [name for name in names if read_config(name).data.name in SIZES]


def check(folder: Path, names: Sequence[str], scale: Scale) -> Iterator[Section]:
    costs, rows = {}, []
    for name in names:
        config = read_config(name)
        cost = measure(name, folder, scale)
        costs.setdefault(_kind(config), cost)
        seconds = cost.round_seconds(config)
        rows.append(
            [
                *(name, f"{1000 * cost.step:.1f}", f"{1000 * cost.bare_step:.1f}"),
                *(f"{cost.step / cost.bare_step:.2f}", f"{cost.fixed:.2f}", f"{seconds:.1f}"),
                f"{seconds * config.train.rounds / 3600:.2f}",
            ]
        )
    heading = ["Config", "Step, ms", "Bare loop, ms", "Ratio", "Fixed, s", "Round, s", "Run, h"]
    note = (
        "A step is one batch of every client. The bare loop never batches clients. Rounds and runs "
        "are projected, on `local`."
    )
    yield Section("Timing", f"{table(heading, rows)}\n\n{note}")
    yield _projected_sweeps(costs)


def measure(name: str, folder: Path, scale: Scale) -> Cost:
    ours, bare = [], []
    for steps in scale.steps:
        config = shortened(name, folder, scale, steps)
        with LocalEngine(Job(config, load_federation(config))) as engine:
            training, is_split = Training(engine), isinstance(config.method, SplitSettings)
            bare_rounds = (split_rounds if is_split else whole_model_rounds)(Bench(config))
            work = [training.run_round, bare_rounds.__next__]
            if steps == scale.steps[0]:
                work.append(lambda t=training: t.tester.test(t.strategy.models()))
            times = best_times(work, scale.repeats)
        ours.append(times[0])
        bare.append(times[1])
        if steps == scale.steps[0]:
            test_example = times[2] / scale.test_size
    few, more = scale.steps
    step, bare_step = ((longer - shorter) / (more - few) for shorter, longer in (ours, bare))
    return Cost(step, max(0, ours[0] - few * step), bare_step, test_example)


def best_times(work: Sequence[Callable[[], object]], repeats: int) -> list[float]:
    """Time the pieces of work in turns, after one turn to warm up."""

    def seconds(piece: Callable[[], object]) -> float:
        began = time.perf_counter()
        piece()
        torch.cuda.synchronize()
        return time.perf_counter() - began

    _, *turns = ([seconds(piece) for piece in work] for _ in range(1 + repeats))
    return [min(times) for times in zip(*turns, strict=True)]


def shortened(name: str, folder: Path, scale: Scale, steps: int, **engine: object) -> Config:
    paper, images = read_config(name), folder / "images.npz"
    clients = len(paper.network.shares) if scale.is_tiny else paper.data.clients
    batch_size = 2 if scale.is_tiny else paper.train.batch_size
    examples, classes = clients * batch_size * steps, 100 if "100" in paper.data.name else 10
    write_images(images, max(examples, classes), max(scale.test_size, classes), scale.side, classes)
    data = {"name": "npz", "root": images, "clients": clients, "partition": "iid"}
    data |= {"train_size": examples, "test_size": scale.test_size}
    # Random labels must not make the loss diverge, and the test pass is timed by itself.
    train = {"batch_size": batch_size, "local_epochs": 1, "lr": 1e-3, "evaluate_every": 1000}
    engine |= {"name": "local", "device": "cuda"}
    return read_config(name, {"data": data, "train": train, "engine": engine})


def _kind(config: Config) -> tuple[str, int, int]:
    """Say which timed config stands for a run of a sweep."""
    return config.model.name, config.data.clients, max(2, len(config.network.shares))


def _projected_sweeps(costs: Mapping[tuple[str, int, int], Cost]) -> Section:
    rows = []
    for name in (name for name in shipped_sweeps() if name.startswith(PAPERS)):
        runs = [run.config for run in plan(read_sweep(name), {})]
        if all(_kind(run) in costs for run in runs):
            seconds = sum(costs[_kind(run)].round_seconds(run) * run.train.rounds for run in runs)
            rows.append([name, len(runs), f"{seconds / 3600:,.1f}"])
    note = (
        "One run at a time on this GPU. Each run is given the cost of the paper's own method with "
        "its model, clients and groups, so baselines that do less are overestimated."
    )
    return Section("Projected sweeps", f"{table(['Sweep', 'Runs', 'Hours'], rows)}\n\n{note}")
