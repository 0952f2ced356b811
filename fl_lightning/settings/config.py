"""A whole job's settings, and the rules that span its tables."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, cast

import tomli_w
from pydantic import Field, PrivateAttr, SerializeAsAny

from fl_lightning.plugins.references import name_key, short_name
from fl_lightning.settings.data import DataSettings
from fl_lightning.settings.engine import EngineSettings, NetworkSettings
from fl_lightning.settings.fields import (
    ConflictError,
    Section,
)
from fl_lightning.settings.method_settings import MethodSettings
from fl_lightning.settings.methods import METHODS, Method
from fl_lightning.settings.model import ModelSettings
from fl_lightning.settings.pipeline import (
    CODECS,
    DIRECTIONS,
    CodecSettings,
    Coding,
    Direction,
    ServerSettings,
)
from fl_lightning.settings.privacy import FEWEST_CLIENTS, PrivacySettings
from fl_lightning.settings.tasks import TaskSettings
from fl_lightning.settings.train import TrainSettings
from fl_lightning.settings.whole_model import ThriftSettings

CONFIG_FORMAT = 1
_SUMMABLE = CODECS["thrift"].path, CODECS["float32"].path
"""The codecs that secure aggregation has a counterpart of."""


class Config(Section):
    seed: Annotated[int, Field(ge=0, le=2**63 - 1)] = 0
    """Decides every random draw of the run."""
    method: SerializeAsAny[MethodSettings]
    uplink: SerializeAsAny[CodecSettings] | None = None
    downlink: SerializeAsAny[CodecSettings] | None = None
    server: SerializeAsAny[ServerSettings] | None = None
    task: TaskSettings
    data: DataSettings
    model: ModelSettings
    train: TrainSettings
    privacy: PrivacySettings
    network: NetworkSettings
    engine: EngineSettings
    _objects: dict[str, Any] = PrivateAttr(default_factory=dict)
    _row: Method | None = PrivateAttr(None)
    _chosen: frozenset[str] = PrivateAttr(frozenset())

    def holding(self, objects: dict[str, Any], row: Method) -> "Config":
        config = self.model_copy()
        config._objects, config._row = objects, row
        return config

    def with_chosen(self, keys: Iterable[str]) -> "Config":
        config = self.model_copy()
        config._chosen = frozenset(keys)
        return config

    @property
    def chosen(self) -> frozenset[str]:
        """The dotted names of the settings that the user chose. Only a new run has any."""
        return self._chosen

    @property
    def objects(self) -> dict[str, Any]:
        """The user's own method, data, model and codecs, by their tables."""
        return self._objects

    @property
    def own_names(self) -> dict[str, str]:
        return {table: getattr(self, table).name for table in self._objects}

    @property
    def row(self) -> Method:
        """The job's row of the method table."""
        row = self._row or METHODS[self.method.name]
        if self.privacy.secure_aggregation and row.secure_halves:
            return replace(row, strategy=row.secure_halves[0], client=row.secure_halves[1])
        return row

    @property
    def clients_per_round(self) -> int:
        chosen = self.train.clients_per_round
        return self.data.clients if chosen == "all" else chosen

    def coding(self, direction: Direction) -> Coding:
        if table := getattr(self, direction):
            return cast(CodecSettings, table).coding(direction, self.objects.get(direction))
        if self.privacy.secure_aggregation and self.row.codec is None:
            return ThriftSettings(name="thrift").coding(direction, _SUMMABLE[0])
        return self.method.coding(direction, self.row.codec)

    def resolved(self) -> "Config":
        """Fill in the defaults that follow from other settings, and check that all fit together."""
        if self.clients_per_round > self.data.clients:
            raise ConflictError(
                "train.clients_per_round", f"must be at most data.clients ({self.data.clients})"
            )
        if self.train.buffer > self.clients_per_round:
            raise ConflictError(
                "train.buffer", f"must be at most the {self.clients_per_round} clients a round"
            )
        replies = self.train.buffer or self.clients_per_round
        if self.train.min_replies != "auto" and self.train.min_replies > replies:
            raise ConflictError(
                "train.min_replies", f"must be at most the {replies} clients a round"
            )
        if self.data.is_own and self.data.augment:
            raise ConflictError("data.augment", "your own Dataset must do its own augmenting")
        if self.data.is_table and self.data.augment:
            raise ConflictError("data.augment", "only images can be augmented")
        if self.task.name != "auto":
            self.task.metrics_of(self.task.name)
        method, model = self.method.resolved(self.train), self.model.resolved()
        network = self._resolved_network()
        model = method.fitted_model(model, network.group_sizes(self.data.clients))
        tables = {"method": method, "model": model, "network": network}
        tables |= {"data": self.data.resolved(), "train": self.train.resolved()}
        self._check_pipeline()
        if self.privacy.secure_aggregation:
            self._check_secure_aggregation()
        if self.privacy.has_budget and not self.row.takes_dp_sgd:
            raise ConflictError(
                "privacy.epsilon",
                f"what {short_name(method.name)} sends is not covered by DP-SGD's accounting; give "
                "method.name=fedavg or thrift",
            )
        for way in DIRECTIONS:
            if table := getattr(self, way):
                tables[way] = table.resolved(way, method.needs_feedback)
        return self.model_copy(update={**tables, "engine": self.engine.resolved()})

    def _check_pipeline(self) -> None:
        name = short_name(self.method.name)
        if self.uplink and "uplink" not in self.row.tables:
            raise ConflictError(
                "uplink.codec",
                f"{name} has an uplink of its own, set in [method]; give method.name=fedavg",
            )
        for table in ("downlink", "server"):
            if getattr(self, table) and table not in self.row.tables:
                raise ConflictError(
                    name_key(table),
                    f"[{table}] works on the mean of the clients' updates, which {name} does not "
                    "take; give method.name=fedavg",
                )
        if self.train.buffer and not self.row.takes_late_replies:
            raise ConflictError(
                "train.buffer",
                f"{name} needs each reply in the round that asked for it; give method.name=fedavg "
                "or thrift",
            )
        for key, value in {
            "train.proximal": self.train.proximal,
            "model.local": self.model.local,
        }.items():
            if value and self.method.splits_model:
                raise ConflictError(key, f"needs clients that hold the whole model, not {name}")

    def _check_secure_aggregation(self) -> None:
        key, name = "privacy.secure_aggregation", short_name(self.method.name)
        if not self.row.secure_halves or self.row.codec not in (None, *_SUMMABLE):
            raise ConflictError(
                key, f"{name} needs each client's own reply; give method.name=fedavg or thrift"
            )
        for way in DIRECTIONS:
            if self.coding(way).codec not in _SUMMABLE:
                raise ConflictError(f"{way}.codec", f"{key} works with thrift or float32")
        if self.downlink and self.downlink.codec == "thrift" and self.downlink.feedback == "none":
            raise ConflictError("downlink.feedback", f"{key} needs ef, to measure the noise's harm")
        if self.train.buffer:
            raise ConflictError("train.buffer", f"under {key}, a late reply can join no sum")
        if not FEWEST_CLIENTS <= self.clients_per_round < 2**16:
            raise ConflictError(
                key,
                f"needs {FEWEST_CLIENTS} to 65,535 clients a round, not {self.clients_per_round}",
            )

    def _resolved_network(self) -> NetworkSettings:
        network, given = self.network, self.network.model_fields_set
        groups = len(network.shares if "shares" in given else network.mbps)
        if not given & {"shares", "mbps"}:
            groups = self.method.groups() or len(network.step_seconds) or 1
        shares = network.shares if "shares" in given else (1 / groups,) * groups
        mbps = network.mbps if "mbps" in given else network.mbps * groups
        if abs(sum(shares) - 1) > 0.011:  # thirds may be written 0.33
            raise ConflictError("network.shares", f"must add up to 1, not {sum(shares):g}")
        if len(mbps) != groups:
            raise ConflictError(
                "network.mbps", f"must list {groups} values, one for each of network.shares"
            )
        if len(network.step_seconds) not in (0, 1, groups):
            raise ConflictError(
                "network.step_seconds", f"must be one value, or one for each of the {groups} groups"
            )
        if list(mbps) != sorted(mbps):
            raise ConflictError("network.mbps", "must list the slowest group first")
        return network.model_copy(update={"shares": shares, "mbps": mbps})

    def to_dict(self) -> dict[str, Any]:
        return {"format": CONFIG_FORMAT, **self.model_dump(mode="json", exclude_none=True)}

    def to_toml(self) -> str:
        return tomli_w.dumps(self.to_dict())
