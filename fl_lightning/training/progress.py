"""What a run shows, on a terminal or elsewhere, and what it passes on to Lightning loggers."""

import importlib.util
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from fl_lightning.errors import InputError
from fl_lightning.plugins.references import short_name
from fl_lightning.runs.result import Observer, Result, Row
from fl_lightning.settings.config import Config
from fl_lightning.settings.entries import flatten
from fl_lightning.settings.pipeline import PARTS
from fl_lightning.settings.tasks import METRICS, Score
from fl_lightning.units import format_bytes

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Spell out each character that a terminal would obey, other than a tab or a newline."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def say(*texts: object, sep: str = " ", file: TextIO | None = None) -> None:
    """Print as the commands always do: a name from a user's file can never drive the terminal."""
    print(plain(sep.join(map(str, texts))), file=file, flush=True)


class Lines(Observer):
    def __init__(self, runtime: str = "") -> None:
        self._runtime = runtime

    def training(self, config: Config, parameters: int, rows: Sequence[Row], score: Score) -> None:
        self.rounds = config.train.rounds
        self._counted, self._uplink, self._downlink = 0, 0.0, 0.0
        self._score = score
        self._latest: float | None = None
        method, data, model = (
            short_name(t.name) for t in (config.method, config.data, config.model)
        )
        model = config.model.checkpoint if model == "huggingface" else model
        tables = [f"{t} {short_name(part.name)}" for t in PARTS if (part := getattr(config, t))]
        method += f" ({', '.join(tables)})" if tables else ""
        say(
            f"{method} on {data}: {config.data.clients} clients, "
            f"{model} with {parameters:,} parameters, "
            + (self._runtime or f"{config.engine.name} engine")
            + (f", resumed after round {len(rows)}" if rows else ""),
        )

    def progressed(self, rows: Sequence[Row]) -> None:
        say(*self.describe(rows), sep="  ")

    def describe(self, rows: Sequence[Row]) -> tuple[str, str]:
        if len(rows) <= self._counted:  # the run went back to a checkpoint
            self._counted, self._uplink, self._downlink = 0, 0.0, 0.0
        for row in rows[self._counted :]:
            self._uplink += row["uplink_bytes"] or 0
            self._downlink += row["downlink_bytes"] or 0
            self._latest = self._latest if (new := row[self._score.name]) is None else new
        self._counted = done = len(rows)
        left = (rows[-1]["wall_seconds"] or 0) / done * (self.rounds - done)
        score = f"{self._score.name} {self._score.text(self._latest):>5}"
        return (
            f"round {done:{len(str(self.rounds))}}/{self.rounds}",
            f"{score}  up {format_bytes(self._uplink):>7}  "
            f"down {format_bytes(self._downlink):>7}  {timedelta(seconds=round(left))} left",
        )


class Bar(Lines):
    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress
        self._task = progress.add_task("loading PyTorch", total=None, figures="")

    def preparing(self, step: str) -> None:
        self._progress.update(self._task, description=plain(step))

    def training(self, config: Config, parameters: int, rows: Sequence[Row], score: Score) -> None:
        super().training(config, parameters, rows, score)
        self._progress.update(self._task, description="training")

    def progressed(self, rows: Sequence[Row]) -> None:
        title, figures = self.describe(rows)
        self._progress.update(
            self._task,
            description=title,
            figures=plain(figures),
            total=self.rounds,
            completed=len(rows),
        )


@contextmanager
def live_bar() -> Iterator[Progress | None]:
    """Yield None where the output is not a terminal."""
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None, table_column=Column(max_width=40)),
        TextColumn("{task.fields[figures]}", markup=False),
        console=Console(),
        refresh_per_second=4,
        transient=True,
        redirect_stderr=sys.stderr.isatty(),
    )
    if not (sys.stdout.isatty() and progress.console.is_interactive):
        yield None
        return
    with progress:
        yield progress


