"""The client's end of a link. `server` describes the protocol.

    if received := link.receive(payload, serial, store, like, first):
        reply = link.reply(received, train(received.weights), store)

A client's store has a slot for each group of its copy and of its uplink's state, and an index that
says which of them belong to each request that it has answered.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from safetensors import SafetensorError

from fl_lightning.codecs.backend import Array, Arrays, difference, energy, plus_into, zeros_like
from fl_lightning.codecs.payload import (
    Payload,
    WireError,
    borrow_plain,
    checksum,
    decode_count,
    expect_length,
    part,
    read_mask,
    read_plain,
)
from fl_lightning.codecs.spec import Role
from fl_lightning.codecs.thrift.codec import noise_at, rate_of
from fl_lightning.codecs.trees import load_tree
from fl_lightning.link.coder import Coder, Draft, Effort, Format
from fl_lightning.link.downlink import unchain
from fl_lightning.link.meter import coding
from fl_lightning.link.rates import CAREFUL_BITS
from fl_lightning.link.server import FIRST
from fl_lightning.link.store import Store, Stored, fetch

STALE: Payload = {"stale": b""}
"""The reply of a client that does not hold what a request builds on."""
INDEX = "link"


class Entry(NamedTuple):
    """What a client held after one request, as the serials under which the slots lie."""

    copy: int | None = None
    uplink: int | None = None
    is_mirrored: bool = False
    """Whether the server keeps a part of the uplink's state too, so that the two must agree."""


class Received(NamedTuple):
    weights: Mapping[str, Array]
    serial: int
    base: int
    entry: Entry
    uplink: list[Any]
    """Each group's error and codec state, still where the store holds them."""
    floors: dict[str, float]
    stiff: set[str]
    """The tensors whose errors are not fed back."""
    stands_alone: bool
    """Whether the reply must depend on this round's change alone, and be good by itself."""
    is_repeat: bool


def slot_of(kind: str, serial: int, group: int) -> str:
    return f"{INDEX}-{kind}-{serial}-{group}"


