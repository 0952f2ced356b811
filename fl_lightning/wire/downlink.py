"""The server's side of the downlink: what each client holds, and how to bring it up to date.

Clients follow the model on replicas of their own, through coded differences. Clients that share
one series of differences form a lane. With several lanes, each has noise of its own and also takes
back a share of what the lanes before it missed, so their errors largely cancel in the mean update.
"""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

from fl_lightning.codecs.backend import Arrays, difference, plus_into
from fl_lightning.codecs.feedback import send_with_error
from fl_lightning.codecs.payload import Payload, checksum, encode_count, plain_size, write_plain
from fl_lightning.codecs.trees import dump_tree
from fl_lightning.link.meter import coding
from fl_lightning.settings.pipeline import Coding
from fl_lightning.wire.chains import chain
from fl_lightning.wire.ledger import Ledger
from fl_lightning.wire.rates import read_rate, write_rate
from fl_lightning.wire.repairs import NO_REPAIRS, Repairs, find_repairs
from fl_lightning.wire.replica import DownlinkFormat


@dataclass
class Lane:
    replica: Arrays
    """What its clients hold once they are up to date."""
    ledger: Ledger
    state: Any = None
    """The codec's, as the sender."""


class Downlink:
    """`target` is the model that the replicas follow. No array is ever changed in place.

    Error feedback needs no memory here, since a lane's error is the target less its replica.
    Without it, whatever the codec leaves out is lost, and the target goes back to the replica.
    """

    def __init__(
        self,
        format_: DownlinkFormat,
        settings: Coding,
        weights: Arrays,
        *,
        is_pretrained: bool,
        repairs: bool = False,
    ) -> None:
        self.format, self._coding, self._repairs = format_, settings, repairs
        self.target, self.version = weights, 0
        self.lanes = {
            n: Lane(weights, Ledger(is_pretrained=is_pretrained)) for n in range(format_.lanes)
        }
        self._whole_models: dict[int, Payload] = {}

    @property
    def is_lossless(self) -> bool:
        return not self.format.coded.shapes

    def start_from(self, weights: Arrays) -> None:
        """Replace version 0, which is the only version that a lossless downlink has."""
        self.target, self._whole_models = weights, {}
        first_checksum = b"" if self.is_lossless else checksum(weights)
        for lane in self.lanes.values():
            lane.replica, lane.ledger.first_checksum = weights, first_checksum

    def lane_of(self, client: int) -> Lane:
        """A lane that a fork has left out starts again from the target."""
        if (number := self.format.lane(client)) not in self.lanes:
            self.lanes[number] = Lane(self.target, Ledger(self.version, is_pretrained=True))
        return self.lanes[number]

    def acknowledge(self, client: int, version: int | None = None) -> None:
        """Note that a client holds a version: by default, the current one."""
        if not self.is_lossless:
            self.lane_of(client).ledger.acknowledge(client, version)

    def forget(self, client: int) -> None:
        self.lane_of(client).ledger.forget(client)

    def reaches_first(self, client: int) -> bool:
        """Whether a client that holds version 0 can be brought up to date from there."""
        return self.lane_of(client).ledger.since(0) is not None

    def received_by(self, client: int) -> Arrays:
        """Return the model that a client's latest payload leads to."""
        return self.lane_of(client).replica

    def offer_whole(self, client: int) -> Arrays:
        """Return the model to send, with its `opening`, in place of a client's payload."""
        return self.lane_of(client).replica

    def needs_whole_model(self, client: int) -> bool:
        ledger = self.lane_of(client).ledger
        return self.is_lossless or ledger.since(ledger.held_by(client)) is None

    @coding()
    def payload_for(self, client: int) -> Payload:
        """Return what brings a client up to date. A whole model is one payload for all."""
        lane, number = self.lane_of(client), self.format.lane(client)
        if self.needs_whole_model(client):
            if number not in self._whole_models:
                self._whole_models[number] = self._whole_model(client)
            return self._whole_models[number]
        return self._base_parts(client) | chain(
            lane.ledger.since(lane.ledger.held_by(client)) or []
        )

    def _base_parts(self, client: int) -> Payload:
        ledger = self.lane_of(client).ledger
        parts = {"base": encode_count(ledger.held_by(client))}
        if ledger.held_by(client) == 0 and ledger.first_checksum:
            parts["checksum"] = ledger.first_checksum
        return parts

    def opening(self, client: int) -> Payload:
        """Return what must come with a whole model, for differences to build on it."""
        payload = {"version": encode_count(self.version)}
        if (state := self.format.codec.receiver_state(self.lane_of(client).state)) is not None:
            payload["state"] = dump_tree(state)
        return payload

    def _whole_model(self, client: int) -> Payload:
        replica = self.lane_of(client).replica
        if self.is_lossless:
            return write_plain(replica)
        check = {"checksum": checksum(replica)} if self._coding.checks_models else {}
        return self.opening(client) | check | write_plain(replica)

    @coding()
    def publish(self, weights: Arrays, change: Arrays, round_: int, scale: float = 1) -> None:
        """Make `weights` the next version, coded with `scale` times the usual bits.

        `change` leads from the target to `weights`. An array that it lacks is replaced rather than
        moved, as running statistics are, and carries no error forward.
        """
        if self.is_lossless:
            self.start_from(weights)
            return
        owed: Arrays = {}
        # The last lane in line gets the most noise, so the order turns.
        for lane in sorted(self.lanes, reverse=round_ % 2 == 0):
            owed = self._send(lane, weights, change, owed, scale)
        self.target = weights if self._coding.feedback == "ef" else self.lanes[0].replica
        self.version, self._whole_models = self.version + 1, {}

    def _send(
        self, number: int, weights: Arrays, change: Arrays, owed: Arrays, scale: float
    ) -> Arrays:
        """Move one lane on, and return `owed`: what this round's lanes have missed so far."""
        lane, format_ = self.lanes[number], self.format
        base, rate = lane.replica, write_rate(format_.codec, scale)
        codec = format_.codec.at_rate(read_rate(rate))
        context = format_.context(base, self.version, number)
        repairs = self._repairs_for(weights, base)
        moves = repairs.blanked(
            {
                name: change[name] if name in change else difference(weights[name], base[name])
                for name in format_.coded.shapes
            }
        )
        moving = [name for name in moves if name in change]
        if self._coding.feedback == "ef":
            error = {n: plus_into(difference(self.target[n], base[n]), owed.get(n)) for n in moving}
            sent, _ = send_with_error(codec, moves, repairs.blanked(error), lane.state, context)
        else:
            sent = codec.send(moves, lane.state, context)
        payload = sent.payload | rate | write_plain(weights, format_.plain) | repairs.parts
        lane.replica, lane.state = format_.next_weights(base, sent.decoded, payload), sent.state
        lane.ledger.advance(payload, budget=self._chain_bytes())
        if len(self.lanes) == 1:
            return {}
        return {
            name: plus_into(moves[name] - sent.decoded[name], owed.get(name)) for name in moving
        }

    def _repairs_for(self, weights: Arrays, base: Arrays) -> Repairs:
        return find_repairs(weights, base, self.format.coded) if self._repairs else NO_REPAIRS

    def _chain_bytes(self) -> int:
        """Return how many bytes of differences are worth keeping for clients that are behind."""
        return plain_size(self.target) if self._coding.chains else 0

    def best_model(self, moving: Iterable[str]) -> Arrays:
        """Return the model to test and to save.

        Where a codec takes back only a part of its error, training has already put right some of
        the rest, which the target then counts twice. So it lies halfway to the mean replica.
        """
        target, count = self.target, len(self.lanes)
        if self.format.codec.take_back == 1:
            return target
        return target | {
            name: target[name]
            + reduce(plus_into, (lane.replica[name] - target[name] for lane in self.lanes.values()))
            / (2 * count)
            for name in moving
        }

    def fork(self, clients: Iterable[int]) -> Self:
        """Return a downlink for these clients alone, which can go on to other models."""
        fork = copy.copy(self)
        fork.lanes, fork._whole_models = {}, {}
        for client in clients:
            lane, number = self.lane_of(client), self.format.lane(client)
            fork.lanes.setdefault(
                number, replace(lane, ledger=replace(lane.ledger.copy(), held={}))
            )
            fork.lanes[number].ledger.acknowledge(client, lane.ledger.held_by(client))
        return fork

    def state_dict(self) -> dict[str, Any]:
        if self.is_lossless:
            return {}
        return {
            "target": self.target,
            "replicas": [lane.replica for lane in self.lanes.values()],
            "ledgers": [vars(lane.ledger.copy()) for lane in self.lanes.values()],
            "codec_states": [lane.state for lane in self.lanes.values()],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.is_lossless:
            return
        ledgers = map(Ledger.from_state, state["ledgers"])
        codec_states = state.get("codec_states") or [None] * len(self.lanes)
        lanes = zip(state["replicas"], ledgers, codec_states, strict=True)
        self.target, self.lanes = state["target"], {n: Lane(*lane) for n, lane in enumerate(lanes)}
        self.version, self._whole_models = self.lanes[0].ledger.version, {}
