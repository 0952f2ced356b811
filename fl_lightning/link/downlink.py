"""The ways in which a server brings its clients' copies of the model up to date.

A request holds one of these, and `ClientLink` follows all alike:

- the whole model, as plain values;
- ``base``, which names what the client holds, and any number of differences from there on;
- differences alone, which start from a model of zeros.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from fl_lightning.codecs.backend import (
    NUMPY,
    Array,
    difference,
    energy,
    plus_into,
    zeros_like,
)
from fl_lightning.codecs.payload import (
    Payload,
    checksum,
    encode_count,
    plain_size,
    size_of,
    write_plain,
)
from fl_lightning.codecs.spec import Role
from fl_lightning.codecs.trees import dump_tree
from fl_lightning.link.coder import Draft, Effort, Format
from fl_lightning.link.store import Scratch, Stored, hold
from fl_lightning.seeding import Draw

_OF_THE_WEIGHTS, _OF_THE_STEP = 5e-4, 0.05
"""The most error energy in a precise copy: of each tensor's own, and of its latest change's."""
_LONE_EAGERNESS = 0.8
"""No other lane takes back the noise of a client that was away, so it takes back more itself."""
_LEFT_BEHIND = 0.25
"""A client that was away is sent differences until it lacks only this share of their energy."""


@dataclass(frozen=True, eq=False)
class Version:
    """A model that the server has published."""

    round: int
    weights: Stored

    @cached_property
    def checksum(self) -> bytes:
        return checksum(self.weights)

    @cached_property
    def size(self) -> int:
        return plain_size(self.weights)

    @property
    def exact_copy(self) -> "Copy":
        return Copy(self, self.weights, None, is_precise=True)


class Copy(NamedTuple):
    """What some clients hold of a version, which the codec's error keeps it apart from."""

    version: Version
    weights: Stored
    states: Stored | None
    """The codec's, by group."""
    is_precise: bool = False


class Delivery(NamedTuple):
    payload: Payload
    copy: Copy
    """What the payload leads to."""
    builds_on_copy: bool


class Need(NamedTuple):
    """One client of an exchange."""

    client: int
    serial: int
    copy: Copy | None


def chain(differences: Iterable[Payload]) -> Payload:
    return {f"{n}@{i}": data for i, each in enumerate(differences) for n, data in each.items()}


def unchain(payload: Payload) -> list[Payload]:
    """Return the differences in a payload, oldest first. Its other parts are left out."""
    differences: defaultdict[int, Payload] = defaultdict(dict)
    for linked, data in payload.items():
        name, marker, place = linked.rpartition("@")
        if marker and place.isdecimal():
            differences[int(place)][name] = data
    return [differences[place] for place in range(len(differences))]


