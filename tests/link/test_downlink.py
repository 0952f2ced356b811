"""Clients that are rarely asked, reply late or never, or lose their state."""

import gc
import itertools
import tracemalloc

import numpy as np
import pytest

from fl_lightning.codecs.payload import size_of
from fl_lightning.link import coder
from fl_lightning.link.store import Store
from tests.link.pair import THRIFT, Pair, gaussian

VALUES = 20_000
FIRST = {"w": gaussian((200, 100))}


@pytest.fixture
def wander():
    """Make trainings that move the weights a little, each anew, and take no noise back."""
    seeds = itertools.count(100)

    def training():
        seed = next(seeds)
        return lambda _, weights: {n: x + gaussian(x.shape, seed) / 100 for n, x in weights.items()}

    return training


def bits(payload):
    return 8 * size_of(payload) / VALUES


def error(copy):
    return np.square(copy.weights["w"] - copy.version.weights["w"]).sum()


def test_a_message_takes_its_bits_and_a_small_header(wander):
    pair = Pair(FIRST, THRIFT)
    for _ in range(3):
        request, reply = pair.round(wander(), range(4))[0]
    assert (bits(request), bits(reply)) == pytest.approx((0.525, 0.375), rel=0.04)


def test_clients_of_one_lane_share_a_difference_and_the_lanes_errors_cancel(wander):
    pair = Pair(FIRST, THRIFT | {"method.lanes": 3})
    for _ in range(8):
        pair.round(wander(), range(6))
    copies = [ticket.copy for _, ticket in pair.request(*range(6)).values()]
    assert all(copies[k] is copies[k + 3] for k in range(3))
    errors = np.stack([copy.weights["w"] - pair.model["w"] for copy in copies[:3]])
    # Independent errors would leave a third.
    assert np.square(errors.mean(0)).mean() < 0.3 * np.square(errors).mean()


def test_under_thrift_a_client_that_was_away_gets_one_unbiased_difference(wander):
    pair = Pair(FIRST, THRIFT)
    for _ in range(24):
        pair.round(wander(), [0, 1, 2])
    payload, ticket = pair.request(3)[3]
    # Twenty-four differences at 0.525 bits would be 12.6. At √6 times less noise, one takes 0.96.
    assert bits(payload) == pytest.approx(0.96, abs=0.04)
    moved, sent = pair.model["w"] - FIRST["w"], ticket.copy.weights["w"] - FIRST["w"]
    assert (sent * moved).sum() / (moved * moved).sum() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("codec", "most"), [("float16", 16.1), ("fedpaq", 4.1), ("eden", 2.1), ("round", 3.5)]
)
def test_any_codec_catches_a_client_up_for_far_less_than_a_replay(wander, codec, most):
    pair = Pair(FIRST, {"downlink.codec": codec})
    for _ in range(12):
        pair.round(wander())
    payload, ticket = pair.request(1)[1]
    assert bits(payload) < most
    assert error(ticket.copy) < 0.25 * np.square(pair.model["w"] - FIRST["w"]).sum()
    np.testing.assert_array_equal(
        pair.deliver(payload, ticket).weights["w"], ticket.copy.weights["w"]
    )


def test_without_feedback_missed_differences_are_replayed_while_they_are_shorter(wander):
    pair = Pair(
        FIRST, {"downlink.codec": "fedpaq", "downlink.bits": 8, "downlink.feedback": "none"}
    )
    sizes = []
    for away in range(1, 6):
        pair.round(wander())
        payload, ticket = pair.request(away)[away]
        np.testing.assert_array_equal(pair.deliver(payload, ticket).weights["w"], pair.model["w"])
        sizes.append(round(bits(payload)))
    assert sizes == [8, 16, 24, 32, 32]


def test_a_client_that_lost_its_state_says_so_and_gets_six_bits_a_value(wander):
    pair = Pair(FIRST, THRIFT)
    pair.round(wander()), pair.round(wander())
    pair.stores[0] = Store()
    assert pair.deliver(*pair.request(0)[0]) is None
    pair.server.forget(0)
    [(request, _)] = pair.round(wander())
    assert bits(request) == pytest.approx(6.2, abs=0.3)
    assert bits(pair.round(wander())[0][0]) < 0.6


def test_a_reply_that_comes_rounds_late_is_read_against_the_copy_that_it_was_trained_from(wander):
    pair = Pair(FIRST, THRIFT | {"method.bits": 6})
    pair.round(wander(), [0, 1])
    payload, ticket = pair.request(1)[1]
    received, change = pair.deliver(payload, ticket), gaussian((200, 100), 99) / 100
    reply = pair.client.reply(received, {"w": received.weights["w"] + change}, pair.stores[1])
    for _ in range(3):
        pair.round(wander())
    late = dict(pair.server.receive(ticket, reply, {}, ["w"]))["w"]
    assert np.linalg.norm(late - change) < 0.07 * np.linalg.norm(change)
    assert bits(pair.round(wander(), [1])[0][0]) < 7.5


@pytest.mark.parametrize("settings", [THRIFT, {"downlink.codec": "topk"}], ids=["thrift", "topk"])
def test_a_copy_that_is_to_be_evaluated_is_precise_and_is_not_sent_twice(wander, settings):
    pair = Pair(FIRST, settings)
    for _ in range(5):
        before, _ = pair.model["w"], pair.round(wander())
    payload, ticket = pair.request(0, is_precise=True)[0]
    np.testing.assert_array_equal(
        pair.deliver(payload, ticket).weights["w"], ticket.copy.weights["w"]
    )
    assert error(ticket.copy) < 0.06 * np.square(pair.model["w"] - before).sum()
    pair.server.acknowledge(ticket)
    assert pair.round(wander())[0][0].keys() <= {"base", "rates"}


def test_rows_that_did_not_move_stay_and_leave_their_bits_to_the_others():
    pair, change = Pair(FIRST, THRIFT | {"method.bits": 0.12}), gaussian((200, 100), 1) / 100
    change[np.arange(200) % 4 != 1] = 0
    [(_, reply)] = pair.round(lambda _, weights: {"w": weights["w"] + change})
    decoded = pair.changes[0]["w"]
    assert decoded.any(1).tolist() == change.any(1).tolist()
    assert bits(reply) == pytest.approx(0.1, abs=0.01)
    # At 0.4 bits a value, the bound is 1 − 2^−0.8 = 0.43. At 0.1 it is 0.13.
    assert np.corrcoef(decoded.ravel(), change.ravel())[0, 1] ** 2 > 0.35


def test_the_servers_memory_does_not_grow_with_the_clients(wander, monkeypatch):
    monkeypatch.setattr(coder, "GROUP_VALUES", 2**16)
    first = {str(n): gaussian((128, 512), n) for n in range(16)}
    pair = Pair(first, THRIFT)
    pair.round(wander())
    pair.server.publish((name, x + gaussian(x.shape) / 100) for name, x in first.items())
    gc.collect()
    tracemalloc.start()
    requests = pair.request(*range(8))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len({id(ticket.copy) for _, ticket in requests.values()}) == 5
    assert peak < 1.5 * sum(x.nbytes for x in first.values())
