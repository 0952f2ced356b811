"""The server's side of a compressed app, whichever of Flower's APIs carries its messages.

Each record of a message goes over a `ServerLink` of its own, which is chosen by the record's key
and layout. The link has the protocol. This file only turns records into arrays, and back.
"""

import itertools
import logging
import secrets
import struct
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakSet, WeakValueDictionary

from flwr.app import ArrayRecord, RecordDict

from fl_lightning.codecs.backend import Arrays
from fl_lightning.codecs.payload import Payload, WireError
from fl_lightning.errors import InputError
from fl_lightning.flower.compression.frames import (
    OTHER_CODEC,
    OTHER_VERSION,
    Flag,
    Header,
    read_frame,
    read_types,
    write_frame,
    write_types,
)
from fl_lightning.flower.compression.options import Options
from fl_lightning.flower.compression.records import (
    CODE_TYPE,
    OURS,
    Layout,
    answered_key,
    array_records,
    asks_to_train,
    clipped,
    clipping_norm,
    code_of,
    is_listed,
    is_version_of,
    weight_of,
    without_header,
)
from fl_lightning.link.downlink import Version
from fl_lightning.link.meter import Traffic, coding, coding_time
from fl_lightning.link.server import ServerLink, Ticket
from fl_lightning.link.store import Scratch
from fl_lightning.units import format_bytes

log = logging.getLogger("flwr")

PROBE_SECONDS = 120.0
"""How long a new node may take to name its first model. After that it is sent the model."""
RESEND_SECONDS = 3600.0
"""Flower's own default. Another's loop does not tell a strategy its timeout."""
_MOST_OPEN = 16
"""Unanswered requests that are remembered, or twice those of one exchange if that is more."""
_MOST_LAYOUTS = 64
"""Of one record key. The least recently used go first."""


class Outgoing(NamedTuple):
    """A message as the strategy gave it."""

    node: Hashable
    kind: str
    content: RecordDict
    carrier: Any
    """Whatever its API needs to send it again."""

    @property
    def evaluates(self) -> bool:
        return self.kind.partition(".")[0] == "evaluate"

    @property
    def trains(self) -> bool:
        return asks_to_train(self.kind)


Ask = Callable[[Sequence[Outgoing]], Iterable[tuple[Hashable, RecordDict]]]
"""Sends messages that only the mod reads, and returns the replies that come, with their nodes."""


class StaleError(Exception):
    """A node does not hold what a request builds on, and has been forgotten."""

    def __init__(self, outgoing: Outgoing) -> None:
        super().__init__("the node has lost its model, and is sent it next time")
        self.outgoing = outgoing


@dataclass
class Node:
    number: int
    latest: int = 0
    """The serial of its last request."""
    digest: bytes | None = None
    """The hash of the first model that it holds. It is None until the node has been asked."""


@dataclass(eq=False)
class _Series:
    """The models of one record key and layout."""

    layout: Layout
    link: ServerLink
    first: Version | None = None
    first_digest: bytes = b""
    versions: WeakValueDictionary[bytes, Version] = field(default_factory=WeakValueDictionary)
    """By their hashes, for as long as any node's copy is of one."""
    jumps: WeakSet[Version] = field(default_factory=WeakSet)
    """Those that are nothing like the one before."""
    round: int = -1
    exchange: int = -1
    """The last one that brought a new model."""

    def version_of(self, arrays: Arrays, exchange: int) -> Version:
        digest = self.layout.digest(arrays)
        if (version := self.versions.get(digest)) is None:
            self.round, self.exchange = self.round + (exchange != self.exchange), exchange
            is_jump = self.first and not is_version_of(arrays, self.link.version.weights)
            version = self.versions[digest] = self.link.publish(arrays.items(), self.round)
            self.jumps.update([version] if is_jump else [])
        if self.first is None:
            self.first, self.first_digest = version, digest
        return version


class Request(NamedTuple):
    outgoing: Outgoing
    tickets: dict[str, tuple[_Series, Ticket]]


