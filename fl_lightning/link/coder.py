"""One direction of a link: a codec, with its feedback, applied to a model a group at a time.

A *group* is a run of tensors that are coded together. A small model is one group. Of a large one,
only a group's arrays are in memory at once. The parameters travel as their coded change, the
running statistics in a code of their own or as they are, and all else as plain values.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from fl_lightning.codecs import statistics
from fl_lightning.codecs.adapters import build_codec
from fl_lightning.codecs.backend import (
    NUMPY,
    Array,
    Arrays,
    Backend,
    backend_of,
    difference,
    energy,
    moved,
    plus_into,
)
from fl_lightning.codecs.base import Context, ModelCodec
from fl_lightning.codecs.payload import (
    Payload,
    part,
    read_mask,
    read_plain,
    write_mask,
    write_plain,
)
from fl_lightning.codecs.spec import ModelSpec, Role
from fl_lightning.codecs.thrift.codec import Thrift, bits_for, conveyed
from fl_lightning.link.rates import EAGERNESS, SHARE, Demand, share_out
from fl_lightning.link.repairs import NO_REPAIRS, Repairs, apply_repairs, find_repairs
from fl_lightning.link.scales import find_scales, rescaled
from fl_lightning.seeding import Draw
from fl_lightning.settings.pipeline import Coding

GROUP_VALUES = 2**22
"""A group has no more, unless one tensor does."""
_SHORTEST_ROW = 4
"""A shorter row is not worth a bit that says whether it has moved."""
_ROUNDING_UNITS = 16
"""How far someone else's average of equal values may stray, in units of the last place."""
_NOISY_BELOW = 0.9
_ERROR_IF_STEERING = 0.1
"""Of the energy that is to be sent."""


def grouped(spec: ModelSpec, most: float = GROUP_VALUES) -> list[ModelSpec]:
    """Cut a model into groups. The last has all running statistics, which are coded in pairs."""
    groups: list[list[str]] = [[]]
    size = 0
    for name in spec.names(Role.PARAMETER, Role.BUFFER):
        count = math.prod(spec.shapes[name])
        if groups[-1] and size + count > most:
            groups, size = [*groups, []], 0
        groups[-1].append(name)
        size += count
    groups[-1] += spec.names(Role.STATISTIC)
    return [spec.only(names) for names in groups]


def group_part(kind: str, group: ModelSpec) -> str:
    """Name a part of a payload that serves a whole group."""
    return f"{kind}/{next(iter(group.shapes), '')}+"


class Draft(NamedTuple):
    """What a sender has of one group."""

    goal: Arrays
    """What the receiver should have."""
    base: Arrays
    """What it has."""
    since: Arrays
    """What the change is measured from."""
    error: Arrays
    """What earlier messages have missed. Error feedback takes a share of it back."""
    state: Any = None
    """The codec's, as a pair of the sender's and the receiver's."""
    tolerances: Mapping[str, float] | None = None
    """If given, the most error energy that this message may leave in each tensor."""


class Sent(NamedTuple):
    """One group of a message, as its sender knows it."""

    payload: Payload
    draft: Draft
    decoded: Arrays
    """What the receiver will decode, if the sender has needed to know."""
    missed: Arrays
    """The change less that, for all but the statistics."""
    error: Arrays
    """The draft's, less what the repairs have settled."""
    state: Any


@dataclass(frozen=True)
class Effort:
    """What decides a message's rates, beyond its own values."""

    floors: Mapping[str, float] = field(default_factory=dict)
    rounds: int = 1
    eagerness: float | None = None


class _Prepared(NamedTuple):
    draft: Draft
    change: Arrays
    error: Arrays
    repairs: Repairs
    moving: dict[str, np.ndarray]
    """For each tensor with rows that did not move, which rows did."""


