"""Which series of models each node follows.

A lineage is a series of models under one record key, with one `Downlink`. Where a strategy sends
all nodes the same model, they share one, and the server's memory does not depend on their number.
Where it sends different models, the lineage forks.
"""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from flwr.app import ArrayRecord

from fl_lightning.codecs.backend import Arrays, difference
from fl_lightning.codecs.spec import ModelSpec, Role
from fl_lightning.flower.compression.options import Options
from fl_lightning.flower.compression.records import Layout, are_equal, is_version_of
from fl_lightning.wire.catch_up import open_downlink
from fl_lightning.wire.downlink import Downlink

_MOST_LINEAGES = 64
"""Or twice the nodes of one exchange, if that is more. The least recently used go first."""


@dataclass(eq=False)
class Lineage:
    number: int
    layout: Layout
    downlink: Downlink
    first_digest: bytes
    is_shared: bool
    epoch: int
    """How many new models its key had seen when this last got one."""
    followers: set[int] = field(default_factory=set)


class Placed(NamedTuple):
    """One model of an exchange, as the newest of a lineage."""

    lineage: Lineage
    arrays: Arrays
    """Its coded arrays, in their own types."""
    is_new: bool


class Lineages:
    """Those of one record key."""

    def __init__(self, options: Options) -> None:
        self._options, self._numbers = options, itertools.count()
        self._all: OrderedDict[int, Lineage] = OrderedDict()
        self._followed: dict[int, int] = {}
        self._epoch, self._room = 0, _MOST_LINEAGES

    def place(self, records: Mapping[int, ArrayRecord], *, hashes: bool) -> dict[int, Placed]:
        """Find a lineage for each node's record, unless it has nothing to code. Then `publish`."""
        models: defaultdict[tuple[object, ...], list[int]] = defaultdict(list)
        for node, record in records.items():
            models[tuple((name, array.data) for name, array in record.items())].append(node)
        placed: dict[int, Placed] = {}
        taken: set[Lineage] = set()
        for nodes in sorted(models.values(), key=len, reverse=True):
            placed |= self._place(records[nodes[0]], nodes, taken, hashes)
        self._room = max(self._room, 2 * len(records))
        while len(self._all) > self._room:
            self._all.popitem(last=False)
        return placed

    def _place(
        self, record: ArrayRecord, nodes: Sequence[int], taken: set[Lineage], hashes: bool
    ) -> dict[int, Placed]:
        """Nodes go on with the lineage that they follow, and newcomers join them."""
        by_lineage: defaultdict[Lineage | None, list[int]] = defaultdict(list)
        for node in nodes:
            by_lineage[self._all.get(self._followed.get(node, -1))].append(node)
        placed: dict[int, Placed] = {}
        newcomers = by_lineage.pop(None, [])
        for lineage, followers in by_lineage.items():
            assert lineage
            if found := self._continued(lineage, record, followers, len(nodes) == 1, taken):
                placed |= dict.fromkeys(followers, found)
            else:
                newcomers += followers
        if newcomers:
            found = next(iter(placed.values()), None) or self._joined(record, nodes, taken)
            if found := found or self._started(record, len(nodes), taken, hashes):
                placed |= dict.fromkeys(newcomers, found)
        return placed

    def _continued(
        self,
        lineage: Lineage,
        record: ArrayRecord,
        nodes: Sequence[int],
        is_alone: bool,
        taken: set[Lineage],
    ) -> Placed | None:
        target = lineage.downlink.target
        if (arrays := lineage.layout.read(record, target)) is None:
            return None
        is_new = not are_equal(lineage.layout.cast(arrays), target)
        if is_new and not is_version_of(arrays, target):
            return None
        # A model that one node alone gets may be its own, and must not reach the others.
        if lineage in taken or (is_new and is_alone and lineage.followers - set(nodes)):
            downlink = lineage.downlink.fork(nodes)
            lineage = replace(lineage, number=next(self._numbers), downlink=downlink)
            lineage.followers, lineage.is_shared = set(), not is_alone
        return self._taking(Placed(lineage, arrays, is_new), taken)

    def _joined(
        self, record: ArrayRecord, nodes: Sequence[int], taken: set[Lineage]
    ) -> Placed | None:
        """Return the latest lineage that many nodes have shared, if the record suits it."""
        free = (each for each in reversed(self._all.values()) if each not in taken)
        lineage = next((each for each in free if each.is_shared), None)
        if (
            lineage is None
            or (arrays := lineage.layout.read(record, lineage.downlink.target)) is None
        ):
            return None
        is_new = not are_equal(lineage.layout.cast(arrays), lineage.downlink.target)
        if is_new and (len(nodes) == 1 or not is_version_of(arrays, lineage.downlink.target)):
            return None
        return self._taking(Placed(lineage, arrays, is_new), taken)

    def _started(
        self, record: ArrayRecord, nodes: int, taken: set[Lineage], hashes: bool
    ) -> Placed | None:
        layout = Layout.of(record, self._options.exact)
        if not (arrays := layout.read(record)):
            return None
        format_ = self._options.downlink_format(ModelSpec.of(arrays), nodes)
        coding = self._options.downlink_coding
        downlink = open_downlink(format_, coding, arrays, is_pretrained=True, repairs=True)
        digest = layout.digest(arrays) if hashes else b""
        lineage = Lineage(next(self._numbers), layout, downlink, digest, nodes > 1, self._epoch)
        return self._taking(Placed(lineage, arrays, is_new=False), taken)

    def _taking(self, placed: Placed, taken: set[Lineage]) -> Placed:
        taken.add(placed.lineage)
        self._all[placed.lineage.number] = placed.lineage
        self._all.move_to_end(placed.lineage.number)
        return placed

    def publish(self, placed: Mapping[int, Placed], scale: float) -> None:
        """Code the new models. One that spans several rounds gets the bits of them all."""
        news = {each.lineage: each.arrays for each in placed.values() if each.is_new}
        self._epoch += bool(news)
        for lineage, arrays in news.items():
            downlink, weights = lineage.downlink, lineage.layout.cast(arrays)
            parameters = downlink.format.spec.names(Role.PARAMETER)
            change = {n: difference(weights[n], downlink.target[n]) for n in parameters}
            rate, lineage.epoch = max(scale, self._epoch - lineage.epoch), self._epoch
            downlink.publish(weights, change, downlink.version + 1, rate)

    def acknowledge(self, node: int, number: int, version: int) -> None:
        if self._followed.get(node) != number:
            self.forget(node)
        if lineage := self._all.get(number):
            self._followed[node] = number
            lineage.followers.add(node)
            lineage.downlink.acknowledge(node, version)

    def forget(self, node: int) -> None:
        if lineage := self._all.get(self._followed.pop(node, -1)):
            lineage.followers.discard(node)
            lineage.downlink.forget(node)
            if not (lineage.followers or lineage.is_shared):
                del self._all[lineage.number]