class Channel:
    def __init__(self, options: Options) -> None:
        self.traffic, self._options, self._scratch = Traffic(), options, Scratch()
        self._signature, self._session = options.signature, secrets.randbits(16)
        self._serials, self._exchanges = itertools.count(1), itertools.count()
        self._nodes: dict[Hashable, Node] = {}
        self._series: defaultdict[str, list[_Series]] = defaultdict(list)
        self._open: OrderedDict[int, Request] = OrderedDict()
        self._room, self._is_off, self._probes = _MOST_OPEN, options.name == "float32", True
        self._unused_patterns, self.is_secure = set(options.exact), options.is_secure

    def _node(self, node: Hashable) -> Node:
        return self._nodes.setdefault(node, Node(len(self._nodes)))

    def count(self, direction: Any, node: Hashable, content: RecordDict) -> None:
        self.traffic.add(direction, self._node(node).number, "content", weight_of(content))

    @contextmanager
    def _timed(self) -> Iterator[None]:
        with coding_time() as stopwatch, coding():
            yield
        self.traffic.coding_seconds += stopwatch.seconds

    # Asking new nodes for their first model.

    def probes(self, batch: Sequence[Outgoing]) -> list[Outgoing]:
        """Return a question for each new node, for as long as the answers are of any use."""
        new = {each.node: each for each in batch if self._node(each.node).digest is None}
        if self._is_off or not (self._probes and new):
            return []
        records = array_records(next(iter(new.values())).content).values()
        if not any(Layout.of(record, self._options.exact).coded for record in records):
            return []
        self._probes = False
        header = Header(Flag.PROBE, self._session, 0, self._signature)
        content = RecordDict({OURS: header.write_request()})
        for node in new:
            self._node(node).digest = b""
            self.count("downlink", node, content)
        return [each._replace(content=content) for each in new.values()]

    def read_probe(self, node: Hashable, content: RecordDict) -> None:
        self.count("uplink", node, content)
        if header := Header.of_reply(content):
            self._node(node).digest = header.extra

    # Requests.

    def pack(self, batch: Sequence[Outgoing], *, is_repeat: bool = False) -> list[RecordDict]:
        """Return what is sent for each message. One with nothing to code keeps its own content."""
        contents = [each.content for each in batch]
        with self._timed():
            for indices in [] if self._is_off else _one_for_each_node(batch):
                packed = self._pack([batch[index] for index in indices], is_repeat)
                for index, content in zip(indices, packed, strict=True):
                    contents[index] = content
        self._room = max(self._room, 2 * len(batch))
        while len(self._open) > self._room:
            self._open.popitem(last=False)
        for each, content in zip(batch, contents, strict=True):
            self.count("downlink", each.node, content)
            self.traffic.uncompressed_bytes += 0 if is_repeat else weight_of(each.content)
        return contents

    def _pack(self, batch: Sequence[Outgoing], is_repeat: bool) -> list[RecordDict]:
        alike: defaultdict[tuple[Any, ...], list[int]] = defaultdict(list)
        for index, each in enumerate(batch):
            for key, record in array_records(each.content).items():
                model = tuple((name, array.data) for name, array in record.items())
                alike[key, each.evaluates, model].append(index)
        self._warn_of_unused_patterns({name for *_, model in alike for name, _ in model})
        serials, exchange = [next(self._serials) for _ in batch], next(self._exchanges)
        requests = [Request(each, {}) for each in batch]
        contents = [without_header(each.content) for each in batch]
        headers = list(map(self._header, batch, serials))
        notes = [header.write_request() for header in headers]
        for (key, evaluates, _), indices in sorted(alike.items(), key=lambda pair: -len(pair[1])):
            record = batch[indices[0]].content.array_records[key]
            if (found := self._series_of(key, record)) is None:
                continue
            (series, arrays), nodes = found, {self._node(batch[i].node).number: i for i in indices}
            version, link = series.version_of(arrays, exchange), series.link
            if not is_repeat:  # the strategy has made this model of the replies, even if it is old
                link.end_round(version)
            if any(clipping_norm(batch[index].content) for index in indices):
                link.controller.is_careful = True
            whole = self._sent_whole(series, version, arrays, [batch[i].node for i in indices])
            numbered = {number: serials[index] for number, index in nodes.items()}
            for number, (payload, ticket) in link.request(
                numbered, version, is_precise=evaluates
            ).items():
                index, layout = nodes[number], series.layout
                requests[index].tickets[key] = series, ticket
                if number in whole:
                    notes[index][key] = write_frame(
                        payload | self._described(layout, record), layout.coded
                    )
                else:
                    parts = payload | write_types(record, layout)
                    parts |= {} if "base" in payload else {"layout": layout.to_bytes()}
                    contents[index][key] = layout.with_code(
                        record, write_frame(parts, layout.coded)
                    )
        for index, (request, serial) in enumerate(zip(requests, serials, strict=True)):
            self._node(request.outgoing.node).latest = serial
            if request.tickets or headers[index].flags:
                self._open[serial], contents[index][OURS] = request, notes[index]
            else:
                contents[index] = request.outgoing.content
        return contents

    def _header(self, outgoing: Outgoing, serial: int) -> Header:
        return Header(Flag(0), self._session, serial, self._signature)

    def _described(self, layout: Layout, record: ArrayRecord) -> Payload:
        """Return the layout as a part, unless a node can work it out from the whole record."""
        is_plain = Layout.of(record, self._options.exact) == layout
        return {} if is_plain else {"layout": layout.to_bytes()}

    def _warn_of_unused_patterns(self, names: set[str]) -> None:
        """A mistyped pattern would leave its arrays to the codec. Say so once."""
        for pattern in sorted(self._unused_patterns) if names else ():
            self._unused_patterns.remove(pattern)
            if not any(is_listed(name, [pattern]) for name in names):
                log.warning("exact: no array is named %s; there is %s", pattern, min(names))

    def _series_of(self, key: str, record: ArrayRecord) -> tuple[_Series, Arrays] | None:
        """Return the series that a record belongs to and its arrays, if it has any to code."""
        known = self._series[key]
        for series in known:
            if arrays := series.layout.read(record):
                known.insert(0, known.pop(known.index(series)))
                return series, arrays
        layout = Layout.of(record, self._options.exact)
        if not (arrays := layout.read(record)):
            return None
        format_, guards = self._options.format_of(layout), self._options.guards_feedback
        series = _Series(layout, ServerLink(format_, self._scratch, may_reject=guards))
        known[:] = [series, *known[: _MOST_LAYOUTS - 1]]
        return series, arrays

    def _sent_whole(
        self, series: _Series, version: Version, arrays: Arrays, names: Sequence[Hashable]
    ) -> set[int]:
        """Settle what each node starts from, and return those that are sent the record as it is.

        That is so for a series' first model, and for one that is nothing like the last.
        """
        link, whole = series.link, set()
        for name in names:
            node = self._node(name)
            copy = link.holding(node.number).copy
            if copy is None and node.digest and series.first and node.digest == series.first_digest:
                link.assume(series.first, node.number)
                self._probes, node.digest, copy = True, b"", series.first.exact_copy
            elif node.digest and len(self._series) == 1:
                log.warning("node %s's initial_arrays are of no use, so it is sent the model", name)
                node.digest = b""
            is_new = copy is None or copy.version is not version
            is_unrelated = is_new and version in series.jumps
            if is_unrelated and copy:  # each node may have a model of its own
                is_unrelated = not is_version_of(arrays, copy.version.weights)
            if is_unrelated or (copy is None and version.round == 0):
                link.assume(version, node.number, once=True)
                whole.add(node.number)
        return whole

    # Replies.

    @staticmethod
    def require_compatible(reason: str) -> None:
        """Raise an InputError if a node's error says that the two sides can never agree."""
        for known in (OTHER_CODEC, OTHER_VERSION):
            if known in reason:
                raise InputError(known)
        if CODE_TYPE in reason:
            raise InputError(
                "a node's app was given coded arrays: make CompressionMod its first mod"
            )

    def unpack(self, sender: Hashable, kind: str, content: RecordDict) -> RecordDict | None:
        """Return a reply as its app gave it, or None if it waits for `conclude`.

        Raises StaleError, or WireError if it is of no use.
        """
        self.count("uplink", sender, content)
        node = self._node(sender)
        if (header := Header.of_reply(content)) is None:
            if (awaited := self._open.get(node.latest)) and awaited.outgoing.kind == kind:
                raise InputError(f"node {sender} does not compress: add CompressionMod to its mods")
        else:
            self.traffic.coding_seconds += header.seconds
            with self._timed():
                if (unpacked := self._unpack(node, header, content)) is None:
                    return None
            content = unpacked
        self.traffic.uncompressed_bytes += weight_of(content)
        return content

    def conclude(self, ask: Ask) -> tuple[Outgoing, RecordDict] | None:
        """End an exchange. Return any reply that stands for all nodes, and one of its requests."""
        return None

    def _unpack(self, node: Node, header: Header, content: RecordDict) -> RecordDict | None:
        request = self._open.pop(header.serial, None) if header.session == self._session else None
        if request is None:
            raise WireError("it answers a request that has been answered or given up on")
        if Flag.STALE in header.flags:
            if header.serial != node.latest:
                raise WireError("it answers a request that a later one has replaced")
            for series, _ in request.tickets.values():
                series.link.forget(node.number)
            raise StaleError(request.outgoing)
        if Flag.SECURE in header.flags and not self._is_off:
            log.warning("the nodes use secure aggregation, so nothing is compressed")
            self._is_off = True
        content, records = without_header(content), array_records(content)
        # Some apps return the model from an evaluation, where nobody aggregates it.
        weights = {} if request.outgoing.evaluates else _weights(content)
        sent, unread = array_records(request.outgoing.content), dict(request.tickets)
        for key, record in records.items():
            if (answered := answered_key(key, list(records), list(request.tickets))) is None:
                continue
            if (frame := code_of(record)) is not None:
                content[key] = record = _decoded(*unread.pop(answered), record, frame, weights)
            if Flag.CLIPPED in header.flags:
                content[key] = clipped(record, sent[answered], *struct.unpack("<d", header.extra))
        for series, ticket in unread.values():
            series.link.acknowledge(ticket)
        return content


