"""The masked sum of Bonawitz et al. (2017), for a server that follows the protocol but is curious.

    request                              reply
    (any)                                keys     two public keys
    peers    all who sent keys           shares   of its two seeds, encrypted for each peer
    inbox    the shares for this client  masked   its vector + its own mask ± a mask for each peer
    counted  all whose vectors came      reveal   for each peer, one share: of its own mask's seed
                                                  if it counts, and else of its pairwise masks' seed

The clients of a sum have *places* from 0. Every step needs a majority of all those places.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidTag

from fl_lightning.codecs.packing import pack, packed_length, unpack
from fl_lightning.codecs.payload import Payload, WireError, expect_length
from fl_lightning.link.meter import coding
from fl_lightning.privacy.primitives import (
    KEY_BYTES,
    SEED_BYTES,
    TAG_BYTES,
    KeyPair,
    Stream,
    combine,
    new_seed,
    split,
)
from fl_lightning.settings.privacy import FEWEST_CLIENTS

log = logging.getLogger(__name__)

Vector = dict[int, np.ndarray]
"""For each width b, whole numbers that are added modulo 2^b. It is 64, or at most 24."""
Secrets = dict[str, Any]
"""A client's memory of one sum. It must never be put back to an earlier state."""
Replies = Iterable[tuple[int, Payload]]
Exchange = Callable[[Mapping[int, Payload]], Replies]
"""Sends a request to each place, and yields the replies that come."""

STEPS = ("peers", "inbox", "counted")
REFUSED: Payload = {"refused": b""}
_SEALED_BYTES = 2 * SEED_BYTES + TAG_BYTES
_WORDS_AT_ONCE = 2**16
"""So many of a mask stay in the CPU's cache."""


class TooFewError(Exception):
    """So many clients are gone that the sum stays masked."""


def threshold(size: int) -> int:
    """Return the fewest clients of a sum. Majorities overlap, so nobody's two seeds both leak."""
    return size // 2 + 1


def zeros(lengths: Mapping[int, int]) -> Vector:
    return {
        width: np.zeros(lengths[width], np.min_scalar_type(2**width - 1))
        for width in sorted(lengths)
    }


def _add_mask(vector: Vector, secret: bytes, *, subtracts: bool = False) -> None:
    stream, operation = Stream(secret), np.subtract if subtracts else np.add
    for width in sorted(vector):
        for start in range(0, len(vector[width]), _WORDS_AT_ONCE):
            words = vector[width][start : start + _WORDS_AT_ONCE]
            operation(words, stream.words(len(words), words.dtype), out=words)


def _written(vector: Vector) -> bytes:
    return b"".join(
        words.astype("<u8").tobytes() if width == 64 else pack(words & 2**width - 1, width)
        for width, words in sorted(vector.items())
    )


def _add_written(total: Vector, data: bytes) -> None:
    for width, words in total.items():
        own, data = data[: (end := packed_length(len(words), width))], data[end:]
        read = np.frombuffer(own, "<u8") if width == 64 else unpack(own, len(words), width)
        words += read.astype(words.dtype, copy=False)


def _write_places(places: Collection[int], size: int) -> bytes:
    return np.packbits(np.isin(np.arange(size), list(places))).tobytes()


def _cut(data: bytes, places: Collection[int], length: int) -> dict[int, bytes]:
    expect_length(data, length * len(places), "a list of keys or shares")
    return {place: data[i * length : (i + 1) * length] for i, place in enumerate(places)}


# A client.


def begin(secrets: Secrets, place: int, size: int) -> Payload:
    """Forget any earlier sum, and return the keys for a new one."""
    secrets.clear()
    if not (size >= FEWEST_CLIENTS and 0 <= place < size):
        raise WireError(f"secure aggregation needs {FEWEST_CLIENTS} clients, and has {size}")
    secrets.update(place=place, size=size, step=STEPS[0])
    secrets.update(channel=new_seed(), pairwise=new_seed(), own=new_seed())
    return {"keys": KeyPair(secrets["channel"]).public + KeyPair(secrets["pairwise"]).public}


def respond(request: Payload, secrets: Secrets, vector: Callable[[], Vector]) -> Payload:
    """Take the next step. After the last, or a request out of order, no secret is left."""
    held = dict(secrets)
    secrets.clear()
    try:
        if (step := held.get("step")) not in request:
            raise WireError("it is not the step that this client has reached")
        places, data = _read_places(request[step], held)
        if step == "counted":
            return _reveal(held, places)
        reply = _share(held, places, data) if step == "peers" else _mask(held, places, data, vector)
    except (InvalidTag, ValueError) as error:
        log.warning("left a masked sum at a request that cannot be met: %s", error)
        return dict(REFUSED)
    secrets.update(held, step=STEPS[STEPS.index(step) + 1], members=places)
    return reply


def _read_places(data: bytes, held: Secrets) -> tuple[list[int], bytes]:
    """Split a request into the clients that are still there, and the rest."""
    size = held["size"]
    bits = np.unpackbits(np.frombuffer(data[: (end := packed_length(size, 1))], np.uint8))
    places = np.flatnonzero(bits).tolist()
    if held["place"] not in places or not {*places} <= {*held.get("members", range(size))}:
        raise WireError("it names other clients than those of the step before")
    if len(places) < threshold(size):
        raise WireError(f"it names only {len(places)} of {size} clients")
    return places, data[end:]


