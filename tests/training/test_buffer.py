"""`train.buffer` and `network.step_seconds`: rounds that do not wait for slow clients."""

import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import fl_lightning
from fl_lightning.codecs.payload import size_of
from fl_lightning.codecs.trees import dump_tree, load_tree
from fl_lightning.errors import InputError
from fl_lightning.link.store import Store
from fl_lightning.wire.links import Links
from tests.jobs import finish, outcome, record_payloads, small_config, small_run, small_training

UNEVEN = {
    "method.name": "thrift",
    "data.clients": 4,
    "train.buffer": 2,
    "train.rounds": 6,
    "network.shares": [0.25, 0.75],
    "network.step_seconds": [2.2, 1],
}


def line():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def test_a_late_reply_is_weighted_by_its_staleness():
    job = {"method.name": "fedavg", "task.name": "regression", "data.clients": 2}
    job |= {"train.rounds": 4, "train.buffer": 1, "train.lr": 0.1, "engine.name": "local"}
    job |= {"network.step_seconds": [2.5, 1], "network.mbps": [1e9, 1e9]}
    fast = Links(small_config(job)).group_of.index(1)
    parts = [
        TensorDataset(torch.ones(2, 1), torch.full((2, 1), 2.0 if client == fast else -4.0))
        for client in range(2)
    ]
    test = TensorDataset(torch.ones(2, 1), torch.tensor([[1.0], [0]]))
    result = fl_lightning.run("digits", job, model=line, data=(parts, test))
    # A step is 0.2 · (y − w). The fast client takes w to 0.4 and 0.72. The slow one's −0.8 then
    # comes two steps late, and after it the fast one's 0.256, from 0.72, one step late.
    weight = load_file(result.folder / "model.safetensors")["weight"].item()
    assert weight == pytest.approx(0.72 - 0.8 / math.sqrt(3) + 0.256 / math.sqrt(2))
    assert [row["simulated_seconds"] for row in result.metrics] == pytest.approx([1, 2, 2.5, 3])
    assert result.summary["replies"] == [3 if client == fast else 1 for client in range(2)]
    assert [row["downlink_bytes"] for row in result.metrics] == [8, 4, 4, 4]
    assert [row["uplink_bytes"] for row in result.metrics] == [12] * 4


@pytest.mark.parametrize("method", ["fedavg", "sfl"])
def test_a_round_without_a_buffer_waits_for_the_slowest_steps(method):
    job = {"method.name": method, "train.local_steps": 3, "train.rounds": 1}
    job |= {"network.mbps": [1e9, 1e9], "network.step_seconds": [2, 1]}
    assert finish(small_training(job))[0]["simulated_seconds"] == pytest.approx(6)


def test_a_buffer_of_all_clients_is_the_usual_round():
    job = {"method.name": "fedavg", "network.step_seconds": [2, 1]}
    usual, buffered = (finish(small_training(job | {"train.buffer": n})) for n in (0, 3))
    assert buffered[-1] == pytest.approx(usual[-1], rel=1e-4)


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"network.dropout": 0.3, "train.clients_per_round": 3, "model.local": "batchnorm"},
        {"method.name": "signsgd"},
        {"method.name": "fedavg", "uplink.codec": "eden", "uplink.feedback": "ef21"},
    ],
    ids=["thrift", "sampled", "signsgd", "mirrored"],
)
def test_it_resumes_exactly_with_replies_in_flight(more):
    training = small_training(job := UNEVEN | more)
    while not training.finished:
        training.run_round()
        server, clients = dump_tree(training.state_dict()), list(training.engine.snapshot())
        training = small_training(job)
        training.load_state_dict(load_tree(server))
        training.engine.restore(clients)
    whole = small_training(job)
    assert finish(training) == finish(whole)
    assert training.replies == whole.replies


def test_a_run_folder_is_extended_exactly(tmp_path):
    whole = small_run(UNEVEN, tmp_path / "whole")
    small_run(UNEVEN | {"train.rounds": 2}, out := tmp_path / "extended")
    assert sum(fl_lightning.resume(out, {"train.rounds": 6}).summary["replies"]) == 12
    assert outcome(out) == outcome(whole.folder)


@pytest.mark.parametrize("method", ["fedavg", "thrift"])
def test_each_byte_counts_once_though_a_client_loses_its_state(method):
    training = small_training(UNEVEN | {"method.name": method})
    seen = record_payloads(training.engine)
    training.run_round(), training.run_round()
    for node in training.engine._worker._nodes.values():
        node.state = Store()
    finish(training)
    assert any("stale" in payload for _, _, payload in seen) == (method == "thrift")
    sent = {way: sum(size_of(p) for w, _, p in seen if w == way) for way in ("uplink", "downlink")}
    last = {client: size_of(payload) for way, client, payload in seen if way == "uplink"}
    under_way = sum(last[client] for client in training.transit.awaited)
    assert training.traffic.downlink_bytes == sent["downlink"]
    assert training.traffic.uplink_bytes == sent["uplink"] - under_way
    assert sum(training.replies) == 12


def test_thrift_takes_a_discounted_mean_for_a_mean():
    training = small_training(UNEVEN)
    while not training.finished:
        training.run_round()
        assert not training.strategy.link.controller.is_careful


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"train.buffer": 5}, "at most the 4 clients"),
        ({"train.min_replies": 3}, "at most the 2 clients"),
        ({"network.step_seconds": [3, 2, 1]}, "each of the 2 groups"),
        *(({"method.name": m}, f"{m} needs each reply") for m in ("fedbif", "scaffold", "sfl")),
    ],
)
def test_what_makes_no_sense_is_refused(job, cause):
    with pytest.raises(InputError, match=cause):
        small_config(UNEVEN | job)