@dataclass(frozen=True)
class Coder:
    """Both ends of one direction. It has no state, and changes no array in place."""

    coding: Coding
    codec: ModelCodec | None
    groups: list[ModelSpec]
    guards: bool = False
    """Whether the arrays are of someone else's app, and need `repairs` and `scales`."""
    steering: frozenset[str] = frozenset()
    """Tensors that steer every step of training, such as control variates. Feedback would make
    up for their errors too late, so each message leaves them little, whatever the codec."""

    def with_settings(self, **settings: Any) -> Self:
        coding = replace(self.coding, settings={**self.coding.settings, **settings})
        return replace(self, coding=coding, codec=build_codec(coding.codec, coding.settings))

    @property
    def has_rates(self) -> bool:
        return self.codec is not None and self.codec.has_rates

    @property
    def bits(self) -> float:
        """The usual rate of a codec that has rates."""
        return float(self.coding.settings["bits"] * SHARE[self.coding.direction])

    @cached_property
    def coded(self) -> list[ModelSpec]:
        """Each group's tensors that go through the codec."""
        roles = [Role.PARAMETER, *([Role.BUFFER] if self.has_rates else [])]
        return [group.only(group.names(*roles) if self.codec else ()) for group in self.groups]

    @cached_property
    def names(self) -> list[str]:
        """All tensors that go through the codec."""
        return [name for coded in self.coded for name in coded.shapes]

    def _statistics(self, number: int) -> list[str]:
        is_coded = self.codec and self.coding.codes_statistics
        return self.groups[number].names(Role.STATISTIC) if is_coded else []

    def plain(self, number: int) -> list[str]:
        changed = {*self.coded[number].shapes, *self._statistics(number)}
        return [name for name in self.groups[number].shapes if name not in changed]

    def _backend(self, arrays: Arrays) -> Backend:
        is_on_device = self.codec and self.codec.on_device and arrays
        return backend_of(next(iter(arrays.values()))) if is_on_device else NUMPY

    # The sender.

    def send(self, drafts: Callable[[int], Draft], key: int, effort: Effort) -> Iterator[Sent]:
        """Code each group in turn. A codec with rates first looks at all, to share out its bits."""
        prepared = lru_cache(1)(lambda number: self._prepare(number, drafts(number)))
        numbers, rates = range(len(self.groups)), {}
        if self.has_rates:
            demands: dict[str, Demand] = {}
            for number in numbers[::-1]:  # so that the first group is still at hand
                demands |= self._demands(prepared(number))
            rates = share_out(self.bits, demands, self.coding.direction, effort.rounds)
            for floors in effort.floors, dict.fromkeys(self.steering, bits_for(_ERROR_IF_STEERING)):
                rates = {name: max(bits, floors.get(name, 0)) for name, bits in rates.items()}
        eagerness = effort.eagerness or EAGERNESS[self.coding.direction]
        for number in numbers:
            yield self._send(number, prepared(number), key, rates, eagerness)
            prepared.cache_clear()

    def _prepare(self, number: int, draft: Draft) -> _Prepared:
        backend, names = self._backend(draft.goal), self.coded[number].shapes
        repairs = NO_REPAIRS
        if self.guards:
            changed = self.groups[number].only([*names, *self._statistics(number)])
            repairs = find_repairs(draft.goal, draft.base, changed)
        change = {
            name: difference(backend.array(draft.goal[name]), backend.array(draft.since[name]))
            for name in names
        }
        error = {name: backend.array(values) for name, values in draft.error.items()}
        change, error, moving = repairs.blanked(change), repairs.blanked(error), {}
        for name in names if self.has_rates or self.guards else ():
            rows = self._moving_rows(change[name], draft.base[name])
            if name in error and not rows.all():
                rows |= self._moving_rows(error[name], draft.base[name])
            if not rows.all():
                moving[name] = rows
        return _Prepared(draft, change, error, repairs, moving)

    def _moving_rows(self, change: np.ndarray, base: Array) -> np.ndarray:
        rows = _as_rows(change)
        if not self.guards:
            return np.asarray(rows.any(1))
        rounding = _ROUNDING_UNITS * min(np.finfo(base.dtype).eps, np.finfo("f4").eps.item())
        return np.asarray(abs(rows).max(1) > rounding * abs(_as_rows(base)).max(1).astype("f8"))

    def _demands(self, prepared: _Prepared) -> dict[str, Demand]:
        share, demands = EAGERNESS[self.coding.direction] * conveyed(self.bits), {}
        for name, change in prepared.change.items():
            rows = prepared.moving.get(name)
            live = change.size if rows is None else change.size // len(rows) * int(rows.sum())
            owed = energy(prepared.error[name]) if name in prepared.error else 0
            weights = energy(prepared.draft.goal[name])
            demands[name] = Demand(change.shape, live, energy(change) + share**2 * owed, weights)
        return demands

    def _send(
        self,
        number: int,
        prepared: _Prepared,
        key: int,
        rates: Mapping[str, float],
        eagerness: float,
    ) -> Sent:
        (draft, change, error, repairs, moving), group = prepared, self.groups[number]
        payload = write_plain(draft.goal, self.plain(number)) | repairs.parts
        if self.codec is None:
            return Sent(payload, draft, {}, {}, {}, None)
        wanted = dict(change)
        for name, past in error.items():
            # An unbiased codec errs by more than its input, so it takes back only a share.
            is_partial = self.has_rates and draft.tolerances is None
            share = eagerness * conveyed(rates.get(name, 0)) if is_partial else 1
            wanted[name] = plus_into(share * past, change[name])
        tolerances = draft.tolerances
        if self.has_rates and tolerances is not None:
            rates = _rates_within(wanted, tolerances)
        elif tolerances is None and self.coding.feedback == "ef":
            steering = self.steering & wanted.keys()
            tolerances = {name: _ERROR_IF_STEERING * energy(wanted[name]) for name in steering}
        if moving:
            masks = (~moving.get(n, np.ones(len(_as_rows(x)), bool)) for n, x in change.items())
            payload[group_part("rows", group)] = write_mask(np.concatenate([*masks]))
        context = self._context(number, key, self._backend(draft.goal), moving, rates)
        if self.guards and self.has_rates:
            payload |= find_scales(draft.goal, wanted)
        given = rescaled(wanted, payload, 1)
        codes, decoded, state = self._encode(group, given, draft.state, context, moving)
        payload, decoded = payload | codes, rescaled(decoded, payload, -1)
        if tolerances and not self.has_rates:
            payload |= self._refinement(number, key, wanted, decoded, moving, tolerances)
            decoded = self._refined(number, key, payload, decoded, moving)
        missed = {name: change[name] - values for name, values in decoded.items()}
        if names := self._statistics(number):
            payload[group_part("statistics", group)] = self._encode_statistics(names, prepared, key)
            decoded |= self._decode_statistics(number, payload, draft.base)
        return Sent(payload, draft, decoded, missed, error, state)

    def _encode(
        self, group: ModelSpec, wanted: Arrays, state: Any, context: Context, moving: Arrays
    ) -> tuple[Payload, Arrays, Any]:
        """Return the codec's parts, what they decode to if that is needed, and the next state."""
        codec, feedback, (sender, receiver) = (
            self.codec,
            self.coding.feedback,
            state or (None, None),
        )
        assert codec
        if receiver and feedback == "ef21":  # Richtárik et al., 2021: send the news about Δ
            estimate = receiver["estimate"]
            wanted = {n: x - context.backend.array(estimate[n]) for n, x in wanted.items()}
        given = self._gathered(wanted, moving, context)

        def parts_of(change: Arrays) -> tuple[Payload, Any]:
            data, after = codec.encode(change, sender, context) if change else ({}, sender)
            if isinstance(data, bytes):
                return {group_part("codes", group): data}, after
            return {f"codes/{name}": each for name, each in data.items()}, after

        codes, after = parts_of(given)
        # Only decoding shows whether the receiver of a user's codec keeps state.
        is_unused = feedback == "none" and self.coding.direction == "uplink" and not self.guards
        if is_unused and codec.is_separable:
            return codes, {}, _pair(after, None)
        news, inner = self._decode_codes(group, codes, receiver, context)
        if feedback != "none" and codec.may_shrink and not codec.has_rates:
            factors = {name: _shrinkage(given[name], news[name]) for name in given}
            if any(factor != 1 for factor in factors.values()):
                codes, after = parts_of({name: given[name] * factors[name] for name in given})
                news, inner = self._decode_codes(group, codes, receiver, context)
        decoded, receiver = self._completed(group, news, inner, receiver, context, moving)
        return codes, decoded, _pair(after, receiver)

    def _gathered(self, arrays: Arrays, moving: Arrays, context: Context) -> Arrays:
        """A codec with rates is given only the rows that moved. Others get zeros for the rest."""
        if not self.has_rates:
            return _without_still_rows(arrays, moving)
        return {
            name: _as_rows(arrays[name])[moving[name]] if name in moving else arrays[name]
            for name in context.spec.shapes
        }

    def _refinement(
        self,
        number: int,
        key: int,
        wanted: Arrays,
        decoded: Arrays,
        moving: Arrays,
        tolerances: Mapping[str, float],
    ) -> Payload:
        """Where a codec of a fixed rate has missed too much, send the rest in Thrift's code."""
        rest = {name: NUMPY.array(x - decoded[name]) for name, x in wanted.items()}
        rest = _without_still_rows(rest, moving)
        if not any((rates := _rates_within(rest, tolerances)).values()):
            return {}
        rates = dict.fromkeys(rest, 0.0) | rates
        context = Context(_key_of(key, number), self.coded[number], rates=rates)
        return {group_part("rest", self.groups[number]): Thrift().encode(rest, None, context)[0]}

    def _encode_statistics(self, names: list[str], prepared: _Prepared, key: int) -> bytes:
        draft = prepared.draft
        base = {name: NUMPY.array(draft.base[name]) for name in names}
        change = {name: difference(NUMPY.array(draft.goal[name]), base[name]) for name in names}
        precision = 4
        if draft.tolerances is not None and self.coding.direction == "downlink":
            precision = 6
        elif self.has_rates:
            precision = max(statistics.COARSEST, round(math.log2(16 * self.bits)))
        return statistics.encode_statistics(
            prepared.repairs.blanked(change), base, precision, self._squeezes_statistics, key
        )

    @property
    def _squeezes_statistics(self) -> bool:
        return not self.has_rates or bool(self.coding.settings.get("entropy", True))

    # The receiver.

    def decode(
        self, number: int, payload: Payload, base: Arrays, receiver: Any, key: int
    ) -> tuple[Arrays, Any]:
        """Return the change of all but a group's `plain` tensors, and the receiver's next state."""
        if self.codec is None:
            return {}, None
        group, moving = self.groups[number], self._read_rows(number, payload)
        context = self._context(number, key, self._backend(base), moving, {})
        news, inner = self._decode_codes(group, payload, receiver, context)
        change, receiver = self._completed(group, news, inner, receiver, context, moving)
        change = self._refined(number, key, payload, rescaled(change, payload, -1), moving)
        return change | self._decode_statistics(number, payload, base), receiver

    def applied(self, number: int, base: Arrays, change: Arrays, payload: Payload) -> Arrays:
        """Return a group as a message leaves it. Both sides call this, and so agree to the bit."""
        weights = base | read_plain(payload, base, self.plain(number))
        for name, values in change.items():
            weights[name] = moved(base[name], backend_of(base[name]).array(values))
        return apply_repairs(weights, base, payload, change)

    def _context(
        self, number: int, key: int, backend: Backend, moving: Arrays, rates: Mapping[str, float]
    ) -> Context:
        spec = self.coded[number]
        if self.has_rates and moving:
            shapes = dict(spec.shapes)
            for name, rows in moving.items():
                shapes[name] = int(rows.sum()), math.prod(shapes[name]) // len(rows)
            spec = ModelSpec(shapes, spec.roles).only(n for n, s in shapes.items() if math.prod(s))
        return Context(_key_of(key, number), spec, backend, rates)

    def _read_rows(self, number: int, payload: Payload) -> dict[str, np.ndarray]:
        if not (data := payload.get(group_part("rows", self.groups[number]))):
            return {}
        counts = {name: _row_count(shape) for name, shape in self.coded[number].shapes.items()}
        masks = np.split(~read_mask(data, (sum(counts.values()),)), np.cumsum([*counts.values()]))
        return {name: rows for name, rows in zip(counts, masks, strict=False) if not rows.all()}

    def _decode_codes(
        self, group: ModelSpec, payload: Payload, receiver: Any, context: Context
    ) -> tuple[Arrays, Any]:
        assert self.codec
        state, names = receiver and receiver["codec"], context.spec.shapes
        if not names:
            return {}, state
        whole = payload.get(group_part("codes", group))
        if whole is None and self.has_rates:
            whole = part(payload, group_part("codes", group))
        data = {name: part(payload, f"codes/{name}") for name in names} if whole is None else whole
        return self.codec.decode(data, state, context)

    def _completed(
        self,
        group: ModelSpec,
        news: Arrays,
        inner: Any,
        receiver: Any,
        context: Context,
        moving: Arrays,
    ) -> tuple[Arrays, Any]:
        """Return the change that a codec's output stands for, and the receiver's next state."""
        change = dict(news)
        for name, rows in moving.items() if self.has_rates else ():
            change[name] = np.zeros(group.shapes[name], np.float32)
            _as_rows(change[name])[rows] = news.get(name, 0)
        if self.coding.feedback == "ef21":
            for name, past in receiver["estimate"].items() if receiver else ():
                change[name] = context.backend.array(past) + change[name]
        if not self.has_rates:
            change = _without_still_rows(change, moving)
        if self.coding.feedback == "ef21":
            return change, {"codec": inner, "estimate": dict(change)}
        return change, None if inner is None else {"codec": inner}

    def _refined(
        self, number: int, key: int, payload: Payload, change: Arrays, moving: Arrays
    ) -> Arrays:
        if (data := payload.get(group_part("rest", self.groups[number]))) is None:
            return change
        rest, _ = Thrift().decode(data, None, Context(_key_of(key, number), self.coded[number]))
        change = {name: x + backend_of(x).array(rest[name]) for name, x in change.items()}
        return _without_still_rows(change, moving)

    def _decode_statistics(self, number: int, payload: Payload, base: Arrays) -> Arrays:
        if not (names := self._statistics(number)):
            return {}
        data = part(payload, group_part("statistics", self.groups[number]))
        arrays = {name: NUMPY.array(base[name]) for name in names}
        return statistics.decode_statistics(data, arrays, self._squeezes_statistics)


