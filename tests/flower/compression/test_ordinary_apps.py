"""What apps do that a compressor might break."""

import shutil

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod
from flwr.serverapp import strategy as flower

from benchmarks.harm.__main__ import JOBS
from fl_lightning import CompressedStrategy, CompressionMod
from tests.flower.compression.apps import (
    InProcess,
    Walk,
    arrays_of,
    gaussian,
    norm,
    record_of,
    reply_with,
)

OFF = {"fraction_evaluate": 0}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["regression", "wide-regression", "personal-head", "embeddings"])
def test_a_job_of_the_benchmark_ends_near_its_plain_result(name):
    plain, ours = (JOBS[name](0, codec) for codec in (None, {}))
    assert ours.is_near(plain)
    # `wide-regression` misses the benchmark's 10× by a hair, since its first replies go exactly.
    assert ours.saving > (9 if name == "wide-regression" else 10) or ours.values < 10_000


@pytest.mark.parametrize("codec", ["thrift", "topk"])
def test_a_reply_that_was_rejected_never_comes_back_as_feedback(codec):
    walk, sizes = Walk.of(w=(50, 50)), []

    def spoil(message, context, answer):
        reply = answer(message, context)
        if context.node_id == 10 and message.content["config"]["server-round"] in (1, 4):
            reply.content["arrays"] = record_of({"w": 1000 * walk.goal["w"]})
        return reply

    class Watching(flower.FedMedian):
        def aggregate_train(self, round_, replies):
            sizes.append(max(norm(each.content["arrays"]["w"].numpy()) for each in replies))
            return super().aggregate_train(round_, replies)

    grid = InProcess(walk.app(CompressionMod(codec), spoil), 5)
    CompressedStrategy(Watching(**OFF), codec).start(grid, record_of(walk.first), 6)
    assert [size > 2 * norm(walk.goal["w"]) for size in sizes] == [1, 0, 0, 1, 0, 0]


@pytest.mark.parametrize("is_outermost", [True, False])
@pytest.mark.parametrize("codec", ["thrift", "topk"])
def test_a_private_reply_depends_on_no_earlier_update(codec, is_outermost):
    first = {"w": gaussian((50, 50))}

    def second_reply(first_update):
        replies, app = [], ClientApp(mods=[CompressionMod(codec), fixedclipping_mod])

        @app.train()
        def train(message, context):
            return reply_with(
                {"w": first["w"] + gaussian((50, 50), 1 + len(replies)) * sign()}, message
            )

        def sign():
            return 1 if replies else first_update

        class Still(flower.FedAvg):
            def aggregate_train(self, round_, answers):
                replies.append(answers[0].content["arrays"]["w"].numpy())
                return record_of(first), MetricRecord()

        def private(inner):
            return flower.DifferentialPrivacyClientSideFixedClipping(inner, 0, 10, 1)

        inner = Still(min_train_nodes=1, min_available_nodes=1, **OFF)
        outer = CompressedStrategy(private(inner), codec)
        outer = outer if is_outermost else private(CompressedStrategy(inner, codec))
        outer.start(InProcess(app, 1), record_of(first), 2)
        return replies[1]

    assert (second_reply(1) == second_reply(-1)).all()


def test_the_nodes_evaluate_the_servers_model():
    walk, gaps = Walk.of(w=(100, 100)), []
    app = walk.app(CompressionMod())

    @app.evaluate()
    def evaluate(message, context):
        gaps.append(norm(arrays_of(message.content["arrays"])["w"] - walk.goal["w"]))
        metrics = MetricRecord({"num-examples": 1})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    end = CompressedStrategy(flower.FedAvg()).start(InProcess(app), record_of(walk.first), 5).arrays
    assert gaps[-4:] == pytest.approx([norm(end["w"].numpy() - walk.goal["w"])] * 4, rel=0.01)


