"""Entropy coding, error feedback and quantized split messages, through whole runs."""

import statistics

import pytest
import torch

from fl_lightning.codecs.trees import dump_tree, load_tree
from tests.jobs import finish, record_payloads, small_config, small_training

JOB = {"model.widths": [16, 16], "data.clients": 4, "train.clients_per_round": 3}
BIF = JOB | {"method.name": "fedbif", "method.quantize": "all", "method.entropy": True}
SPLIT = {"method.name": "heterosfl", "method.activation_bits": 4, "network.shares": [0.5, 0.5]}
CASES = {
    **{name: {"method.name": name} for name in ("signsgd", "fedpaq", "dadaquant", "topk", "qsgd")},
    "feddq": {"method.name": "feddq", "method.step": 0.001},
    "fedbif": {"method.name": "fedbif", "method.active_bits": 2},
    "heterosfl": SPLIT,
}


def total(rows):
    return sum(row["uplink_bytes"] + row["downlink_bytes"] for row in rows)


@pytest.mark.parametrize("case", CASES)
def test_entropy_coding_gives_the_same_model_for_fewer_bytes(case):
    plain, coded = (small_training(JOB | CASES[case] | {"method.entropy": e}) for e in (0, 1))
    plain_rows, coded_rows = finish(plain), finish(coded)
    torch.testing.assert_close(coded.strategy.models(), plain.strategy.models(), rtol=0, atol=0)
    assert total(coded_rows) < total(plain_rows)
    for before, after in zip(plain_rows, coded_rows, strict=True):
        assert all(after[way] <= before[way] for way in ("uplink_bytes", "downlink_bytes"))


def test_fedbif_codes_against_the_last_codes_only_for_clients_that_hold_them():
    training = small_training(BIF | {"train.rounds": 5})
    seen, before, sizes = record_payloads(training.engine), set(), {True: [], False: []}
    while not training.finished:
        seen.clear()
        training.run_round()
        sent = {client: payload for way, client, payload in seen if way == "downlink"}
        for client, payload in sent.items():
            assert ("base" in payload) == (client in before)
            sizes[client in before].append(len(payload["codes/block2.conv.weight"]))
        before = set(sent)
    assert max(sizes[True]) < 0.6 * min(sizes[False])


def test_a_fedbif_client_that_lost_its_codes_is_sent_them_alone():
    job = BIF | {"method.virtual": "redraw", "train.clients_per_round": "all"}
    expected, training = finish(small_training(job)), small_training(job)
    training.run_round()
    training.engine.restore([])
    rows = finish(training)
    assert [row["loss"] for row in rows] == [row["loss"] for row in expected]
    assert rows[1]["uplink_bytes"] == expected[1]["uplink_bytes"] + 4 * 4
    assert rows[1]["downlink_bytes"] > 2 * expected[1]["downlink_bytes"]
    assert rows[2]["downlink_bytes"] == expected[2]["downlink_bytes"]


def test_error_feedback_costs_no_bytes_and_recovers_what_top_k_drops():
    job = {"method.name": "topk", "method.fraction": 0.01, "method.dense_up_to": 0}
    job |= {"train.rounds": 8}
    without, fed = (finish(small_training(job | {"method.error_feedback": e})) for e in (0, 1))
    assert fed[0] == without[0]
    assert total(fed) == total(without)
    assert fed[-1]["train_loss"] < 0.9 * without[-1]["train_loss"]


@pytest.mark.parametrize(
    "job",
    [
        BIF,
        JOB | SPLIT | {"method.entropy": True},
        *(
            JOB | CASES[name] | {"method.error_feedback": True, "method.entropy": True}
            for name in ("signsgd", "dadaquant", "qsgd")
        ),
    ],
    ids=lambda job: job["method.name"],
)
def test_what_the_options_remember_is_saved(job):
    training = small_training(job)
    while not training.finished:
        training.run_round()
        server, clients = dump_tree(training.state_dict()), list(training.engine.snapshot())
        training = small_training(job)
        training.load_state_dict(load_tree(server))
        training.engine.restore(clients)
    assert finish(training) == finish(small_training(job))


def test_activations_gradients_and_fronts_take_their_bits():
    job = SPLIT | {"method.name": "sfl", "model.widths": [4, 8], "model.cut": 1}
    training = small_training(job | {"data.clients": 2, "train.batch_size": 25})
    seen = record_payloads(training.engine)
    training.run_round()
    lengths = {(name, len(data)) for _, _, payload in seen for name, data in payload.items()}
    batch = 8 + 25 * (4 * 4 * 4) // 2
    assert {pair for pair in lengths if not pair[0].startswith(("plain", "labels", "counts"))} == {
        ("activations", batch),
        ("gradients", batch),
        ("codes/block1.conv.weight", 8 + 36),
        ("codes/block1.norm.weight", 8 + 4),
        ("codes/block1.norm.bias", 8 + 4),
    }


@pytest.mark.parametrize("method", ["heterosfl", "split-topk"])
def test_at_sixteen_bits_a_split_round_is_nearly_the_float32_one(method):
    def error(seed):
        job = JOB | SPLIT | {"method.name": method, "train.rounds": 1, "seed": seed}
        runs = [small_training(job | {"method.activation_bits": b}) for b in ("float32", 16)]
        first = runs[0].strategy.weights["block1.conv.weight"].clone()
        for run in runs:
            finish(run)
        exact, close = (run.strategy.weights["block1.conv.weight"] for run in runs)
        return float((close - exact).norm() / (exact - first).norm())

    # The median, since the least change can tip a ReLU or a pool, and that moves a gradient.
    assert 0 < statistics.median(map(error, range(3))) < 0.002


@pytest.mark.parametrize(
    ("given", "front"), [("float32", "float32"), (32, "float32"), (4, 8), (12, 12)]
)
def test_the_front_follows_the_activations_but_keeps_eight_bits(given, front):
    assert (
        small_config(JOB | SPLIT | {"method.activation_bits": given}).method.front_width() == front
    )
