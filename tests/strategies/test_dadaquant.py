import pytest
from fl_lightning.strategies.dadaquant import Schedule, client_bit_widths

from fl_lightning.settings.whole_model import DAdaQuantSettings
from tests.jobs import record_payloads, small_config, small_training


@pytest.mark.parametrize(
    ("mean_width", "sizes", "widths"),
    [
        (8, [1, 4], [4, 9]),
        (8, [2, 3], [7, 9]),
        (8, [1, 2], [6, 9]),
        (4, [1, 2, 3, 4], [2, 3, 4, 5]),
        (1, [1, 4], [1, 1]),
    ],
)
def test_larger_clients_get_more_bits(mean_width, sizes, widths):
    assert client_bit_widths(sizes, mean_width) == widths


def widths_after(losses, **settings):
    schedule, widths = Schedule(width=1), []
    for loss in losses:
        schedule.observe(loss, DAdaQuantSettings(name="dadaquant", **settings))
        widths.append(schedule.width)
    return widths


def test_the_width_doubles_when_the_average_stalls_then_holds_and_is_capped():
    # F is 8, 6, 4, 4, 4, 4, ...: round 5 is the first with F_t ≥ F_(t−2).
    losses = [8, 4, 2, 4, 4, 4, 4, 4, 4, 4, 4, 4]
    assert widths_after(losses, psi=0.5, phi=3) == [1, 1, 1, 1, 2, 2, 2, 4, 4, 4, 4, 4]


def test_the_width_stays_while_the_average_falls_even_if_one_loss_rises():
    assert widths_after([10, 5, 6, 4, 5], psi=0.9, phi=2) == [1] * 5


@pytest.mark.parametrize(("rounds", "phi"), [(5, 2), (32, 3), (200, 20)])
def test_phi_is_a_tenth_of_the_run(rounds, phi):
    assert small_config({"method.name": "dadaquant", "train.rounds": rounds}).method.phi == phi


def test_each_client_packs_at_the_width_it_was_given():
    training = small_training(
        {"method.name": "dadaquant", "method.min_bits": 4, "data.partition": "dirichlet"}
    )
    seen = record_payloads(training.engine)
    row, widths = training.run_round(), client_bit_widths(training.roster.sizes, 4)
    lengths = [len(p["codes/classifier.weight"]) for way, _, p in seen if way == "uplink"]
    assert lengths == [8 + 320 * width // 8 for width in widths]
    assert (row["min_bits"], row["max_bits"]) == (min(widths), max(widths)) != (4, 4)


def test_the_loss_is_the_received_models_before_training():
    training = small_training({"method.name": "dadaquant"})
    training.run_round()
    held_out = training.engine._worker._held_out
    held_out["test"] = training.engine.job.federation.held_out["test"] = (
        training.engine.job.federation.train
    )
    before = training.tester.test(training.strategy.models())["loss"]
    assert training.run_round()["received_loss"] == pytest.approx(before, rel=1e-5)
