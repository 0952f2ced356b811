"""FedAvg (McMahan et al., 2017), with any codec in either direction and any server optimizer.

    Δ = Σ p_k · decode(reply_k)        w ← w + optimizer(Δ)        publish(w)

`fedpaq`, `feddq`, `topk`, `qsgd` and `thrift` are this strategy with their own codecs.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from fl_lightning.codecs.payload import Payload, checksum, encode_count
from fl_lightning.codecs.spec import Role
from fl_lightning.errors import RunError
from fl_lightning.models.build import is_pretrained
from fl_lightning.models.tensors import Tensors, all_finite, spec_of
from fl_lightning.plugins.construction import construct
from fl_lightning.settings.config import Config
from fl_lightning.settings.pipeline import OPTIMIZERS
from fl_lightning.tasks.spec import TaskSpec
from fl_lightning.wire.catch_up import WORTHWHILE_GAP, CatchUpDownlink, open_downlink
from fl_lightning.wire.pipeline import build_downlink_format, build_uplink, uplink_key
from fl_lightning.wire.roster import Roster
from fl_lightning.wire.uplink import Uplink

from .averaging import average_replies
from .base import Metrics, Replies, S
from .bit_widths import BitWidths, has_bit_widths
from .differences import DifferenceStrategy
from .optimizers import ServerOptimizer, Sgd


class FedAvg(DifferenceStrategy[S]):
    def __init__(self, config: Config, task: TaskSpec, model: nn.Module, roster: Roster) -> None:
        super().__init__(config, task, model, roster)
        self.spec = spec_of(model)
        self.up = self.build_uplink()
        format_ = build_downlink_format(config, self.spec)
        is_sent = bool(format_.coded.shapes) and is_pretrained(config, task, model)
        self.down = open_downlink(
            format_, config.coding("downlink"), self.weights, is_pretrained=is_sent
        )
        is_rarely_asked = config.data.clients > WORTHWHILE_GAP * config.clients_per_round
        if is_rarely_asked and isinstance(self.down, CatchUpDownlink):
            self.down.stop_lanes()
        server = config.server
        self.optimizer: ServerOptimizer = (
            construct(OPTIMIZERS[server.optimizer].path, dict(server)) if server else Sgd()
        )
        self.optimizer_states: dict[str, dict[str, Any]] = {}
        self.receivers: dict[int, tuple[int, Any]] = {}
        """Where the uplink's codec has state here: for each client, its last round, and that."""
        self._lack_checkpoint: set[int] = set()
        self.moving = self._moving()
        if has_bit_widths(self.up):
            self.columns = (*BitWidths.COLUMNS, *self.columns)

    def spill_to(self, folder: Path | None) -> None:
        if isinstance(self.down, CatchUpDownlink):
            self.down.folder = folder and folder / "fl-copies"

    def build_uplink(self) -> Uplink:
        return build_uplink(self.config, self.spec)

    def uplink_of(self, client: int) -> Uplink:
        return self.up

    def _moving(self) -> dict[str, Role]:
        """Name the tensors whose changes are averaged. Of the others, the values are."""
        if not self.up.coded.shapes and self.down.is_lossless and self.optimizer == Sgd():
            return {}
        return {
            name: role
            for name, role in self.spec.roles.items()
            if role == Role.PARAMETER or (role == Role.BUFFER and name in self.up.coded.shapes)
        }

    def downlink(self, round_: int, clients: Sequence[int]) -> Mapping[int, Payload]:
        if self.down.version == 0:  # Flower's `Strategy.start` may have brought other weights
            self.down.start_from(self.weights)
        loading = set(clients) - self._lack_checkpoint if self._skips_model(round_) else set()
        check = {"base": encode_count(0), "checksum": checksum(self.weights)} if loading else {}
        payloads = {k: check if k in loading else self.down.payload_for(k) for k in clients}
        for client in self.receivers.keys() & payloads:
            payloads[client] = payloads[client] | {"turn": encode_count(self.receivers[client][0])}
        return payloads

    def _skips_model(self, round_: int) -> bool:
        """A checkpoint that every client loads is only checked. A coded downlink does so anyway."""
        model = self.config.model
        is_loaded = model.name == "huggingface" and not model.weights
        return round_ == 1 and self.down.is_lossless and is_loaded

    def forget(self, client: int) -> None:
        self._lack_checkpoint.add(client)
        self.down.forget(client)

    def decode(self, round_: int, client: int, payload: Payload) -> Tensors:
        """Return the change of each moving tensor, and the value of each other."""
        uplink, received = self.uplink_of(client), self.down.received_by(client)
        key = uplink_key(self.config, uplink, round_, self.down.version, client)
        _, state = self.receivers.pop(client, (0, None))
        state = None if "restart" in payload else state
        update, state = uplink.decode(payload, received, state, key, self.moving)
        if state is not None:
            self.receivers[client] = round_, state
        self.down.acknowledge(client)
        return update

    def aggregate(self, round_: int, replies: Replies) -> Metrics:
        widths = BitWidths()

        def decode(client: int, payload: Payload) -> Tensors:
            update = self.decode(round_, client, payload)
            widths.count(self.uplink_of(client), payload)
            return update

        mean, metrics = average_replies(self.without_stale(replies), decode, self.weights)
        if mean:
            self.take_step(round_, mean)
        return metrics | widths.metrics()

    def take_step(self, round_: int, mean: Tensors) -> None:
        step = {name: mean[name] for name in self.moving}
        for name in [name for name, role in self.moving.items() if role == Role.PARAMETER]:
            state = self.optimizer_states.get(name, {})
            step[name], self.optimizer_states[name] = self.optimizer.step(step[name], state)
        if self.config.server and not all_finite(step.values()):
            raise RunError("the server's step is NaN or infinite; try a smaller server.lr")
        target = self.down.target
        weights = target | mean | {name: target[name] + change for name, change in step.items()}
        self.down.publish(weights, step, round_)
        self.weights = self.down.best_model(self.moving)

    def state_dict(self) -> dict[str, Any]:
        own = {"optimizer": self.optimizer_states, "receivers": self.receivers}
        return super().state_dict() | self.down.state_dict() | own

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if self.down.is_lossless:
            self.down.start_from(self.weights)
        self.down.load_state_dict(state)
        self.optimizer_states = dict(state.get("optimizer", {}))
        self.receivers = dict(state.get("receivers", {}))
