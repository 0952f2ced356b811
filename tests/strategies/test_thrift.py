import zipfile

import pytest
from flwr.app import ArrayRecord

import fl_lightning
from tests.jobs import finish, outcome, record_payloads, small_run, small_training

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


def test_a_run_records_the_bits_of_its_codes():
    training = small_training(THRIFT | {"model.widths": [32, 64]})
    seen = record_payloads(training.engine)
    finish(training)
    for way in ("uplink", "downlink"):
        last = [payload for each, _, payload in seen if each == way][-3:]
        size = sum(len(data) for p in last for name, data in p.items() if name.startswith("codes"))
        assert training.rows[-1][f"{way}_rate"] == pytest.approx(8 * size / 3 / training.parameters)


@pytest.mark.parametrize(("optimizer", "lr"), [("sgd", 0.5), ("adam", 0.01)])
def test_a_short_step_of_the_servers_sgd_is_not_taken_for_clipping(optimizer, lr):
    job = {"method.name": "thrift", "model.widths": [16, 32], "train.rounds": 2}
    rows = small_run(job | {"server.optimizer": optimizer, "server.lr": lr}).metrics
    assert (rows[1]["uplink_rate"] > 2) == (optimizer == "adam")


def test_clients_that_lost_their_state_are_sent_the_model_within_the_round():
    training = small_training(THRIFT | {"model.widths": [32, 64]})
    training.run_round(), training.run_round()
    training.engine.restore([])
    seen = record_payloads(training.engine)
    assert training.run_round()["downlink_rate"] > 3  # the mean of six bits and the wasted few
    assert ["stale" in reply for way, _, reply in seen if way == "uplink"] == [True] * 3 + [
        False
    ] * 3


def test_flowers_own_loop_trains_from_the_arrays_that_it_is_given():
    training = small_training(THRIFT)
    name, given = "block2.conv.weight", dict(training.strategy.weights)
    given[name] = given[name] + 1
    result = training.strategy.start(training.engine, ArrayRecord(given), num_rounds=2)
    assert result.arrays.to_torch_state_dict()[name].mean() == pytest.approx(1, abs=0.05)
    assert training.strategy.link.version.round == 1  # the first round only found clients stale


def test_copies_are_checkpointed_a_tensor_at_a_time_and_a_resumed_run_is_exact(tmp_path):
    job = THRIFT | {"data.clients": 10, "train.clients_per_round": 2, "model.widths": [16, 32]}
    whole = small_run(job | {"train.rounds": 8}, "whole")
    small_run(job | {"train.rounds": 5}, "part")
    with zipfile.ZipFile("part/checkpoint/round-0000005.zip") as archive:
        sizes = [
            each.file_size for each in archive.infolist() if each.filename.startswith("stored")
        ]
    assert sum(sizes) > 5 * 4 * whole.summary["parameters"] > 5 * max(sizes)
    fl_lightning.resume("part", {"train.rounds": 8})
    assert outcome("part") == outcome("whole")
    assert not (tmp_path / "part/scratch").exists()
