"""The server's side of a compressed app, whichever of Flower's APIs carries its messages.

Each request names the last one that its node answered, and builds on what the node held then. The
node keeps that beside its latest, so a lost reply costs only the differences since.
"""

import itertools
import logging
import secrets
import struct
import time
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from flwr.app import ArrayRecord, RecordDict

from fl_lightning.codecs.payload import WireError, plain_size
from fl_lightning.errors import InputError
from fl_lightning.flower.compression.aggregation import MeanCheck
from fl_lightning.flower.compression.exchanges import (
    NodeStatus,
    Outgoing,
    Request,
    SentModel,
    StaleError,
    whole_model,
)
from fl_lightning.flower.compression.frames import (
    Form,
    write_frame,
    write_fresh,
    write_types,
)
from fl_lightning.flower.compression.header import OTHER_CODEC, OTHER_VERSION, Flag, Header
from fl_lightning.flower.compression.lineages import Lineages, Placed
from fl_lightning.flower.compression.options import Options
from fl_lightning.flower.compression.privacy import clipped
from fl_lightning.flower.compression.rate import Rate
from fl_lightning.flower.compression.records import (
    CODE_TYPE,
    OURS,
    Layout,
    answered_key,
    array_records,
    code_of,
    is_listed,
    weight_of,
    without_header,
)
from fl_lightning.link.meter import Traffic
from fl_lightning.wire.own_differences import FRESH

log = logging.getLogger("flwr")

_MOST_OPEN = 16
"""Unanswered requests that are remembered, or twice those of one exchange if that is more."""