class ClientLink:
    def __init__(self, format_: Format, *, keeps_base: bool = False) -> None:
        """One that `keeps_base` holds twice the state, and loses nothing with a lost reply."""
        self.format, self._keeps_base = format_, keeps_base

    @coding()
    def receive(
        self,
        payload: Payload,
        serial: int,
        store: Store,
        like: Mapping[str, Array],
        first: Callable[[], Mapping[str, Array] | None],
        *,
        is_private: bool = False,
    ) -> Received | None:
        """Return the model that a request leads to, or None if the client lacks its base.

        `like` gives the arrays' types, and `first` the model that the client has by other means.
        """
        index = {key: Entry(*entry) for key, entry in (store.get(INDEX) or {}).items()}
        base = decode_count(payload["base"]) if "base" in payload else FIRST
        if base != FIRST and base not in index:
            return None
        entry = index.get(base, Entry())
        if "base" not in payload and index and not self._keeps_base:
            # The server keeps nothing of this client, which may still have an error to feed back.
            latest = list(index.values())[-1]
            entry = Entry() if latest.is_mirrored else Entry(uplink=latest.uplink)
        stands_alone = is_private or "alone" in payload
        if stands_alone and not entry.is_mirrored:
            entry = entry._replace(uplink=None)
        uplink = self._groups("uplink", entry.uplink, store)
        followed = self._follow(payload, serial, entry, store, like, first)
        if followed is None or uplink is None:
            return None
        weights, entry = followed[0], entry._replace(copy=followed[1])
        floors, stiff = self._floors(payload), self._stiff(payload)
        received = Received(
            weights, serial, base, entry, uplink, floors, stiff, stands_alone, serial in index
        )
        self._remember(received, entry, store)
        return received

    def _groups(self, kind: str, serial: int | None, store: Store) -> list[Any] | None:
        """Return the slots of each group, or None if one is lost."""
        numbers = range(len(self.format.groups))
        if serial is None:
            return [None for _ in numbers]
        held = [store.held(slot_of(kind, serial, number)) for number in numbers]
        return None if any(each is None for each in held) else held

    def _follow(
        self,
        payload: Payload,
        serial: int,
        entry: Entry,
        store: Store,
        like: Mapping[str, Array],
        first: Callable[[], Mapping[str, Array] | None],
    ) -> tuple[Mapping[str, Array], int | None] | None:
        """Return the new copy, and the serial under which it is stored, if it is."""
        format_, differences = self.format, unchain(payload)
        is_whole = any(name.startswith("plain/") and "@" not in name for name in payload)
        start: Mapping[str, Array] | None = None
        receivers = _whole_models_state(payload, len(format_.groups))
        if is_whole or not ("base" in payload or differences):
            start = (read_plain if format_.downlink.codec else borrow_plain)(payload, like)
        elif "checksum" in payload:
            start = first()
            if start is None or decode_count(checksum(start)) != decode_count(payload["checksum"]):
                return None
        elif "base" in payload:
            if entry.copy is None or (held := self._groups("copy", entry.copy, store)) is None:
                return None
            start, receivers = _joined(held), [each["state"] for each in held]
            if not differences:
                return start, entry.copy
        if format_.downlink.codec is None:
            assert start is not None
            return start, None
        held = []
        for number, group in enumerate(format_.groups):
            state = fetch(receivers[number])
            if start is None:
                weights = zeros_like(format_.group_of(like, number))
                weights |= read_plain(differences[0], weights, group.names(Role.STATISTIC))
            else:
                weights = format_.group_of(start, number)
            for each in differences:
                key = decode_count(part(each, "key"))
                change, state = format_.downlink.decode(number, each, weights, state, key)
                weights = format_.downlink.applied(number, weights, change, each)
            held.append(
                store.put(slot_of("copy", serial, number), {"weights": weights, "state": state})
            )
        return _joined(held), serial

    def _floors(self, payload: Payload) -> dict[str, float]:
        if (data := payload.get("rates")) is None:
            return {}
        expect_length(data, len(names := self.format.uplink.names), "the rates")
        return dict(zip(names, map(rate_of, data), strict=True))

    def _stiff(self, payload: Payload) -> set[str]:
        if (data := payload.get("stiff")) is None:
            return set()
        names = self.format.uplink.names
        return set(itertools.compress(names, read_mask(data, (len(names),))))

    @coding()
    def reply(
        self,
        received: Received,
        trained: Mapping[str, Array],
        store: Store,
        coder: Coder | None = None,
    ) -> Payload:
        """Return the parts that carry a trained model, and keep what later replies need."""
        format_, coder = self.format, coder or self.format.uplink
        feeds_back = coder.coding.feedback == "ef" and not received.stands_alone

        def draft(number: int) -> Draft:
            goal, base = (format_.group_of(each, number) for each in (trained, received.weights))
            past, tolerances = fetch(received.uplink[number]) or {}, None
            if received.stands_alone and not coder.has_rates:
                changes = {n: difference(goal[n], base[n]) for n in coder.coded[number].shapes}
                tolerances = {n: noise * energy(values) for n, values in changes.items()}
            error = past.get("error", {}) if feeds_back else {}
            error = {name: each for name, each in error.items() if name not in received.stiff}
            return Draft(goal, base, base, error, past.get("state"), tolerances)

        floors, noise = received.floors, noise_at(CAREFUL_BITS["uplink"])
        if received.stands_alone:
            floors = dict.fromkeys(coder.names, CAREFUL_BITS["uplink"])
        payload: Payload = {}
        has_state = is_mirrored = False
        key = format_.reply_key(received.serial)
        for number, sent in enumerate(coder.send(draft, key, Effort(floors))):
            payload |= sent.payload
            error: Arrays = {}
            for name, missed in sent.missed.items() if feeds_back else ():
                error[name] = plus_into(missed, sent.error.get(name))
            has_state |= bool(error) or sent.state is not None
            is_mirrored |= sent.state is not None and sent.state[1] is not None
            if coder.codec:
                slot = slot_of("uplink", received.serial, number)
                store.put(slot, {"error": error, "state": sent.state})
            del sent, error
        # Of two replies to a repeated request, there is no knowing which the server has seen.
        entry = Entry(received.entry.copy, received.serial if has_state else None, is_mirrored)
        self._remember(received, None if received.is_repeat and is_mirrored else entry, store)
        return payload

    def withdraw(self, received: Received, store: Store) -> None:
        """Undo `reply`, for a client that sends something else in its place."""
        self._remember(received, received.entry, store)

    def _remember(self, received: Received, entry: Entry | None, store: Store) -> None:
        """Write the index, and drop the slots that it no longer names."""
        before = store.get(INDEX) or {}
        index = {key: Entry(*before[key]) for key in before.keys() & {received.base}}
        index = index if self._keeps_base else {}
        if entry is not None and (entry != Entry() or self._keeps_base):
            index[received.serial] = entry
        wanted = {INDEX} if index else set()
        for copy, uplink, _ in index.values():
            for number in range(len(self.format.groups)):
                wanted |= {slot_of("copy", copy, number)} if copy is not None else set()
                wanted |= {slot_of("uplink", uplink, number)} if uplink is not None else set()
        if index:
            store.keep(INDEX, {key: list(entry) for key, entry in index.items()})
        for slot in store.slots:
            if slot.startswith(INDEX) and slot not in wanted:
                store.drop(slot)


def _joined(groups: list[Any]) -> Stored:
    return Stored({name: values for group in groups for name, values in group["weights"].items()})


def _whole_models_state(payload: Payload, groups: int) -> list[Any]:
    try:
        return list(load_tree(payload["state"])) if "state" in payload else [None] * groups
    except (SafetensorError, ValueError) as error:
        raise WireError("the codec's state is damaged") from error
