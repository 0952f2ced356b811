"""What secure aggregation costs: python -m benchmarks.secure_aggregation {app,scale}.

app     one Flower app of 30 rounds, under SecAgg+ and under secure=True, in turns
scale   one round's CPU time and memory, as the clients and the model grow
"""

import logging
import resource
import sys
import time
import tracemalloc
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from flwr.app import Context, Message, RecordDict
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.common import ndarrays_to_parameters
from flwr.common.serde import recorddict_to_proto
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from scipy.special import log_softmax
from sklearn.datasets import load_digits

from fl_lightning import CompressedStrategy, CompressionMod
from fl_lightning.codecs.payload import Payload
from fl_lightning.codecs.spec import ModelSpec
from fl_lightning.flower.compression.options import Options
from fl_lightning.link.client import ClientLink
from fl_lightning.link.coder import Format
from fl_lightning.link.server import ServerLink
from fl_lightning.link.store import Scratch, Store
from fl_lightning.privacy import aggregation
from tests.flower.compression.apps import InProcess

NODES, ROUNDS, WIDTHS, TRAIN = 10, 30, (64, 512, 256, 10), 1400
_PIXELS, _LABELS = load_digits(return_X_y=True)
_ORDER = np.random.default_rng(0).permutation(len(_LABELS))
X, Y = (_PIXELS[_ORDER] / 16).astype("f4"), _LABELS[_ORDER]


def layers_of(arrays: list[np.ndarray], x: np.ndarray) -> list[np.ndarray]:
    outputs = [x]
    for weight, bias in zip(arrays[::2], arrays[1::2], strict=True):
        outputs.append((np.maximum(outputs[-1], 0)) @ weight + bias)
    return outputs


class Client(NumPyClient):
    def __init__(self, context: Context) -> None:
        self._rows = np.arange(TRAIN).reshape(NODES, -1)[context.node_id % NODES]

    def fit(self, arrays: list[np.ndarray], config: Any) -> tuple[list[np.ndarray], int, dict]:
        for rows in self._rows.reshape(-1, 20):
            *inputs, logits = layers_of(arrays, X[rows])
            error = (np.exp(log_softmax(logits, 1)) - np.eye(10, dtype="f4")[Y[rows]]) / len(rows)
            for layer, x in reversed(list(enumerate(inputs))):
                weight, bias = arrays[2 * layer : 2 * layer + 2]
                arrays[2 * layer] = weight - 0.1 * np.maximum(x, 0).T @ error
                arrays[2 * layer + 1] = bias - 0.1 * error.sum(0)
                error = error @ weight.T * (x > 0)
        return arrays, len(self._rows), {}


class Counting(InProcess):
    """Counts each message's content as Flower serializes it."""

    def __init__(self, app: ClientApp) -> None:
        super().__init__(app, NODES, keeps_messages=False)
        self.bytes = 0

    def send_and_receive(self, messages: Iterable[Message], **_: Any) -> list[Message]:
        messages = list(messages)
        replies = super().send_and_receive(messages)
        self.bytes += sum(recorddict_to_proto(m.content).ByteSize() for m in messages + replies)
        return replies


def run_app(kind: str) -> tuple[int, float, float]:
    """Return the bytes, the CPU seconds of a round, and the accuracy."""
    rng, first, models = np.random.default_rng(0), [], []
    for inputs, outputs in pairwise(WIDTHS):
        weight = rng.normal(0, inputs**-0.5, (inputs, outputs)).astype("f4")
        first += [weight, np.zeros(outputs, "f4")]
    strategy: Any = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=NODES,
        min_available_clients=NODES,
        initial_parameters=ndarrays_to_parameters(first),
        evaluate_fn=lambda round_, arrays, config: models.append(arrays),
    )
    mods, workflow = [], None
    if kind == "SecAgg+":
        mods, workflow = [secaggplus_mod], SecAggPlusWorkflow(1.0, NODES // 2 + 1)
    elif kind == "secure=True":
        mods, strategy = [CompressionMod(secure=True)], CompressedStrategy(strategy, secure=True)
    grid = Counting(ClientApp(lambda context: Client(context).to_client(), mods))
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(ROUNDS), strategy)
    began = time.process_time()
    DefaultWorkflow(workflow)(grid, context)
    seconds = (time.process_time() - began) / ROUNDS
    hits = [layers_of(each, X[TRAIN:])[-1].argmax(1) == Y[TRAIN:] for each in models[-5:]]
    return grid.bytes, seconds, float(np.mean(hits))


