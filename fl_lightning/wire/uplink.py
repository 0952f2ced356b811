"""A client's trained model on its way to the server."""

from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fl_lightning.codecs.backend import Arrays, Backend, backend_of, difference, moved
from fl_lightning.codecs.base import Context
from fl_lightning.codecs.payload import Payload, borrow_plain, write_plain
from fl_lightning.codecs.spec import ModelSpec
from fl_lightning.codecs.stage import Stage
from fl_lightning.link.meter import coding
from fl_lightning.wire.rates import read_rate, write_rate


@dataclass(frozen=True)
class Uplink:
    """The arrays that the codec covers travel as their change, and the others as plain values.

    Both sides hold `received`, the model that the client started from, and the same `key`.
    """

    codec: Stage
    spec: ModelSpec

    @cached_property
    def coded(self) -> ModelSpec:
        return self.spec.only(self.codec.covers(self.spec))

    @cached_property
    def plain(self) -> list[str]:
        return [name for name in self.spec.shapes if name not in self.coded.shapes]

    @coding()
    def encode(
        self, trained: Arrays, received: Arrays, state: Any, key: int, scale: float = 1
    ) -> tuple[Payload, Any]:
        """Return the payload, with `scale` times the usual bits, and the codec's next state."""
        backend = _backend(trained) if self.codec.on_device else _backend(trained).host
        change = {
            name: difference(backend.array(trained[name]), backend.array(received[name]))
            for name in self.coded.shapes
        }
        rate, context = write_rate(self.codec, scale), Context(key, self.coded, received, backend)
        payload, state = self.codec.at_rate(read_rate(rate)).encode(change, state, context)
        return payload | rate | write_plain(trained, self.plain), state

    @coding()
    def decode(
        self, payload: Payload, received: Arrays, state: Any, key: int, moving: Container[str]
    ) -> tuple[Arrays, Any]:
        """Return the change of each `moving` array and the value of each other, and the state."""
        context = Context(key, self.coded, received, _backend(received))
        change, state = self.codec.at_rate(read_rate(payload)).decode(payload, state, context)
        update = {n: x if n in moving else moved(received[n], x) for n, x in change.items()}
        for name, values in borrow_plain(payload, received, self.plain).items():
            update[name] = difference(values, received[name]) if name in moving else values
        return update, state


def _backend(arrays: Arrays) -> Backend:
    return backend_of(next(iter(arrays.values())))