class Downlink:
    """Sends the whole model. This is the downlink of `float32`, and the base of the others."""

    def __init__(self, format_: Format, scratch: Scratch | None) -> None:
        self.format, self.coder, self.scratch = format_, format_.downlink, scratch

    def follow(self, version: Version) -> Version:
        """Take note of a new version, and return it as the clients are to have it."""
        return version

    def kept(self, copy: Copy) -> Copy | None:
        """Return what is worth remembering of a copy that a client is known to hold."""
        return None

    def deliver(
        self, version: Version, needs: list[Need], floors: Mapping[str, float], is_precise: bool
    ) -> dict[int, Delivery]:
        """Return what brings each client to this version. Those that are alike share one."""
        held = {n.client for n in needs if n.copy and n.copy.version is version}
        whole = self._whole(version.exact_copy) if len(held) < len(needs) else None
        nothing = Delivery({}, version.exact_copy, builds_on_copy=True)
        return {n.client: whole if whole and n.client not in held else nothing for n in needs}

    def _whole(self, copy: Copy) -> Delivery:
        payload = write_plain(copy.weights)
        receivers = [state and state[1] for state in (copy.states or {}).values()]
        if any(receivers):
            payload["state"] = dump_tree(receivers)
        return Delivery(payload, copy, builds_on_copy=False)

    def _difference(
        self,
        start: Copy | None,
        version: Version,
        key: int,
        effort: Effort,
        owed: Mapping[str, Array] | None = None,
        precise_since: Version | None = None,
    ) -> "_Step":
        """Code one difference from a copy, or from zeros, to a version.

        `owed` is what other lanes have just missed. With `precise_since`, the error is as small
        as an evaluation needs, given that the client last had that version.
        """
        format_, coder, key = self.format, self.coder, key & 0xFFFFFFFF
        takes_back = coder.coding.feedback == "ef"

        def draft(number: int) -> Draft:
            goal = format_.group_of(version.weights, number)
            names = coder.coded[number].shapes
            if start is None:
                # Statistics move in steps of their own size, and so cannot start from zero.
                exact = {name: goal[name] for name in format_.groups[number].names(Role.STATISTIC)}
                base = zeros_like(goal) | exact
                bearable = {name: _OF_THE_WEIGHTS * energy(goal[name]) for name in names}
                return Draft(goal, base, base, {}, None, bearable)
            base, state = format_.group_of(start.weights, number), start.states
            since, error, tolerances = base, {}, None
            if takes_back and start.weights is not start.version.weights:
                since = format_.group_of(start.version.weights, number)
                error = {n: difference(NUMPY.array(since[n]), NUMPY.array(base[n])) for n in names}
            if owed:
                error = {n: plus_into(error[n], owed[n]) if error else owed[n] for n in names}
            if precise_since:
                tolerances = {n: _tolerance(goal[n], precise_since, version, n) for n in names}
            return Draft(goal, base, since, error, state and state[number], tolerances)

        payload, states, missed = {"key": encode_count(key)}, {}, {}
        weights: dict[str, Any] = {}
        for number, sent in enumerate(coder.send(draft, key, effort)):
            payload |= sent.payload
            if start is None:
                payload |= write_plain(
                    sent.draft.goal, format_.groups[number].names(Role.STATISTIC)
                )
            group = coder.applied(number, sent.draft.base, sent.decoded, payload)
            weights |= hold(group, self.scratch)
            states[number] = hold(sent.state, self.scratch)
            if owed is not None:
                for name, values in sent.missed.items():
                    missed[name] = hold(plus_into(values, owed.get(name)), self.scratch)
            del sent, group
        is_precise = start is None or precise_since is not None
        copy = Copy(
            version, Stored(weights), Stored(states) if any(states.values()) else None, is_precise
        )
        return _Step(payload, copy, Stored(missed))


class _Step(NamedTuple):
    payload: Payload
    copy: Copy
    owed: Stored
    """What this lane and those before it have missed of the round's change."""


class Replay(Downlink):
    """All clients follow one series of differences, and the server's model is their copy.

    This is the downlink without error feedback. A client that was away is sent the differences that
    it missed, or the whole model if that is shorter.
    """

    def __init__(self, format_: Format, scratch: Scratch | None) -> None:
        super().__init__(format_, scratch)
        self.head: Copy | None = None
        self.differences: list[Payload] = []
        """The latest ones, oldest first. The last leads to `head`."""

    def follow(self, version: Version) -> Version:
        if self.head is None or not version.round:
            self.head, self.differences = version.exact_copy, []
            return version
        key = Draw(self.format.seed, "downlink", version.round).key
        payload, copy, _ = self._difference(self.head, version, key, Effort())
        followed = Version(version.round, copy.weights)
        self.head = Copy(followed, copy.weights, copy.states)
        self.differences.append(payload)
        budget = followed.size if self.coder.coding.chains else 0
        while len(self.differences) > 1 and sum(map(size_of, self.differences)) > budget:
            del self.differences[0]
        return followed

    def kept(self, copy: Copy) -> Copy:
        return Version(copy.version.round, Stored({})).exact_copy

    def deliver(
        self, version: Version, needs: list[Need], floors: Mapping[str, float], is_precise: bool
    ) -> dict[int, Delivery]:
        assert self.head
        deliveries, whole = {}, None
        for client, _, copy in needs:
            missed = version.round - copy.version.round if copy else math.inf
            if missed <= len(self.differences):
                replayed = self.differences[len(self.differences) - int(missed) :]
                deliveries[client] = Delivery(chain(replayed), self.head, builds_on_copy=True)
            else:
                deliveries[client] = whole = whole or self._whole(self.head)
        return deliveries