def app() -> None:
    figures = {kind: run_app(kind) for kind in ("plain", "SecAgg+", "secure=True")}
    for kind, (size, seconds, accuracy) in figures.items():
        print(f"{kind:12} {size / 1e6:6.1f} MB  {seconds:.2f} CPU s a round  {accuracy:.1%}")
    (size, seconds, _), (our_size, our_seconds, _) = figures["SecAgg+"], figures["secure=True"]
    print(f"{size / our_size:.1f}× fewer bytes, in {our_seconds / seconds:.2f} of the time")


def one_round(clients: int, values: int, lost: float = 0.3) -> str:
    """A share of the clients is `lost` with its masks on, which is the server's worst case."""
    model = {"w": np.random.default_rng(0).standard_normal((values // 1000, 1000), np.float32)}
    options, scratch, trained = Options.parse("thrift", {}, ()), Scratch(), {"w": 0.99 * model["w"]}
    format_ = Format.of(ModelSpec.of(model), options.uplink_coding, options.downlink_coding, 0)
    link, stores = ServerLink(format_, scratch), [Store(scratch) for _ in range(clients)]
    link.assume(link.publish(model.items()))
    requests, seconds = link.request({k: k + 1 for k in range(clients)}), Counter[int]()

    def opening(k: int) -> Payload:
        request = requests[k][0] | aggregation.invitation(k, clients)
        received = ClientLink(format_).receive(request, k + 1, stores[k], model, lambda: model)
        update = format_, received, trained
        return aggregation.contribute(request, update, 1, [], stores[k], stores[k].secrets)

    def exchange(payloads: Mapping[int, Payload]) -> Iterator[tuple[int, Payload]]:
        for k, payload in payloads.items():
            if "plan" not in payload or k >= lost * clients:
                began, peaks["server"] = time.process_time(), peak("server")
                reply = aggregation.respond(payload, stores[k], stores[k].secrets)
                seconds[k] += time.process_time() - began
                peaks["client"] = peak("client")
                yield k, reply

    def peak(side: str) -> int:
        most = max(peaks[side], tracemalloc.get_traced_memory()[1])
        tracemalloc.reset_peak()
        return most

    openings, peaks = [(k, opening(k)) for k in range(clients)], Counter[str]()
    tickets, began = {k: ticket for k, (_, ticket) in requests.items()}, time.process_time()
    tracemalloc.start()
    mean = aggregation.Aggregator().mean(exchange, clients, openings, link, tickets, 0)
    server, peaks["server"] = time.process_time() - began - seconds.total(), peak("server")
    tracemalloc.stop()
    return (
        f"{clients:7} {values:10,} {seconds[clients - 1]:8.2f} {server:8.2f} "
        f"{peaks['client'] / 1e6:9.0f} {peaks['server'] / 1e6:9.0f} "
        f"{8 * mean.code_bytes / values:5.2f}"
    )


def scale() -> None:
    one_round(3, 300_000)  # loads the compiled kernels
    print("clients     values client s server s client MB server MB  bits")
    for clients, values in ((25, 10**6), (100, 10**6), (25, 10**7), (100, 10**7)):
        print(one_round(clients, values), flush=True)
    print(f"the process peaked at {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000} MB")


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)
    {"app": app, "scale": scale}[sys.argv[1]]()
