import pytest
import torch

from fl_lightning.codecs.packing import pack
from tests.jobs import finish, record_payloads, small_training
from tests.strategies.by_hand import aggregate, reply_of, strategy_over

SIGNSGD = {"method.name": "signsgd", "method.step": 0.5}
# The small job has 678 parameters in 8 tensors, and 26 other values.
VOTE = sum(-(-n // 5) for n in (36, 4, 4, 288, 8, 8, 320, 10)) + 4 * 26 + 4  # and the key
MODEL = 4 * 704


def test_the_majority_wins_whatever_the_sizes_and_a_tie_moves_nothing():
    strategy = strategy_over([1.0, 1.0, 1.0, 1.0], [100, 1, 1, 1], SIGNSGD)
    positive = [[1, 1, 1, 0], [1, 0, 1, 1], [1, 0, 0, 1], [1, 0, 0, 1]]
    replies = [
        reply_of(client, size, {"codes/weight": pack(torch.tensor(bits), 1)})
        for client, (size, bits) in enumerate(zip([100, 1, 1, 1], positive, strict=True))
    ]
    aggregate(strategy, 1, replies)
    assert strategy.weights["weight"].tolist() == [[1.5, 0.5, 1.0, 1.5]]


def test_the_downlink_is_a_checksum_and_then_votes():
    rows = finish(small_training(SIGNSGD))
    assert [row["downlink_bytes"] for row in rows] == [3 * 8, 3 * (4 + VOTE), 3 * (4 + VOTE)]


def test_a_client_that_missed_a_round_pays_for_the_model_and_trains_on_the_right_one():
    training = small_training(SIGNSGD | {"data.clients": 5, "train.clients_per_round": 3})
    last_seen, sizes = dict.fromkeys(range(5), 1), set()
    for round_ in range(1, 8):
        clients, weights = training.strategy.participants(round_), training.strategy.weights
        expected = [
            8 if round_ == 1 else MODEL if last_seen[k] < round_ - 1 else 4 + VOTE for k in clients
        ]
        newcomers = len({*clients} - {*training.strategy.participants(1)}) * (round_ == 2)
        assert training.run_round()["downlink_bytes"] == sum(expected) + 4 * newcomers
        for client in clients:
            store = training.engine._worker._nodes[client].state
            [copy] = [store.get(slot) for slot in store.slots if slot.startswith("link-copy")]
            torch.testing.assert_close(copy["weights"], dict(weights), rtol=0, atol=0)
            last_seen[client] = round_
        sizes |= {*expected}
    assert {MODEL, 4 + VOTE} <= sizes


@pytest.mark.parametrize("rounds_before", [0, 2])
def test_a_client_without_the_base_says_so_and_is_sent_the_model(rounds_before, monkeypatch):
    expected = finish(small_training(SIGNSGD))
    training = small_training(SIGNSGD)
    for _ in range(rounds_before):
        training.run_round()
    training.engine.restore([])
    if not rounds_before:  # as if this client's torch drew other first weights
        monkeypatch.setattr("fl_lightning.link.client.checksum", lambda _: b"else")
    seen = record_payloads(training.engine)
    row, usual = training.run_round(), expected[rounds_before]
    assert sum("stale" in payload for _, _, payload in seen) == 3
    assert row["loss"] == usual["loss"]
    assert row["downlink_bytes"] == usual["downlink_bytes"] + 3 * (MODEL)


def test_chained_votes_give_the_same_model_for_fewer_bytes():
    job = SIGNSGD | {"data.clients": 5, "train.clients_per_round": 2, "train.rounds": 8}
    plain, chained = (small_training(job | {"method.chain": chain}) for chain in (False, True))
    seen = record_payloads(chained.engine)
    assert [row["loss"] for row in finish(chained)] == [row["loss"] for row in finish(plain)]
    sizes = {sum(map(len, payload.values())) for way, _, payload in seen if way == "downlink"}
    assert 4 + 2 * VOTE in sizes
    assert max(sizes) < MODEL
    assert chained.traffic.downlink_bytes < plain.traffic.downlink_bytes / 2
