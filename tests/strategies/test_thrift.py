import pytest
import torch
from flwr.app import ArrayRecord

from fl_lightning.errors import RunError
from tests.jobs import finish, record_payloads, small_training

THRIFT = {"method.name": "thrift"}
MODEL = 4 * 704


def held_by(training, client):
    return training.engine._worker._nodes[client].state.get("model")["weights"]


def test_with_many_bits_a_round_is_fedavgs():
    job = {"train.rounds": 1, "data.partition": "dirichlet"}
    thrift = small_training(job | THRIFT | {"method.bits": 8})
    fedavg = small_training(job | {"method.name": "fedavg"})
    first = dict(fedavg.strategy.weights)
    finish(thrift), finish(fedavg)
    for name in thrift.strategy.moving:
        expected = fedavg.strategy.weights[name]
        error = (thrift.strategy.weights[name] - expected).norm()
        assert error < 0.06 * (expected - first[name]).norm()


def test_a_message_takes_its_bits_and_a_small_header():
    training = small_training(THRIFT | {"model.widths": [32, 64]})
    for row in finish(training)[1:]:
        for way, bits in {"uplink": 0.375, "downlink": 0.525}.items():
            assert 0 < row[f"{way}_bytes"] / 3 - bits * training.parameters / 8 < 150


@pytest.mark.parametrize("bits", [0.3, 8])
def test_a_client_that_missed_rounds_pays_for_each_or_for_the_model_and_holds_the_same(bits):
    job = {"method.bits": bits, "data.clients": 6, "train.clients_per_round": 2}
    training = small_training(THRIFT | job | {"network.dropout": 0.2})
    strategy, seen, gaps = training.strategy, record_payloads(training.engine), set()
    missed = {client: [] for client in range(6)}
    first_time = set(missed)
    for round_ in range(1, 13):
        replicas = {k: strategy.down.lane_of(k).replica for k in strategy.participants(round_)}
        expected = [
            8 + MODEL if sum(missed[k]) > MODEL else 4 + 4 * (k in first_time) + sum(missed[k])
            for k in replicas
        ]
        gaps |= {len(missed[k]) for k in replicas}
        seen.clear()
        version = strategy.down.version
        assert training.run_round()["downlink_bytes"] == sum(expected)
        for client in (answered := {client for way, client, _ in seen if way == "uplink"}):
            torch.testing.assert_close(held_by(training, client), replicas[client], rtol=0, atol=0)
            missed[client] = []
            first_time -= {client} if version else set()
        for client in missed if answered else ():
            missed[client].append(
                len(strategy.down.lane_of(client).ledger.differences[-1]["codes/model"])
            )
    assert {1, 2, 4} <= gaps


def test_the_lanes_errors_cancel_and_cost_no_bytes():
    job = THRIFT | {"model.widths": [16, 32], "train.rounds": 2, "method.entropy": False}
    one, three = (small_training(job | {"method.lanes": lanes}) for lanes in (1, 3))
    assert finish(one)[1]["downlink_bytes"] == pytest.approx(
        finish(three)[1]["downlink_bytes"], abs=3
    )
    name, strategy = "block2.conv.weight", three.strategy
    errors = torch.stack(
        [
            (lane.replica[name] - strategy.down.target[name]).flatten()
            for lane in strategy.down.lanes.values()
        ]
    )
    # Independent errors would leave a third.
    assert errors.mean(0).square().mean() < 0.3 * errors.square().mean()


def test_a_client_that_lost_its_state_is_sent_the_model_within_the_round():
    training = small_training(THRIFT)
    training.run_round(), training.run_round()
    training.engine.restore([])
    replica = training.strategy.down.lane_of(1).replica
    assert training.run_round()["downlink_bytes"] > 3 * MODEL
    torch.testing.assert_close(held_by(training, 1), replica, rtol=0, atol=0)


def test_a_damaged_model_or_a_missing_difference_is_an_error():
    def behind():
        training = small_training(THRIFT)
        training.run_round(), training.run_round()
        return training.strategy, training.engine

    strategy, engine = behind()
    strategy.forget(0)
    payload = strategy.downlink(3, [0])[0] | {"plain/classifier.bias": bytes(40)}
    with pytest.raises(RunError, match="the model is damaged"):
        list(strategy.exchange(3, engine, {0: payload}))

    strategy, engine = behind()
    payload = {"base": strategy.downlink(3, [0])[0]["base"]}
    with pytest.raises(RunError, match="not for this model"):
        strategy.aggregate(3, strategy.exchange(3, engine, {0: payload}))


def test_flowers_own_loop_trains_from_the_arrays_that_it_is_given():
    training = small_training(THRIFT)
    name, given = "block2.conv.weight", dict(training.strategy.weights)
    given[name] = given[name] + 1
    result = training.strategy.start(training.engine, ArrayRecord(given), num_rounds=2)
    assert result.arrays.to_torch_state_dict()[name].mean() == pytest.approx(1, abs=0.05)
    assert training.strategy.down.version == 1  # the first round only found clients stale
