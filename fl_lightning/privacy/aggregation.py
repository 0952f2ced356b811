"""Secure aggregation of a round's changes: the one protocol under runs, real sites and the mod.

A client trains, keeps its change, and replies with keys alone. The server then takes a masked sum
of the changes in the summable code, with their weights and metrics.

That code needs to know how large the sum will be. So each sum also holds the *sizes*: the root mean
square of each piece of each change, added up over the clients. While those cannot be foreseen from
the last round's, a small sum of only the sizes comes first.
"""

import logging
import math
import struct
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fl_lightning.codecs.backend import Array, Arrays, difference, energy, to_numpy
from fl_lightning.codecs.payload import Payload, WireError, expect_length, part
from fl_lightning.codecs.spec import MEAN, VARIANCE, ModelSpec, Role, variance_name
from fl_lightning.codecs.thrift.codec import conveyed, noise_at
from fl_lightning.link.client import Received
from fl_lightning.link.coder import Format
from fl_lightning.link.meter import coding
from fl_lightning.link.rates import CAREFUL_BITS, Demand, share_out
from fl_lightning.link.repairs import is_symmetric
from fl_lightning.link.scales import find_scales
from fl_lightning.link.server import ServerLink, Ticket
from fl_lightning.link.store import Store
from fl_lightning.privacy import masks
from fl_lightning.privacy.code import (
    ROW,
    Piece,
    SummableCode,
    extra_bits_for,
    headroom,
    largest_size,
    pieces_in,
    read_numbers,
    read_sizes,
    rounded_up,
    write_numbers,
    write_sizes,
)
from fl_lightning.privacy.masks import Exchange, MaskedSum, Replies, Secrets, TooFewError, Vector

log = logging.getLogger(__name__)

PARTS = ("cohort", "keys", *masks.STEPS, "shares", "plan", "masked", "reveal", "refused")
"""All that the protocol adds to messages."""
_COHORT = struct.Struct("<HH")
_CHANGE, _ERROR, _TURN = "secure-change", "secure-error", "secure-turn"
"""The slots of a client's store."""

_USUAL_RATE = 0.85
"""Of the uplink's Thrift rate. A piece keeps the share of its values that Thrift would convey."""
_MOST_SHARE = 0.8
"""Above it, rounding makes as much noise as leaving values out, so all are sent."""
_SMALL = 512
"""A piece of up to so many values is sent whole. It costs little, and acts on much."""
_EXTRA_IF_SMALL, _EXTRA_IF_STATISTIC, _EXTRA_IF_PRECISE = 2, 8, 24
_STEADY_GROWTH, _STEADY_ROUNDS = 1.3, 2
"""Sizes are foreseen once no piece's has outgrown its range by that much, for so many rounds."""
_FEW_COEFFICIENTS = 10_000
_COHERENCE_MEMORY = 0.6
_OF_THE_ERROR = 0.01
"""About the share of an error's energy that a message takes back, and so a size must count."""
_EPSILON, _LEAST_VARIANCE = 1e-5, 1e-3
"""BatchNorm's own ε, and the share of a variance that one round's noise must leave."""


def invitation(place: int, size: int) -> Payload:
    """Return what the server adds to a request to train."""
    return {"cohort": _COHORT.pack(place, size)}


def _counters(spec: ModelSpec) -> list[str]:
    return [name for name in spec.names(Role.STATISTIC) if not name.endswith((MEAN, VARIANCE))]


def _float_shapes(spec: ModelSpec) -> Mapping[str, tuple[int, ...]]:
    return spec.only(spec.shapes.keys() - _counters(spec)).shapes


def _unit(name: str, copy: Mapping[str, Array]) -> np.ndarray:
    """Running statistics are summed in units of each channel's own, so that any scale suits."""
    variance = to_numpy(copy[variance_name(name)]).astype(np.float32).clip(0) + _EPSILON
    return np.asarray(np.sqrt(variance) if name.endswith(MEAN) else variance)


# A client.


