import random

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.client import ClientApp as LegacyApp
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import strategy as flower

from fl_lightning import CompressedStrategy, CompressionMod, InputError
from fl_lightning.flower.compression.records import OURS
from fl_lightning.flower.compression.strategy import CompressingGrid
from tests.flower.compression import digits
from tests.flower.compression.apps import (
    InProcess,
    Walk,
    arrays_of,
    gaussian,
    record_of,
    reply_with,
)

FIRST = {
    "w": gaussian((30, 40)),
    "b": gaussian(3),
    "steps": np.array(7),
    "mask": np.array([0, -np.inf], "f4"),
}


def unequal_app(*mods):
    app = ClientApp(mods=list(mods))

    @app.train()
    def train(message, context):
        arrays, k = arrays_of(message.content["arrays"]), context.node_id
        moved = {name: arrays[name] + 0.1 * gaussian(arrays[name].shape, k) for name in "wb"}
        metrics = {"num-examples": k * k, "loss": 1e12 / k, "by-class": [k / 1, -0.5]}
        reply = reply_with(arrays | moved | {"steps": arrays["steps"] + 2}, message, **metrics)
        reply.content["notes"] = ConfigRecord({"ward": "a secret"})
        return reply

    @app.evaluate()
    def evaluate(message, context):
        return reply_with(arrays_of(message.content["arrays"]), message, accuracy=0.5)

    return app


def run(first=FIRST, rounds=2, nodes=5, lose=None, inner=flower.FedAvg, **both):
    random.seed(0)
    grid = InProcess(unequal_app(*[CompressionMod(**both)] if both else []), nodes)
    grid.lose = lose or grid.lose
    strategy = CompressedStrategy(inner(), **both) if both else inner()
    empty = ConfigRecord({"note": "", "frozen": []})
    return strategy.start(grid, record_of(first), rounds, train_config=empty), grid, strategy


def assert_alike(ours, theirs):
    for name, values in arrays_of(theirs.arrays).items():
        np.testing.assert_allclose(arrays_of(ours.arrays)[name], values, atol=1e-3)
    for round_, metrics in theirs.train_metrics_clientapp.items():
        for name, value in metrics.items():
            assert ours.train_metrics_clientapp[round_][name] == pytest.approx(value)


