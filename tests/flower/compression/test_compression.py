"""Flower's own strategies and a ClientApp, with the mod and the wrapper between them."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp.strategy import FedAdam, FedAvg, FedMedian, Strategy
from torch import nn

from fl_lightning import CompressedStrategy, CompressionMod, InputError
from fl_lightning.codecs.quantizers import FixedWidth
from fl_lightning.flower.compression.frames import read_notes
from tests.flower.compression.apps import InProcess
from tests.own.things import points


@pytest.fixture(autouse=True)
def _sampling_repeats():
    random.seed(0)


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64), nn.Linear(64, 3)
    )


def client_app(*mods, named=True):
    app = ClientApp(mods=list(mods))

    def received(message):
        model, arrays = network(), message.content["arrays"].to_torch_state_dict()
        model.load_state_dict(
            arrays if named else dict(zip(model.state_dict(), arrays.values(), strict=True))
        )
        return model

    @app.train()
    def train(message, context):
        model, (x, y) = received(message), points(64, seed=context.node_id).tensors
        sgd = torch.optim.SGD(model.parameters(), 0.1)
        for rows in torch.arange(64).split(16):
            sgd.zero_grad(), F.cross_entropy(model(x[rows]), y[rows]).backward(), sgd.step()
        content = {"arrays": record(model, named), "metrics": MetricRecord({"num-examples": 64})}
        return Message(RecordDict(content), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        x, y = points(300, seed=1).tensors
        loss = F.cross_entropy(received(message).eval()(x), y).item()
        metrics = MetricRecord({"num-examples": 1, "loss": loss})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


def record(model, named=True):
    state = model.state_dict()
    return ArrayRecord(state if named else [tensor.numpy() for tensor in state.values()])


def last_loss(strategy, grid, rounds=12, named=True):
    result = strategy.start(grid, record(network(), named), rounds)
    return result.evaluate_metrics_clientapp[rounds]["loss"]


@pytest.mark.parametrize(
    ("codec", "settings", "saving"),
    [
        ("thrift", {}, 15),
        ("TopK", {"fraction": 0.1}, 5),
        ("qsgd", {}, 5),
        (FixedWidth(2), {}, 8),
        (FixedWidth, {"bits": 8}, 4),
    ],
)
def test_any_codec_learns_as_the_plain_app_does(codec, settings, saving):
    plain = last_loss(FedAvg(), InProcess(client_app()))
    strategy = CompressedStrategy(FedAvg(), codec, **settings)
    loss = last_loss(strategy, InProcess(client_app(CompressionMod(codec, **settings))))
    assert loss == pytest.approx(plain, abs=0.03)
    assert loss < last_loss(FedAvg(), InProcess(client_app()), rounds=1) / 3
    assert strategy.traffic.saving > saving


@pytest.mark.parametrize(
    "inner", [lambda: FedAvg(0.5, 0.5), FedMedian, lambda: FedAdam(eta=0.01, tau=0.01)]
)
@pytest.mark.parametrize("named", [True, False])
def test_other_strategies_sampling_and_plain_lists_of_arrays_work(inner, named):
    strategy, grid = (
        CompressedStrategy(inner()),
        InProcess(client_app(CompressionMod(), named=named)),
    )
    plain = last_loss(inner(), InProcess(client_app(named=named)), 12, named)
    assert last_loss(strategy, grid, 12, named) == pytest.approx(plain, rel=0.25)
    assert strategy.traffic.saving > 7


def weights(grid):
    def weigh(record):
        if not isinstance(record, ArrayRecord):
            return record.count_bytes()
        return sum(a.numpy().nbytes if "numpy" in a.stype else len(a.data) for a in record.values())

    return [
        sum(weigh(r) for way, content in grid.seen if way == wanted for r in content.values())
        for wanted in ("up", "down")
    ]


@pytest.mark.parametrize("loop", [CompressedStrategy.start, Strategy.start])
def test_the_meter_equals_what_crossed_the_grid_under_either_loop(loop):
    plain, grid = InProcess(client_app()), InProcess(client_app(CompressionMod()))
    FedAvg().start(plain, record(network()), 3)
    loop(strategy := CompressedStrategy(FedAvg()), grid, record(network()), 3)
    assert [strategy.traffic.uplink_bytes, strategy.traffic.downlink_bytes] == weights(grid)
    assert strategy.traffic.uncompressed_bytes == sum(weights(plain))


@pytest.mark.parametrize("loop", [CompressedStrategy.start, Strategy.start])
@pytest.mark.parametrize("mishap", ["restart", "lost reply"])
def test_a_node_that_is_out_of_step_is_brought_back_within_the_round(loop, mishap):
    grid, strategy = InProcess(client_app(CompressionMod())), CompressedStrategy(FedAvg())
    arrays = loop(strategy, grid, record(network()), 2).arrays
    if mishap == "restart":
        del grid.states[11]
    else:
        grid.lose = lambda m: (m.metadata.dst_node_id, m.metadata.message_type) == (11, "evaluate")
        arrays = loop(strategy, grid, arrays, 1).arrays
        grid.lose = lambda _: False
    grid.seen.clear()
    loop(strategy, grid, arrays, 1)
    assert sum(way == "up" and "arrays" in content for way, content in grid.seen) == 4
    frames = [c["arrays"]["fl-lightning"].data for way, c in grid.seen if way == "down"]
    assert sum("layout" in read_notes(frame) for frame in frames) == (mishap == "restart")


def exchanged(answer, *rounds):
    """Send each round's records to nodes 10 and up. Return what came back, and the traffic."""
    app, returned = ClientApp(mods=[CompressionMod(bits=2)]), []
    app.train()(lambda message, _: Message(answer(message.content), reply_to=message))

    class Custom(FedAvg):
        def start(self, grid):
            for contents in rounds:
                messages = [Message(c, node, "train") for node, c in enumerate(contents, 10)]
                returned.append([reply.content for reply in grid.send_and_receive(messages)])

    (strategy := CompressedStrategy(Custom(), bits=2)).start(InProcess(app))
    return returned, strategy.traffic


