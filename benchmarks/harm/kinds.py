"""The two kinds of job: a Flower app that takes the mod, and a run that takes Thrift."""

import random
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flower
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import TensorDataset

import fl_lightning
from tests.flower.compression.apps import InProcess


class Examples(NamedTuple):
    x: Tensor
    y: Tensor
    test_x: Tensor
    test_y: Tensor


class Outcome(NamedTuple):
    score: float
    """Accuracy in percent, or the root mean squared error."""
    is_error: bool
    saving: float
    values: int

    def is_near(self, plain: "Outcome") -> bool:
        return self.score <= 1.1 * plain.score if self.is_error else self.score >= plain.score - 2


def size_of(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


@dataclass(frozen=True)
class Run:
    about: str
    data: Callable[[], Examples]
    model: Callable[[], nn.Module]
    settings: Mapping[str, Any]

    def __call__(self, seed: int, codec: Mapping[str, Any] | None) -> Outcome:
        """`codec` has Thrift's settings, and is None for the plain job."""
        torch.manual_seed(seed)
        (x, y, test_x, test_y), rounds = self.data(), self.settings["train.rounds"]
        settings = {"seed": seed, "engine.name": "local", "engine.threads": 1}
        settings |= {"method.name": "fedavg", "train.evaluate_every": rounds, **self.settings}
        if codec is not None and settings["method.name"] == "fedavg":
            settings |= {"method.name": "thrift"} | {f"method.{k}": v for k, v in codec.items()}
        elif codec is not None:
            own = {"codec": "thrift", **codec}
            settings |= {f"{way}.{k}": own[k] for way in ("uplink", "downlink") for k in own}
        data = TensorDataset(x, y), TensorDataset(test_x, test_y)
        with tempfile.TemporaryDirectory() as folder:
            result = fl_lightning.run(
                "digits", settings, model=self.model, data=data, out=f"{folder}/run"
            )
        is_error = y.is_floating_point()
        score = result.score * (1 if is_error else 100)
        return Outcome(score, is_error, result.summary["saving"], size_of(self.model()))


@dataclass(frozen=True)
class App:
    about: str
    data: Callable[[], Examples]
    model: Callable[[], nn.Module]
    nodes: int = 8
    rounds: int = 30
    steps: int = 5
    batch: int = 32
    optimizer: Callable[..., torch.optim.Optimizer] = lambda weights: torch.optim.SGD(weights, 0.1)
    strategy: Callable[[], flower.Strategy] = lambda: flower.FedAvg(fraction_evaluate=0)
    mods: Sequence[Any] = ()
    is_sorted: bool = False
    """Whether the examples are dealt out in the order of their targets."""
    personal: str | None = None
    """A node puts back its own tensors whose names begin so, and they are tested with them."""
    wild: Mapping[int, range] = field(default_factory=dict)
    """For some nodes, the rounds in which they reply with a thousand times their weights."""

    def __call__(self, seed: int, codec: Mapping[str, Any] | None) -> Outcome:
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        examples, model, strategy, mods = self.data(), self.model(), self.strategy(), [*self.mods]
        if codec is not None:
            strategy = fl_lightning.CompressedStrategy(strategy, **codec)
            mods.insert(0, fl_lightning.CompressionMod(**codec))
        grid = InProcess(
            self._client_app(mods, model, examples, seed), self.nodes, keeps_messages=False
        )
        end = strategy.start(grid, ArrayRecord(model.state_dict()), self.rounds).arrays
        states = grid.states.values() if self.personal else [RecordDict()]
        scores = [score_of(_loaded(model, end, state), examples) for state in states]
        saving = 1.0 if codec is None else strategy.traffic.saving
        is_error = examples.y.is_floating_point()
        return Outcome(float(np.mean(scores)), is_error, saving, size_of(model))

    def _client_app(
        self, mods: list[Any], model: nn.Module, examples: Examples, seed: int
    ) -> ClientApp:
        app, (x, y, *_) = ClientApp(mods=mods), examples
        order = y.reshape(len(y), -1)[:, 0].argsort() if self.is_sorted else torch.arange(len(y))
        shards, loss_of = (
            order.chunk(self.nodes),
            mse_loss if y.is_floating_point() else cross_entropy,
        )

        @app.train()
        def train(message: Message, context: Context) -> Message:
            node, round_ = context.node_id % self.nodes, message.content["config"]["server-round"]
            torch.manual_seed(hash((seed, node, round_)))
            _loaded(model, message.content["arrays"], context.state).train()
            optimizer, shard = self.optimizer(model.parameters()), shards[node]
            for rows in shard[torch.randint(len(shard), (self.steps, self.batch))]:
                optimizer.zero_grad()
                (loss := loss_of(model(x[rows]), y[rows])).backward()
                optimizer.step()
            weights = model.state_dict()
            if self.personal:
                own = {
                    name: each for name, each in weights.items() if name.startswith(self.personal)
                }
                context.state["own"] = ArrayRecord(own)
            if round_ in self.wild.get(node, ()):
                weights = {name: 1000 * each for name, each in weights.items()}
            metrics = MetricRecord({"num-examples": len(shard), "train_loss": loss.item()})
            content = RecordDict({"arrays": ArrayRecord(weights), "metrics": metrics})
            return Message(content, reply_to=message)

        @app.evaluate()
        def evaluate(message: Message, context: Context) -> Message:
            few = examples._replace(test_x=examples.test_x[:64], test_y=examples.test_y[:64])
            score = score_of(_loaded(model, message.content["arrays"], context.state), few)
            metrics = MetricRecord({"num-examples": 64, "score": score})
            return Message(RecordDict({"metrics": metrics}), reply_to=message)

        return app


def _loaded(model: nn.Module, arrays: ArrayRecord, state: RecordDict) -> nn.Module:
    for record in (arrays, *state.array_records.values()):
        model.load_state_dict(record.to_torch_state_dict(), strict=False)
    return model


@torch.no_grad()
def score_of(model: nn.Module, examples: Examples) -> float:
    outputs, y = torch.cat([*map(model.eval(), examples.test_x.split(250))]), examples.test_y
    if y.is_floating_point():
        return mse_loss(outputs, y).sqrt().item()
    return 100 * (outputs.argmax(1) == y).float().mean().item()