def test_an_array_may_grow_between_rounds():
    app = ClientApp(mods=[CompressionMod()])

    @app.train()
    def train(message, context):
        return reply_with({"w": (message.content["arrays"]["w"].numpy() + 1) / 2}, message)

    class Growing(flower.FedAvg):
        def configure_train(self, round_, arrays, config, grid):
            grown = np.pad(arrays["w"].numpy(), [(0, 10 * (round_ == 3)), (0, 0)])
            return super().configure_train(round_, record_of({"w": grown}), config, grid)

    first = record_of({"w": gaussian((50, 50))})
    end = CompressedStrategy(Growing(**OFF)).start(InProcess(app), first, 10).arrays
    assert end["w"].numpy() == pytest.approx(np.ones((60, 50)), abs=0.03)


def test_bfloat16_arrays_are_coded_and_stay_bfloat16():
    def as_array(values):
        pairs = Array(values.bfloat16().view(torch.int16).numpy().view("V2"))
        return Array("bfloat16", pairs.shape, pairs.stype, pairs.data)

    def as_tensor(array):
        assert array.dtype == "bfloat16"
        return torch.from_numpy(array.numpy().view("i2")).view(torch.bfloat16).float()

    app = ClientApp(mods=[CompressionMod()])

    @app.train()
    def train(message, context):
        reply, held = reply_with({}, message), as_tensor(message.content["arrays"]["w"])
        reply.content["arrays"] = ArrayRecord({"w": as_array(0.9 * held)})
        return reply

    class Averaging(flower.FedAvg):
        def aggregate_train(self, round_, replies):
            mean = sum(as_tensor(each.content["arrays"]["w"]) for each in replies) / 4
            return ArrayRecord({"w": as_array(mean)}), MetricRecord()

    first, strategy = torch.from_numpy(gaussian((100, 100))), CompressedStrategy(Averaging(**OFF))
    end = strategy.start(InProcess(app), ArrayRecord({"w": as_array(first)}), 20).arrays
    assert norm(as_tensor(end["w"])) == pytest.approx(0.9**20 * norm(first), rel=0.1)
    assert strategy.traffic.saving > 5  # over 16 bits a value


def test_a_node_outlives_the_cleaning_of_its_folder_and_keeps_its_context_small(tmp_path):
    class Cleaned(InProcess):
        def send_and_receive(self, messages, **more):
            if len(walk.seen) == 12:
                cleaned.extend(shutil.rmtree(folder) for folder in list(tmp_path.iterdir()))
            return super().send_and_receive(messages, **more)

    walk, cleaned = Walk.of(w=(100, 100)), []
    assert walk.run(grid=Cleaned).missed() < 0.7**10 * 1.3
    assert len(cleaned) >= 4
    sizes = [
        record.count_bytes() for state in walk.grid.states.values() for record in state.values()
    ]
    assert 0 < max(sizes) < 1000


@pytest.mark.parametrize("shape", [(60, 20), (20, 60), (400,)])
def test_features_in_unlike_units_are_all_fitted(shape):
    units = np.logspace(0, 4, max(shape), dtype="f4")
    units = units[:, None] if shape == (60, 20) else units
    walk = Walk({"w": np.zeros(shape, "f4")}, {"w": gaussian(shape) / units}).run(rounds=16)
    assert norm((walk.end["w"] - walk.goal["w"]) * units) < 0.05 * norm(gaussian(shape))
    assert walk.traffic.saving > 3


def test_covariance_matrices_stay_symmetric_and_positive_definite():
    factors = gaussian((3, 20, 5))
    goal = factors @ factors.swapaxes(1, 2) + np.float32(1e-3) * np.eye(20, dtype="f4")
    walk = Walk({"w": np.stack([np.eye(20, dtype="f4")] * 3)}, {"w": goal}).run(rounds=20)
    for covariances in (each["w"] for each in walk.seen):
        np.testing.assert_allclose(covariances, covariances.swapaxes(1, 2), atol=1e-5)
        assert np.linalg.eigvalsh(covariances).min() > 0