@pytest.mark.parametrize("first", [FIRST, FIRST | {"w": gaussian(5)}], ids=["coded", "tiny"])
def test_the_strategy_gets_the_weighted_means_and_the_server_nothing_else(first):
    ours, grid, strategy = run(first, codec="float32", secure=True)
    assert_alike(ours, run(first)[0])
    assert ours.evaluate_metrics_clientapp[2]["accuracy"] == pytest.approx(0.5)
    for content in (content for way, content in grid.seen if way == "up"):
        assert {*content} <= {OURS} or {*content} - {OURS} == {"metrics"}
        assert "loss" not in content.get("metrics", {})
        assert b"secret" not in content.get(OURS, {}).get("", b"")
    sizes = (r.count_bytes() for way, each in grid.seen if way == "up" for r in each.values())
    assert strategy.traffic.uplink_bytes == sum(sizes)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda k: 2, np.array([3], "i1")),
        (lambda k: k - 10 + (k == 12), np.array([1 + 4 / 3])),
        (lambda k: 0.25, np.array([1.25])),
        (lambda k: 300, np.array([301.0])),
        (lambda k: np.nan, np.array([np.nan])),
    ],
    ids=["whole", "unlike", "floats", "too large", "nan"],
)
def test_the_mean_of_an_array_of_integers_is_not_rounded(step, expected):
    class Keeping(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            return next(iter(replies)).content["arrays"], None

    app = ClientApp(mods=[CompressionMod(secure=True)])

    @app.train()
    def train(message, context):
        counts = arrays_of(message.content["arrays"])["counts"].astype(int)
        return reply_with({"counts": counts + step(context.node_id)}, message)

    strategy = CompressedStrategy(Keeping(fraction_evaluate=0), secure=True)
    result = strategy.start(InProcess(app, 3), record_of({"counts": np.ones(1, "i1")}), 1)
    np.testing.assert_allclose(arrays_of(result.arrays)["counts"], expected, strict=True)


@pytest.mark.parametrize("reply", range(1, 9))
def test_nodes_may_be_lost_at_any_message(reply):
    """The replies are to a probe, to the model, and three each to the two sums."""
    counts = dict.fromkeys(range(10, 20), 0)

    def lose(message):
        counts[node := message.metadata.dst_node_id] += 1
        return node >= 17 and counts[node] >= reply

    ours = run(rounds=1, nodes=10, lose=lose, codec="float32", secure=True)[0]
    assert_alike(ours, run(rounds=1, nodes=10 if reply == 8 else 7)[0])


def test_with_too_few_nodes_the_strategy_gets_nothing():
    result = run(lose=lambda message: message.metadata.dst_node_id > 11, secure=True)[0]
    assert not result.arrays
    assert not result.train_metrics_clientapp
    with pytest.raises(InputError, match="needs 3 nodes a round, and has 2"):
        run(nodes=2, secure=True)


def test_a_convex_problem_converges_though_a_node_restarts():
    class Restarting(InProcess):
        def send_and_receive(self, messages, **options):
            if len(self.seen) // 8 in (12, 17):
                self.states.pop(11, None)
            return super().send_and_receive(messages, **options)

    walk = Walk.of(w=(100, 100), b=100).run(12, Restarting, secure=True)
    assert walk.missed() < 3 * 0.7**12


def walk_with(weights, first, goal, rounds):
    """Each node moves 30% of the way. `weights` gives its count in a round, or 0 if it is away."""
    app = ClientApp(mods=[CompressionMod(secure=True)])

    @app.train()
    def train(message, context):
        if not (count := weights(context.node_id, message.content["config"]["server-round"])):
            return Message(Error(1, "away"), reply_to=message)
        moved = 0.7 * arrays_of(message.content["arrays"])["w"] + 0.3 * goal
        return reply_with({"w": moved}, message, **{"num-examples": count})

    strategy = CompressedStrategy(flower.FedAvg(fraction_evaluate=0), secure=True)
    end = arrays_of(strategy.start(InProcess(app, 5), record_of({"w": first}), rounds).arrays)
    return np.linalg.norm(end["w"] - goal) / np.linalg.norm(first - goal)


def test_large_values_with_large_counts_are_summed():
    first, goal = 5e4 * gaussian((20, 20)), 5e4 * gaussian((20, 20), 1)
    assert walk_with(lambda *_: 10**6, first, goal, 6) == pytest.approx(0.7**6, rel=0.15)


def test_a_large_node_that_comes_after_steady_rounds_counts_in_full():
    def weights(node, round_):
        return 1 if node > 10 else 1000 * (round_ == 5)

    missed = walk_with(weights, gaussian((20, 20)), gaussian((20, 20), 1), 5)
    assert missed == pytest.approx(0.7**5, rel=0.15)


def test_a_covariance_and_coefficients_in_unlike_units_stay_precise():
    root, units = gaussian((30, 30)), np.geomspace(1e-2, 1, 30, dtype="f4")[:, None]
    goal = {"covariance": root @ root.T, "coefficients": units * (2 + abs(gaussian((30, 30), 1)))}
    goal["coefficients"][:, 0] *= -1
    first = {"covariance": np.eye(30, dtype="f4"), "coefficients": np.zeros((30, 30), "f4")}
    walk = Walk(first, goal).run(1, secure=True)
    for name, values in first.items():
        np.testing.assert_allclose(walk.end[name], 0.7 * values + 0.3 * goal[name], atol=1e-3)
    walk = Walk(first, goal).run(4, secure=True)
    assert np.linalg.eigvalsh(walk.end["covariance"]).min() > 0
    np.testing.assert_allclose(walk.end["coefficients"][0], 0.76 * goal["coefficients"][0], 0.5)


@pytest.mark.slow
def test_a_network_learns_under_a_servers_optimizer_as_it_does_without():
    first, make = digits.first_model(0), digits.STRATEGIES["FedAdam"]
    strategy = CompressedStrategy(make(), secure=True)
    ours = digits.loss_after(strategy, [CompressionMod(secure=True)], first, 15)
    assert ours < 1.2 * digits.loss_after(make(), [], first, 15)
    assert strategy.traffic.saving > 3


def test_a_secure_node_never_replies_in_plain():
    grid = InProcess(unequal_app(CompressionMod(secure=True)))
    with pytest.raises(InputError, match="the server asks for a plain reply"):
        flower.FedAvg().start(grid, record_of(FIRST), 1)
    with pytest.raises(InputError, match="different codecs or settings"):
        CompressedStrategy(flower.FedAvg()).start(grid, record_of(FIRST), 1)
    assert [content for way, content in grid.seen if way == "up"] == []


def test_a_secure_server_takes_no_plain_node_and_no_late_reply():
    strategy, grid = CompressedStrategy(flower.FedAvg(), secure=True), InProcess(None)
    grid.app = unequal_app(CompressionMod())
    with pytest.raises(InputError, match="different codecs or settings"):
        strategy.start(grid, record_of(FIRST), 1)
    request = Message(RecordDict({"arrays": record_of(FIRST)}), 10, "train")
    with pytest.raises(InputError, match="a late reply can join no sum"):
        CompressingGrid(grid, strategy._channel).push_messages([request])


@pytest.mark.parametrize(
    "name", ["QFedAvg", "FedMedian", "Krum", "Bulyan", *digits.MODS, "server-side fixed clipping"]
)
def test_a_strategy_that_needs_single_replies_is_refused(name):
    with pytest.raises(InputError, match="needs each node's own reply"):
        CompressedStrategy(digits.STRATEGIES[name](), secure=True)


def test_other_refusals():
    with pytest.raises(InputError, match="Krum needs each node's own reply"):
        CompressedStrategy(legacy.Krum(), secure=True)
    with pytest.raises(InputError, match="works with the codec thrift or float32"):
        CompressionMod("topk", secure=True)
    with pytest.raises(InputError, match="must be True or False"):
        CompressionMod(secure="no")


def test_a_legacy_app_keeps_its_counts_and_metrics_to_itself():
    class Client(NumPyClient):
        def __init__(self, context):
            self.k = context.node_id

        def fit(self, arrays, config):
            return [arrays[0] + 0.01 * self.k, 0.01 * arrays[1]], self.k, {"loss": self.k}

    app = LegacyApp(lambda context: Client(context).to_client(), [CompressionMod(secure=True)])
    models, results, grid = [], [], InProcess(app, 3)
    inner = legacy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=3,
        min_available_clients=3,
        initial_parameters=ndarrays_to_parameters([FIRST["w"], np.geomspace(1e-9, 1, 50)]),
        evaluate_fn=lambda round_, arrays, config: models.append(arrays),
        fit_metrics_aggregation_fn=lambda pairs: results.extend(pairs) or {},
    )
    context = Context(1, 1, {}, RecordDict(), {})
    DefaultWorkflow()(
        grid, LegacyContext(context, ServerConfig(1), CompressedStrategy(inner, secure=True))
    )
    mean = (100 + 121 + 144) / 33
    assert results == [(33, {"loss": pytest.approx(mean)})]
    assert np.mean(models[1][0] - FIRST["w"]) == pytest.approx(0.01 * mean, rel=0.5)
    np.testing.assert_allclose(models[1][1], 0.01 * models[0][1], atol=1e-4)
    assert models[1][1].min() >= 0
    fits = [c for way, c in grid.seen if way == "up" and "fitres.metrics" in c]
    assert [c["fitres.num_examples"]["num_examples"] for c in fits] == [0] * 3
    assert all({*c["fitres.metrics"]} == {OURS} for c in fits)
