"""Testing the global model: the columns of metrics.csv that only a tested round has."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from fl_lightning.engines.base import Engine
from fl_lightning.errors import InputError, RunError
from fl_lightning.models.personal import model_of
from fl_lightning.models.scoring import plan_scoring
from fl_lightning.models.tensors import Tensors
from fl_lightning.tasks.base import Outcomes, Task, build_task

Figures = dict[str, float]
Rows = Mapping[int, np.ndarray]
"""The rows of a split that each client owns."""


class Tester:
    def __init__(self, engine: Engine, suffixes: Sequence[str]) -> None:
        """`suffixes` name the strategy's models, of which the main one has none."""
        self._engine, self._federation = engine, engine.job.federation
        self.scoring = plan_scoring(engine.job.config, self._federation)
        self.score = self.scoring.score
        self._rows_of, config = _rows_by_owner(self._federation.test_owners), engine.job.config
        self._personal = range(config.data.clients if config.model.local else 0)
        """The clients that have a model of their own."""
        if self._personal and not engine.keeps_state:
            raise InputError("model.local: the server has no client's own tensors to test with")
        self._name_columns(suffixes, list(self._rows_of or self._personal))

    def _name_columns(self, suffixes: Sequence[str], clients: Sequence[int]) -> None:
        name, validates = self.score.name, "validation" in self._federation.held_out
        self.main_columns = self.scoring.columns
        self.further_columns = [
            *(f"{name}{suffix}" for suffix in suffixes if suffix),
            *(f"validation_{column}" for column in self.main_columns if validates),
        ]
        self.client_columns = [f"worst_{name}"] if clients else []
        self.client_columns += [f"{name}_client_{client}" for client in clients]

    def row(self, models: Mapping[str, Tensors]) -> dict[str, float | None]:
        """Return a round's cells. One is empty where its metric is undefined."""
        values = self.test(models)
        if not math.isfinite(values.get("loss", 0)):
            raise RunError("the global model's loss is NaN or infinite; try a smaller train.lr")
        if "validation" in self._federation.held_out:
            rows_of = _rows_by_owner(self._federation.validation_owners if self._personal else None)
            figures = self._figures(models[""], "validation", rows_of)[0]
            values |= {f"validation_{name}": value for name, value in figures.items()}
        if not math.isfinite(score := values.get(self.score.name, math.nan)):
            raise RunError(
                f"the test set's {self.score.name} is {score}; try a smaller train.lr, or another "
                "task.score"
            )
        return {name: value if math.isfinite(value) else None for name, value in values.items()}

    def test(self, models: Mapping[str, Tensors]) -> Figures:
        """Return the figures on the test set. A model that goes by two names is tested once."""
        name, main = self.score.name, models[""]
        values, *of_clients = self._figures(main, "test", self._rows_of)
        for suffix, weights in models.items():
            figures = (
                values if weights is main else self._figures(weights, "test", self._rows_of)[0]
            )
            values[f"{name}{suffix}"] = figures.get(name, math.nan)
        if scores := [figures.get(name, math.nan) for figures in of_clients]:
            known = filter(math.isfinite, scores)
            worst = min(known, key=lambda score: self.score.sign * score, default=math.nan)
            values |= dict(zip(self.client_columns, [worst, *scores], strict=True))
        return values

    def _figures(self, weights: Tensors, split: str, rows_of: Rows) -> list[Figures]:
        """Return those of the whole split, and then at least the score of each client."""
        if not self._personal:
            return self._of_one_model(weights, split, list(rows_of.values()))
        if rows_of:
            return self._on_own_rows(weights, split, rows_of)
        each = [self._of_one_model(model_of(k, weights), split, [])[0] for k in self._personal]
        return [_mean(each), *each]

    def _of_one_model(self, weights: Tensors, split: str, subsets: Sequence[Any]) -> list[Figures]:
        scoring, name = self.scoring, self.score.name
        figures: list[Figures] = [{} for _ in range(1 + len(subsets))]
        if scoring.metrics:
            total, outcomes = self._engine.evaluate(weights, split, scoring.metrics)
            figures[0] = self._pooled(total, outcomes)
            for own, rows in zip(figures[1:], subsets, strict=True):
                own |= self._scored({key: values[rows] for key, values in outcomes.items()})
        if scoring.logged:
            wanted = [slice(None), *(subsets if name in scoring.logged.values() else ())]
            for own, logged in zip(
                figures, self._engine.own_test(weights, split, wanted), strict=False
            ):
                self._add_logged(own, logged)
        return figures

    def _on_own_rows(self, weights: Tensors, split: str, rows_of: Rows) -> list[Figures]:
        """Test each client's model on its own rows, and pool them as if one model had answered."""
        scoring, each, tested = self.scoring, list[Figures](), []
        for client, rows in rows_of.items():
            own = model_of(client, weights)
            if scoring.metrics:
                tested.append(self._engine.evaluate(own, split, scoring.metrics, rows))
            each.append(self._scored(tested[-1][1]) if tested else {})
            if scoring.logged:
                self._add_logged(each[-1], self._engine.own_test(own, split, [rows])[0])
        whole = _mean(each, [len(rows) for rows in rows_of.values()])
        if tested:
            totals, parts = zip(*tested, strict=True)
            outcomes = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
            pooled = self._pooled(sum(totals), outcomes)
            whole = pooled | {c: whole[c] for c in scoring.logged.values() if c in whole}
        return [whole, *each]

    def _pooled(self, total_loss: float, outcomes: Outcomes) -> Figures:
        figures = {metric: self._task.metric(metric, outcomes) for metric in self.scoring.metrics}
        return figures | {"loss": total_loss / max(1, float(outcomes["terms"].double().sum()))}

    def _scored(self, outcomes: Outcomes) -> Figures:
        """Return the loss and the score of one client's rows."""
        name = self.score.name
        score = {name: self._task.metric(name, outcomes)} if name in self.scoring.metrics else {}
        loss = outcomes["loss"].double().sum() / outcomes["terms"].double().sum()
        return {"loss": float(loss)} | score

    def _add_logged(self, figures: Figures, logged: Figures) -> None:
        columns = self.scoring.logged.items()
        figures |= {column: logged[key] for key, column in columns if key in logged}
        if losses := [value for key, value in logged.items() if key.endswith("loss")]:
            figures.setdefault("loss", losses[0])

    @cached_property
    def _task(self) -> Task:
        return build_task(self._federation.task)


def _rows_by_owner(owners: np.ndarray | None) -> Rows:
    clients = [] if owners is None else np.unique(owners[owners >= 0]).tolist()
    return {client: np.flatnonzero(owners == client) for client in clients}


def _mean(each: Sequence[Figures], weights: Sequence[int] | None = None) -> Figures:
    names = [name for name in each[0] if all(name in own for own in each)]
    return {name: float(np.average([own[name] for own in each], weights=weights)) for name in names}