class Format(NamedTuple):
    """All that the two ends of a link must agree on."""

    spec: ModelSpec
    uplink: Coder
    downlink: Coder
    seed: int

    @classmethod
    def of(
        cls, spec: ModelSpec, uplink: Coding, downlink: Coding, seed: int, **traits: Any
    ) -> Self:
        """`traits` are further fields of both `Coder`s."""
        codings = uplink, downlink
        codecs = [build_codec(coding.codec, coding.settings) for coding in codings]
        is_separable = all(codec.is_separable for codec in codecs if codec)
        groups = grouped(spec, GROUP_VALUES if is_separable else math.inf)
        up, down = (Coder(*pair, groups, **traits) for pair in zip(codings, codecs, strict=True))
        return cls(spec, up, down, seed)

    @property
    def groups(self) -> list[ModelSpec]:
        return self.uplink.groups

    def group_of(self, arrays: Mapping[str, Array], number: int) -> Arrays:
        return {name: arrays[name] for name in self.groups[number].shapes}

    def reply_key(self, serial: int) -> int:
        return Draw(self.seed, "uplink", serial).key


def _key_of(key: int, group: int) -> int:
    return Draw(key, "group", group).key


def _pair(sender: Any, receiver: Any) -> Any:
    return None if sender is None and receiver is None else [sender, receiver]