@coding()
def contribute(
    request: Payload,
    model: tuple[Format, Received, Mapping[str, Array]] | None,
    weight: float,
    numbers: Sequence[float] | np.ndarray,
    store: Store,
    secrets: Secrets,
) -> Payload:
    """Keep a client's part in the sum, and return its whole reply to the request to train.

    `model` is the link's format, what was received, and what training has made of that. The server
    learns the total `weight`, and the weighted means of the changes and of the `numbers`.
    """
    expect_length(cohort := part(request, "cohort"), _COHORT.size, "a cohort")
    keys = masks.begin(secrets, *_COHORT.unpack(cohort))
    change, counted = _change(*model) if model else ({}, [])
    error, sizes = store.get(_ERROR) or {}, []
    if any(name not in change or len(change[name]) != len(own) for name, own in error.items()):
        store.put(_ERROR, error := {})  # of another model
    for name, place in (pieces := pieces_in({name: x.shape for name, x in change.items()})):
        owed = energy(error[name][place]) if name in error else 0
        sizes.append(energy(change[name][place]) + _OF_THE_ERROR * owed)
    sizes = np.sqrt(np.divide(sizes, [piece.length for piece in pieces])).tolist()
    store.put(_CHANGE, change)
    turn = {
        "cohort": cohort,
        "weight": weight,
        "sizes": rounded_up(weight * np.array([1.0, *sizes])),
        "numbers": weight * np.concatenate([[1.0], numbers, *counted]),
    }
    store.put(_TURN, turn)
    return keys


def _change(
    format_: Format, received: Received, trained: Mapping[str, Array]
) -> tuple[Arrays, list[np.ndarray]]:
    """Return the flat change of the floats, and that of the counters."""
    spec, copy, change = format_.spec, received.weights, {}
    for name in _float_shapes(spec):
        values = difference(to_numpy(trained[name]), to_numpy(copy[name]))
        is_statistic = spec.roles[name] == Role.STATISTIC
        change[name] = np.ravel(values / _unit(name, copy) if is_statistic else values)
    counted = [np.ravel(to_numpy(trained[n]) - 1.0 * to_numpy(copy[n])) for n in _counters(spec)]
    return change, counted


def is_step(request: Payload) -> bool:
    """Return whether a request is one for `respond`, and not one to train."""
    return any(step in request for step in masks.STEPS)


@coding()
def respond(request: Payload, store: Store, secrets: Secrets) -> Payload:
    """Answer one of the protocol's own requests. Nothing but `masks` writes the reply."""
    reply = masks.respond(request, secrets, lambda: _vector(request, store))
    if "reveal" in reply and (turn := store.get(_TURN)):  # that was the sum of the sizes
        reply |= masks.begin(secrets, *_COHORT.unpack(turn["cohort"]))
    return reply


def _vector(request: Payload, store: Store) -> Vector:
    """Sizes and changes each go into one sum only: two sums' difference could be one client's."""
    if (turn := store.pop(_TURN)) is None:
        raise WireError("this client has nothing left to add")
    place, size = _COHORT.unpack(turn["cohort"])
    sizes = turn.pop("sizes", None)
    if "plan" not in request and sizes is not None:
        store.put(_TURN, turn)
        return {64: write_numbers(sizes, size)}
    words = [] if sizes is None else [write_sizes(sizes, size)]
    change, error = store.pop(_CHANGE), store.pop(_ERROR) or {}
    pieces = pieces_in({name: values.shape for name, values in change.items()})
    code = SummableCode.from_bytes(pieces, part(request, "plan"))
    vector = code.encode(change, error, turn["weight"], place) if turn["weight"] else {}
    store.put(_ERROR, {name: missed for name, missed in change.items() if vector and missed.any()})
    words.append(write_numbers(turn["numbers"], size))
    return (vector or masks.zeros(code.lengths)) | {64: np.concatenate(words)}


# The server.


class Mean(NamedTuple):
    """All that the server learns of a round."""

    places: list[int]
    """Those of the clients that count."""
    weight: float
    numbers: np.ndarray
    arrays: Arrays
    """As `ServerLink.receive` gives them for one client."""
    code_bytes: float
    """What each client's changes took."""


@contextmanager
def _none_if_too_few() -> Iterator[None]:
    try:
        yield
    except TooFewError as error:
        log.warning("%s, so this round changes nothing", error)


