"""The HeteroSFL paper's jobs with their clients batched and not: do they agree, and how fast?"""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks.gpu_check.report import Section, table
from benchmarks.gpu_check.timing import Scale, best_times, shortened
from benchmarks.split_step import CONFIGS
from fl_lightning.data.federation import load_federation
from fl_lightning.engines.local import LocalEngine
from fl_lightning.engines.worker import Job
from fl_lightning.training.loop import Training

TOLERANCE = 0.01
"""Of the first round's training loss."""


def check(folder: Path, scale: Scale) -> Iterator[Section]:
    rows, passed, steps = [], True, scale.steps[1]
    for title, name in CONFIGS.items():
        with ExitStack() as stack:
            configs = [
                shortened(name, folder, scale, steps, batch_clients=b) for b in (False, True)
            ]
            engines = [
                stack.enter_context(LocalEngine(Job(c, load_federation(c)))) for c in configs
            ]
            single, batched = map(Training, engines)
            slow, fast = best_times([single.run_round, batched.run_round], scale.repeats)
        gap = abs(batched.rows[0]["train_loss"] / single.rows[0]["train_loss"] - 1)
        same_bytes = batched.traffic.total() == single.traffic.total()
        passed &= same_bytes and gap <= TOLERANCE and bool(engines[1].job.batching.teams)
        times = (f"{1000 * seconds / steps:.1f}" for seconds in (slow, fast))
        rows.append([title, *times, f"{gap:.3%}", "yes" if same_bytes else "NO"])
    heading = ["Clients × batch", "Single, ms", "Batched, ms", "Losses differ by", "Same bytes"]
    note = f"Times are a round's, over its {steps} steps. The losses may differ by {TOLERANCE:.0%}."
    yield Section("Batching", f"{table(heading, rows)}\n\n{note}", passed)
