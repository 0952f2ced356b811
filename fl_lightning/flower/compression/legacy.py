"""Flower's legacy API: its messages as records, and `CompressedStrategy` for its strategies.

A legacy message has a list of serialized arrays, and a dict of config or metrics. Our code rides as
the last of that list, and our header in that dict.
"""

import io
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.common import (
    Code,
    EvaluateRes,
    FitRes,
    GetPropertiesIns,
    GetPropertiesRes,
    Parameters,
    Status,
)
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from fl_lightning.codecs.payload import WireError
from fl_lightning.flower.compression.channel import (
    PROBE_SECONDS,
    RESEND_SECONDS,
    Channel,
    Outgoing,
    StaleError,
    Wrapper,
)
from fl_lightning.flower.compression.records import OURS, code_array
from fl_lightning.wire.flower_private import SType, recorddict_compat

ARRAYS, CONFIG, _COUNT = "arrays", "config", "fitres.num_examples"
Answer = Callable[[Message, Context], Message]
_OK = Status(Code.OK, "")
_EMPTY_REPLIES: dict[str, Callable[[], RecordDict]] = {
    "fit": lambda: recorddict_compat.fitres_to_recorddict(
        FitRes(_OK, Parameters([], SType.NUMPY), 0, {}), keep_input=True
    ),
    "evaluate": lambda: recorddict_compat.evaluateres_to_recorddict(EvaluateRes(_OK, 0.0, 0, {})),
    "getproperties": lambda: recorddict_compat.getpropertiesres_to_recorddict(
        GetPropertiesRes(_OK, {})
    ),
}


def to_content(parameters: Parameters | None, values: Mapping[str, Any]) -> RecordDict:
    ours = {key.removeprefix(OURS): value for key, value in values.items() if key.startswith(OURS)}
    theirs = {key: value for key, value in values.items() if not key.startswith(OURS)}
    content = RecordDict({CONFIG: ConfigRecord(theirs)})
    if parameters is not None:
        content[ARRAYS] = _to_record(parameters, may_be_coded=bool(ours))
    if ours:
        content[OURS] = ConfigRecord(ours)
    return content


def _to_record(parameters: Parameters, *, may_be_coded: bool) -> ArrayRecord:
    arrays = {}
    for number, data in enumerate(parameters.tensors):
        if parameters.tensor_type == SType.NUMPY and data.startswith(np.lib.format.MAGIC_PREFIX):
            stream = io.BytesIO(data)
            is_short = np.lib.format.read_magic(stream) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0
                if is_short
                else np.lib.format.read_array_header_2_0
            )
            shape, _, dtype = read(stream)
            arrays[str(number)] = Array(str(dtype), shape, SType.NUMPY, data)
        elif parameters.tensor_type == SType.NUMPY and may_be_coded:
            arrays[OURS] = code_array(data)
        else:
            arrays[str(number)] = Array("", (), "bytes", data)
    return ArrayRecord(arrays)


def tensors_of(content: RecordDict) -> list[bytes]:
    return [array.data for array in content.array_records.get(ARRAYS, {}).values()]


def values_of(content: RecordDict) -> dict[str, Any]:
    header = {OURS + key: value for key, value in content.get(OURS, {}).items()}
    return {**content.get(CONFIG, {}), **header}


def kind_of(content: RecordDict) -> str | None:
    """Return "fit", "evaluate" or "getproperties" for such a legacy request."""
    return next((kind for kind in _EMPTY_REPLIES if f"{kind}ins.config" in content), None)


def respond(
    kind: str,
    message: Message,
    context: Context,
    answer: Answer,
    mod: Callable[[Message, Context, Answer], Message],
) -> Message:
    """Run a mod that knows only the Message API's records around a legacy app."""
    request_keys = f"{kind}ins.parameters", f"{kind}ins.config"
    reply_keys = (
        f"{kind}res.parameters",
        f"{kind}res.{'properties' if kind == 'getproperties' else 'metrics'}",
    )
    if OURS not in message.content[request_keys[1]] and kind != "fit":
        return answer(message, context)
    request, replies = message.content, []

    def legacy_answer(message: Message, context: Context) -> Message:
        message.content = _written(message.content, request, request_keys)
        reply = answer(message, context)
        if reply.has_content() and reply_keys[1] in reply.content:
            replies.append(reply.content)
            reply.content = _read(reply.content, reply_keys)
        return reply

    message.content = _read(request, request_keys)
    reply = mod(message, context, legacy_answer)
    if reply.has_content() and (replies or OURS in reply.content):
        # A reply that is only our header has nothing of the app's, not even its count.
        is_apps = replies and reply.content.keys() != {OURS}
        reply.content = _written(
            reply.content, replies[0] if is_apps else _EMPTY_REPLIES[kind](), reply_keys
        )
    return reply


def _parameters(legacy: RecordDict, key: str) -> Parameters | None:
    record = legacy.array_records.get(key)
    return None if record is None else recorddict_compat.arrayrecord_to_parameters(record, True)


def _read(legacy: RecordDict, keys: Sequence[str]) -> RecordDict:
    """Any other records, such as secure aggregation's, stay in view."""
    others = {key: record for key, record in legacy.items() if key not in keys}
    return RecordDict({**others, **to_content(_parameters(legacy, keys[0]), legacy[keys[1]])})


