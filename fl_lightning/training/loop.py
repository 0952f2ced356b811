"""One round after another: exchange, test, and a row of metrics."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fl_lightning.engines.base import Engine
from fl_lightning.link.meter import DIRECTIONS, Traffic, coding_time
from fl_lightning.models.build import build_model
from fl_lightning.models.inspection import model_fingerprint
from fl_lightning.plugins.fingerprints import code_fingerprints
from fl_lightning.plugins.loading import import_object
from fl_lightning.runs.observer import Row
from fl_lightning.training.meter import Meter
from fl_lightning.training.tester import Tester
from fl_lightning.wire.links import Links

if TYPE_CHECKING:
    from strategies.base import FederatedStrategy

_COSTS = ("train_loss", "uplink_bytes", "downlink_bytes", "simulated_seconds", "wall_seconds")


class Training:
    """The server's side of a run. Flower's `Strategy.start` can neither resume nor fail."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.config = engine, engine.job.config
        self.task = engine.job.federation.task
        self.roster, self.links = engine.roster(), Links(self.config)
        model = build_model(self.config, self.task)
        self.parameters = sum(parameter.numel() for parameter in model.parameters())
        self.model_fingerprint = model_fingerprint(model)
        self.code_fingerprints = code_fingerprints(self.config.own_names, self.config.objects)
        strategy = import_object(self.config.row.strategy)
        self.strategy: FederatedStrategy = strategy(self.config, self.task, model, self.roster)
        self.strategy.spill_to(engine.job.scratch)
        self.devices = engine.devices()
        self.data_fingerprint = engine.job.federation.fingerprint()
        self.rows: list[Row] = []
        self.traffic = Traffic()
        self.last_round_seconds = 0.0
        self._began = time.perf_counter()

        self.tester = tester = Tester(engine, list(self.strategy.models()))
        self._groups = dict(enumerate(self.links.groups, 1)) if len(self.links.groups) > 1 else {}
        self.columns = [
            "round",
            *tester.main_columns,
            *_COSTS,
            *self.strategy.columns,
            *tester.further_columns,
            *(f"{way}_bytes_group_{group}" for group in self._groups for way in DIRECTIONS),
            *tester.client_columns,
        ]

    @property
    def finished(self) -> bool:
        return len(self.rows) >= self.config.train.rounds

    def run_round(self) -> Row:
        round_, began = len(self.rows) + 1, time.perf_counter()
        meter = Meter(self.engine, self.roster, self.links, round_)
        values: dict[str, Any] = {"round": round_}
        with coding_time() as stopwatch:
            values |= self.strategy.run_round(round_, meter) or {}
        meter.traffic.coding_seconds += stopwatch.seconds
        if self.config.train.tests(round_):
            values |= self.tester.row(self.strategy.models())
        for way in DIRECTIONS:
            values[f"{way}_bytes"] = meter.traffic.total(way)
            for group, clients in self._groups.items():
                values[f"{way}_bytes_group_{group}"] = meter.traffic.total(way, clients)
        values["simulated_seconds"] = self._so_far("simulated_seconds") + meter.simulated_seconds
        values["wall_seconds"] = round(time.perf_counter() - self._began, 3)

        self.last_round_seconds = time.perf_counter() - began
        self.traffic.add_round(meter.traffic)
        self.rows.append({column: values.get(column) for column in self.columns})
        return self.rows[-1]

    def test_last_round(self) -> None:
        """Test the model, if the run is to end with a round that passed without a test."""
        if self.rows[-1][self.tester.score.name] is None:
            self.rows[-1] = {**self.rows[-1], **self.tester.row(self.strategy.models())}

    def _so_far(self, column: str) -> float:
        return (self.rows[-1][column] if self.rows else None) or 0.0

    def state_dict(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "traffic": self.traffic.state_dict(),
            "strategy": self.strategy.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        tester, self.rows = self.tester, []
        untested = dict.fromkeys(
            [*tester.main_columns, *tester.further_columns, *tester.client_columns]
        )
        for round_, row in enumerate(state["rows"], 1):
            # It may have been tested only as the last round, before the run was extended.
            cells = row if self.config.train.tests(round_) else {**row, **untested}
            self.rows.append({column: cells.get(column) for column in self.columns})
        self.traffic.load_state_dict(state["traffic"])
        self.strategy.load_state_dict(state["strategy"])
        self._began = time.perf_counter() - self._so_far("wall_seconds")
