"""The table `[task]`, the tasks that it can name, and the score that ranks a run's rounds."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator

from fl_lightning.settings.fields import (
    COMMA_LIST,
    ConflictError,
    Section,
    match_name,
    one_of,
)


class TaskRow(NamedTuple):
    path: str
    metrics: tuple[str, ...]
    """Those that it gives by default. The first is its score."""
    optional: tuple[str, ...] = ()


TASKS = {
    "classification": TaskRow(
        "tasks.classification:Classification", ("accuracy",), ("f1", "auroc")
    ),
    "multilabel": TaskRow("tasks.multilabel:Multilabel", ("f1", "auroc", "accuracy")),
    "regression": TaskRow("tasks.regression:Regression", ("rmse", "mae", "r2")),
    "segmentation": TaskRow("tasks.segmentation:Segmentation", ("iou", "accuracy"), ("f1",)),
    "language-model": TaskRow("tasks.language_model:LanguageModel", ("perplexity",), ("accuracy",)),
}
METRICS = ("accuracy", "f1", "auroc", "mae", "rmse", "r2", "iou", "perplexity")
SHARES = ("accuracy", "f1", "auroc", "iou")
_TITLES = {"f1": "F1", "auroc": "AUROC", "mae": "MAE", "rmse": "RMSE", "r2": "R²", "iou": "IoU"}
_MODES = {
    "min": r"loss|err(or)?|r?mse|mae|mape|perplexity|ppl|nll|wer|cer|fid|bpc|bpd",
    "max": r"acc(uracy)?|f1|auc|auroc|m?iou|dice|r2|precision|recall|m?ap|psnr|ssim|bleu|rouge",
}


class TaskSettings(Section):
    name: Annotated[str, one_of("auto", *TASKS)] = "auto"
    """`classification`, `multilabel`, `regression`, `segmentation` or `language-model`. `auto` goes
    by the labels and the model's output."""
    metrics: Annotated[
        tuple[Annotated[str, one_of("auto", *METRICS)], ...],
        COMMA_LIST,
        Field(min_length=1, max_length=8),
    ] = ("auto",)
    """[Metrics](tasks.md#the-tasks) to give beside the task's usual ones."""
    score: str = "auto"
    """The metric that leads reports and picks the best round: one of the task's, `loss`, or a name
    that your module logs. `auto` is the task's first."""
    mode: Annotated[str, one_of("auto", "min", "max")] = "auto"
    """Whether the best score is the `min` or the `max`. `auto` goes by its name."""

    @field_validator("score")
    @classmethod
    def _in_our_spelling(cls, score: str) -> str:
        return match_name(score, ["auto", "loss", *METRICS]) or score

    def metrics_of(self, task: str) -> tuple[str, ...]:
        """Return the metrics of a job with that task. Raises ConflictError."""
        row = TASKS[task]
        offered, asked = (*row.metrics, *row.optional), [m for m in self.metrics if m != "auto"]
        if lacking := [name for name in asked if name not in offered]:
            raise ConflictError(
                "task.metrics", f"{task} has no {lacking[0]}, but {', '.join(offered)}"
            )
        return tuple(name for name in offered if name in (*row.metrics, *asked, self.score))


def mode_of(name: str) -> Literal["min", "max"] | None:
    """Return whether a metric is best when lowest or highest, if its name tells."""
    words = re.findall(r"[a-z]+[0-9]?", name.lower())
    modes: tuple[Literal["min", "max"], ...] = ("min", "max")
    return next((m for m in modes if any(re.fullmatch(_MODES[m], word) for word in words)), None)


@dataclass(frozen=True)
class Score:
    """The column of metrics.csv by which a run is judged."""

    name: str = "accuracy"
    mode: str = "max"

    @classmethod
    def of(cls, summary: Mapping[str, Any]) -> Self:
        return cls(summary["score"], summary["score_mode"])

    @property
    def validation_column(self) -> str:
        return f"validation_{self.name}"

    @property
    def sign(self) -> int:
        """What to multiply by, for higher to be better."""
        return 1 if self.mode == "max" else -1

    @property
    def is_share(self) -> bool:
        """Whether it runs from 0 to 1, and is shown in percent."""
        return self.name in SHARES

    @property
    def noun(self) -> str:
        return _TITLES.get(self.name, self.name)

    @property
    def title(self) -> str:
        return (
            self.name.capitalize()
            if self.name in ("loss", *METRICS - _TITLES.keys())
            else self.noun
        )

    def text(self, value: float | None) -> str:
        if value is None:
            return "-"
        if self.is_share:
            return f"{value:.1%}"
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
