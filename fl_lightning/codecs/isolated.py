"""Any `ModelCodec`, a user's or ours, as a stage that is safe to compose and to checkpoint."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fl_lightning.codecs.backend import Arrays, to_numpy
from fl_lightning.codecs.base import Context, ModelCodec
from fl_lightning.codecs.payload import Payload, WireError, part
from fl_lightning.codecs.stage import Sent, Stage
from fl_lightning.codecs.trees import dump_tree, load_tree

_WHOLE = "codes/"


@dataclass(frozen=True)
class Isolated(Stage):
    """The codec gets NumPy copies, and its states are held as bytes between calls.

    So it may change either in place, and it sees the same state after a resume as without one. A
    state that still equals `init`'s is held as None, and then never has to be kept or sent.
    """

    codec: ModelCodec
    may_shrink: bool = True
    """Whether feedback may scale a change down, to keep the codec's error below it."""

    def receiver_state(self, state: Any) -> Any:
        return state and state["receiver"]

    def encode(self, change: Arrays, state: Any, context: Context) -> tuple[Payload, Any]:
        payload, _, state = self.send(change, state, context)
        return payload, state

    def send(self, change: Arrays, state: Any, context: Context) -> Sent:
        """The sender decodes too, since only that shows whether the receiver keeps state."""
        copies = {name: np.array(to_numpy(array)) for name, array in change.items()}
        data, sender = self._call("encode", copies, state and state["sender"], context)
        if isinstance(data, bytes):
            payload = {_WHOLE: data}
        elif isinstance(data, dict) and data.keys() == change.keys():
            payload = {f"codes/{name}": data[name] for name in change}
        else:
            raise TypeError(
                f"{self._name}.encode must give bytes, or a dict of bytes with the change's names"
            )
        if not all(isinstance(each, bytes) for each in payload.values()):
            raise TypeError(f"each value of {self._name}.encode's dict must be bytes")
        decoded, receiver = self._decode(payload, self.receiver_state(state), context)
        return Sent(payload, decoded, {"sender": sender, "receiver": receiver})

    def send_closest(self, change: Arrays, state: Any, context: Context) -> Sent:
        return (super().send_closest if self.may_shrink else self.send)(change, state, context)

    def decode(self, payload: Payload, state: Any, context: Context) -> tuple[Arrays, Any]:
        try:
            return self._decode(payload, state, context)
        except WireError:
            raise
        except Exception as error:  # its sender could decode these bytes when it made them
            raise WireError(f"the codes are damaged: {type(error).__name__}: {error}") from error

    def _decode(self, payload: Payload, state: Any, context: Context) -> tuple[Arrays, Any]:
        shapes = context.spec.shapes
        data = payload.get(_WHOLE)
        parts = {name: part(payload, f"codes/{name}") for name in shapes} if data is None else data
        decoded, state = self._call("decode", parts, state, context)
        change = {}
        for name, shape in shapes.items():
            if name not in decoded or np.shape(decoded[name]) != shape:
                raise WireError(f"{self._name}.decode must give {name} the shape {shape}")
            values = np.array(to_numpy(decoded[name]), np.float32)
            if not np.isfinite(values).all():
                raise WireError(f"{self._name}.decode gave NaN or infinity: {name} is damaged")
            change[name] = context.backend.array(values)
        return change, state

    def _call(self, method: str, given: Any, held: bytes | None, context: Context) -> Any:
        first = self._dumped(self.codec.init(context.spec))
        state, public = load_tree(held or first), Context(context.key, context.spec)
        result = getattr(self.codec, method)(given, state, public)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(f"{self._name}.{method} must return a pair, whose second is the state")
        after = self._dumped(result[1])
        return result[0], None if after == first else after

    def _dumped(self, state: Any) -> bytes:
        try:
            return dump_tree(state)
        except TypeError as error:
            raise TypeError(
                f"the state of {self._name} must be dicts and lists of arrays, bytes, numbers and "
                f"strings: {error}"
            ) from None

    @property
    def _name(self) -> str:
        return type(self.codec).__name__