def _row_count(shape: tuple[int, ...]) -> int:
    """A vector is one row, and so is a matrix whose rows are very short."""
    return shape[0] if math.prod(shape[1:]) >= _SHORTEST_ROW and shape[0] else 1


def _as_rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(_row_count(values.shape), -1)


def _without_still_rows(arrays: Arrays, moving: Arrays) -> Arrays:
    return arrays | {
        name: np.where(rows[:, None], _as_rows(arrays[name]), 0).reshape(arrays[name].shape)
        for name, rows in moving.items()
    }


def _rates_within(arrays: Arrays, tolerances: Mapping[str, float]) -> dict[str, float]:
    """Return the rates that leave no more error than is tolerated: 0 where none is needed."""
    energies = {name: energy(arrays[name]) for name in tolerances}
    return {
        name: bits_for(tolerances[name] / own) if own > tolerances[name] else 0
        for name, own in energies.items()
    }


def _shrinkage(wanted: Array, decoded: Array) -> float:
    """Return the factor that brings a decoded array closest to what was wanted, or 1 if it is near.

    A coarse unbiased codec errs by more than its input, so that a fed-back error would grow with
    every round.
    """
    overlap, size = float((decoded * wanted).sum()), float((decoded * decoded).sum())
    return overlap / size if 0 < overlap < _NOISY_BELOW * size else 1.0
