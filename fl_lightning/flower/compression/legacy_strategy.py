"""`CompressedStrategy` for a strategy of Flower's legacy API."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from flwr.app import MetricRecord, RecordDict
from flwr.common import FitRes, GetPropertiesIns, Parameters
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg, Strategy

from fl_lightning.codecs.payload import WireError
from fl_lightning.flower.compression.channel import Channel
from fl_lightning.flower.compression.exchanges import Outgoing, StaleError
from fl_lightning.flower.compression.legacy_records import tensors_of, to_content, values_of
from fl_lightning.flower.compression.options import Options
from fl_lightning.flower.compression.wrapper import PROBE_SECONDS, RESEND_SECONDS, Wrapper

Pairs = list[tuple[ClientProxy, Any]]
"""Instructions or results, each with its client."""


class CompressedLegacyStrategy(Wrapper, Strategy):
    """The legacy loop has no end that a strategy could see, so the traffic is logged each round."""

    def __init__(self, strategy: Strategy, options: Options) -> None:
        self.strategy = strategy
        takes_mean = type(strategy).aggregate_fit is FedAvg.aggregate_fit
        self._channel = Channel(options, takes_mean=takes_mean)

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
        unpacked = self._unpacked("fit", results, failures, server_round)
        self.log_traffic()
        return self.strategy.aggregate_fit(server_round, *unpacked)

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

        def ask(probe: Outgoing) -> RecordDict | None:
            with suppress(Exception):  # a client that cannot answer is sent the model
                ins = GetPropertiesIns(values_of(probe.content))
                answer = probe.carrier[0].get_properties(ins, PROBE_SECONDS, round_)
                return to_content(None, answer.properties)
            return None

        with ThreadPoolExecutor() as threads:
            probes = self._channel.probes(batch)
            for probe, content in zip(probes, threads.map(ask, probes), strict=True):
                if content is not None:
                    self._channel.read_probe(probe.node, content)
        return self._instructions(batch, self._channel.pack(batch))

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
                unpacked.append((client, self._result(kind, client, result)))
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
        content = self._channel.unpack(client.cid, kind, content)
        result = replace(result, metrics=values_of(content))
        if is_fit:
            result.parameters = replace(result.parameters, tensors=tensors_of(content))
        return result
