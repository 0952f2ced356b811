"""The client's side of the downlink: a copy of the model, and how a payload moves it on.

A payload is one of:

- ``base``, the version that the client must hold, with the differences from there on;
- ``fresh``, with one difference from a model of zeros;
- ``version``, with the whole model and any ``state`` that its codec's receivers have;
- the whole model alone, where the codec is `float32`.

The last difference may be the client's own, which leads past any number of versions.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from safetensors import SafetensorError

from fl_lightning.codecs.backend import Arrays, backend_of, moved, zeros_like
from fl_lightning.codecs.base import Context
from fl_lightning.codecs.payload import Payload, WireError, checksum, decode_count, part, read_plain
from fl_lightning.codecs.spec import ModelSpec
from fl_lightning.codecs.stage import Stage, without_statistics
from fl_lightning.codecs.thrift import Thrift
from fl_lightning.codecs.trees import load_tree
from fl_lightning.link.meter import coding
from fl_lightning.seeding import Draw
from fl_lightning.wire.chains import unchain
from fl_lightning.wire.own_differences import FRESH, OWN, Own, on_grid
from fl_lightning.wire.rates import read_rate
from fl_lightning.wire.repairs import apply_repairs


class Replica(NamedTuple):
    version: int
    weights: Arrays
    state: Any = None
    """The codec's, as a receiver."""


@dataclass(frozen=True)
class DownlinkFormat:
    """All that the server and a client must agree on to read a difference alike."""

    codec: Stage
    spec: ModelSpec
    seed: int
    lanes: int = 1

    @cached_property
    def coded(self) -> ModelSpec:
        return self.spec.only(self.codec.covers(self.spec))

    @cached_property
    def plain(self) -> list[str]:
        return [name for name in self.spec.shapes if name not in self.coded.shapes]

    def lane(self, client: int) -> int:
        return client % self.lanes

    def context(self, base: Arrays, version: int, lane: int) -> Context:
        key = Draw(self.seed, "downlink", version, lane).key
        return Context(key, self.coded, base, backend_of(next(iter(base.values()))))

    def own_context(self, base: Arrays, own: Own) -> Context:
        key = Draw(self.seed, "own downlink", own.version, own.client).key
        return replace(self.context(base, 0, 0), key=key)

    def next_weights(self, base: Arrays, change: Arrays, difference: Payload) -> Arrays:
        """Both sides call this, so that they agree to the bit."""
        weights = base | read_plain(difference, base, self.plain)
        weights |= {name: moved(base[name], values) for name, values in change.items()}
        if OWN in difference and isinstance(core := self.codec.core, Thrift):
            bits = core.at_rate(Own.read(difference).scale).bits
            for name in without_statistics(change, self.coded):
                weights[name] = on_grid(weights[name], change[name], bits)
        return apply_repairs(weights, base, difference, self.coded.shapes)

    @coding()
    def follow(
        self,
        payload: Payload,
        client: int,
        like: Arrays,
        held: Callable[[int], Replica | None],
    ) -> Replica | None:
        """Return the model that a payload leads to, or None if the client lacks its base.

        `held` returns the client's copy of a version. `like` gives a whole model's types.
        """
        if not (self.coded.shapes or "base" in payload):
            return Replica(0, read_plain(payload, like))
        if "version" in payload:
            weights = read_plain(payload, like)
            if "checksum" in payload and payload["checksum"] != checksum(weights):
                raise WireError("the model is damaged")
            return self.opened(payload, weights)
        if FRESH in payload:
            return self._moved_on(Replica(0, zeros_like(like)), payload, client)
        if (replica := held(decode_count(part(payload, "base")))) is None:
            return None
        for difference in unchain(payload):
            replica = self._moved_on(replica, difference, client)
        return replica

    def _moved_on(self, replica: Replica, difference: Payload, client: int) -> Replica:
        version, base, state = replica
        if OWN in difference:
            own = Own.read(difference)
            version, scale, context = own.version, own.scale, self.own_context(base, own)
        else:
            context = self.context(base, version, self.lane(client))
            version, scale = version + 1, read_rate(difference)
        change, state = self.codec.at_rate(scale).decode(difference, state, context)
        return Replica(version, self.next_weights(base, change, difference), state)

    @staticmethod
    def opened(payload: Payload, weights: Arrays) -> Replica:
        """Return the replica that starts from a whole model."""
        try:
            state = load_tree(payload["state"]) if "state" in payload else None
        except (SafetensorError, ValueError) as error:
            raise WireError("the codec's state is damaged") from error
        return Replica(decode_count(part(payload, "version")), weights, state)
