"""Strategies that are no plain mean, and the bound of differential privacy."""

import pytest
from flwr.serverapp import strategy as flower

from fl_lightning import CompressedStrategy, CompressionMod, InputError
from tests.flower.compression.apps import InProcess, arrays_of, norm, record_of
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


@pytest.mark.parametrize("name", ["server-side fixed clipping", "server-side adaptive clipping"])
def test_server_side_clipping_outside_the_wrapper_is_refused_before_any_training(name):
    strategy, grid = STRATEGIES[name](CompressedStrategy(STRATEGIES["FedAvg"]())), InProcess(None)
    with pytest.raises(InputError, match="compress outermost"):
        strategy.start(grid, record_of(first_model(0)), 1)
    assert not grid.seen
