import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import fl_lightning
from fl_lightning.codecs.base import Context
from fl_lightning.codecs.payload import WireError
from fl_lightning.codecs.sparseloco import LargestOfTiles, Tiling
from fl_lightning.codecs.spec import ModelSpec
from fl_lightning.link.store import Store
from tests.jobs import finish, record_payloads, small_training
from tests.strategies.by_hand import aggregate, reply_of, strategy_over

METHOD = {"method.name": "sparseloco"}


def floats(*values):
    return np.array(values, np.float32)


def test_kept_values_fall_into_four_bins_that_decode_to_their_means():
    # Half are kept: −7, −1, 1, 2, 3 and 8. Their mean is 1, and 1.5 deviations are 7.4.
    values = floats(-7, 0.1, -1, 0.2, 1, 0, 2, -0.3, 3, 0, 8, 0)
    tiling = Tiling(values.shape, k=2048)
    expected = floats(-7, 0, 1.25, 0, 1.25, 0, 1.25, 0, 1.25, 0, 8, 0)
    np.testing.assert_array_equal(tiling.mean([tiling.write(values)]), expected)


def test_each_tile_keeps_its_own_largest_at_14_bits_each():
    values = np.random.default_rng(0).normal(size=(128, 96)).astype(np.float32)
    values[:64, :64] *= 100
    tiling = Tiling(values.shape, k=128)
    data = tiling.write(values)
    assert len(data) == 16 + (2 * 128 + 2 * 64) * 14 // 8
    is_kept = np.isin(np.arange(values.size), tiling.read(data)[0]).reshape(values.shape)
    for tile in (np.s_[:64, :64], np.s_[64:, :64], np.s_[:64, 64:], np.s_[64:, 64:]):
        sizes, kept = abs(values[tile]), is_kept[tile]
        assert kept.sum() == sizes.size // 32
        assert sizes[kept].min() > sizes[~kept].max()


def test_a_position_beyond_the_tensor_is_refused():
    with pytest.raises(WireError, match="damaged"):
        Tiling([3], k=1).read(bytes(16) + bytes([3 << 2]))


def test_what_is_not_sent_decays_and_goes_later():
    codec, spec = LargestOfTiles(k=1, decay=0.95), ModelSpec.of({"w": floats(0, 0)})
    context, state, decoded = Context(0, spec), None, []
    for change in (floats(3, 2), floats(2, 1)):
        payload, state = codec.encode({"w": change}, state, context)
        decoded += codec.decode(payload, None, context)[0]["w"].tolist()
    assert decoded == pytest.approx([3, 0, 0, 0.95 * 2 + 1])
    assert state["w"].tolist() == [2, 0]


def test_a_value_is_averaged_over_only_the_workers_that_sent_it():
    strategy = strategy_over([1.0, 1.0, 1.0], [1, 5, 9], METHOD | {"method.lr": 0.5})
    changes, tiling = [floats(2, 0, 1), floats(4, 0, 0), floats(0, -6, 1)], Tiling([1, 3], 128)
    replies = [
        reply_of(k, 1 + 4 * k, {"codes/weight": tiling.write(x)}) for k, x in enumerate(changes)
    ]
    aggregate(strategy, 1, replies)
    assert strategy.weights["weight"].tolist() == [[2.5, -2, 1]]


def test_a_worker_receives_the_others_messages_and_not_its_own():
    training = small_training(METHOD)
    seen = record_payloads(training.engine)
    training.run_round()
    sent = [payload["codes/classifier.weight"] for way, _, payload in seen if way == "uplink"]
    seen.clear()
    training.run_round()
    relayed = [p["codes/classifier.weight@0"][4:] for way, _, p in seen if way == "downlink"]
    assert relayed == [sent[1] + sent[2], sent[0] + sent[2], sent[0] + sent[1]]


def test_workers_that_were_away_or_lost_their_state_train_from_the_servers_model():
    job = {"network.dropout": 0.3, "train.clients_per_round": 2, "train.rounds": 10}
    training = small_training(METHOD | job)
    worker, seen = training.engine._worker, record_payloads(training.engine)
    train = worker._method.train

    def checked(weights, round_, shard):
        torch.testing.assert_close(dict(weights), dict(training.strategy.weights), rtol=0, atol=0)
        return train(weights, round_, shard)

    worker._method.train = checked
    for _ in range(5):
        training.run_round()
    worker._nodes[0].state = Store()
    worker._nodes[1].state.drop("sent")
    finish(training)
    assert {client for _, client, payload in seen if "stale" in payload} == {0, 1}
    assert any("codes/classifier.weight@1" in payload for _, _, payload in seen)


def test_a_workers_error_lasts_from_round_to_round():
    def plane():
        model = nn.Linear(2, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model

    job = METHOD | {"task.name": "regression", "data.clients": 1, "train.rounds": 2}
    job |= {"train.lr": 0.01, "engine.name": "local"}
    train = TensorDataset(torch.tensor([[3.0, 2]] * 2), torch.full((2, 1), 10.0))
    test = TensorDataset(torch.ones(2, 2), torch.tensor([[1.0], [0]]))
    result = fl_lightning.run("digits", job, model=plane, data=([train], test))
    # Δ = 0.02 · (10 − w·x) · x is (0.6, 0.4), and then (0.492, 0.328). One value is sent each time.
    weight = load_file(result.folder / "model.safetensors")["weight"]
    assert weight[0].tolist() == pytest.approx([0.6, 0.95 * 0.4 + 0.328])
