"""The server's end of a link, which is the only record of what each client holds.

    version = link.publish(weights)
    payload, ticket = link.request({client: serial})[client]
    for name, values in link.receive(ticket, reply): ...

A request names the last one that its client answered, as ``base``, and builds on what the client
held then. A client that has lost that replies ``stale``. The server then forgets it and asks again.
"""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple, cast

import numpy as np

from fl_lightning.codecs.backend import (
    Array,
    Arrays,
    backend_of,
    difference,
    is_floating,
    moved,
    plus_into,
    to_numpy,
)
from fl_lightning.codecs.payload import Payload, borrow_plain, encode_count, write_mask
from fl_lightning.codecs.spec import Role
from fl_lightning.codecs.thrift.codec import rate_byte
from fl_lightning.link.coder import Coder, Format
from fl_lightning.link.downlink import Copy, Need, Replay, Version, open_downlink
from fl_lightning.link.meter import coding
from fl_lightning.link.rates import RateController, samples_of
from fl_lightning.link.repairs import apply_repairs
from fl_lightning.link.store import Lazy, Scratch, Stored, hold
from fl_lightning.settings.pipeline import Direction

FIRST = 0
"""The base of a client that has answered nothing, but has the model by other means."""


class Holding(NamedTuple):
    """What one client is known to hold."""

    serial: int
    """That of the last request which it answered, or `FIRST`."""
    round: int
    copy: Copy | None
    receivers: Stored | None = None
    """The uplink's state on this side, by group, if it has any."""


class Ticket(NamedTuple):
    """All that is needed to read the reply to one request, however late it comes."""

    client: int
    serial: int
    copy: Copy
    receivers: Stored | None


