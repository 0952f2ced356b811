import pytest
import torch
from flwr.app import ArrayRecord

from fl_lightning.errors import RunError
from tests.jobs import finish, small_training

THRIFT = {"method.name": "thrift"}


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


def test_a_damaged_model_or_a_missing_difference_is_an_error():
    def behind():
        training = small_training(THRIFT)
        training.run_round(), training.run_round()
        return training.strategy, training.engine

    strategy, engine = behind()
    strategy.forget(0)
    payload = strategy.downlink(3, [0])[0]
    payload["codes/model"] = bytes(9) + payload["codes/model"][9:]
    with pytest.raises(RunError, match="damaged"):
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


@pytest.mark.parametrize("lr", [0.5, 1e-4], ids=["large steps", "small ones, as in fine-tuning"])
@pytest.mark.parametrize(("bits", "warnings"), [(0.02, 1), (2, 0)])
def test_a_run_that_the_noise_is_ruining_says_so_once(bits, warnings, lr, caplog):
    job = {"method.bits": bits, "model.widths": [32, 64], "train.lr": lr, "train.rounds": 6}
    finish(small_training(THRIFT | job))
    assert caplog.text.count("noise is ruining") == warnings