class Channel:
    def __init__(self, options: Options, *, takes_mean: bool) -> None:
        self.traffic, self._options = Traffic(), options
        self._rate = Rate(options, takes_mean=takes_mean)
        self._signature, self._session = options.signature, secrets.randbits(16)
        self._serials = itertools.count(1)
        self._nodes: dict[Hashable, NodeStatus] = {}
        self._lineages: defaultdict[str, Lineages] = defaultdict(lambda: Lineages(options))
        self._checks: defaultdict[str, MeanCheck] = defaultdict(MeanCheck)
        self._open: OrderedDict[int, Request] = OrderedDict()
        self._room, self._is_off, self._probes = _MOST_OPEN, options.name == "float32", True
        self._unused_patterns = set(options.exact)

    def _node(self, node: Hashable) -> NodeStatus:
        return self._nodes.setdefault(node, NodeStatus(len(self._nodes)))

    def count(self, direction: Any, node: Hashable, content: RecordDict) -> None:
        self.traffic.add(direction, self._node(node).number, "content", weight_of(content))

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.traffic.coding_seconds += time.perf_counter() - began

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
        content = RecordDict(
            {OURS: Header(Flag.PROBE, self._session, 0, 0, self._signature).write_request()}
        )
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
        with self._timed():
            contents = [each.content for each in batch]
            for indices in [] if self._is_off else _one_for_each_node(batch):
                packed = self._pack([batch[index] for index in indices])
                for index, content in zip(indices, packed, strict=True):
                    contents[index] = content
        self._room = max(self._room, 2 * len(batch))
        while len(self._open) > self._room:
            self._open.popitem(last=False)
        for each, content in zip(batch, contents, strict=True):
            self.count("downlink", each.node, content)
            self.traffic.uncompressed_bytes += 0 if is_repeat else weight_of(each.content)
        return contents

    def _pack(self, batch: Sequence[Outgoing]) -> list[RecordDict]:
        nodes = [self._node(each.node) for each in batch]
        records: defaultdict[str, dict[int, ArrayRecord]] = defaultdict(dict)
        for each, node in zip(batch, nodes, strict=True):
            for key, record in array_records(each.content).items():
                records[key][node.number] = record
        self._require_patterns_match(records)
        hashes = any(node.digest for node in nodes)
        placed = {k: self._lineages[k].place(own, hashes=hashes) for k, own in records.items()}
        for key, own in placed.items():
            if new := next((each for each in own.values() if each.is_new), None):
                self._rate.note_aggregation(self._checks[key].is_mean(new.arrays))
        for key, own in placed.items():
            self._lineages[key].publish(own, self._rate.scale)
        wholes: dict[Any, tuple[ArrayRecord, bytes]] = {}
        return [
            self._request(
                each, {k: p[n.number] for k, p in placed.items() if n.number in p}, wholes
            )
            for each, n in zip(batch, nodes, strict=True)
        ]

    def _require_patterns_match(self, records: dict[str, dict[int, ArrayRecord]]) -> None:
        """A mistyped pattern would leave its arrays to the codec. Say so once."""
        if records and self._unused_patterns:
            names = {name for own in records.values() for record in own.values() for name in record}
            for pattern in sorted(self._unused_patterns):
                if not any(is_listed(name, [pattern]) for name in names):
                    log.warning(
                        "exact: no array is named %s; there is %s", pattern, min(names, default="")
                    )
            self._unused_patterns.clear()

    def _request(
        self,
        outgoing: Outgoing,
        placed: dict[str, Placed],
        wholes: dict[Any, tuple[ArrayRecord, bytes]],
    ) -> RecordDict:
        node = self._node(outgoing.node)
        if not placed:
            node.latest = 0
            return outgoing.content
        flags = Flag.CAREFUL if self._rate.scale > 1 else Flag(0)
        flags |= Flag.UNANSWERED if node.is_hoped else Flag(0)
        header = Header(flags, self._session, next(self._serials), node.base, self._signature)
        content, models = without_header(outgoing.content), {}
        content[OURS] = notes = header.write_request()
        for key, (lineage, arrays, _) in placed.items():
            downlink, record = lineage.downlink, outgoing.content.array_records[key]
            if frame := self._differences(node, placed[key]):
                content[key] = lineage.layout.with_code(record, frame)
            else:
                replica = downlink.offer_whole(node.number)
                if (
                    lane := (lineage, downlink.format.lane(node.number), id(replica))
                ) not in wholes:
                    wholes[lane] = whole_model(node.number, placed[key], record, replica)
                content[key], notes[key] = wholes[lane]
            models[key] = SentModel(
                lineage.number,
                downlink.version,
                lineage.layout,
                downlink.format.spec,
                arrays,
                downlink.received_by(node.number),
            )
        if node.digest:
            log.warning(
                "node %s's initial_arrays are of no use, so it is sent the model", outgoing.node
            )
        node.latest, node.digest = header.serial, b""
        request = self._open[header.serial] = Request(outgoing, header, models, node.receivers)
        if not node.base:  # a whole model is too dear to send again for a lost reply
            self._acknowledge(node, request, {})
            node.is_hoped = True
        return content

    def _differences(self, node: NodeStatus, placed: Placed) -> bytes | None:
        """Return the frame that brings a node up to date, unless the whole model is shorter."""
        lineage, downlink = placed.lineage, placed.lineage.downlink
        form, parts = Form.CHANGE, write_types(placed.arrays, lineage.layout)
        reaches_back = downlink.reaches_first(node.number)
        if node.digest and node.digest == lineage.first_digest and reaches_back:
            downlink.acknowledge(node.number, 0)
            parts |= {"lane": bytes([downlink.format.lane(node.number)]), "digest": node.digest}
            form, self._probes, node.digest = Form.INITIAL, True, b""
        if downlink.needs_whole_model(node.number):
            return None
        differences = downlink.payload_for(node.number)
        is_fresh = FRESH in differences
        del differences[FRESH if is_fresh else "base"]  # the header's serial stands for the base
        frame = write_frame(form, parts | differences, lineage.layout.coded)
        if is_fresh:
            frame = write_fresh(lineage.layout, downlink.target, frame)
        return frame if len(frame) < plain_size(downlink.target) else None

    def _acknowledge(self, node: NodeStatus, request: Request, receivers: dict[str, Any]) -> None:
        node.base, node.is_hoped, node.receivers = request.header.serial, False, receivers
        for key, model in request.models.items():
            self._lineages[key].acknowledge(node.number, model.lineage, model.version)

    def _forget(self, node: NodeStatus) -> None:
        node.base, node.is_hoped, node.receivers = 0, False, {}
        for lineages in self._lineages.values():
            lineages.forget(node.number)

    # Replies.

    @staticmethod
    def require_compatible(reason: str) -> None:
        """Raise an InputError if a node's error says that the two sides can never agree."""
        if OTHER_CODEC in reason:
            raise InputError(OTHER_CODEC)
        if CODE_TYPE in reason:
            raise InputError(
                "a node's app was given coded arrays: make CompressionMod its first mod"
            )
        if "another version of fl-lightning" in reason:  # release 0.2.0 says that too
            raise InputError(OTHER_VERSION)

    def note_failure(self, sender: Hashable, reason: str) -> None:
        """Take in an error that came in place of a reply."""
        self.require_compatible(reason)
        if (node := self._node(sender)).is_hoped:
            self._forget(node)

    def unpack(self, sender: Hashable, kind: str, content: RecordDict) -> RecordDict:
        """Return a reply as its app gave it. Raises StaleError, or WireError if it is of no use."""
        self.count("uplink", sender, content)
        node = self._node(sender)
        if (header := Header.of_reply(content)) is None:
            if (awaited := self._open.get(node.latest)) and awaited.outgoing.kind == kind:
                raise InputError(f"node {sender} does not compress: add CompressionMod to its mods")
        else:
            self.traffic.coding_seconds += header.seconds
            with self._timed():
                content = self._unpack(node, header, content)
        self.traffic.uncompressed_bytes += weight_of(content)
        return content

    def _unpack(self, node: NodeStatus, header: Header, content: RecordDict) -> RecordDict:
        request = self._open.pop(header.serial, None) if header.session == self._session else None
        if request is None:
            raise WireError("it answers a request that has been answered or given up on")
        is_latest = header.serial == node.latest
        if Flag.STALE in header.flags:
            if not is_latest:
                raise WireError("it answers a request that a later one has replaced")
            self._forget(node)
            raise StaleError(request.outgoing)
        if Flag.SECURE in header.flags and not self._is_off:
            log.warning("the nodes use secure aggregation, so nothing is compressed")
            self._is_off = True
        if Flag.CAREFUL in header.flags:
            self._rate.note_volatile()
        content, records, receivers = (
            without_header(content),
            array_records(content),
            dict(request.receivers),
        )
        sent = array_records(request.outgoing.content)
        for key, record in records.items():
            if (answered := answered_key(key, list(records), list(request.models))) is None:
                continue
            if (frame := code_of(record)) is not None:
                model, seed = request.models[answered], request.header.key(key)
                arrays, receivers[key] = model.read_reply(
                    frame, self._options, receivers.get(key), seed
                )
                content[key] = record = model.layout.restored(record, arrays)
                # Some apps return the model from an evaluation, where nobody aggregates it.
                if request.outgoing.kind.partition(".")[0] != "evaluate":
                    self._checks[answered].add(arrays, model.given, _numbers(content))
                    self._rate.note_reply(len(frame), arrays)
            if Flag.CLIPPED in header.flags:
                content[key] = clipped(record, sent[answered], *struct.unpack("<d", header.extra))
        if is_latest:
            self._acknowledge(node, request, receivers)
        return content


def _one_for_each_node(batch: Sequence[Outgoing]) -> list[list[int]]:
    """Deal the messages' indices out into as few lists as keep each node to one in each."""
    lists: defaultdict[int, list[int]] = defaultdict(list)
    counts: defaultdict[Hashable, itertools.count[int]] = defaultdict(itertools.count)
    for index, each in enumerate(batch):
        lists[next(counts[each.node])].append(index)
    return list(lists.values())


def _numbers(content: RecordDict) -> dict[str, float]:
    metrics = (item for record in content.metric_records.values() for item in record.items())
    return {name: value for name, value in metrics if isinstance(value, int | float)}