@contextmanager
def show_progress() -> Iterator[Observer]:
    with live_bar() as bar:
        yield Lines() if bar is None else Bar(bar)


def print_result(result: Result) -> None:
    summary, score = result.summary, Score.of(result.summary)
    lines = {score.name: score.text(result.score)}
    if score.validation_column in result.metrics[0] and summary["best_round"]:
        best = score.text(summary[f"best_{score.name}"])
        lines["best"] = f"{best}, in round {summary['best_round']}, chosen on the validation set"
    lines |= {n: Score(n).text(summary[n]) for n in METRICS if n in summary and n != score.name}
    if (worst := summary.get(f"worst_{score.name}")) is not None:
        lines["worst"] = f"{score.text(worst)}, for one client"
    for way in ("uplink", "downlink"):
        bits = summary[f"{way}_bits_per_parameter"]
        # Frozen parameters count too, so an adapter's rate may be far below a hundredth.
        rate = f"{bits:.2f}" if bits >= 0.1 else f"{bits:.2g}"
        lines[way] = f"{format_bytes(summary[f'{way}_bytes'])} ({rate} bits per parameter)"
    if summary.get("saving") is not None:
        lines["saving"] = f"{summary['saving']:.1f}× over float32"
    elif not result.uplink_bytes:
        lines["saving"] = "none, since no client ever replied"
    if summary.get("measured_reduction"):
        lines["reduction"] = (
            f"{summary['nominal_reduction']:g}× nominal and {summary['measured_reduction']:.1f}× "
            "measured, for the slowest group"
        )
    if "epsilon" in summary:
        delta = summary["config"]["privacy"]["delta"]
        lines["epsilon"] = f"{summary['epsilon']:.3g} at δ = {delta:g}, for the worst-off client"
    if summary["rounds"] < summary["config"]["train"]["rounds"]:
        lines["rounds"] = f"{summary['rounds']}, ended by train.patience"
    lines["time"] = (
        f"{summary['wall_seconds']:,.1f} s of training, "
        f"{summary['simulated_seconds']:,.1f} s on the simulated links"
    )
    lines["folder"] = str(result.folder)
    say()
    for name, text in lines.items():
        say(f"{name:10} {text}")


TENSORBOARD = "tensorboard"


class Loggers:
    """Each is a Lightning logger, or `TENSORBOARD` for one that writes into the run's folder."""

    def __init__(self, loggers: Any = ()) -> None:
        self._loggers = list(loggers) if isinstance(loggers, list | tuple) else [loggers]
        self._logged = 0
        for logger in self._loggers:
            if logger == TENSORBOARD and not any(map(importlib.util.find_spec, _WRITERS)):
                raise InputError("TensorBoard is not installed: pip install tensorboard")
            if logger != TENSORBOARD and not hasattr(logger, "log_metrics"):
                raise InputError(f'loggers: {logger!r} is no Lightning logger, nor "tensorboard"')

    def begin(self, config: Config, folder: Path, rounds_done: int) -> None:
        self._logged = rounds_done
        self._loggers = [_tensorboard(folder) if it == TENSORBOARD else it for it in self._loggers]
        for logger in self._loggers:
            logger.log_hyperparams(flatten(config.to_dict()))

    def log(self, rows: Sequence[Row]) -> None:
        """A round that is repeated after a lost worker is not logged again."""
        for round_, row in enumerate(rows[self._logged :], self._logged + 1):
            metrics = {key: v for key, v in row.items() if key != "round" and v is not None}
            for logger in self._loggers:
                logger.log_metrics(metrics, round_)
                logger.save()
            self._logged = round_

    def end(self, status: str) -> None:
        for logger in self._loggers:
            if logger != TENSORBOARD:
                logger.finalize("success" if status == "finished" else status)


_WRITERS = ("tensorboard", "tensorboardX")


def _tensorboard(folder: Path) -> Any:
    from lightning.fabric.loggers import TensorBoardLogger

    return TensorBoardLogger(folder, name=TENSORBOARD, version="", default_hp_metric=False)
