"""`secure=True`: an app's replies to `train` as parts of a masked sum. `privacy` has the protocol.

A reply's coded arrays go through the summable code. Its other arrays and its metrics are summed as
exact numbers. The strategy is given one reply, with their weighted means and the total weight.
"""

import json
import logging
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from flwr.app import Array, ArrayRecord, Context, MetricRecord, RecordDict
from flwr.server import strategy as legacy_strategies
from flwr.serverapp import strategy as strategies

from fl_lightning.codecs.backend import Arrays
from fl_lightning.codecs.payload import Payload, WireError
from fl_lightning.errors import InputError
from fl_lightning.flower.compression.channel import Ask, Channel, Node, Outgoing, Request
from fl_lightning.flower.compression.frames import Flag, Header, read_frame, write_frame
from fl_lightning.flower.compression.node_files import open_store
from fl_lightning.flower.compression.options import Options
from fl_lightning.flower.compression.records import (
    OURS,
    array_of,
    array_records,
    is_float,
    values_of,
    weight_of,
)
from fl_lightning.link.client import Received
from fl_lightning.link.coder import Format
from fl_lightning.link.meter import coding_time
from fl_lightning.link.server import ServerLink
from fl_lightning.privacy import aggregation
from fl_lightning.privacy.aggregation import Aggregator, Mean
from fl_lightning.privacy.masks import Replies
from fl_lightning.settings.privacy import FEWEST_CLIENTS
from fl_lightning.wire.flower_private import SType

log = logging.getLogger("flwr")

_PARTS = (*aggregation.PARTS, "weight", "form")
_STORE, _SECRETS = f"{OURS} sum", "secrets"
_SUM_ROUNDING = 1e-8
_NEED_SINGLE_REPLIES = {
    *("Bulyan", "FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum", "QFedAvg"),
    *("FaultTolerantFedAvg", "FedXgbBagging", "FedXgbCyclic", "FedXgbNnAvg"),
}
_PRIVACY_WRAPPERS = ("DifferentialPrivacy", "DPFedAvg")
"""They clip single updates, or rely on a bound that the code's noise would break."""


def read_parts(header: Header) -> Payload:
    return read_frame(header.extra, (), _PARTS)


def _carrying(header: Header, payload: Payload) -> Header:
    return replace(header, flags=Flag.SUM, extra=write_frame(payload, (), _PARTS))


def _only_record(content: RecordDict, what: str) -> tuple[str, ArrayRecord]:
    if len(records := array_records(content)) != 1:
        raise InputError(f"secure=True needs one ArrayRecord in {what}, not {len(records)}")
    return next(iter(records.items()))


