"""Testing the global model: the columns of metrics.csv that only a tested round has."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fl_lightning.engines.base import Engine
from fl_lightning.errors import RunError
from fl_lightning.models.scoring import plan_scoring
from fl_lightning.models.tensors import Tensors
from fl_lightning.tasks.base import build_task

Figures = dict[str, float]


class Tester:
    def __init__(self, engine: Engine, suffixes: Sequence[str]) -> None:
        """`suffixes` name the strategy's models, of which the main one has none."""
        self._engine, self._federation = engine, engine.job.federation
        self.scoring = plan_scoring(engine.job.config, self._federation)
        self.score = self.scoring.score
        owners = self._federation.test_owners
        clients = [] if owners is None else np.unique(owners[owners >= 0]).tolist()
        self._rows_of = {client: np.flatnonzero(owners == client) for client in clients}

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
            (figures,) = self._figures(models[""], "validation", [])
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
        values, *of_clients = self._figures(main, "test", list(self._rows_of.values()))
        for suffix, weights in models.items():
            figures = values if weights is main else self._figures(weights, "test", [])[0]
            values[f"{name}{suffix}"] = figures.get(name, math.nan)
        if scores := [figures.get(name, math.nan) for figures in of_clients]:
            known = filter(math.isfinite, scores)
            worst = min(known, key=lambda score: self.score.sign * score, default=math.nan)
            values |= dict(zip(self.client_columns, [worst, *scores], strict=True))
        return values

    def _figures(self, weights: Tensors, split: str, subsets: Sequence[Any]) -> list[Figures]:
        """Return those of the whole split, and then at least the score of each subset of rows."""
        scoring, name = self.scoring, self.score.name
        figures: list[Figures] = [{} for _ in range(1 + len(subsets))]
        if scoring.metrics:
            task = build_task(self._federation.task)
            total, outcomes = self._engine.evaluate(weights, split, scoring.metrics)
            figures[0] = {metric: task.metric(metric, outcomes) for metric in scoring.metrics}
            figures[0]["loss"] = total / max(1, float(outcomes["terms"].double().sum()))
            for own, rows in zip(figures[1:], subsets, strict=True):
                part = {key: values[rows] for key, values in outcomes.items()}
                own["loss"] = float(part["loss"].double().sum() / part["terms"].double().sum())
                own |= {name: task.metric(name, part)} if name in scoring.metrics else {}
        if scoring.logged:
            wanted = [slice(None), *(subsets if name in scoring.logged.values() else ())]
            for own, logged in zip(
                figures, self._engine.own_test(weights, split, wanted), strict=False
            ):
                own |= {
                    column: logged[key] for key, column in scoring.logged.items() if key in logged
                }
                if losses := [value for key, value in logged.items() if key.endswith("loss")]:
                    own.setdefault("loss", losses[0])
        return figures
