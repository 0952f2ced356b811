"""The model codecs that the uplink and the downlink are composed of."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from fl_lightning.codecs.backend import Array, Arrays
from fl_lightning.codecs.base import Context, ModelCodec
from fl_lightning.codecs.payload import Payload
from fl_lightning.codecs.spec import ModelSpec, Role

_NOISY_BELOW = 0.9


class Sent(NamedTuple):
    """One message, as its sender knows it."""

    payload: Payload
    decoded: Arrays
    state: Any


class Stage(ModelCodec):
    """A `ModelCodec` that can be wrapped in another.

    Its arrays may be of any backend, its payload is named parts, and its first state is None. It
    never changes an array or a state in place, so a caller may keep an old state and go back to it.
    """

    @property
    def on_device(self) -> bool:
        """Whether it works where the model trains, and not only on the host."""
        return False

    @property
    def take_back(self) -> float:
        """The share of its past error that error feedback adds to a change."""
        return 1.0

    def take_backs(self, state: Any) -> Mapping[str, float]:
        """Return the shares of arrays that have one of their own, given the sender's state."""
        return {}

    @property
    def core(self) -> "Stage":
        """The stage within all wrappers."""
        return self

    def covers(self, spec: ModelSpec) -> list[str]:
        """Name the arrays whose change it codes. The others travel as plain values."""
        return spec.names(Role.PARAMETER)

    def at_rate(self, scale: float) -> Self:
        """Return this codec with that many times the bits, if it has a rate to raise."""
        return self

    def receiver_state(self, state: Any) -> Any:
        """Return the state of a receiver that has decoded all that this sender has sent."""
        return None

    def send(self, change: Arrays, state: Any, context: Context) -> Sent:
        """Encode, and also work out what the receiver will decode."""
        payload, after = self.encode(change, state, context)
        return Sent(payload, self.decode(payload, self.receiver_state(state), context)[0], after)

    def send_closest(self, change: Arrays, state: Any, context: Context) -> Sent:
        """Send so that the error is smaller than the change, which feedback needs to converge."""
        sent = self.send(change, state, context)
        factors = {name: shrinkage(change[name], sent.decoded[name]) for name in change}
        if all(factor == 1 for factor in factors.values()):
            return sent
        return self.send({name: change[name] * factors[name] for name in change}, state, context)


def shrinkage(wanted: Array, decoded: Array) -> float:
    """Return the factor that brings a decoded array closest to what was wanted, or 1 if it is near.

    A coarse unbiased codec errs by more than its input, so that a fed-back error would grow with
    every round.
    """
    overlap, energy = float((decoded * wanted).sum()), float((decoded * decoded).sum())
    return overlap / energy if 0 < overlap < _NOISY_BELOW * energy else 1.0


@dataclass(frozen=True)
class Wrapper(Stage):
    """A stage around another, which it resembles in all that it does not override."""

    inner: Stage

    @property
    def on_device(self) -> bool:
        return self.inner.on_device

    @property
    def take_back(self) -> float:
        return self.inner.take_back

    @property
    def core(self) -> Stage:
        return self.inner.core

    def covers(self, spec: ModelSpec) -> list[str]:
        return self.inner.covers(spec)

    def at_rate(self, scale: float) -> Self:
        return replace(self, inner=self.inner.at_rate(scale))

    def receiver_state(self, state: Any) -> Any:
        return self.inner.receiver_state(state)


class Transform(Wrapper):
    """A wrapper without state, which alters a change before the inner stage and after it."""

    def take_backs(self, state: Any) -> Mapping[str, float]:
        return self.inner.take_backs(state)

    def before(self, change: Arrays, context: Context) -> tuple[Arrays, Payload]:
        """Return what the inner stage codes, and this stage's own parts."""
        raise NotImplementedError

    def after(self, decoded: Arrays, payload: Payload, context: Context) -> Arrays:
        """Return the change, given what the inner stage decoded."""
        raise NotImplementedError

    def encode(self, change: Arrays, state: Any, context: Context) -> tuple[Payload, Any]:
        change, parts = self.before(change, context)
        payload, state = self.inner.encode(change, state, self._within(context))
        return payload | parts, state

    def decode(self, payload: Payload, state: Any, context: Context) -> tuple[Arrays, Any]:
        decoded, state = self.inner.decode(payload, state, self._within(context))
        return self.after(decoded, payload, context), state

    def send(self, change: Arrays, state: Any, context: Context) -> Sent:
        return self._around(self.inner.send, change, state, context)

    def send_closest(self, change: Arrays, state: Any, context: Context) -> Sent:
        return self._around(self.inner.send_closest, change, state, context)

    def _around(self, send: Any, change: Arrays, state: Any, context: Context) -> Sent:
        change, parts = self.before(change, context)
        sent = send(change, state, self._within(context))
        return Sent(sent.payload | parts, self.after(sent.decoded, parts, context), sent.state)

    def _within(self, context: Context) -> Context:
        return replace(context, spec=context.spec.only(self.inner.covers(context.spec)))


def without_statistics(arrays: Mapping[str, Array], spec: ModelSpec) -> Arrays:
    """Training resets running statistics, so no error of theirs is ever carried forward."""
    return {name: array for name, array in arrays.items() if spec.roles[name] != Role.STATISTIC}
