"""Whatever an app's arrays hold, the mod at its default settings must not ruin it."""

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg
from hypothesis import given, settings
from hypothesis import strategies as st

from fl_lightning.settings.pipeline import CODECS
from tests.flower.compression.apps import InProcess, Walk, gaussian, record_of

UNITS = {
    "f2": [0.01, 1, 300],
    "f4": [1e-25, 1e-10, 1, 1e6, 1e30],
    "f8": [1e-200, 1e-10, 1, 1e12, 1e100],
}


@st.composite
def arrays(draw):
    dtype, seed = draw(st.sampled_from(list(UNITS))), draw(st.integers(0, 99))
    shape = draw(
        st.sampled_from(
            [(), (1,), (17,), (400,), (400, 1), (1, 400), (23, 19), (6, 5, 3, 3), (0, 3)]
        )
    )
    first, goal = (gaussian(shape, seed + each).astype("f8") for each in (0, 100))
    kind = draw(
        st.sampled_from(["signed", "positive", "sparse", "sparse and positive", "from zero"])
    )
    if "positive" in kind:
        first, goal = np.exp(first), np.exp(goal)
    if "sparse" in kind:
        kept = gaussian(shape, seed + 200) > 0.5
        first, goal = first * kept, goal * kept
    unit = draw(st.sampled_from(UNITS[dtype]))
    return np.asarray(first * unit * (kind != "from zero"), dtype), np.asarray(goal * unit, dtype)


@settings(max_examples=25)
@given(st.lists(arrays(), min_size=1, max_size=3))
def test_any_type_scale_sign_zeros_and_shape(pairs):
    walk = Walk.of(w=300)
    for number, (first, goal) in enumerate(pairs):
        walk.first[str(number)], walk.goal[str(number)] = first, goal
    walk.run(grid=lambda app: InProcess(app, nodes=2))
    for name, first in walk.first.items():
        goal = walk.goal[name]
        if not np.array_equal(first, goal):
            assert walk.missed(name) < 0.5
        for values in [walk.end[name], *(held[name] for held in walk.seen)]:
            assert (values.dtype, values.shape) == (first.dtype, first.shape)
            assert not values[(first == 0) & (goal == 0)].any()
            assert (values >= 0).all() or min(first.min(), goal.min()) < 0


@pytest.mark.parametrize("name", ["bn.running_var", "bn/moving_variance", "7", "adam/v"])
@pytest.mark.parametrize("shape", [256, (16, 16)])
def test_a_variance_of_any_name_keeps_its_sign_and_its_relative_precision(name, shape):
    walk = Walk.of(w=4000)
    walk.first[name] = np.exp(3 * gaussian(shape))
    walk.goal[name] = walk.first[name] * np.exp(gaussian(shape, 1) / 2)
    walk.run()
    assert min(held[name].min() for held in walk.seen) > 0
    np.testing.assert_allclose(walk.end[name], walk.goal[name], rtol=0.4, atol=1e-5)


def test_a_small_change_to_float64_is_not_lost():
    first = gaussian(2000).astype("f8") / 3
    assert Walk({"w": first}, {"w": first + 1e-11 * gaussian(2000, 1)}).run().missed() < 0.25


@pytest.mark.parametrize("codec", CODECS)
def test_unused_rows_and_frozen_arrays_get_no_noise_and_pruning_holds(codec):
    walk = Walk.of(embedding=(100, 8), frozen=500, pruned=1000)
    kept = gaussian(1000, 2) > 1
    walk.goal["embedding"][10:], walk.goal["frozen"] = (
        walk.first["embedding"][10:],
        walk.first["frozen"],
    )
    walk.first["pruned"], walk.goal["pruned"] = (
        walk.first["pruned"] * kept,
        walk.goal["pruned"] * kept,
    )
    walk.run(codec=codec, rounds=4, grid=lambda app: InProcess(app, nodes=3))
    for held in [walk.end, *walk.seen]:
        np.testing.assert_allclose(held["embedding"][10:], walk.first["embedding"][10:], rtol=2e-6)
        np.testing.assert_allclose(held["frozen"], walk.first["frozen"], rtol=2e-6)
        assert not held["pruned"][~kept].any()
    assert walk.missed("embedding") < 1.1


def test_listed_arrays_travel_exactly_and_a_pattern_that_fits_none_is_named(caplog):
    walk = Walk.of(**{"w": 2000, "head.w": 100}).run(exact=["head.*", "tail.*"])
    np.testing.assert_array_equal(
        walk.end["head.w"], Walk.of(**{"head.w": 100}).run(codec="float32").end["head.w"]
    )
    assert walk.traffic.saving > 5
    assert caplog.text.count("no array is named") == 1
    assert "no array is named tail.*" in caplog.text


@pytest.mark.parametrize("size", [1, 16, 63, 64, 100])
@pytest.mark.parametrize("rounds", [1, 5])
def test_a_tiny_models_traffic_never_grows(size, rounds, caplog):
    assert Walk.of(w=size).run(rounds).traffic.saving >= 1
    assert "not compressing" not in caplog.text


def test_an_echo_costs_only_headers_and_gives_back_the_very_model():
    class Drifting(FedAvg):
        def aggregate_train(self, round_, replies):
            for reply in replies:
                assert (
                    reply.content["arrays"]["w"].numpy().tobytes() == models[round_ - 1].tobytes()
                )
            return record_of({"w": models[round_]}), None

    models = [gaussian(5000) + gaussian(5000, 1) * round_ / 10 for round_ in range(4)]
    walk = Walk({"w": models[0]}, {"w": models[0]}).run(3, inner=Drifting(fraction_evaluate=0))
    assert walk.traffic.uplink_bytes < 4 * 4 * 50


def test_a_first_model_that_the_nodes_hold_does_not_travel(caplog):
    plain, walk = Walk.of(w=20_000).run(3), Walk.of(w=20_000)
    walk.run(3, mod={"initial_arrays": lambda: record_of(walk.first)})
    assert plain.traffic.downlink_bytes - walk.traffic.downlink_bytes == pytest.approx(
        4 * 80_000, abs=200
    )
    np.testing.assert_array_equal(walk.end["w"], plain.end["w"])
    assert "initial_arrays" not in caplog.text

    other = Walk.of(w=20_000).run(3, mod={"initial_arrays": lambda: record_of(walk.goal)})
    np.testing.assert_array_equal(other.end["w"], plain.end["w"])
    assert "initial_arrays" in caplog.text


def test_a_node_that_joins_later_starts_from_its_own_first_model():
    walk, inner = Walk.of(w=20_000), FedAvg(0.25, 0)
    walk.run(
        8, lambda app: InProcess(app, 12), inner, {"initial_arrays": lambda: record_of(walk.first)}
    )
    assert len(walk.grid.states) > 8
    assert walk.traffic.saving > 20
    assert walk.missed() < 0.4


def test_the_traffic_says_what_coding_took_and_below_which_rate_it_pays(caplog):
    traffic = Walk.of(w=5000).run(3).traffic
    saved = traffic.uncompressed_bytes - traffic.uplink_bytes - traffic.downlink_bytes
    assert saved * 8 / (traffic.break_even_mbps * 1e6) == pytest.approx(traffic.coding_seconds)
    assert f"pays on links below {traffic.break_even_mbps:,.1f} Mbit/s" in caplog.text