class CatchUp(Downlink):
    """Each client is sent the difference from whatever it holds, however long it was away.

    Error feedback needs no memory here, since a copy's error is its version less the copy. Clients
    that hold the same copy and are in the same *lane* share a difference. With several lanes, each
    has noise of its own and also takes back a share of what the lanes before it missed, so their
    errors largely cancel in the mean reply.
    """

    def kept(self, copy: Copy) -> Copy:
        return copy

    def deliver(
        self, version: Version, needs: list[Need], floors: Mapping[str, float], is_precise: bool
    ) -> dict[int, Delivery]:
        lanes, alike = self.coder.coding.lanes, defaultdict[Any, list[Need]](list)
        for need in needs:
            # Lanes would only repeat the work of a copy that has next to no noise.
            lane = need.client % lanes if need.copy and not is_precise else 0
            alike[lane, need.copy and id(need.copy.weights)].append(need)
        deliveries: dict[int, Delivery] = {}
        owed: dict[Version, tuple[int, Mapping[str, Any]]] = {}
        # The last lane in line gets the most noise, so the order turns.
        for sharing in list(alike.values())[:: -1 if version.round % 2 == 0 else 1]:
            _, serial, start = sharing[0]
            steps = list(self._steps(start, version, serial, floors, is_precise, owed))
            payload = chain(step.payload for step in steps)
            if (start is None and not steps) or size_of(payload) >= version.size:
                delivery = self._whole(version.exact_copy)
            else:
                copy = steps[-1].copy if steps else start
                assert copy
                delivery = Delivery(payload, copy, builds_on_copy=start is not None)
            deliveries |= dict.fromkeys((need.client for need in sharing), delivery)
        return deliveries

    def _steps(
        self,
        start: Copy | None,
        version: Version,
        serial: int,
        floors: Mapping[str, float],
        is_precise: bool,
        owed: dict[Version, tuple[int, Mapping[str, Any]]],
    ) -> Iterator[_Step]:
        coder, lanes = self.coder, self.coder.coding.lanes

        def key(place: int = 0) -> int:
            return Draw(self.format.seed, "downlink", serial, place).key

        if start is None:
            if coder.has_rates:
                yield self._difference(None, version, key(), Effort())
        elif start.version is version and (start.is_precise or not is_precise):
            return
        elif is_precise:
            yield self._difference(start, version, key(), Effort(), precise_since=start.version)
        elif (rounds := max(1, version.round - start.version.round)) == 1:
            count, missed = owed.get(start.version, (0, {}))
            missed = missed if count % lanes else {}
            step = self._difference(
                start, version, key(), Effort(floors), missed if lanes > 1 else None
            )
            owed[start.version] = count + 1, step.owed
            yield step._replace(owed=Stored({}))
        elif coder.has_rates:
            yield self._difference(start, version, key(), Effort(floors, rounds, _LONE_EAGERNESS))
        else:
            # A codec of a fixed rate codes what it has missed again, at most once a round.
            enough = _LEFT_BEHIND * self._lag(start, version)
            for place in range(rounds):
                yield (step := self._difference(start, version, key(place), Effort()))
                if self._lag(start := step.copy, version) <= enough:
                    return

    def _lag(self, copy: Copy, version: Version) -> float:
        names = self.coder.names
        return sum(energy(difference(version.weights[n], copy.weights[n])) for n in names)


def open_downlink(format_: Format, scratch: Scratch | None) -> Downlink:
    if format_.downlink.codec is None:
        return Downlink(format_, scratch)
    return (CatchUp if format_.downlink.coding.feedback == "ef" else Replay)(format_, scratch)


def _tolerance(goal: Any, before: Version, version: Version, name: str) -> float:
    step = energy(difference(goal, before.weights[name])) if before is not version else 0
    return min(_OF_THE_WEIGHTS * energy(goal), _OF_THE_STEP * step or math.inf)
