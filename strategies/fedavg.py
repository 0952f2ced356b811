"""FedAvg (McMahan et al., 2017), with any codec in either direction and any server optimizer.

    Δ = Σ p_k · decode(reply_k)        w ← w + optimizer(Δ)        publish(w)

`fedpaq`, `feddq`, `topk`, `qsgd` and `thrift` are this strategy with their own codecs.

Under `train.buffer` it is FedBuff (Nguyen et al., 2022): a change that was trained from the model
of τ steps ago counts 1 / √(1 + τ) times.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from flwr.serverapp import Grid
from torch import Tensor, nn

from fl_lightning.codecs.payload import Payload, decode_count, part
from fl_lightning.codecs.quantizers import Quantizer
from fl_lightning.codecs.spec import ModelSpec, Role
from fl_lightning.errors import RunError
from fl_lightning.link.coder import Coder
from fl_lightning.link.server import ServerLink, Ticket
from fl_lightning.link.store import Scratch, Stored, hold
from fl_lightning.models.build import is_pretrained
from fl_lightning.models.tensors import Tensors, all_finite, spec_of
from fl_lightning.plugins.construction import construct
from fl_lightning.settings.config import Config
from fl_lightning.settings.pipeline import DIRECTIONS, OPTIMIZERS
from fl_lightning.tasks.spec import TaskSpec
from fl_lightning.wire.formats import link_format, serial_of
from fl_lightning.wire.messages import Roster

from .averaging import average_replies
from .base import DifferenceStrategy, Metrics, Replies, S
from .optimizers import ServerOptimizer, Sgd

_WIDTH_COLUMNS = ("bits", "min_bits", "max_bits")


class FedAvg(DifferenceStrategy[S]):
    """After the first round has begun, `weights` is a view of what the link holds."""

    def __init__(self, config: Config, task: TaskSpec, model: nn.Module, roster: Roster) -> None:
        super().__init__(config, task, model, roster)
        self.format = link_format(config, self.spec_of(model))
        up, down, server = self.format.uplink, self.format.downlink, config.server
        # Without a codec, a model that the seed gives is sent all the same, as baselines count it.
        is_loaded = config.model.name == "huggingface"
        self._clients_hold_first = (is_loaded or down.codec) and not is_pretrained(
            config, task, model
        )
        self.optimizer: ServerOptimizer = (
            construct(OPTIMIZERS[server.optimizer].path, dict(server)) if server else Sgd()
        )
        self.optimizer_states: Mapping[str, Any] = {}
        is_plain = (
            not (up.codec or down.codec) and self.optimizer == Sgd() and not config.train.buffer
        )
        self.moving = set() if is_plain else {*self.format.spec.names(Role.PARAMETER), *up.names}
        """The tensors whose changes are averaged. Of the others, the values are."""
        self._scratch, self._tickets = Scratch(), dict[int, Ticket]()
        self._previewed: dict[int, Mapping[int, Payload]] = {}
        self._code_bytes: dict[str, list[int]] = {}
        rated = [f"{way}_rate" for way in DIRECTIONS if getattr(self.format, way).has_rates]
        self.columns = (*(_WIDTH_COLUMNS if _quantizer(up) else ()), *rated, *self.columns)

    def spec_of(self, model: nn.Module) -> ModelSpec:
        """Describe what travels."""
        return spec_of(model).only(self.weights)

    def first_version(self) -> Tensors:
        return self.weights

    def spill_to(self, folder: Path | None) -> None:
        self._scratch = Scratch(folder)

    @cached_property
    def link(self) -> ServerLink:
        is_scaled = isinstance(self.optimizer, Sgd) and self.optimizer != Sgd()
        link = ServerLink(self.format, self._scratch, may_clip=not is_scaled)
        first = link.publish(self.first_version().items())
        if self._clients_hold_first:
            link.assume(first)
        self.weights = cast(Tensors, link.model(self.weights))
        return link

    def uplink_of(self, client: int) -> Coder:
        return self.format.uplink

    def run_round(self, round_: int, grid: Grid) -> Metrics:
        if self.config.train.buffer:
            free = {self.roster.client_at[node] for node in grid.get_node_ids()}
            self.busy = set(range(self.config.data.clients)) - free
        if payloads := self._previewed.pop(round_, None):
            return self.aggregate(round_, self.exchange(round_, grid, payloads))
        return super().run_round(round_, grid)

    def discount(self, client: int) -> float:
        """Return the share of a client's next reply that counts, given its staleness."""
        staleness = self.link.version.round - self._tickets[client].copy.version.round
        return 1 / math.sqrt(1 + staleness)

    def downlink(self, round_: int, clients: Sequence[int]) -> Mapping[int, Payload]:
        requests = self.link.request({k: serial_of(self.config, round_, k) for k in clients})
        self._tickets |= {client: ticket for client, (_, ticket) in requests.items()}
        payloads = {client: payload for client, (payload, _) in requests.items()}
        for payload in payloads.values():
            self._count_codes("downlink", payload)
        return payloads

    def preview(self, round_: int) -> Mapping[int, Payload]:
        self._previewed = {round_: self.downlink(round_, self.participants(round_))}
        return self._previewed[round_]

    def forget(self, client: int) -> None:
        self.link.forget(client)

    def decode(self, client: int, payload: Payload) -> Iterator[tuple[str, Tensor]]:
        """Yield the change of each moving tensor, and the value of each other."""
        self._count_codes("uplink", payload)
        weights = {"examples": decode_count(part(payload, "examples"))}
        discount, coder = self.discount(client), self.uplink_of(client)
        ticket = self._tickets.pop(client)
        return self.link.receive(ticket, payload, weights, self.moving, coder, discount)

    def aggregate(self, round_: int, replies: Replies) -> Metrics:
        widths: Counter[int] = Counter()

        def decode(client: int, payload: Payload) -> Iterator[tuple[str, Tensor]]:
            yield from self.decode(client, payload)
            if quantizer := _quantizer(coder := self.uplink_of(client)):
                for name in coder.names:
                    count = math.prod(self.format.spec.shapes[name])
                    widths[quantizer.bits_in(payload[f"codes/{name}"])] += count

        mean, metrics = average_replies(self.without_stale(replies), decode, None, self.moving)
        if widths:
            mean_width = sum(bits * count for bits, count in widths.items()) / widths.total()
            metrics |= zip(_WIDTH_COLUMNS, (mean_width, min(widths), max(widths)), strict=True)
        return metrics | self.take_step(mean)

    def take_step(self, mean: Tensors) -> Metrics:
        """End the round, and use `mean` up. It is empty if no reply came. Return the rates."""
        if not self.config.train.buffer:
            self._tickets = {}
        if mean:
            self.link.publish(self._stepped(mean))
            self.weights = cast(Tensors, self.link.model(self.weights))
        rates = {}
        for way, sizes in self._code_bytes.items():
            coder = getattr(self.format, way)
            values = sum(math.prod(self.format.spec.shapes[name]) for name in coder.names)
            rates[f"{way}_rate"] = 8 * sum(sizes) / len(sizes) / max(1, values)
        self._code_bytes = {}
        return rates

    def _stepped(self, mean: Tensors) -> Iterator[tuple[str, Tensor]]:
        before, states = self.link.version.weights, dict[str, Any]()
        for name, role in self.format.spec.roles.items():
            value = mean.pop(name)
            if name in self.moving and role == Role.PARAMETER:
                value, state = self.step(name, value, self.optimizer_states.get(name, {}))
                states |= {name: hold(state, self._scratch)} if state else {}
                if self.config.server and not all_finite([value]):
                    raise RunError("the server's step is NaN or infinite; try a smaller server.lr")
            yield name, before[name] + value if name in self.moving else value
        self.optimizer_states = Stored(states)

    def step(self, name: str, change: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Return what is added to one parameter, given its mean change, and its next state."""
        return self.optimizer.step(change, state)

    def _count_codes(self, way: str, payload: Payload) -> None:
        if getattr(self.format, way).has_rates:
            size = sum(len(data) for name, data in payload.items() if name.startswith("codes/"))
            self._code_bytes.setdefault(way, []).append(size)

    def state_dict(self) -> dict[str, Any]:
        link = self.link.state_dict(self._tickets.values())
        return {"link": link, "optimizer": self.optimizer_states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._tickets = {each.client: each for each in self.link.load_state_dict(state["link"])}
        self.weights = cast(Tensors, self.link.model(self.weights))
        self.optimizer_states = state["optimizer"]


def _quantizer(coder: Coder) -> Quantizer | None:
    codec = getattr(coder.codec, "codec", None)
    return codec if isinstance(codec, Quantizer) else None