def _share(held: Secrets, places: list[int], data: bytes) -> Payload:
    me, channel = held["place"], KeyPair(held["channel"])
    held["keys"] = keys = _cut(data, [k for k in places if k != me], 2 * KEY_BYTES)
    if len({channel.public, *(each[:KEY_BYTES] for each in keys.values())}) < len(places):
        raise WireError("two clients have the same key")
    own, pairwise = (split(held[s], places, threshold(held["size"])) for s in ("own", "pairwise"))
    held["shares"] = {me: own[me] + pairwise[me]}
    sealed = (channel.encrypt(key[:KEY_BYTES], own[k] + pairwise[k]) for k, key in keys.items())
    return {"shares": b"".join(sealed)}


def _mask(held: Secrets, places: list[int], data: bytes, vector: Callable[[], Vector]) -> Payload:
    me, keys = held["place"], held.pop("keys")
    channel, pairwise = KeyPair(held.pop("channel")), KeyPair(held.pop("pairwise"))
    inbox = _cut(data, [k for k in places if k != me], _SEALED_BYTES)
    held["shares"] |= {k: channel.decrypt(keys[k][:KEY_BYTES], box) for k, box in inbox.items()}
    _add_mask(masked := vector(), held.pop("own"))
    for peer in inbox:
        _add_mask(masked, pairwise.agreed(keys[peer][KEY_BYTES:]), subtracts=peer < me)
    return {"masked": _written(masked)}


def _reveal(held: Secrets, counted: Collection[int]) -> Payload:
    shares, counted = sorted(held["shares"].items()), set(counted)
    chosen = (both[:SEED_BYTES] if k in counted else both[SEED_BYTES:] for k, both in shares)
    return {"reveal": b"".join(chosen)}


# The server.


class MaskedSum:
    """One sum. Each step raises TooFewError before it would ask too few clients for anything.

    Example:
        summing = MaskedSum(exchange, size, replies_with_keys)
        total, counted = summing.total({4: 1000})
    """

    def __init__(self, exchange: Exchange, size: int, openings: Replies) -> None:
        """Pass the keys and the shares around. `members` are those that then can send a vector."""
        self._exchange, self._size = exchange, size
        self._keys = keys = dict(sorted(self._parts(openings, "keys", 2 * KEY_BYTES)))
        listed = self._listed(keys)
        requests = {
            place: {"peers": listed + b"".join(keys[k] for k in keys if k != place)}
            for place in keys
        }
        sent = self._parts(exchange(requests), "shares", _SEALED_BYTES * (len(keys) - 1))
        self._sealed = {
            place: _cut(data, [k for k in keys if k != place], _SEALED_BYTES)
            for place, data in sorted(sent)
        }
        self.members = list(self._sealed)
        self._listed(self.members)
        self.last_replies: Replies = ()

    def total(
        self, lengths: Mapping[int, int], notes: Payload | None = None
    ) -> tuple[Vector, list[int]]:
        """Return the sum and the places that it counts. `notes` go with the request for vectors."""
        total, counted, listed = zeros(lengths), [], self._listed(self.members)
        requests = {}
        for place in self.members:
            inbox = b"".join(self._sealed[k][place] for k in self.members if k != place)
            requests[place] = {"inbox": listed + inbox} | (notes or {})
        length = sum(packed_length(count, width) for width, count in lengths.items())
        for place, data in self._parts(self._exchange(requests), "masked", length):
            _add_written(total, data)
            counted.append(place)
        counted.sort()
        self._unmask(total, counted, self._seeds(counted))
        return {width: words & 2**width - 1 for width, words in total.items()}, counted

    @coding()
    def _unmask(self, total: Vector, counted: list[int], seeds: Mapping[int, bytes]) -> None:
        for place, seed in seeds.items():
            if place in counted:
                _add_mask(total, seed, subtracts=True)
                continue
            if (pair := KeyPair(seed)).public != self._keys[place][KEY_BYTES:]:
                raise WireError("the clients' shares do not fit together")
            for peer in counted:  # add what the lost client would have
                _add_mask(total, pair.agreed(self._keys[peer][KEY_BYTES:]), subtracts=peer < place)

    def _seeds(self, counted: list[int]) -> dict[int, bytes]:
        request = {"counted": self._listed(counted)}
        self.last_replies = list(self._exchange(dict.fromkeys(counted, request)))
        revealed = dict(self._parts(self.last_replies, "reveal", SEED_BYTES * len(self.members)))
        self._listed(revealed)
        holders = sorted(revealed)[: threshold(self._size)]
        shares = [_cut(revealed[holder], self.members, SEED_BYTES) for holder in holders]
        seeds = combine(holders, ([each[place] for each in shares] for place in self.members))
        return dict(zip(self.members, seeds, strict=True))

    def _listed(self, places: Collection[int]) -> bytes:
        if len(places) < (needed := threshold(self._size)):
            raise TooFewError(
                f"{len(places)} of {self._size} clients are left, and secure aggregation needs "
                f"{needed}"
            )
        return _write_places(places, self._size)

    @staticmethod
    def _parts(replies: Replies, name: str, length: int) -> Iterator[tuple[int, bytes]]:
        """A client that refuses, or whose reply is damaged or a repeat, counts as lost."""
        seen = set()
        for place, reply in replies:
            if place not in seen and name in reply and len(data := reply[name]) == length:
                seen.add(place)
                yield place, data
