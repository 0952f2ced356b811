"""Deciding how a job's model is tested: by the task's metrics, by its own step, or by both."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from fl_lightning.data.federation import Federation
from fl_lightning.errors import InputError
from fl_lightning.models.custom import lightning_package, own_test_step
from fl_lightning.models.probing import Trial, require_suitable
from fl_lightning.plugins.loading import describe, error_context
from fl_lightning.settings.config import Config
from fl_lightning.settings.fields import ConflictError
from fl_lightning.settings.tasks import Score, mode_of
from fl_lightning.tasks.spec import NO_TASK

_TAKEN = (
    *("round", "rounds", "train_loss", "uplink_bytes", "downlink_bytes", "simulated_seconds"),
    *("wall_seconds", "format", "status", "error", "method", "parameters", "task", "config"),
    *("score", "saving", "best", "worst", "time", "bytes", "bits", "sparsity", "difference"),
)
"""Names that a run's files and reports use for something else."""


@dataclass(frozen=True)
class Scoring:
    score: Score
    metrics: tuple[str, ...]
    """The task's, which need the model's `forward`. There are none if that does not suit."""
    logged: Mapping[str, str] = field(default_factory=dict)
    """The column for each name that a LightningModule logs in its own test."""
    problem: str = ""
    """How a module's own test fails, if it does."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.metrics, *self.logged.values(), "loss"]))


def plan_scoring(config: Config, federation: Federation, trial: Trial | None = None) -> Scoring:
    """Raise an InputError if the model cannot be tested, or not by the score that was asked for."""
    logged: dict[str, str] = {}
    problem, has_metrics = "", federation.task.name != NO_TASK
    if config.model.is_own and not config.method.splits_model:
        trial = trial or Trial(config, federation)
        if own_test_step(trial.model):
            logged, problem = _logged_names(trial)
            has_metrics = has_metrics and _suits_task(trial, exactly=bool(logged))
        with error_context("model.name", config.model.name):
            if own_test_step(trial.model) and not (logged or has_metrics):
                step = own_test_step(trial.model)
                raise InputError(problem or f"its {step} logs nothing; call self.log there")
        if not (lightning_package(trial.model) or federation.task.name != NO_TASK):
            logged = {}
    if not (has_metrics or logged):
        raise InputError(f"data.name = {config.data.name}: {federation.doubt}")
    try:
        metrics = config.task.metrics_of(federation.task.name) if has_metrics else ()
    except ConflictError as conflict:
        raise InputError(str(conflict)) from None
    if not has_metrics and set(config.task.metrics) - {"auto", *logged}:
        raise InputError("task.metrics: the model's forward suits no task, so log them in its step")
    return Scoring(_score(config, metrics, list(logged.values())), metrics, logged, problem)


def _logged_names(trial: Trial) -> tuple[dict[str, str], str]:
    """Return the column of each logged name, or else what is wrong."""
    step = own_test_step(trial.model)
    try:
        names = trial.logged()
    except Exception as error:
        return {}, f"its {step} fails: {describe(error)}"
    columns = {name: f"test_{name}" if name in _TAKEN else name for name in names}
    return columns, ""


@torch.no_grad()
def _suits_task(trial: Trial, *, exactly: bool) -> bool:
    """An output that is wider than the classes may well be an embedding."""
    task = trial.federation.task
    try:
        output, batch = trial.tested()
        require_suitable(output, batch, task)
    except InputError:
        return False
    return not (exactly and task.has_classes and output.shape[1:].numel() > task.outputs)


def _score(config: Config, metrics: tuple[str, ...], logged: list[str]) -> Score:
    name, mode = config.task.score, config.task.mode
    if name == "auto":
        name = next(iter([*metrics, *(each for each in logged if "loss" in each), *logged]))
    offered = [*metrics, *logged, *(["loss"] if metrics else [])]
    if name not in offered:
        raise InputError(f"task.score = {name}: this job has {', '.join(dict.fromkeys(offered))}")
    if mode == "auto" and not (mode := mode_of(name) or ""):
        raise InputError(f"is a lower or a higher {name} better? Give task.mode=min or max")
    return Score(name, mode)
