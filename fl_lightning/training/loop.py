"""One round after another: exchange, test, and a row of metrics."""

import time
from collections import ChainMap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from fl_lightning.codecs.payload import Payload, write_plain
from fl_lightning.data.federation import Federation
from fl_lightning.engines.base import Engine
from fl_lightning.errors import InputError
from fl_lightning.link.meter import DIRECTIONS, Traffic, coding_time
from fl_lightning.link.store import Scratch, Stored, join_state, split_state
from fl_lightning.models.build import build_model
from fl_lightning.models.inspection import model_fingerprint
from fl_lightning.models.personal import FIRST_VALUES, personal_name, shared_and_local
from fl_lightning.models.tensors import Tensors, copy_of
from fl_lightning.plugins.fingerprints import code_fingerprints
from fl_lightning.plugins.loading import import_object
from fl_lightning.runs.folder import fingerprints
from fl_lightning.runs.layout import BEST
from fl_lightning.runs.model_file import (
    file_names,
    load_first_weights,
    require_same_inputs,
    require_same_test_set,
)
from fl_lightning.runs.result import Row
from fl_lightning.settings.config import Config
from fl_lightning.settings.tasks import Score
from fl_lightning.training.meter import BufferedMeter, Meter, Transit
from fl_lightning.training.tester import Tester
from fl_lightning.wire.links import Links

if TYPE_CHECKING:
    from strategies.base import FederatedStrategy

_COSTS = ("train_loss", "uplink_bytes", "downlink_bytes", "simulated_seconds", "wall_seconds")


def require_startable(config: Config, federation: Federation) -> None:
    """Refuse a new run whose train.patience or model.weights does not suit its data."""
    if config.train.patience and "validation" not in federation.held_out:
        raise InputError(
            f"train.patience = {config.train.patience}: the data has no validation split to judge "
            "by; hold one out with data.validation=0.1"
        )
    if config.model.weights:
        require_same_inputs(config, federation.task)
        if federation.test_is_drawn:
            require_same_test_set(config)
        load_first_weights(build_model(config, federation.task), config)


class BestRound:
    """The round with the best validation score so far, and its model. The first wins a tie.

    A round that is tested only because it is the last is never noted here, since a longer run
    would not have tested it.
    """

    def __init__(self, score: Score) -> None:
        self._score = score
        self.row: Row | None = None
        self.weights: Tensors | None = None
        self.tests_since = 0

    def is_beaten_by(self, row: Row) -> bool:
        column, sign = self._score.validation_column, self._score.sign
        value, best = row.get(column), self.row[column] if self.row else None
        return value is not None and (best is None or sign * value > sign * best)

    def note(self, row: Row) -> bool:
        """Take note of a tested round, and return whether it is the new best."""
        if is_better := self.is_beaten_by(row):
            self.row, self.weights = row, None
        self.tests_since = 0 if is_better else self.tests_since + 1
        return is_better