def _decoded(
    series: _Series, ticket: Ticket, record: ArrayRecord, frame: bytes, weights: dict[str, float]
) -> ArrayRecord:
    layout, link = series.layout, series.link
    payload = read_frame(frame, layout.coded)
    if payload.keys() <= {"types"}:
        link.receive_unchanged(ticket, weights)
        arrays = dict(ticket.copy.version.weights)
    else:
        arrays = dict(link.receive(ticket, payload, weights))
    return layout.restored(record, arrays, read_types(payload, layout))


def _one_for_each_node(batch: Sequence[Outgoing]) -> list[list[int]]:
    """Deal the messages' indices out into as few lists as keep each node to one in each."""
    lists: defaultdict[int, list[int]] = defaultdict(list)
    counts: defaultdict[Hashable, itertools.count[int]] = defaultdict(itertools.count)
    for index, each in enumerate(batch):
        lists[next(counts[each.node])].append(index)
    return list(lists.values())


def _weights(content: RecordDict) -> dict[str, float]:
    """Return each number by which a strategy might weight this reply."""
    metrics = (item for record in content.metric_records.values() for item in record.items())
    return {"": 1.0} | {name: value for name, value in metrics if isinstance(value, int | float)}


class Wrapper:
    strategy: Any
    _channel: Channel

    def __getattr__(self, name: str) -> Any:
        """The wrapped strategy's own methods and attributes stay within reach."""
        if name == "strategy":
            raise AttributeError(name)
        return getattr(self.strategy, name)

    @property
    def traffic(self) -> Traffic:
        """The figures so far, over all nodes and all types of message.

        They are `uplink_bytes`, `downlink_bytes`, `uncompressed_bytes`, `saving`, `coding_seconds`
        and `break_even_mbps`.
        """
        return self._channel.traffic

    def log_traffic(self) -> None:
        traffic = self.traffic
        log.info(
            "Traffic: %s up, %s down, %.1f× less than uncompressed. Coding took %.1f s, which pays "
            "on links below %s Mbit/s",
            format_bytes(traffic.uplink_bytes),
            format_bytes(traffic.downlink_bytes),
            traffic.saving,
            traffic.coding_seconds,
            f"{traffic.break_even_mbps:,.1f}",
        )
