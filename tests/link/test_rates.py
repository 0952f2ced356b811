"""The rate controller, on quadratic problems whose echo is known."""

import numpy as np
import pytest

from fl_lightning.codecs.backend import energy
from fl_lightning.link.rates import CAREFUL_BITS, Demand, share_out
from tests.link.pair import THRIFT, Pair, gaussian

SHAPE = (60, 100)


def descent(pulls, rounds, clients=4, settings=THRIFT, **options):
    """Each round takes each tensor that share of the way to its goal. Return what is left too."""
    goal = {name: gaussian(SHAPE, 1) for name in pulls}
    pair = Pair({name: gaussian(SHAPE) for name in pulls}, settings)

    def train(_, weights):
        return {name: x + pulls[name] * (goal[name] - x) for name, x in weights.items()}

    for _ in range(rounds):
        pair.round(train, range(clients), **options)
    left = {n: energy(x - goal[n]) / energy(pair.first[n] - goal[n]) for n, x in pair.model.items()}
    return pair, left


def test_the_echo_is_the_share_that_training_takes_back_and_only_stiff_tensors_pay():
    pair, _ = descent({"flat": 0.01, "stiff": 0.6}, rounds=6)
    controller, floors = pair.server.controller, pair.server.floors("uplink")
    assert controller.echo_of(["flat", "stiff"]) == pytest.approx([0.01, 0.6], abs=0.03)
    assert list(controller.stiff) == ["stiff"]
    assert floors["flat"] < 0.45 * 5 / 6 < 1 < floors["stiff"]


@pytest.mark.parametrize(
    ("pull", "clients", "bits"), [(0.2, 4, 0.45), (0.2, 2, 0.03), (1, 1, 0.45), (1.5, 2, 0.03)]
)
def test_a_convex_problem_converges_from_any_rate(pull, clients, bits):
    _, left = descent({"w": pull}, 15, clients, THRIFT | {"method.bits": bits})
    # Without a codec (1 − pull)^30 is left. Even where that is 0, a round leaves a round's noise.
    assert left["w"] < max((1 - pull) ** 26, 1e-4)


@pytest.mark.parametrize(
    ("aggregate", "is_careful"),
    [
        (lambda changes: np.mean(changes, 0), False),
        (lambda changes: 1.5 * np.mean(changes, 0), False),
        (lambda changes: 0.5 * np.mean(changes, 0), True),
        (lambda changes: np.median(changes, 0), True),
        (lambda changes: changes[0], True),
        (lambda changes: 0.01 * np.sign(np.mean(changes, 0)), True),
    ],
    ids=["mean", "longer", "clipped", "median", "selected", "normalized"],
)
def test_the_rates_are_careful_where_the_step_is_no_mean(aggregate, is_careful):
    pair, _ = descent({"w": 0.01}, rounds=2, aggregate=aggregate)
    assert (pair.server.floors("uplink") == {"w": CAREFUL_BITS["uplink"]}) == is_careful


def test_a_reloaded_controller_goes_on_alike():
    (kept, _), (reloaded, _) = (descent({"w": 0.5}, rounds=3) for _ in range(2))
    reloaded.reload()
    sent = [pair.round(lambda _, weights: {"w": weights["w"] / 2}) for pair in (kept, reloaded)]
    assert sent[0] == sent[1]
    assert (kept.model["w"] == reloaded.model["w"]).all()


def test_the_bits_are_shared_out_in_full_and_a_tensor_that_moved_more_gets_more():
    demands = {name: Demand(SHAPE, 6000, change, 1e6) for name, change in (("a", 1), ("b", 9))}
    # Half of 0.4 each, and the other halves as 1 to 3.
    assert share_out(0.4, demands, "uplink") == pytest.approx({"a": 0.3, "b": 0.5})


def test_a_tiny_model_gets_the_bits_that_its_headers_make_free():
    assert share_out(0.4, {"w": Demand((16, 16), 256, 1, 1e6)}, "uplink") == pytest.approx({"w": 4})
