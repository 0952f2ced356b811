"""Thrift with clients that are rarely asked, drop out or lose their state."""

import gc
import zipfile

import pytest
import torch

import fl_lightning
from fl_lightning.codecs.payload import size_of
from tests.jobs import outcome, record_payloads, small_run, small_training

THRIFT = {"method.name": "thrift", "model.widths": [32, 64], "train.rounds": 100}
SAMPLED = THRIFT | {"data.clients": 20, "train.clients_per_round": 2}


def held_by(training, client):
    return training.engine._worker._nodes[client].state.get("model")["weights"]


def rounds(training, count):
    """Yield each answered payload, having checked that both sides agree on what it led to."""
    down, seen = training.strategy.down, record_payloads(training.engine)
    for _ in range(count):
        lanes = {k: down.lane_of(k).replica for k in range(training.config.data.clients)}
        seen.clear()
        training.run_round()
        for client in {k for way, k, reply in seen if way == "uplink" and "stale" not in reply}:
            expected = down.received_by(client) if client in down.copies else lanes[client]
            torch.testing.assert_close(held_by(training, client), expected, rtol=0, atol=0)
            yield [payload for way, k, payload in seen if (way, k) == ("downlink", client)][-1]


def test_a_rarely_asked_client_gets_one_difference_of_about_the_usual_size():
    training = small_training(SAMPLED | {"network.dropout": 0.2, "train.lr": 0.002})
    payloads = list(rounds(training, 24))[2:]
    bits = [8 * size_of(payload) / training.parameters for payload in payloads]
    assert not any("@1" in name for payload in payloads for name in payload)
    # Twenty-four missed versions at 0.525 bits would be 12.6.
    assert 0.525 < min(bits) < max(bits) < 1.15


def test_a_copy_is_near_the_model_however_long_its_client_was_away():
    training = small_training(SAMPLED)
    down, name = training.strategy.down, "block2.conv.weight"
    first = down.target[name]
    away = next(
        k for k in range(20) if all(k not in training.strategy.participants(r) for r in range(1, 9))
    )
    for _ in range(8):
        training.run_round()
    assert (
        max(stored.path.stat().st_size for stored in down.copies.values())
        < 2.1 * training.parameters
    )
    down.payload_for(away)
    moved, sent = down.target[name] - first, down.received_by(away)[name] - first
    assert (sent * moved).sum() / moved.square().sum() == pytest.approx(1, abs=0.08)
    assert (sent - moved).square().sum() < moved.square().sum()


def test_lanes_serve_clients_that_seldom_miss_a_round_and_stop_once_they_often_do():
    steady = small_training(THRIFT | {"data.clients": 4, "network.dropout": 0.1})
    assert not any("own" in name for payload in rounds(steady, 8) for name in payload)

    flaky = small_training(THRIFT | {"data.clients": 8, "network.dropout": 0.7})
    payloads = list(rounds(flaky, 24))
    assert any("own@1" in payload for payload in payloads)  # the end of a lane, and on from there
    assert all("own@0" in payload for payload in payloads[-3:])
    assert flaky.strategy.down.lane_of(0).ledger.version < flaky.strategy.down.version - 5


def test_a_client_that_lost_its_state_gets_six_bits_a_value_within_the_round():
    training = small_training(THRIFT)
    training.run_round(), training.run_round()
    training.engine.restore([])
    target = training.strategy.down.target
    for payload in rounds(training, 1):
        assert 6 < 8 * size_of(payload) / training.parameters < 6.6
    for name, values in held_by(training, 1).items():
        if "running" in name or "tracked" in name:
            assert torch.equal(values, target[name])
        elif values.ndim > 1:
            assert (values - target[name]).norm() < 0.06 * target[name].norm()
    assert all("own@0" in payload for payload in rounds(training, 1))


def test_copies_are_checkpointed_one_by_one_and_a_resumed_run_is_exact(tmp_path):
    small_run(SAMPLED | {"train.rounds": 8}, "whole")
    small_run(SAMPLED | {"train.rounds": 5}, "part")
    with zipfile.ZipFile("part/checkpoint/round-0000005.zip") as archive:
        assert sum(name.startswith("copies/") for name in archive.namelist()) >= 5
    fl_lightning.resume("part", {"train.rounds": 8})
    assert outcome("part") == outcome("whole")
    assert not (tmp_path / "part/scratch").exists()


def test_a_copys_file_goes_when_it_is_replaced_or_the_run_is_over(tmp_path):
    training = small_training(SAMPLED | {"data.clients": 4})
    training.strategy.spill_to(tmp_path)
    for _ in range(6):
        training.run_round()
    assert len(list(tmp_path.glob("*/*"))) == len(training.strategy.down.copies) == 4
    del training
    gc.collect()
    assert not list(tmp_path.glob("*/*"))


def test_a_change_that_is_large_beside_the_weights_gets_more_bits():
    def bits(lr):
        training = small_training(SAMPLED | {"train.lr": lr})
        return 8 * size_of(list(rounds(training, 3))[-1]) / training.parameters

    assert bits(0.001) < 0.7
    assert 1.2 < bits(1) < 2
