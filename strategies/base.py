"""What every strategy shares: Flower's interface on the outside, payloads on the inside."""

import logging
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import nn

from fl_lightning.codecs.payload import Payload, plain_size
from fl_lightning.link.meter import Traffic
from fl_lightning.models.personal import shared_and_local
from fl_lightning.models.tensors import Tensors, copy_of, layer_weights, share_equal
from fl_lightning.seeding import turn_order
from fl_lightning.settings.config import Config
from fl_lightning.settings.method_settings import MethodSettings
from fl_lightning.tasks.spec import TaskSpec
from fl_lightning.wire.messages import Roster, requests

S = TypeVar("S", bound=MethodSettings)
Metrics = dict[str, float]
Replies = Iterable[tuple[int, Payload]]


class FederatedStrategy(Strategy, Generic[S]):
    """A Flower strategy that owns the global model, as `weights`, less any local tensors.

    A method defines `downlink` and `aggregate`. One whose round has many exchanges also overrides
    `run_round`. Strategies never count bytes: the meter does.

    Example:
        class Server(fl_lightning.Strategy):
            def downlink(self, round_, clients):
                return dict.fromkeys(clients, write_plain(self.weights))

            def aggregate(self, round_, replies):
                like = self.weights
                mean, metrics = average_replies(replies, lambda _, p: read_plain(p, like), like)
                self.weights |= mean
                return metrics
    """

    columns: Sequence[str] = ()
    """The method's own columns of metrics.csv."""
    device = torch.device("cpu")
    """Where the server computes."""
    busy: Collection[int] = ()
    """Under `train.buffer`, the clients whose replies to earlier rounds are still to be taken."""
    left_out: Collection[int] = ()
    """The clients that did not count in the last round, though they may have replied."""

    def __init__(self, config: Config, task: TaskSpec, model: nn.Module, roster: Roster) -> None:
        self.config, self.task, self.roster = config, task, roster
        self.settings = cast(S, config.method)
        self.weights = copy_of(shared_and_local(model, config.model)[0])
        self.extra_parts: Mapping[int, Payload] = {}
        """What the round loop has for some clients, to go with whatever the method sends them."""
        self._layer_weights = [name for name in layer_weights(model) if name in self.weights]
        self._model_bytes = plain_size(self.weights)

    @abstractmethod
    def downlink(self, round_: int, clients: Sequence[int]) -> Mapping[int, Payload]:
        """Return what each of the round's clients is sent."""

    @abstractmethod
    def aggregate(self, round_: int, replies: Replies) -> Metrics:
        """Fold the replies, which come one at a time in client order, into `weights`."""

    def run_round(self, round_: int, grid: Grid) -> Metrics:
        """Run one round and return `train_loss` and the method's own columns."""
        payloads = self.downlink(round_, self.participants(round_))
        return self.aggregate(round_, self.exchange(round_, grid, payloads))

    def participants(self, round_: int) -> list[int]:
        order = turn_order(self.config.seed, round_, self.config.data.clients)
        free = [client for client in order if client not in self.busy]
        return sorted(free[: self.config.clients_per_round - len(self.busy)])

    def exchange(self, round_: int, grid: Grid, payloads: Mapping[int, Payload]) -> Replies:
        return self._opened(grid.send_and_receive(self._requests(round_, payloads)))

    def preview(self, round_: int) -> Mapping[int, Payload]:
        """Return the next round's requests ahead of time, if they can be known.

        Real sites test the model that they carry. Without them, they are sent it in float32.
        """
        return {}

    def spill_to(self, folder: Path | None) -> None:
        """Take note of a folder for files that need not outlast the process."""

    def models(self) -> dict[str, Tensors]:
        """Return the models to test and save, by the suffix of their columns and files."""
        return {"": self.weights}

    def sparsity(self, weights: Tensors, round_: int) -> float:
        """Return the share of weights that are exactly zero in a model that ended `round_`."""
        return share_equal([weights[name] for name in self._layer_weights], 0)

    def summarise(self, traffic: Traffic) -> dict[str, Any]:
        """Return the method's entries of summary.json."""
        model = self._model_bytes
        # A FedAvg reply also holds a count and a loss, and a language model's its tokens.
        reply = model + (12 if self.task.name == "language-model" else 8)
        float32 = traffic.turns("downlink") * model + traffic.turns("uplink") * reply
        if self.config.model.name == "huggingface" and not self.config.model.weights:
            # Its first model is a version and a checksum.
            float32 -= self.config.clients_per_round * (model - 8)
        return {"saving": float32 / traffic.total()}

    def state_dict(self) -> dict[str, Any]:
        """Return all that lasts from one round to the next: tensors, bytes and plain values."""
        return {"weights": self.weights}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.weights = dict(state["weights"])

    def _requests(self, round_: int, payloads: Mapping[int, Payload]) -> list[Message]:
        extended = {k: payloads[k] | self.extra_parts[k] for k in self.extra_parts if k in payloads}
        payloads = {**payloads, **extended}
        return requests({self.roster.node_ids[k]: payloads[k] for k in sorted(payloads)}, round_)

    def _opened(self, replies: Iterable[Message]) -> Replies:
        # Our engines stream replies in client order; Flower's return a list in any order.
        if isinstance(replies, Sequence):
            replies = sorted(replies, key=self.roster.sender)
        return map(self.roster.opened, replies)

    # Flower's own interface, for its `Strategy.start`.

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if arrays:
            self.weights = dict(arrays.to_torch_state_dict())
        payloads = self.downlink(server_round, self.participants(server_round))
        return self._requests(server_round, payloads)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        metrics = self.aggregate(server_round, self._opened(replies))
        return ArrayRecord(dict(self.weights)), MetricRecord({**metrics})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send nothing: the test set is the server's, so testing costs no bytes."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        logging.getLogger("flwr").info("\t└──> %s", self.config.method)


class DifferenceStrategy(FederatedStrategy[S]):
    """A difference names its ``base``. A client that does not hold it replies ``stale``."""

    @abstractmethod
    def forget(self, client: int) -> None:
        """Assume from now on that the client holds nothing."""

    def exchange(self, round_: int, grid: Grid, payloads: Mapping[int, Payload]) -> Replies:
        """Send a stale client everything, within the round."""
        for client, reply in super().exchange(round_, grid, payloads):
            if "stale" in reply:
                self.forget(client)
                yield from super().exchange(round_, grid, self.downlink(round_, [client]))
            else:
                yield client, reply

    def without_stale(self, replies: Replies) -> Replies:
        """Under Flower's own loop there is no second exchange: a stale client misses the round."""
        for client, reply in replies:
            if "stale" in reply:
                self.forget(client)
            else:
                yield client, reply
