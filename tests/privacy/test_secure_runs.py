import pytest
import torch

import fl_lightning
from fl_lightning import InputError
from fl_lightning.settings.reader import read_config
from tests.jobs import finish, outcome, record_payloads, small_config, small_run, small_training

SECURE = {"method.name": "fedavg", "privacy.secure_aggregation": True}
PRECISE = SECURE | {"uplink.codec": "float32", "downlink.codec": "float32"}
UNEQUAL = {"data.partition": "dirichlet", "data.clients": 5}


def assert_alike(secure, plain, tolerance=2e-4):
    for name, values in plain.strategy.weights.items():
        torch.testing.assert_close(secure.strategy.weights[name], values, atol=tolerance, rtol=1e-3)


@pytest.mark.parametrize(
    "more", [{}, {"network.dropout": 0.2, "server.momentum": 0.5}, {"train.clients_per_round": 3}]
)
def test_without_compression_the_model_and_the_loss_are_fedavgs(more):
    job = UNEQUAL | {"train.rounds": 2} | more
    plain, secure = small_training(job | {"method.name": "fedavg"}), small_training(job | PRECISE)
    for ours, theirs in zip(finish(secure), finish(plain), strict=True):
        assert ours["train_loss"] == pytest.approx(theirs["train_loss"], rel=1e-3)
    assert_alike(secure, plain)
    assert secure.replies == plain.replies


def losing(training, clients, part):
    """Lose these clients' replies that hold a part, in the sum of the changes."""
    stream = training.engine.stream

    def lossy(messages):
        for reply in stream(messages):
            size = len(payload[part].data) if part in (payload := reply.content["payload"]) else 0
            if not (training.roster.sender(reply) in clients and size > 300 * (part == "masked")):
                yield reply

    training.engine.stream = lossy
    return training


def test_clients_that_are_lost_with_their_masks_on_count_for_nothing():
    job = UNEQUAL | {"train.rounds": 1}
    plain = losing(small_training(job | {"method.name": "fedavg"}), {1, 3}, "examples")
    secure = losing(small_training(job | PRECISE), {1, 3}, "masked")
    finish(plain), finish(secure)
    assert_alike(secure, plain)
    assert secure.replies == [1, 0, 1, 0, 1]


def test_a_round_with_too_few_clients_changes_nothing(caplog):
    training = losing(small_training(UNEQUAL | SECURE), {0, 1, 3}, "masked")
    first = {name: values.clone() for name, values in training.strategy.weights.items()}
    assert training.run_round()["train_loss"] is None
    assert all(torch.equal(training.strategy.weights[name], first[name]) for name in first)
    assert training.replies == [0] * 5
    assert "2 of 5 clients are left, and secure aggregation needs 3" in caplog.text


def test_only_the_protocol_goes_up_all_is_counted_and_one_seed_has_other_masks():
    masked, rows = [], []
    for _ in range(2):
        training = small_training(SECURE)
        seen = record_payloads(training.engine)
        rows.append(finish(training))
        for way in ("uplink", "downlink"):
            sizes = (len(x) for own, _, each in seen if own == way for x in each.values())
            assert sum(sizes) == training.traffic.total(way)
        replies = [payload for way, _, payload in seen if way == "uplink"]
        assert {*training.traffic.by_kind("uplink")} == {"keys", "shares", "masked", "reveal"}
        masked.append({each["masked"] for each in replies if "masked" in each})
    assert rows[0] == rows[1]
    assert masked[0].isdisjoint(masked[1])


def test_a_resumed_run_is_the_same_run():
    job = SECURE | {"network.dropout": 0.2, "data.clients": 4}
    whole = small_run(job | {"train.rounds": 6}, "whole")
    small_run(job | {"train.rounds": 4}, "parts")
    assert outcome(fl_lightning.resume("parts", {"train.rounds": 6}).folder) == outcome(
        whole.folder
    )
    with pytest.raises(InputError, match="secure_aggregation = false: the run has true"):
        fl_lightning.resume("parts", {"privacy.secure_aggregation": False})


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        {"train.clients_per_round": 4, "data.partition": "dirichlet"},
        {"train.warmup_steps": 40, "train.schedule": "cosine"},
        {"train.weight_decay": 0.05, "train.local_epochs": 2},
    ],
)
def test_it_learns_as_fedavg_does_on_far_fewer_bytes(more):
    job = {"model.name": "mlp", "model.widths": [256, 64], "data.train_size": 1000}
    job |= {"data.test_size": 300, "data.clients": 8, "train.rounds": 12} | more
    plain, secure = small_run(job | {"method.name": "fedavg"}), small_run(job | SECURE)
    assert secure.metrics[-1]["loss"] < 1.25 * plain.metrics[-1]["loss"]
    assert secure.summary["saving"] > 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method.name": "sfl"}, "sfl needs each client's own reply"),
        ({"method.name": "topk"}, "topk needs each client's own reply"),
        ({"method.name": "scaffold"}, "scaffold needs each client's own reply"),
        ({"uplink.codec": "eden"}, "uplink.codec.*works with thrift or float32"),
        ({"downlink.codec": "thrift", "downlink.feedback": "none"}, "downlink.feedback.*needs ef"),
        ({"train.buffer": 2}, "train.buffer.*a late reply can join no sum"),
        ({"train.clients_per_round": 2}, "needs 3 to 65,535 clients a round, not 2"),
    ],
)
def test_what_needs_single_replies_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        small_config(SECURE | settings)


def test_fedavg_and_thrift_are_coded_alike():
    fedavg, thrift = (
        read_config("digits", SECURE | {"method.name": n}) for n in ("fedavg", "thrift")
    )
    assert fedavg.coding("downlink") == thrift.coding("downlink")