def content(**arrays):
    return RecordDict({"model": ArrayRecord({name: Array(a) for name, a in arrays.items()})})


W = np.random.default_rng(0).normal(size=(2, 50, 40))


def test_each_node_may_have_a_model_of_its_own():
    seen = []

    def answer(content):
        seen.append(content["model"]["w"].numpy())
        return RecordDict()

    _, traffic = exchanged(answer, *([content(w=w * (1 + r / 100)) for w in W] for r in range(6)))
    assert all(np.abs(got - 1.05 * w).max() < 0.03 for got, w in zip(seen[-2:], W, strict=True))
    assert traffic.saving > 4.5  # of at most 6, since the first of six models is whole


def test_what_is_no_model_or_no_version_of_it_travels_exactly():
    odd = {"ids": np.arange(99) + 2**60, "mask": np.full(99, -np.inf), "few": W[0, 0, :3]}
    answers = iter(
        [content(w=W[1] / 100, **odd), content(other=W[1]), content(w=W[0] * np.nan, **odd)]
    )
    expected = []

    def answer(received):
        assert all(np.array_equal(received["model"][n].numpy(), a) for n, a in odd.items())
        expected.append(next(answers))
        return copy.deepcopy(expected[-1])

    returned, _ = exchanged(answer, *([content(w=W[0] + r / 100, **odd)] for r in range(3)))
    assert list(itertools.chain(*returned)) == expected


def test_a_reply_keeps_its_key_order_types_and_other_records():
    def answer(received):
        trained = content(a=np.arange(3), w=received["model"]["w"].numpy() + np.float16(0.25))
        return RecordDict({"trained": trained["model"], "notes": ConfigRecord({"text": "=1"})})

    [[reply]], traffic = exchanged(answer, [content(a=np.arange(3), w=W[0].astype("f2"))])
    assert (list(reply), list(reply["trained"])) == (["trained", "notes"], ["a", "w"])
    assert reply["trained"]["w"].numpy().dtype == np.float16
    assert (reply["trained"]["w"].numpy() - W[0]).mean() == pytest.approx(0.25, rel=0.1)
    assert traffic.uplink_bytes < 600


@pytest.mark.parametrize(
    ("mods", "message"),
    [([], "add CompressionMod"), ([CompressionMod(bits=1)], "different codecs")],
)
def test_two_sides_that_disagree_say_so(mods, message):
    with pytest.raises(InputError, match=message):
        last_loss(CompressedStrategy(FedAvg()), InProcess(client_app(*mods)))


def test_the_mod_alone_changes_nothing_but_warns(caplog):
    plain = last_loss(FedAvg(), InProcess(client_app()), 2)
    assert last_loss(FedAvg(), InProcess(client_app(CompressionMod())), 2) == pytest.approx(plain)
    assert "no CompressedStrategy" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (
            (LegacyFedAvg(), "eden"),
            {"bits": 9},
            "bits = 9: must be a number at least 0.02 and at most 8",
        ),
        ((FedAvg(), "powersgd"), {"feedback": "none"}, "needs ef or ef21"),
        ((FedAvg(),), {"exact": [None]}, "must list arrays' names"),
        ((FedAvg(), "nowhere.py:Codec"), {}, "there is no file"),
        ((FedAvg,), {}, "needs an instance"),
        ((FedAvg(), "fedbif"), {}, "no codec 'fedbif'; there are float32, float16"),
        ((FedAvg(),), {"bits": 0}, "bits = 0: must be a number at least 0.02"),
        ((FedAvg(),), {"lanes": 2}, "no setting lanes"),
        ((FedAvg(), FixedWidth(2)), {"bits": 3}, "or else an instance"),
    ],
)
def test_bad_arguments_are_named(arguments, settings, message):
    with pytest.raises(InputError, match=message):
        CompressedStrategy(*arguments, **settings)