@dataclass
class Aggregator:
    """The server's half. Its fields are what it has learned from the sums, for a checkpoint."""

    sizes: Any = None
    """The mean over the clients of their weights, and then of each piece's size times that."""
    coherence: Any = 1.0
    """For each piece, the energy of the sum over what it would be if all changes were alike."""
    steady_rounds: int = 0
    clients: Sequence[int] = ()
    """Those of the last sum. Its sizes say little of others', who may be far larger or smaller."""
    delicate: Sequence[str] = ()
    """The arrays of someone else's app that noise could ruin, and that are summed precisely."""

    @_none_if_too_few()
    def mean(
        self,
        exchange: Exchange,
        size: int,
        openings: Replies,
        link: ServerLink | None,
        tickets: Mapping[int, Ticket],
        numbers: int,
        moving: Container[str] = (),
    ) -> Mean | None:
        """Take a round's sum, given the replies to the requests to train, or return None.

        `size` clients were invited, and each adds so many `numbers`. All goes by their places.
        """
        spec = link.format.spec if link else ModelSpec({}, {})
        pieces, foreseen = pieces_in(_float_shapes(spec)), self.sizes
        summing, unmeasured = MaskedSum(exchange, size, openings), 1 + len(pieces)
        if foreseen is None or (pieces and not self._foresees(tickets, summing.members, size)):
            total, places = summing.total({64: 2 * unmeasured})
            self.sizes, unmeasured = read_numbers(total[64]) / len(places), 0
            summing = MaskedSum(exchange, size, summing.last_replies)
        if foreseen is not None and self.sizes[0] > foreseen[0] > 0:
            # A large client has come in, whose change may be most of the sum.
            self.coherence = np.minimum(1, self.coherence * (self.sizes[0] / foreseen[0]) ** 2)

        wishes, key, clients = np.zeros(0, ROW), 0, len(summing.members)
        if link:
            first = tickets[summing.members[0]]
            wishes = self._wishes(link, first.copy.version.weights, pieces)
            key = link.format.reply_key(first.serial)
        extra_bits = wishes["width"]
        # A few values say little of the coherence, and many bits can afford to assume the worst.
        coherence = np.where(extra_bits >= _EXTRA_IF_SMALL, 1, self.coherence)
        spreads = clients * self.sizes[1:] * np.sqrt(coherence)
        code = SummableCode.fitted(pieces, key, clients, spreads, wishes)
        counters = sum(math.prod(spec.shapes[name]) for name in _counters(spec))
        lengths = {**code.lengths, 64: unmeasured + 2 * (1 + numbers + counters)}
        total, places = summing.total(lengths, {"plan": code.to_bytes()})

        if unmeasured:
            self.sizes = read_sizes(total[64][:unmeasured]) / len(places)
        bearable = 0 if foreseen is None else _STEADY_GROWTH * headroom(extra_bits) * foreseen[1:]
        self.steady_rounds = self.steady_rounds + 1 if (self.sizes[1:] <= bearable).all() else 0
        sums = read_numbers(total[64][unmeasured:])
        if not (weight := float(sums[0])) > 0:
            raise TooFewError("no client with any examples is left")
        means, arrays = sums[1:] / weight, {}
        if link:
            change = self._decoded(code, total, places, pieces, spec, weight)
            counted = [tickets[place] for place in places]
            self.clients = [ticket.client for ticket in counted]
            arrays = self._received(link, counted, change, means[numbers:], pieces, moving)
        code_bytes = sum(width * count for width, count in code.lengths.items()) / 8
        return Mean(places, weight, means[:numbers], arrays, code_bytes)

    def _foresees(self, tickets: Mapping[int, Ticket], places: Sequence[int], size: int) -> bool:
        """Return whether the last sum's sizes will do, so that the new ones can go with it."""
        return (
            self.steady_rounds >= _STEADY_ROUNDS
            and {*self.clients} == {tickets[place].client for place in places}
            and self.sizes.max() * size < largest_size(size)
        )

    @coding()
    def _wishes(
        self, link: ServerLink, model: Mapping[str, Array], pieces: Sequence[Piece]
    ) -> np.ndarray:
        """Return how each piece should be coded, from the rate that Thrift would give it."""
        up, spec, rates = link.format.uplink, link.format.spec, {}
        if up.has_rates:
            self.delicate = sorted({*self.delicate, *_delicate(model)}) if up.guards else ()
            changes = defaultdict[str, float](float)
            squares = self.coherence * (self.sizes[1:] / (self.sizes[0] or 1)) ** 2
            for piece, square in zip(pieces, squares.tolist(), strict=True):
                changes[piece.name] += piece.length * square
            demands = {
                n: Demand(spec.shapes[n], math.prod(spec.shapes[n]), changes[n], energy(model[n]))
                for n in up.names
                if not (up.guards and (n in self.delicate or _is_unknown(model[n])))
            }
            usual = share_out(_USUAL_RATE * up.bits, demands, "uplink")
            # Without Thrift on the downlink there is no echo, and so no telling what noise does.
            least = 0 if link.format.downlink.has_rates else CAREFUL_BITS["uplink"]
            floors = link.floors("uplink")
            rates = {n: max(usual.get(n, up.bits), floors.get(n, 0), least) for n in demands}

        def precision(piece: Piece) -> tuple[float, int]:
            if (rate := rates.get(piece.name)) is None:
                is_coarse = up.has_rates and spec.roles[piece.name] == Role.STATISTIC
                return 1, _EXTRA_IF_STATISTIC if is_coarse else _EXTRA_IF_PRECISE
            if piece.length <= _SMALL:
                return 1, _EXTRA_IF_SMALL + extra_bits_for(noise_at(rate))
            share = conveyed(rate)
            return (share, 0) if share < _MOST_SHARE else (1, extra_bits_for(noise_at(rate)))

        controller, wishes = link.controller, np.zeros(len(pieces), ROW)
        shares, wishes["width"] = np.array([*map(precision, pieces)]).T
        wishes["share"] = np.ceil(255 * shares)
        if up.coding.feedback == "ef" and not controller.is_careful:
            wishes["feeds_back"] = [
                name in rates and name not in controller.stiff for name, _ in pieces
            ]
        return wishes

    @coding()
    def _decoded(
        self,
        code: SummableCode,
        total: Vector,
        places: Sequence[int],
        pieces: Sequence[Piece],
        spec: ModelSpec,
        weight: float,
    ) -> Arrays:
        """Return the mean change, and note its coherence."""
        change = {name: np.zeros(shape, np.float32) for name, shape in _float_shapes(spec).items()}
        coherence = np.ones(len(pieces))
        for number, values, spread in code.decode(total, places):
            if alike := len(places) * self.sizes[1 + number]:  # or else no client has moved it
                change[pieces[number].name].reshape(-1)[pieces[number].place] = values / weight
                coherence[number] = min(1, (spread / alike) ** 2)
        self.coherence = np.maximum(coherence, _COHERENCE_MEMORY * self.coherence)
        return change

    @coding()
    def _received(
        self,
        link: ServerLink,
        tickets: Sequence[Ticket],
        change: Arrays,
        counted: np.ndarray,
        pieces: Sequence[Piece],
        moving: Container[str],
    ) -> Arrays:
        """Put the statistics back into their own units, and give the mean change to the link."""
        spec, copy = link.format.spec, link.mean_copy(tickets)
        for name in spec.names(Role.STATISTIC):
            held = to_numpy(copy.weights[name])
            if name not in change:
                own, counted = np.split(counted, [held.size])
                change[name] = np.rint(own).reshape(held.shape).astype(held.dtype)
                continue
            change[name] = change[name] * _unit(name, copy.weights)
            if name.endswith(VARIANCE):
                change[name] = np.maximum(change[name], (_LEAST_VARIANCE - 1) * held)
        for name in change if link.format.uplink.guards else ():
            if _may_be_variance(held := copy.version.weights[name]):
                rounding = 1e-3 * math.sqrt(energy(change[name]) / held.size)
                is_rounded = (held + change[name] < 0) & (held + change[name] > -rounding)
                change[name] = np.where(is_rounded, (1e-6 - 1) * held, change[name]).astype(
                    np.float32
                )
        alike = np.array([piece.length for piece in pieces]) * self.sizes[1:] ** 2
        # This code's noise goes with the energy of the mean, and averages out only as that does.
        replies = float(alike.sum() / (alike @ self.coherence)) if alike.any() else 1.0
        return dict(link.receive_mean(tickets, copy, change, moving, min(replies, len(tickets))))


def _delicate(model: Mapping[str, np.ndarray]) -> Iterator[str]:
    """Yield what may be variances or covariances, and small arrays of values in unlike units."""
    arrays = dict(model)
    scales = find_scales(arrays, arrays)
    for name, values in arrays.items():
        is_uneven = f"scales/{name}" in scales and values.size <= _FEW_COEFFICIENTS
        if is_uneven or _may_be_variance(values) or is_symmetric(values):
            yield name


def _is_unknown(values: np.ndarray) -> bool:
    """An array of zeros does not yet show whether it is delicate."""
    return values.size <= _FEW_COEFFICIENTS and not values.any()


def _may_be_variance(values: np.ndarray) -> bool:
    """In someone else's app, an array's name need not say what it is."""
    return bool(values.ndim == 1 and values.any() and values.min() >= 0)
