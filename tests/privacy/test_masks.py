import itertools

import numpy as np
import pytest
from scipy.stats import chisquare

from fl_lightning.codecs.payload import WireError
from fl_lightning.privacy import masks
from fl_lightning.privacy.masks import REFUSED, STEPS, MaskedSum, TooFewError
from fl_lightning.privacy.primitives import combine, new_seed, split

LENGTHS = {4: 1001, 11: 50, 24: 9, 64: 5}


class Clients:
    """Each has a vector, and falls silent at the step that `lost` gives it."""

    def __init__(self, size=10, lost=None, lengths=LENGTHS, is_zero=False):
        self.size, self.lost, self.lengths, self.seen = size, lost or {}, lengths, []
        self.secrets, rng = [{} for _ in range(size)], np.random.default_rng(0)
        self.vectors = [masks.zeros(lengths) for _ in range(size)]
        for vector in [] if is_zero else self.vectors:
            for width, words in vector.items():
                words[:] = rng.integers(0, 2**width, len(words), np.uint64)

    def respond(self, place, request):
        def vector():
            return {width: words.copy() for width, words in self.vectors[place].items()}

        return masks.respond(request, self.secrets[place], vector)

    def exchange(self, requests):
        for place, request in requests.items():
            if self.lost.get(place) not in request:
                self.seen.append((place, request, reply := self.respond(place, request)))
                yield place, reply

    def shared(self):
        there = (k for k in range(self.size) if self.lost.get(k) != "keys")
        keys = [(k, masks.begin(self.secrets[k], k, self.size)) for k in there]
        return MaskedSum(self.exchange, self.size, keys)

    def sent(self, name):
        return [reply[name] for *_, reply in self.seen if name in reply]

    def before_the_last_step(self):
        self.lost = dict.fromkeys(range(self.size), "counted")
        with pytest.raises(TooFewError):
            self.shared().total(self.lengths)
        return self


def listing(*places, size=10):
    return np.packbits([place in places for place in range(size)]).tobytes()


@pytest.mark.parametrize(
    "lost",
    [
        {},
        *(dict.fromkeys([0, 4, 9], step) for step in ("keys", *STEPS)),
        dict(zip([7, 1, 5, 2], ("keys", *STEPS), strict=True)),
    ],
)
def test_the_sum_is_exactly_that_of_the_clients_whose_vectors_came(lost):
    clients = Clients(lost=lost)
    total, counted = clients.shared().total(LENGTHS)
    assert counted == [k for k in range(10) if lost.get(k, "counted") == "counted"]
    for width in LENGTHS:
        columns = zip(*(clients.vectors[k][width].tolist() for k in counted), strict=True)
        assert total[width].tolist() == [sum(column) % 2**width for column in columns]


@pytest.mark.parametrize("step", ["keys", *STEPS])
def test_half_of_the_clients_are_too_few(step):
    clients = Clients(lost=dict.fromkeys(range(5), step))
    with pytest.raises(TooFewError, match="5 of 10 clients are left"):
        clients.shared().total(LENGTHS)
    assert len(clients.sent("reveal")) == (5 if step == "counted" else 0)


def test_a_masked_vector_of_zeros_is_uniform_and_never_the_same():
    messages = []
    for _ in range(2):
        clients = Clients(3, lengths={4: 100_000, 6: 40_000, 64: 1000}, is_zero=True)
        assert not clients.shared().total(clients.lengths)[0][4].any()
        messages.append(np.frombuffer(clients.sent("masked")[0], np.uint8))
        assert chisquare(np.bincount(messages[-1], minlength=256)).pvalue > 1e-9
    assert np.mean(messages[0] == messages[1]) < 2 / 256


def test_a_client_never_gives_both_kinds_of_share():
    clients = Clients().before_the_last_step()
    assert len(clients.respond(0, {"counted": listing(*range(10))})["reveal"]) == 10 * 16
    assert clients.secrets[0] == {}
    assert clients.respond(0, {"counted": listing(*range(9))}) == REFUSED


@pytest.mark.parametrize(
    "request_",
    [
        {"counted": listing(0, 1, 2, 3, 4)},
        {"counted": listing(*range(1, 10))},
        {"counted": listing(*range(11), size=11)},
        {"counted": b""},
        {"inbox": listing(*range(10)) + bytes(9 * 48)},
    ],
    ids=["a minority", "without itself", "a stranger", "empty", "an earlier step"],
)
def test_a_request_that_does_not_fit_ends_the_sum_for_a_client(request_):
    clients = Clients().before_the_last_step()
    assert clients.respond(0, request_) == REFUSED
    assert clients.respond(0, {"counted": listing(*range(10))}) == REFUSED


def test_a_client_with_damaged_shares_sends_no_vector_and_the_others_go_on():
    class Damaging(Clients):
        def respond(self, place, request):
            if place == 2 and "inbox" in request:
                request = {"inbox": request["inbox"][:-16] + bytes(16)}
            return super().respond(place, request)

    clients = Damaging(4, is_zero=True)
    total, counted = clients.shared().total(LENGTHS)
    assert counted == [0, 1, 3]
    assert len(clients.sent("masked")) == 3
    assert not any(words.any() for words in total.values())


def test_a_client_joins_no_sum_of_two():
    with pytest.raises(WireError, match="needs 3 clients"):
        masks.begin({}, 0, 2)


def test_any_three_shares_give_the_seed_and_two_do_not():
    shares = split(seed := new_seed(), range(5), threshold=3)
    for count in (2, 3):
        for holders in itertools.combinations(range(5), count):
            assert (combine(holders, [[shares[k] for k in holders]]) == [seed]) == (count == 3)