def _written(content: RecordDict, legacy: RecordDict, keys: Sequence[str]) -> RecordDict:
    """Return the legacy records with the arrays and the values of `content`."""
    written = RecordDict({**legacy, keys[1]: ConfigRecord(values_of(content))})
    if (parameters := _parameters(legacy, keys[0])) and parameters.tensors:
        parameters = replace(parameters, tensors=tensors_of(content))
        written[keys[0]] = recorddict_compat.parameters_to_arrayrecord(parameters, True)
    return written


Pairs = list[tuple[ClientProxy, Any]]
"""Instructions or results, each with its client."""


class CompressedLegacyStrategy(Wrapper, Strategy):
    """The legacy loop has no end that a strategy could see, so the traffic is logged each round."""

    def __init__(self, strategy: Strategy, channel: Channel) -> None:
        self.strategy, self._channel = strategy, channel

    def __repr__(self) -> str:
        return f"CompressedStrategy({self.strategy!r})"

    def initialize_parameters(self, client_manager: ClientManager) -> Any:
        return self.strategy.initialize_parameters(client_manager)

    def evaluate(self, server_round: int, parameters: Parameters) -> Any:
        return self.strategy.evaluate(server_round, parameters)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> Pairs:
        pairs = self.strategy.configure_fit(server_round, parameters, client_manager)
        return self._packed("fit", pairs, server_round)

    def aggregate_fit(self, server_round: int, results: Pairs, failures: list[Any]) -> Any:
        results, failures = self._unpacked("fit", results, failures, server_round)
        if summed := self._channel.conclude(lambda b: self._ask(b, RESEND_SECONDS, server_round)):
            outgoing, content = summed
            parameters = Parameters(tensors_of(content), SType.NUMPY)
            count = round(content.metric_records[_COUNT]["num_examples"])  # type: ignore[arg-type]
            results = [(outgoing.carrier[0], FitRes(_OK, parameters, count, values_of(content)))]
        self.log_traffic()
        return self.strategy.aggregate_fit(server_round, results, failures)

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> Pairs:
        pairs = self.strategy.configure_evaluate(server_round, parameters, client_manager)
        return self._packed("evaluate", pairs, server_round)

    def aggregate_evaluate(self, server_round: int, results: Pairs, failures: list[Any]) -> Any:
        unpacked = self._unpacked("evaluate", results, failures, server_round)
        return self.strategy.aggregate_evaluate(server_round, *unpacked)

    def _packed(self, kind: str, pairs: Pairs, round_: int) -> Pairs:
        batch = [
            Outgoing(client.cid, kind, to_content(ins.parameters, ins.config), (client, ins))
            for client, ins in pairs
        ]
        for node, content in self._ask(self._channel.probes(batch), PROBE_SECONDS, round_):
            self._channel.read_probe(node, content)
        return self._instructions(batch, self._channel.pack(batch))

    @staticmethod
    def _ask(
        batch: Sequence[Outgoing], timeout: float, round_: int
    ) -> Iterator[tuple[Hashable, RecordDict]]:
        def ask(question: Outgoing) -> RecordDict | None:
            with suppress(Exception):  # the channel goes on without a client that cannot answer
                ins = GetPropertiesIns(values_of(question.content))
                answer = question.carrier[0].get_properties(ins, timeout, round_)
                return to_content(None, answer.properties)
            return None

        with ThreadPoolExecutor() as threads:
            for question, content in zip(batch, threads.map(ask, batch), strict=True):
                if content is not None:
                    yield question.node, content

    @staticmethod
    def _instructions(batch: Sequence[Outgoing], contents: Sequence[RecordDict]) -> Pairs:
        pairs = []
        for outgoing, content in zip(batch, contents, strict=True):
            client, ins = outgoing.carrier
            if content is not outgoing.content:
                parameters = replace(ins.parameters, tensors=tensors_of(content))
                ins = replace(ins, parameters=parameters, config=values_of(content))
            pairs.append((client, ins))
        return pairs

    def _unpacked(
        self,
        kind: str,
        results: Pairs,
        failures: list[Any],
        round_: int,
        *,
        may_repeat: bool = True,
    ) -> tuple[Pairs, list[Any]]:
        for failure in failures:
            self._channel.require_compatible(str(failure))
        unpacked, failures, stale = [], list(failures), []
        for client, result in results:
            try:
                if (own := self._result(kind, client, result)) is not None:
                    unpacked.append((client, own))
            except StaleError as error:
                if may_repeat:
                    stale.append(error.outgoing)
                else:
                    failures.append(error)
            except WireError as error:
                failures.append(error)
        if not stale:
            return unpacked, failures
        pairs, again = self._instructions(stale, self._channel.pack(stale, is_repeat=True)), []
        with ThreadPoolExecutor() as threads:
            calls = [
                threads.submit(getattr(c, kind), ins, RESEND_SECONDS, round_) for c, ins in pairs
            ]
            for (client, _), call in zip(pairs, calls, strict=True):
                if failure := call.exception():
                    failures.append(failure)
                else:
                    again.append((client, call.result()))
        more, failures = self._unpacked(kind, again, failures, round_, may_repeat=False)
        return unpacked + more, failures

    def _result(self, kind: str, client: ClientProxy, result: Any) -> Any:
        is_fit = isinstance(result, FitRes)
        content = to_content(result.parameters if is_fit else None, result.metrics)
        content["count"] = MetricRecord({"num_examples": result.num_examples})
        if (unpacked := self._channel.unpack(client.cid, kind, content)) is None:
            return None
        result = replace(result, metrics=values_of(unpacked))
        if is_fit:
            result.parameters = replace(result.parameters, tensors=tensors_of(unpacked))
        return result
