"""Testing without data at the server: each site scores its own rows, and sends only totals."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fl_lightning.data.agreement import FEWEST_ROWS
from fl_lightning.engines.base import Engine
from fl_lightning.models.scoring import Scoring
from fl_lightning.models.tensors import Tensors
from fl_lightning.tasks.base import Outcomes, build_task
from fl_lightning.tasks.spec import TaskSpec

Report = Mapping[str, Any]
"""One site's `figures` on one split, their `weight`, and the `totals` that pool them exactly."""

_BY_TOTALS = {"f1", "iou", "rmse", "r2"}


def score(engine: Engine, scoring: Scoring, weights: Tensors, split: str) -> Report:
    federation = engine.job.federation
    count, figures = len(federation.held_out[split]), dict[str, float]()
    report: dict[str, Any] = {"figures": figures, "weight": count, "totals": None}
    if scoring.metrics:
        task = build_task(federation.task)
        loss, outcomes = engine.evaluate(weights, split, scoring.metrics)
        report["weight"] = terms = float(outcomes["terms"].double().sum())
        figures |= {name: task.metric(name, outcomes) for name in scoring.metrics}
        figures["loss"] = loss / max(1, terms)
        if count >= FEWEST_ROWS and _BY_TOTALS & {*scoring.metrics}:
            report["totals"] = _totals(federation.task, outcomes).double().numpy()
    if scoring.logged:
        (logged,) = engine.own_test(weights, split, [slice(None)])
        figures |= {column: logged[key] for key, column in scoring.logged.items() if key in logged}
        if losses := [value for key, value in logged.items() if key.endswith("loss")]:
            figures.setdefault("loss", losses[0])
    return report


def _totals(task: TaskSpec, outcomes: Outcomes) -> torch.Tensor:
    """Return n, Σy, Σy² and Σerror² by target, or else hits, false alarms and misses by class."""
    if task.name == "segmentation":
        return outcomes["counts"].sum(0).T[[0, 1, 3]]
    truth = outcomes["target"]
    if task.name == "regression":
        scale = torch.tensor(task.target_std or 1.0, dtype=torch.float64)
        truth, guess = truth.double() * scale, outcomes["prediction"].double() * scale
        return torch.stack([truth**0, truth, truth**2, (guess - truth) ** 2]).sum(1)
    if task.name == "multilabel":
        guess = outcomes["logits"] > 0
    else:
        classes = torch.arange(max(2, task.outputs))
        truth, guess = truth[:, None] == classes, outcomes["prediction"][:, None] == classes
    return torch.stack([guess & truth, guess & ~truth, ~guess & truth]).sum(1)


def pooled(task: TaskSpec, scoring: Scoring, reports: Sequence[Report]) -> dict[str, float]:
    """Return the figures of all the sites' rows together.

    AUROC and what a module logs have no totals. They are the sites' mean, weighted by their rows.
    """
    figures = {}
    for name in scoring.columns:
        pairs = [
            (each["figures"][name], each["weight"]) for each in reports if name in each["figures"]
        ]
        # A metric may be undefined on one site's rows. A loss that is has diverged.
        if pairs := [pair for pair in pairs if name == "loss" or not math.isnan(pair[0])]:
            total = sum(weight for _, weight in pairs)
            figures[name] = sum(value * weight for value, weight in pairs) / max(1, total)
    if "perplexity" in scoring.metrics:
        figures["perplexity"] = float(np.exp(figures["loss"]))
    if all(each["totals"] is not None for each in reports):
        totals = np.sum([each["totals"] for each in reports], axis=0)
        figures |= {n: _from_totals(task, n, totals) for n in _BY_TOTALS & {*scoring.metrics}}
    return figures


def _from_totals(task: TaskSpec, name: str, totals: np.ndarray) -> float:
    if task.name == "regression":
        count, sums, squares, errors = totals
        if name == "rmse":
            return float(np.sqrt(errors / count).mean())
        spreads = squares - sums**2 / count
        varies = spreads > 1e-12 * squares
        return float((1 - errors[varies] / spreads[varies]).mean()) if varies.any() else math.nan
    hits, false_alarms, misses = totals
    hits = 2 * hits if name == "f1" else hits
    cases = hits + false_alarms + misses
    shares = hits / np.maximum(cases, 1)
    if task.name == "multilabel":
        return float(shares.mean())
    return float(shares[1] if task.outputs <= 2 else shares[cases > 0].mean())
