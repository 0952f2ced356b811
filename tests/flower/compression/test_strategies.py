"""Strategies that are no plain mean, and the bound of differential privacy."""

import pytest
from flwr.serverapp import strategy as flower

from fl_lightning import CompressedStrategy, CompressionMod, InputError
from tests.flower.compression.apps import arrays_of, norm
from tests.flower.compression.digits import MODS, STRATEGIES, compare, first_model, loss_after


@pytest.mark.parametrize("name", ["FedYogi", "Krum", "server-side fixed clipping", "SCAFFOLD"])
@pytest.mark.slow
def test_a_strategy_ends_near_its_uncompressed_loss(name):
    plain, compressed, saving = compare(name, seed=0, rounds=10)
    assert compressed < 1.1 * plain
    assert saving > 10


@pytest.mark.parametrize("is_outermost", [True, False])
@pytest.mark.parametrize("name", MODS)
@pytest.mark.parametrize("both", [{}, {"bits": 0.3}], ids=["default", "coarse"])
def test_no_update_reaches_the_sum_above_the_clipping_norm(name, is_outermost, both):
    shares = []

    class Watching(flower.FedAvg):
        def configure_train(self, round_, arrays, config, grid):
            self.sent, self.norm = arrays_of(arrays), config["clipping_norm"]
            return super().configure_train(round_, arrays, config, grid)

        def aggregate_train(self, round_, replies):
            for got in (arrays_of(reply.content["arrays"]) for reply in replies):
                sizes = [norm(got[n].astype("f8") - sent) for n, sent in self.sent.items()]
                shares.append(norm(sizes) / self.norm)
            return super().aggregate_train(round_, replies)

    inner, private = Watching(fraction_evaluate=0), STRATEGIES[name]
    if is_outermost:
        strategy = CompressedStrategy(private(inner), **both)
    else:
        strategy = private(CompressedStrategy(inner, **both))
    loss_after(strategy, [CompressionMod(**both), *MODS[name]], first_model(0), rounds=3)
    assert len(shares) == 24
    assert 0.99 < max(shares) <= 1


def test_server_side_clipping_outside_the_wrapper_is_an_error_that_names_the_cure():
    strategy = STRATEGIES["server-side fixed clipping"](CompressedStrategy(STRATEGIES["FedAvg"]()))
    with pytest.raises((TypeError, InputError), match="compress outermost"):
        loss_after(strategy, [CompressionMod()], first_model(0), rounds=1)


def test_a_rate_that_the_user_fixed_too_low_for_the_strategy_gets_a_warning(caplog):
    strategy = CompressedStrategy(STRATEGIES["Krum"](), bits=0.45)
    loss_after(strategy, [CompressionMod(bits=0.45)], first_model(0), rounds=2)
    assert "without `bits`" in caplog.text
