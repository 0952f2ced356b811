import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flower

from fl_lightning.codecs.payload import write_plain
from fl_lightning.errors import RunError
from tests.flower.compression.apps import InProcess, arrays_of, record_of, reply_with
from tests.jobs import small_training
from tests.strategies.by_hand import aggregate, reply_of, strategy_over

SIZES = [1, 3]
CASES = {
    "adam": ({"lr": 0.05, "beta_1": 0.8}, lambda: flower.FedAdam(eta=0.05, beta_1=0.8)),
    "yogi": ({"lr": 0.05, "tau": 0.01}, lambda: flower.FedYogi(eta=0.05, tau=0.01)),
    "adagrad": ({}, flower.FedAdagrad),
    "sgd": (
        {"lr": 0.7, "momentum": 0.9},
        lambda: flower.FedAvgM(server_learning_rate=0.7, server_momentum=0.9),
    ),
}


def ours(first, server):
    settings = {f"server.{key}": value for key, value in server.items()}
    return strategy_over(first, SIZES, {"method.name": "fedavg", **settings})


def step(strategy, round_, changes):
    models = [{"weight": strategy.weights["weight"] + torch.tensor(c).float()} for c in changes]
    aggregate(
        strategy, round_, [reply_of(k, SIZES[k], write_plain(m)) for k, m in enumerate(models)]
    )
    return strategy.weights["weight"].numpy()


@pytest.mark.parametrize("name", CASES)
def test_it_gives_what_flowers_own_strategy_gives_on_the_same_replies(name):
    settings, theirs = CASES[name][0], CASES[name][1]()
    rng, grid = np.random.default_rng(0), InProcess(ClientApp(), nodes=2)
    first = rng.standard_normal(20).astype("f4")
    strategy, arrays = (
        ours(first.tolist(), {"optimizer": name, **settings}),
        record_of({"w": first}),
    )
    for round_ in range(1, 7):
        changes = rng.normal(0, 0.1, (2, 20))
        messages = theirs.configure_train(round_, arrays, ConfigRecord(), grid)
        replies = [
            reply_with({"w": arrays_of(arrays)["w"] + change}, message, **{"num-examples": size})
            for message, change, size in zip(messages, changes, SIZES, strict=True)
        ]
        arrays, _ = theirs.aggregate_train(round_, replies)
        np.testing.assert_allclose(
            step(strategy, round_, changes)[0], arrays_of(arrays)["w"], atol=1e-5
        )


def test_nesterovs_rule_is_torchs():
    weight = torch.zeros(3, requires_grad=True)
    sgd = torch.optim.SGD([weight], 0.5, 0.9, nesterov=True)
    strategy = ours([0.0] * 3, {"lr": 0.5, "momentum": 0.9, "nesterov": True})
    for round_, change in enumerate([[1.0, 0, -2], [0.5, 1, 1], [0.0, 0, 0]], 1):
        weight.grad = -torch.tensor(change)
        sgd.step()
        np.testing.assert_allclose(
            step(strategy, round_, [change] * 2)[0], weight.detach(), atol=1e-6
        )


def test_running_statistics_are_only_averaged():
    plain, adam = (
        small_training({"method.name": "fedavg", **more})
        for more in ({}, {"server.optimizer": "adam"})
    )
    plain.run_round(), adam.run_round()
    for name, tensor in plain.strategy.weights.items():
        is_statistic = not name.endswith(("weight", "bias"))
        assert torch.equal(adam.strategy.weights[name], tensor) == is_statistic


def test_a_step_that_overflows_names_the_setting():
    with pytest.raises(RunError, match=r"smaller server\.lr"):
        step(ours([0.0], {"lr": 1e6}), 1, [[1e35]] * 2)
