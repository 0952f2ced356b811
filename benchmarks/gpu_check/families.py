"""Whether each family of methods repeats and resumes exactly on a GPU, and agrees with the CPU.

The jobs train ResNet20 on digits, so that the kernels are those of the papers' models.
"""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fl_lightning
from benchmarks.gpu_check.report import Section, table

FAMILIES = ("fedavg", "fedpaq", "signsgd", "fedbif", "thrift", "heterosfl")
TOLERANCE = 0.1
"""Of the mean training loss. A GPU's quantizers draw other random numbers than the CPU's."""

_JOB = {
    "data": {"clients": 2, "train_size": 256, "test_size": 64},
    "model": {"name": "resnet20"},
    "train": {"rounds": 3, "lr": 0.02, "momentum": 0.5, "batch_size": 16},
    "engine": {"name": "local", "device": "cuda"},
}
_REHEARSAL = {"data.train_size": 32, "model.name": "cnn", "model.widths": [16, 4]}


def check(folder: Path, is_rehearsal: bool) -> Iterator[Section]:
    rows, passed = [], True
    for method in FAMILIES:
        job = _JOB | {"method.name": method} | (_REHEARSAL if is_rehearsal else {})

        def run(name: str, more: dict[str, Any], job: Any = job) -> fl_lightning.Result:
            return fl_lightning.run("digits", job | more, out=folder / job["method.name"] / name)

        first, on_cpu = run("first", {}), run("cpu", {"engine.device": "cpu"})
        repeats = _outcome(run("again", {})) == _outcome(first)
        stopped = run("stopped", {"train.rounds": 1}).folder
        resumes = _outcome(fl_lightning.resume(stopped, {"train.rounds": 3})) == _outcome(first)
        on_ray = None
        # Ray's workers are processes of their own, which the simulated GPU does not reach.
        if method in ("fedbif", "heterosfl") and not is_rehearsal and _has_ray():
            on_ray = _outcome(run("ray", {"engine.name": "ray", "engine.workers": 2}))
            on_ray = on_ray == _outcome(first)
        gap = abs(_mean_loss(first) / _mean_loss(on_cpu) - 1)
        passed &= repeats and resumes and on_ray is not False and gap <= TOLERANCE
        answers = ({True: "yes", False: "NO", None: "-"}[a] for a in (repeats, resumes, on_ray))
        rows.append([method, *answers, f"{gap:.2%}"])
    heading = ["Method", "Repeats", "Resumes", "Same on Ray", "Off the CPU's loss"]
    note = f"Repeating and resuming are bit for bit. The loss may be off by {TOLERANCE:.0%}."
    yield Section("Repeating", f"{table(heading, rows)}\n\n{note}", passed)


def _has_ray() -> bool:
    return importlib.util.find_spec("ray") is not None


def _outcome(result: fl_lightning.Result) -> tuple[list[dict[str, Any]], bytes]:
    rows = [{**row, "wall_seconds": None} for row in result.metrics]
    return rows, (result.folder / "model.safetensors").read_bytes()


def _mean_loss(result: fl_lightning.Result) -> float:
    return sum(row["train_loss"] for row in result.metrics) / len(result.metrics)