def _uncoded(record: ArrayRecord, coded: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    for name, array in record.items():
        if name not in coded:
            values = values_of(array) if array.stype == SType.NUMPY else None
            if values is None or values.dtype.kind not in "biuf":
                raise InputError(f"secure=True cannot add up the array {name}: it holds no numbers")
            yield name, values.astype(np.float64)


# A node.


def contribute(
    header: Header,
    context: Context,
    given: RecordDict,
    reply: RecordDict,
    model: tuple[Format, Received, Arrays] | None,
) -> Header:
    """Keep an app's reply for the sum, and return all that is sent in its place."""
    request, coded = read_parts(header), model[2] if model else {}
    (_, before), (key, after) = _only_record(given, "a request"), _only_record(reply, "a reply")
    if {n: tuple(a.shape) for n, a in before.items()} != {
        n: tuple(a.shape) for n, a in after.items()
    }:
        raise InputError("secure=True needs a reply with the arrays and shapes of its request")
    numbers, trained = [np.zeros(0)], dict(_uncoded(after, coded))
    for name, values in _uncoded(before, coded):
        has_moved = trained[name] != values  # a constant may be infinite
        change = np.subtract(trained[name], values, out=np.zeros(values.shape), where=has_moved)
        numbers.append(change.ravel())
    metrics, form, weight = dict(_metrics(reply)), [], None
    for (record, name), value in sorted(metrics.items()):
        form.append([record, name, np.shape(value)])
        numbers.append(np.ravel(value))
        weight = value if name.encode() == request["weight"] else weight
    if not (isinstance(weight, int | float) and 0 <= weight < math.inf):
        raise InputError(f"secure=True needs the count {request['weight'].decode()} in each reply")
    store, secrets = open_store(context, header.session, _STORE), dict[str, Any]()
    keys = aggregation.contribute(request, model, weight, np.concatenate(numbers), store, secrets)
    store.put(_SECRETS, secrets)
    return _carrying(
        header, keys | {"form": json.dumps([key, form], separators=(",", ":")).encode()}
    )


def _metrics(reply: RecordDict) -> Iterator[tuple[tuple[str, str], Any]]:
    """Yield the numbers and lists of numbers. Nothing else can be summed, or is sent."""
    for key, record in reply.items():
        is_summed = not isinstance(record, ArrayRecord) and key != "fitres.status"
        for name, value in record.items() if is_summed else ():
            if np.asarray(value).dtype.kind in "biuf":
                yield (key, name), value
            else:
                log.warning("secure=True: %s is no number, and so stays with this node", name)


def respond(header: Header, context: Context) -> Header:
    """Answer one of the protocol's own requests. The secrets are gone before the reply leaves."""
    store = open_store(context, header.session, _STORE)
    secrets = store.pop(_SECRETS) or {}
    reply = aggregation.respond(read_parts(header), store, secrets)
    if secrets:
        store.put(_SECRETS, secrets)
    return _carrying(header, reply)


# The server.


def open_channel(options: Options, strategy: Any) -> Channel:
    if not options.is_secure:
        return Channel(options)
    is_legacy = isinstance(strategy, legacy_strategies.Strategy)
    while True:
        for kind in type(strategy).__mro__:
            is_flowers = kind.__module__.startswith(
                (strategies.__name__, legacy_strategies.__name__)
            )
            name = kind.__name__
            if is_flowers and (name in _NEED_SINGLE_REPLIES or name.startswith(_PRIVACY_WRAPPERS)):
                raise InputError(f"secure=True: {name} needs each node's own reply, not their sum")
        if (inner := getattr(strategy, "strategy", None)) is None:
            usual = "num_examples" if is_legacy else "num-examples"
            return SecureChannel(options, getattr(strategy, "weighted_by_key", usual))
        strategy = inner


@dataclass
class _Round:
    cohort: list[Outgoing]
    places: dict[Hashable, int]
    openings: dict[int, tuple[Payload, Request]] = field(default_factory=dict)


class SecureChannel(Channel):
    def __init__(self, options: Options, weight_key: str) -> None:
        super().__init__(options)
        self._weight_key, self._is_off, self._sizes = weight_key, False, Counter[int]()
        self._round: _Round | None = None
        self._aggregators = WeakKeyDictionary[ServerLink, Aggregator]()

    def pack(self, batch: Sequence[Outgoing], *, is_repeat: bool = False) -> list[RecordDict]:
        if not is_repeat and (cohort := [each for each in batch if each.trains]):
            self._begin(cohort)
        return super().pack(batch, is_repeat=is_repeat)

    def _begin(self, cohort: list[Outgoing]) -> None:
        cohort.sort(key=lambda each: self._node(each.node).number)
        self._round = _Round(cohort, {each.node: place for place, each in enumerate(cohort)})
        records = (_only_record(each.content, "a request")[1] for each in cohort)
        models = {tuple((name, array.data) for name, array in each.items()) for each in records}
        if len(models) > 1 or len(self._round.places) < len(cohort):
            raise InputError("secure=True needs the same model to be sent once to each node")
        self._sizes[len(cohort)] += 1
        if len(cohort) >= FEWEST_CLIENTS:
            return
        problem = f"secure=True needs {FEWEST_CLIENTS} nodes a round, and has {len(cohort)}"
        # Flower's first round often begins before all nodes have connected.
        if self._sizes.total() > 1 and max(self._sizes) < FEWEST_CLIENTS:
            raise InputError(f"{problem}; raise the strategy's least number of nodes")
        log.warning("%s, so this round changes nothing", problem)

    def _header(self, outgoing: Outgoing, serial: int) -> Header:
        header = super()._header(outgoing, serial)
        if not (outgoing.trains and self._round):
            return header
        if (size := len(self._round.cohort)) < FEWEST_CLIENTS:
            return _carrying(header, {})
        invitation = aggregation.invitation(self._round.places[outgoing.node], size)
        return _carrying(header, invitation | {"weight": self._weight_key.encode()})

    def _unpack(self, node: Node, header: Header, content: RecordDict) -> RecordDict | None:
        request = self._open.get(header.serial)
        unpacked = super()._unpack(node, header, content)
        if not (request and request.outgoing.trains):
            return unpacked
        if self._round and header.serial == node.latest and "form" in (parts := read_parts(header)):
            self._round.openings[self._round.places[request.outgoing.node]] = parts, request
        return None

    def conclude(self, ask: Ask) -> tuple[Outgoing, RecordDict] | None:
        round_, self._round = self._round, None
        if not (round_ and round_.openings):
            return None
        (form, _), *others = Counter(p["form"] for p, _ in round_.openings.values()).most_common()
        if others:
            log.warning("secure=True: nodes whose metrics differ in name from most are left out")
        openings = {k: each for k, each in round_.openings.items() if each[0]["form"] == form}
        links = {k: link for k, (_, each) in openings.items() for link in each.tickets.values()}
        series = next((series for series, _ in links.values()), None)
        sent = _only_record(round_.cohort[0].content, "a request")[1]
        uncoded = dict(_uncoded(sent, series.layout.shapes if series else {}))
        key, metrics = json.loads(form)
        count = sum(x.size for x in uncoded.values()) + sum(math.prod(s) for *_, s in metrics)

        def exchange(payloads: Mapping[int, Payload]) -> Replies:
            return self._exchange(round_, payloads, ask)

        aggregator = self._aggregators.setdefault(series.link, Aggregator()) if series else None
        try:
            with coding_time() as stopwatch:
                mean = (aggregator or Aggregator(np.ones(1))).mean(
                    exchange,
                    len(round_.cohort),
                    [(place, parts) for place, (parts, _) in openings.items()],
                    series.link if series else None,
                    {place: ticket for place, (_, ticket) in links.items()},
                    count,
                )
        except WireError as error:
            log.warning("%s, so this round changes nothing", error)
            return None
        self.traffic.coding_seconds += stopwatch.seconds
        if mean is None:
            return None
        content = self._reply(mean, key, sent, uncoded, metrics)
        self.traffic.uncompressed_bytes += len(mean.places) * weight_of(content)
        return round_.cohort[mean.places[0]], content

    def _exchange(self, round_: _Round, payloads: Mapping[int, Payload], ask: Ask) -> Replies:
        header, batch = Header(Flag.SUM, self._session, next(self._serials), self._signature), []
        for place, payload in payloads.items():
            content = RecordDict({OURS: _carrying(header, payload).write_request()})
            batch.append(round_.cohort[place]._replace(content=content))
            self.count("downlink", batch[-1].node, content)
        for node, content in ask(batch):
            self.count("uplink", node, content)
            if (answer := Header.of_reply(content)) and answer.serial == header.serial:
                self.traffic.coding_seconds += answer.seconds
                yield round_.places[node], read_parts(answer)

    def _reply(
        self, mean: Mean, key: str, sent: ArrayRecord, uncoded: Arrays, metrics: Sequence[Any]
    ) -> RecordDict:
        numbers, arrays, records = mean.numbers, dict(mean.arrays), dict[str, Any]()
        for name, values in uncoded.items():
            change, numbers = np.split(numbers, [values.size])
            arrays[name] = values + change.reshape(values.shape)
        for record, name, shape in metrics:
            values, numbers = np.split(numbers, [math.prod(shape)])
            total = int(mean.weight) if mean.weight.is_integer() else mean.weight
            value = total if name == self._weight_key else values.reshape(shape).tolist()
            records.setdefault(record, MetricRecord())[name] = value
        restored = {name: _restored(arrays[name], array) for name, array in sent.items()}
        return RecordDict({key: ArrayRecord(restored), **records})


def _restored(mean: np.ndarray, sent: Array) -> Array:
    """A mean that the array's type cannot hold is float64, as Flower's own mean of integers is."""
    if is_float(sent):
        return array_of(mean, sent.dtype)
    with np.errstate(invalid="ignore"):
        whole = np.asarray(np.rint(mean), sent.dtype)
    is_whole = np.allclose(whole, mean, rtol=0, atol=_SUM_ROUNDING)
    return Array(whole if is_whole else np.asarray(mean, np.float64))
