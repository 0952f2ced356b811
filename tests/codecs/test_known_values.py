"""Codecs against the figures of their papers, and against independent implementations."""

import math

import numpy as np
import pytest
import torch

from fl_lightning.codecs.base import Context
from fl_lightning.codecs.eden import Eden, lloyd_max_levels
from fl_lightning.codecs.floats import BFloat16, Float16
from fl_lightning.codecs.powersgd import PowerSGD
from fl_lightning.codecs.round import Round
from fl_lightning.codecs.spec import ModelSpec
from fl_lightning.codecs.thrift.rotations import pieces_of

RNG = np.random.default_rng(0)
LONG = {
    "gaussian": RNG.standard_normal(2**15),
    "heavy-tailed, awkward length": RNG.lognormal(0, 2, 2**15 - 1),
    "two spikes": np.isin(np.arange(40_001), [5, 77]),
    "constant": np.ones(33_000),
}


def through(codec, values, key=0, state=None):
    change = {"w": np.asarray(values, np.float32)}
    context = Context(key, ModelSpec.of(change))
    payload, state = codec.encode(change, state, context)
    size = len(payload["w"] if isinstance(payload, dict) else payload)
    return codec.decode(payload, None, context)[0]["w"], size, state


@pytest.mark.parametrize("vector", LONG)
@pytest.mark.parametrize(
    ("bits", "error"),
    [(1, 0.571), (2, 0.133), (3, 0.036), (0.5, math.pi - 1), (0.1, 5 * math.pi - 1)],
)
def test_edens_error_is_the_papers_for_any_long_vector(vector, bits, error):
    values = LONG[vector].astype(float)
    decoded, size, _ = through(Eden(bits), values)
    assert np.square(decoded - values).sum() / np.square(values).sum() == pytest.approx(
        error, rel=0.06
    )
    scales = 4 * len(pieces_of(len(values)))
    assert size == pytest.approx(scales + bits * len(values) / 8, abs=3)


def test_edens_levels_are_maxs_and_it_is_unbiased():
    assert lloyd_max_levels(2).tolist() == pytest.approx([-1.510, -0.4528, 0.4528, 1.510], abs=1e-3)
    values = RNG.lognormal(0, 1, 300)
    mean = np.mean([through(Eden(1), values, key)[0] for key in range(400)], axis=0)
    assert np.square(mean - values).sum() < 1.5 * 0.571 / 400 * np.square(values).sum()


@pytest.mark.parametrize("rank", [1, 3])
def test_powersgd_converges_to_the_truncated_svd(rank):
    matrix, state = RNG.standard_normal((30, 40)) * 0.7 ** np.arange(40), None
    for key in range(80):
        decoded, size, state = through(PowerSGD(rank), matrix.reshape(30, 10, 4), key, state)
    u, s, v = np.linalg.svd(matrix)
    np.testing.assert_allclose(
        decoded.reshape(30, 40), u[:, :rank] * s[:rank] @ v[:rank], atol=1e-3
    )
    assert size == 4 * rank * (30 + 40)


def test_powersgd_can_send_a_small_matrix_whole():
    matrix = np.eye(20, dtype=np.float32)
    decoded, size, _ = through(PowerSGD(1, dense_up_to=400), matrix)
    assert (decoded.tolist(), size) == (matrix.tolist(), 4 * 400)
    assert through(PowerSGD(1, dense_up_to=399), matrix)[1] == 4 * (20 + 20)


def test_powersgd_recovers_from_a_change_of_zero_or_of_low_rank():
    low, state = np.outer(np.arange(20), np.ones(20)), None
    for key, matrix in enumerate([0 * low, low, low + low.T]):
        decoded, _, state = through(PowerSGD(2), matrix, key, state)
        np.testing.assert_allclose(decoded, matrix, atol=1e-3)


def test_round_gives_the_nearest_multiples_at_their_entropy():
    assert through(Round(0.5), [3, -1.2, 0.4, 2.3238])[0].tolist() == pytest.approx(
        [3, -1, 0, 2], abs=1e-3
    )
    values = RNG.standard_normal(100_000)
    decoded, size, _ = through(Round(3), values)
    shares = np.unique(decoded, return_counts=True)[1] / len(values)
    assert size == pytest.approx(-(shares * np.log2(shares)).sum() * len(values) / 8, rel=0.01)


def test_round_never_leaves_out_a_whole_tensor():
    assert through(Round(4), [0.5, -0.5])[0].tolist() == [0.5, -0.5]


@pytest.mark.parametrize(
    ("codec", "dtype"), [(Float16(), torch.half), (BFloat16(), torch.bfloat16)]
)
def test_halves_round_as_torch_does(codec, dtype):
    ties = 1 + torch.arange(64) / 512
    values = torch.cat([torch.tensor(RNG.lognormal(0, 2, 1000)).float() * -1, ties])
    decoded = codec.decode(codec.encode(values, None), values.shape)
    assert decoded.tolist() == values.to(dtype).tolist()


def test_float16_refuses_what_it_cannot_hold():
    with pytest.raises(FloatingPointError, match="bfloat16"):
        Float16().encode(np.float32([1e5]), None)