class ServerLink:
    def __init__(
        self,
        format_: Format,
        scratch: Scratch | None,
        *,
        may_reject: bool = False,
        may_clip: bool = True,
    ) -> None:
        """If the server `may_reject` replies, clients feed errors back only after a plain mean.

        If it `may_clip` them, a step that is shorter than their mean makes the rates careful.
        """
        self.format, self._may_reject, self._may_clip = format_, may_reject, may_clip
        self._scratch = scratch if format_.downlink.codec else None
        self.downlink, self.controller = open_downlink(format_, scratch), RateController()
        self.version = Version(-1, Stored({}))
        self.holdings: dict[int, Holding] = {}
        self.newcomer: Holding | None = None
        """What a client holds that has neither answered nor been forgotten."""
        self._assumed_once: dict[int, Holding] = {}
        self._latest: dict[int, int] = {}
        self._last_careful = -1
        """The last version whose replies were not simply averaged."""
        self._answered: dict[int, Copy] = {}
        self._trained_from: list[Copy] = []

    @coding()
    def publish(self, weights: Iterable[tuple[str, Array]], round_: int | None = None) -> Version:
        """Make these named arrays the current version. Without `round_`, that ends a round."""
        held = Stored.of(weights, self._scratch)
        version = Version(self.version.round + 1 if round_ is None else round_, held)
        if round_ is None:
            self.end_round(version)
        self.version = self.downlink.follow(version)
        if self.format.downlink.codec is None and version.round:
            self.newcomer = None  # nothing can build on the first model any more
        return self.version

    def end_round(self, version: Version) -> None:
        """Tell the controller which model was made of the replies since the last call."""
        if self.controller.has_replies:
            names = self.format.spec.names(Role.PARAMETER)
            samples, precision = [], 0.0
            for values in (to_numpy(version.weights[name]) for name in names):
                samples.append(samples_of(values))
                precision = max(precision, float(np.finfo(values.dtype).eps), 1e-7)
            self.controller.note_model(np.concatenate(samples), precision, may_clip=self._may_clip)
            if self.controller.is_careful:
                self._last_careful = max(copy.version.round for copy in self._answered.values())
            copies, self._answered, down = list(self._answered.values()), {}, self.format.downlink
            has_lanes = down.has_rates and len(copies) <= down.coding.lanes
            self._trained_from = copies if has_lanes else []

    def assume(self, version: Version, client: int | None = None, *, once: bool = False) -> None:
        """Take it that a client, or else every newcomer, has a version without being sent it.

        With `once`, the version comes beside the next request, and is lost if that is.
        """
        holding = Holding(FIRST, version.round, version.exact_copy)
        if client is None:
            self.newcomer = holding
        else:
            (self._assumed_once if once else self.holdings)[client] = holding

    def forget(self, client: int) -> None:
        self.holdings[client] = Holding(FIRST, -1, None)

    def holding(self, client: int) -> Holding:
        return self.holdings.get(client) or self.newcomer or Holding(FIRST, -1, None)

    @coding()
    def request(
        self,
        serials: Mapping[int, int],
        version: Version | None = None,
        *,
        is_precise: bool = False,
    ) -> dict[int, tuple[Payload, Ticket]]:
        """Return what brings each client to a version, by default the current one.

        `serials` gives each request a number of its own, from 1 to 2^32 − 1. A copy that is to be
        evaluated must be `is_precise`.
        """
        version, up = version or self.version, self.format.uplink
        holdings = {k: self._assumed_once.pop(k, self.holding(k)) for k in serials}
        needs = [Need(client, serial, holdings[client].copy) for client, serial in serials.items()]
        deliveries = self.downlink.deliver(version, needs, self.floors("downlink"), is_precise)
        floors, rates = self.floors("uplink"), {}
        if max(floors.values(), default=0) > (up.bits / 2 if up.has_rates else np.inf):
            rates = {"rates": bytes(rate_byte(floors[name]) for name in up.names)}
        if up.coding.feedback == "ef" and (stiff := self.controller.stiff):
            rates["stiff"] = write_mask(np.array([name in stiff for name in up.names]))
        requests = {}
        for client, serial in serials.items():
            (payload, copy, builds_on_copy), held = deliveries[client], holdings[client]
            notes = dict(rates)
            if builds_on_copy or held.receivers:
                notes["base"] = encode_count(held.serial)
            if builds_on_copy and held.serial == FIRST and held.copy:
                notes["checksum"] = held.copy.version.checksum
            has_been_judged = 0 <= held.round <= self._last_careful or self.controller.is_careful
            if self._may_reject and has_been_judged:
                notes["alone"] = b""
            self._latest[client] = serial
            ticket = Ticket(client, serial, copy, held.receivers)
            requests[client] = payload | notes if notes else payload, ticket
        return requests

    def floors(self, direction: Direction) -> dict[str, float]:
        coder = getattr(self.format, direction)
        if not coder.has_rates:
            return {}
        return self.controller.floors(coder.names, direction, self.format.downlink.coding.lanes)

    def acknowledge(self, ticket: Ticket, receivers: Stored | None = None) -> None:
        """Note that a client has answered. A later request may have replaced what it held then."""
        if self._latest.get(ticket.client) == ticket.serial:
            copy, receivers = self.downlink.kept(ticket.copy), receivers or ticket.receivers
            held = Holding(ticket.serial, ticket.copy.version.round, copy, receivers)
            self.holdings[ticket.client] = held

    def receive(
        self,
        ticket: Ticket,
        reply: Payload,
        weights: Mapping[str, float],
        moving: Container[str] = (),
        coder: Coder | None = None,
        discount: float = 1.0,
    ) -> Iterator[tuple[str, Array]]:
        """Yield the change of each `moving` array, and the value of each other, a group at a time.

        A value is the version plus the client's change, without the error of the client's copy.
        `weights` are those that the reply may have in the mean; with none it is not measured.
        A late reply moves the current version by only the share `discount`.
        """
        coder, key = coder or self.format.uplink, self.format.reply_key(ticket.serial)
        is_measured = bool(weights) and (
            self._may_reject or coder.has_rates or self.format.downlink.has_rates
        )
        receivers, samples = {}, {}
        for number in range(len(self.format.groups)):
            with coding():
                copy = self.format.group_of(ticket.copy.weights, number)
                state = ticket.receivers and ticket.receivers[number]
                change, state = coder.decode(number, reply, copy, state, key)
                receivers[number] = hold(state, self.downlink.scratch)
                plain = borrow_plain(reply, copy, coder.plain(number))
                update = self._update(ticket.copy, copy, change, plain, reply, moving)
                for name in self.format.groups[number].names(Role.PARAMETER) if is_measured else ():
                    samples[name] = self._measure(ticket.copy, name, copy, update, name in moving)
                if discount < 1:
                    self._discount(update, samples, moving, discount)
            del copy, change, plain
            while update:
                yield (name := next(iter(update))), update.pop(name)
        if is_measured:
            in_order = [samples[name] for name in self.format.spec.names(Role.PARAMETER)]
            self.controller.note_reply(np.concatenate(in_order, axis=1), weights)
            self._answered[id(ticket.copy.weights)] = ticket.copy
        self.acknowledge(ticket, Stored(receivers) if any(receivers.values()) else None)

    def receive_unchanged(self, ticket: Ticket, weights: Mapping[str, float]) -> None:
        """Take in a reply that gives back the very model that its client was given."""
        if weights:
            model = ticket.copy.version.weights
            start = [samples_of(model[name]) for name in self.format.spec.names(Role.PARAMETER)]
            self.controller.note_reply(np.concatenate(start) * [[1], [0]], weights)
            self._answered[id(ticket.copy.weights)] = ticket.copy
        self.acknowledge(ticket)

    def mean_copy(self, tickets: Sequence[Ticket]) -> Copy:
        """Return a view of the mean of what these clients, all of one version, trained from."""
        counts = Counter(id(ticket.copy.weights) for ticket in tickets)
        copies, first = {id(t.copy.weights): t.copy.weights for t in tickets}, tickets[0].copy

        def mean(name: str) -> Array:
            if not is_floating(values := first.version.weights[name]):
                return values
            errors = (n * difference(copies[key][name], values) for key, n in counts.items())
            return moved(values, sum(errors) / len(tickets))

        weights = cast(Stored, Lazy(first.weights, mean))
        return Copy(first.version, weights, None) if len(copies) > 1 else first

    def receive_mean(
        self,
        tickets: Sequence[Ticket],
        held: Copy,
        change: Arrays,
        moving: Container[str],
        replies: float,
    ) -> Iterator[tuple[str, Array]]:
        """Do `receive` where only the mean `change` from the `mean_copy` is known, and use it up.

        Its noise is that of an average of so many `replies`.
        """
        samples = []
        for name, role in self.format.spec.roles.items():
            copy = {name: held.weights[name]}
            update = self._update(held, copy, {name: change.pop(name)}, {}, {}, moving)
            if role == Role.PARAMETER:
                samples.append(self._measure(held, name, copy, update, name in moving))
            yield name, update[name]
        self.controller.note_reply(np.concatenate(samples, axis=1), {"": 1.0}, replies)
        self._answered |= {id(ticket.copy.weights): ticket.copy for ticket in tickets}

    def _update(
        self,
        held: Copy,
        copy: Arrays,
        change: Arrays,
        plain: Arrays,
        reply: Payload,
        moving: Container[str],
    ) -> Arrays:
        update = {n: difference(x, copy[n]) if n in moving else x for n, x in plain.items()}
        for name, values in change.items():
            update[name] = values = backend_of(copy[name]).array(values)
            if name not in moving:
                is_statistic = self.format.spec.roles[name] == Role.STATISTIC
                update[name] = moved((copy if is_statistic else held.version.weights)[name], values)
        return apply_repairs(update, copy, reply, change)

    def _discount(
        self, update: Arrays, samples: Arrays, moving: Container[str], share: float
    ) -> None:
        """Make a group of a late reply, and its samples, relative to the current version."""
        for name, values in update.items():
            now = self.version.weights[name]
            if name in moving:
                update[name] = share * values
            elif is_floating(values):
                update[name] = now + share * (values - now)
            if name in samples:
                change = update[name] if name in moving else difference(update[name], now)
                samples[name] = np.stack([samples_of(now), samples_of(change)])

    def _measure(
        self, held: Copy, name: str, copy: Arrays, update: Arrays, is_change: bool
    ) -> np.ndarray:
        """Note a tensor's echo and undo it, and return samples of its version and of its change."""
        is_exact = held.weights is held.version.weights
        version = copy[name] if is_exact else held.version.weights[name]
        if self.format.downlink.has_rates and not is_exact:
            change = update[name] if is_change else difference(update[name], version)
            self.controller.note_echo(name, change, noise := difference(copy[name], version))
            if name in self.controller.stiff:
                update[name] = moved(update[name], self.controller.stiff[name] * noise)
        start, end = samples_of(version), samples_of(update[name])
        return np.stack([start, end if is_change else end - start])

    def model(self, names: Iterable[str]) -> Mapping[str, Array]:
        """Return a view of these tensors of the model to test and to save.

        Training has already put right some of the noise in the clients' copies, and the version
        then counts that twice. So where the lanes' errors are taken back slowly, half of their mean
        is added, but for the tensors whose echo has been undone.
        """
        weights, copies, stiff = self.version.weights, self._trained_from, self.controller.stiff

        def corrected(name: str) -> Array:
            values = weights[name]
            if not copies or name in stiff or self.format.spec.roles[name] == Role.STATISTIC:
                return values
            errors = (copy.weights[name] - copy.version.weights[name] for copy in copies)
            total = next(errors)
            for error in errors:
                total += error
            total /= 2 * len(copies)
            return plus_into(total, values)

        return Lazy(names, corrected)

    # A checkpoint. `split_state` keeps each `Stored` once, however many copies share it.

    def state_dict(self, tickets: Iterable[Ticket] = ()) -> dict[str, Any]:
        """`tickets` are the open ones, each its client's latest. Loading gives them back."""

        def tree(copy: Copy | None) -> Any:
            return copy and [copy.version.round, copy.version.weights, *copy[1:]]

        def holding(held: Holding | None) -> Any:
            return held and [held.serial, held.round, tree(held.copy), held.receivers]

        state = {
            "version": tree(self.version.exact_copy),
            "holdings": {client: holding(held) for client, held in self.holdings.items()},
            "newcomer": holding(self.newcomer),
            "trained_from": [tree(copy) for copy in self._trained_from],
            "tickets": [[*each[:2], tree(each.copy), each.receivers] for each in tickets],
            "controller": asdict(self.controller),
        }
        if isinstance(self.downlink, Replay):
            state["replay"] = [tree(self.downlink.head), self.downlink.differences]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> list[Ticket]:
        versions: dict[tuple[int, int], Version] = {}

        def copy_of(tree: Any) -> Any:
            if tree is None:
                return None
            round_, weights, *rest = tree
            return Copy(versions.setdefault((round_, id(weights)), Version(round_, weights)), *rest)

        def holding(tree: Any) -> Any:
            return tree and Holding(tree[0], tree[1], copy_of(tree[2]), tree[3])

        self.version = copy_of(state["version"]).version
        self.holdings = {client: holding(tree) for client, tree in state["holdings"].items()}
        self.newcomer = holding(state["newcomer"])
        self._trained_from = [copy_of(tree) for tree in state["trained_from"]]
        self.controller = RateController(**state["controller"])
        if isinstance(self.downlink, Replay):
            head, self.downlink.differences = state["replay"]
            self.downlink.head = copy_of(head)
        tickets = [Ticket(k, serial, copy_of(c), r) for k, serial, c, r in state.get("tickets", ())]
        self._latest |= {ticket.client: ticket.serial for ticket in tickets}
        return tickets
