"""What every codec must do on a link, in both directions, and what feedback adds."""

import numpy as np
import pytest

from fl_lightning.codecs.backend import NUMPY, TORCH
from fl_lightning.codecs.payload import WireError, size_of
from fl_lightning.link import coder
from fl_lightning.settings.pipeline import CODECS
from tests.jobs import REPOSITORY
from tests.link.pair import Pair, flat, gaussian

OWN = [
    f"{REPOSITORY}/examples/{n}" for n in ("new_codec.py:Ternary", "stateful_codec.py:TakeTurns")
]
SHAPES = {"conv": (8, 3, 3, 3), "matrix": (61, 27), "bias": (31,), "scalar": (), "still": (5, 4)}
FIRST = {name: gaussian(shape) for name, shape in SHAPES.items()}
FIRST |= {"norm.running_mean": np.zeros(4), "norm.running_var": np.ones(4)}
RNG = np.random.default_rng(0)
CHANGE = {
    n: np.float32(0.004 * RNG.uniform(-1, 1, x.shape) * (n != "still")) for n, x in FIRST.items()
}

each_codec = pytest.mark.parametrize("codec", [*CODECS, *OWN], ids=lambda n: n.rpartition(":")[2])
each_direction = pytest.mark.parametrize("direction", ["uplink", "downlink"])


def steady(codec, direction, backend=NUMPY, feedback="ef"):
    pair = Pair(FIRST, {f"{direction}.codec": codec, f"{direction}.feedback": feedback}, backend)
    return pair, lambda _, weights: {n: x + backend.array(CHANGE[n]) for n, x in weights.items()}


@each_codec
@each_direction
@pytest.mark.parametrize("backend", [NUMPY, TORCH], ids=["numpy", "torch"])
def test_a_steady_change_arrives_in_its_types_and_shapes(codec, direction, backend):
    pair, train = steady(codec, direction, backend)
    for _ in range(40):
        [(request, reply)] = pair.round(train)
    copy = pair.deliver(*pair.request(0)[0]).weights
    wanted = 40 * flat(CHANGE, SHAPES)
    missed = flat(copy, SHAPES) - flat(FIRST, SHAPES) - wanted
    assert np.linalg.norm(missed) < 0.35 * np.linalg.norm(wanted)
    for name, first in pair.first.items():
        assert (copy[name].dtype, copy[name].shape) == (first.dtype, first.shape)
    size, plain = size_of(reply if direction == "uplink" else request), 4 * len(flat(FIRST))
    assert size == plain if codec == "float32" else size < 0.6 * plain


@each_codec
@each_direction
def test_a_saved_state_gives_the_same_bytes_in_any_number_of_groups(codec, direction, monkeypatch):
    monkeypatch.setattr(coder, "GROUP_VALUES", 300)
    feedback = "ef" if codec == "thrift" else "ef21"
    (kept, train), (reloaded, _) = (steady(codec, direction, feedback=feedback) for _ in range(2))
    assert len(kept.format.groups) == (1 if "TakeTurns" in codec else 3)
    for clients in ([0, 1], [1], [1], [0, 1]):
        assert kept.round(train, clients) == reloaded.round(train, clients)
        reloaded.reload()


@each_codec
@each_direction
def test_a_truncated_oversized_or_missing_part_is_an_error(codec, direction):
    pair, train = steady(codec, direction)
    pair.round(train), pair.round(train)
    request, ticket = pair.request(0)[0]
    before = pair.stores[0].dumped()
    received = pair.deliver(request, ticket)
    reply = pair.client.reply(received, train(0, received.weights), pair.stores[0])
    payload = reply if direction == "uplink" else request

    def read(payload):
        pair.stores[0] = pair.stores[0].loaded(before)
        if direction == "downlink":
            return pair.deliver(payload, ticket)
        return list(pair.server.receive(ticket, payload, {}))

    for name, data in payload.items():
        others = {other: payload[other] for other in payload if other != name}
        variants = [{name: each} for each in (data[:-1], data[:1], b"", data + b"\0", data + data)]
        is_needed = name.startswith(("codes", "plain", "statistics", "key"))
        for variant in [*variants, {}] if is_needed else ():
            if variant != {name: data}:
                with pytest.raises(WireError):
                    read(others | variant)


def received(settings, *changes):
    pair = Pair({"w": np.zeros(len(changes[0]))}, {f"uplink.{k}": v for k, v in settings.items()})
    for change in changes:
        pair.round(
            lambda _, w, change=change: {"w": w["w"] + np.float32(change)}, aggregate=lambda _: 0
        )
        yield pair.changes[0]["w"].tolist()


HALF = {"codec": "topk", "fraction": 0.5, "dense_up_to": 0}
COARSE = [
    HALF | {"fraction": 0.1},
    {"codec": "fedpaq", "bits": 1},
    {"codec": "feddq", "step": 10},
    {"codec": "qsgd", "bits": 2, "bucket": "tensor"},
    {"codec": "eden", "bits": 0.2},
    {"codec": "round", "step": 4},
    {"codec": "signsgd"},
]


def test_error_feedback_adds_what_was_left_out_to_the_next_change():
    change = [1.5, -3, 2, 0.5]
    assert list(received(HALF, change, change)) == [[0, -3, 2, 0], [3, -3, 0, 0]]


def test_ef21_sends_the_news_about_an_estimate_that_both_sides_keep():
    # Δ − g is (1.5, 0, −0.25, 0.5) in the second round.
    decoded = received(HALF | {"feedback": "ef21"}, [1.5, -3, 2, 0.5], [1.5, -3, 1.75, 0.5])
    assert list(decoded) == [[0, -3, 2, 0], [1.5, -3, 2, 0.5]]


@pytest.mark.parametrize("codec", COARSE, ids=lambda codec: codec["codec"])
def test_all_arrives_in_the_end_even_through_a_codec_that_errs_by_more_than_its_input(codec):
    change = gaussian(256)
    mean = np.mean(list(received(codec | {"feedback": "ef"}, *[change] * 400)), axis=0)
    assert np.linalg.norm(mean - change) < 0.1 * np.linalg.norm(change)
    *_, last = received(codec | {"feedback": "ef21"}, *[change] * 100)
    assert np.linalg.norm(last - change) < 0.05 * np.linalg.norm(change)