class Training:
    """The server's side of a run. Flower's `Strategy.start` can neither resume nor fail."""

    def __init__(self, engine: Engine, *, is_new: bool = True) -> None:
        """Only a run that `is_new` reads model.weights. Another is given its state afterwards."""
        self.engine, self.config = engine, engine.job.config
        self.task = engine.job.federation.task
        self.roster, self.links = engine.roster(), Links(self.config)
        model = build_model(self.config, self.task)
        self.parameters = sum(parameter.numel() for parameter in model.parameters())
        self.model_fingerprint = model_fingerprint(model)
        self.code_fingerprints = code_fingerprints(self.config.own_names, self.config.objects)
        if is_new and self.config.model.weights:
            load_first_weights(model, self.config)
            self.code_fingerprints = fingerprints(self.config)
        strategy = import_object(self.config.row.strategy)
        self.strategy: FederatedStrategy = strategy(self.config, self.task, model, self.roster)
        self.strategy.spill_to(engine.job.scratch)
        self._first_local = copy_of(shared_and_local(model, self.config.model)[1])
        self.devices = engine.devices()
        self.data_fingerprint = engine.job.federation.fingerprint()
        self.rows: list[Row] = []
        self.traffic = Traffic()
        self.transit = Transit(engine, self.roster, self.links)
        self.replies = [0] * self.config.data.clients
        """The number of rounds to which each client has contributed."""
        self.last_round_seconds = 0.0
        self._began = time.perf_counter()

        self.tester = tester = self._open_tester(list(self.strategy.models()))
        self._best = BestRound(tester.score)
        self._groups = dict(enumerate(self.links.groups, 1)) if len(self.links.groups) > 1 else {}
        self.columns = [
            "round",
            *tester.main_columns,
            *_COSTS,
            *["train_tokens"] * (self.task.name == "language-model"),
            *self.strategy.columns,
            *tester.further_columns,
            *(f"{way}_bytes_group_{group}" for group in self._groups for way in DIRECTIONS),
            *tester.client_columns,
        ]

    def _open_tester(self, suffixes: list[str]) -> Tester:
        return Tester(self.engine, suffixes)

    @property
    def finished(self) -> bool:
        train = self.config.train
        return len(self.rows) >= train.rounds or 0 < train.patience <= self._best.tests_since

    @property
    def best_row(self) -> Row | None:
        """The round with the best validation score. Without a validation split there is none."""
        return self.rows[-1] if self._best.is_beaten_by(self.rows[-1]) else self._best.row

    def models(self) -> dict[str, Tensors]:
        """Return the strategy's models, with the local tensors of all clients that are here."""
        models = self.strategy.models()
        if not (self._first_local and self.engine.keeps_state):
            return models
        trained = self.engine.local_tensors()
        local = {
            personal_name(client, name): tensor
            for client in range(self.config.data.clients)
            for name, tensor in trained.get(client, self._first_local).items()
        }
        joined = {id(shared): cast(Tensors, ChainMap(local, shared)) for shared in models.values()}
        return {suffix: joined[id(shared)] for suffix, shared in models.items()}

    def model_files(self) -> dict[str, Tensors]:
        """Return the models to save, by the names of their files."""
        models = self.models()
        files = {name: models[suffix] for suffix, name in file_names(models).items()}
        best = models[""] if self.best_row is self.rows[-1] else self._best.weights
        return files if best is None else files | {BEST: best}

    def run_round(self) -> Row:
        round_, began = len(self.rows) + 1, time.perf_counter()
        parts = self.engine, self.roster, self.links, round_
        meter = BufferedMeter(*parts, self.transit) if self.config.train.buffer else Meter(*parts)
        values: dict[str, Any] = {"round": round_}
        self.strategy.extra_parts = self._first_values()
        with coding_time() as stopwatch:
            values |= self.strategy.run_round(round_, meter) or {}
        meter.traffic.coding_seconds += stopwatch.seconds
        if self.config.train.tests(round_):
            values |= self.tester.row(self.models())
        for way in DIRECTIONS:
            values[f"{way}_bytes"] = meter.traffic.total(way)
            for group, clients in self._groups.items():
                values[f"{way}_bytes_group_{group}"] = meter.traffic.total(way, clients)
        values["simulated_seconds"] = self._so_far("simulated_seconds") + meter.simulated_seconds
        # Under a split method, secure aggregation or DP-SGD, replies tell of no tokens.
        values["train_tokens"] = meter.train_tokens or (None if meter.contributors else 0)
        values["wall_seconds"] = round(time.perf_counter() - self._began, 3)

        self.last_round_seconds = time.perf_counter() - began
        self.traffic.add_round(meter.traffic)
        for client in meter.contributors.difference(self.strategy.left_out):
            self.replies[client] += 1
        if self._add_row(values):
            self._best.weights = copy_of(self.models()[""])
        return self.rows[-1]

    def _first_values(self) -> dict[int, Payload]:
        """Only the server has model.weights, so a new client is sent where its local ones start."""
        if not (self.config.model.weights and self._first_local):
            return {}
        parts = {FIRST_VALUES + name: data for name, data in write_plain(self._first_local).items()}
        return {client: parts for client, count in enumerate(self.replies) if not count}

    def _add_row(self, cells: Mapping[str, Any]) -> bool:
        """Return whether it is the new best round."""
        self.rows.append({column: cells.get(column) for column in self.columns})
        is_due = len(self.rows) % self.config.train.evaluate_every == 0
        return is_due and self._best.note(self.rows[-1])

    def test_last_round(self) -> None:
        """Test the model, if the run is to end with a round that passed without a test."""
        if self.rows[-1][self.tester.score.name] is None:
            self.rows[-1] = {**self.rows[-1], **self.tester.row(self.models())}

    def _so_far(self, column: str) -> float:
        return (self.rows[-1][column] if self.rows else None) or 0.0

    def state_dict(self) -> dict[str, Any]:
        """What is large lies in "stored", which is read an entry at a time."""
        best = self._best.weights and Stored(self._best.weights)
        large = {"best": best, "first_local": Stored(self._first_local)}
        parts = {"strategy": self.strategy.state_dict(), "transit": self.transit.state_dict()}
        outline, stored = split_state(large | parts)
        return {
            "rows": self.rows,
            "replies": self.replies,
            "traffic": self.traffic.state_dict(),
            **outline,
            "stored": stored,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        outline = {key: value for key, value in state.items() if key != "stored"}
        state = join_state(outline, state["stored"], Scratch(self.engine.job.scratch))
        tester, self.rows, self._best = self.tester, [], BestRound(self.tester.score)
        untested = dict.fromkeys(
            [*tester.main_columns, *tester.further_columns, *tester.client_columns]
        )
        for round_, row in enumerate(state["rows"], 1):
            # It may have been tested only as the last round, before the run was extended.
            self._add_row(row if self.config.train.tests(round_) else {**row, **untested})
        self.traffic.load_state_dict(state["traffic"])
        turns = (self.traffic.turns("uplink", k) for k in range(self.config.data.clients))
        self.replies = list(state.get("replies", turns))
        self.strategy.load_state_dict(state["strategy"])
        if self.config.train.buffer:
            self.transit.load_state_dict(state["transit"])
        self._first_local, self._best.weights = dict(state.get("first_local", {})), state["best"]
        if self._best.row is self.rows[-1] and not self._first_local:
            self._best.weights = copy_of(self.strategy.models()[""])
        self._began = time.perf_counter() - self._so_far("wall_seconds")
