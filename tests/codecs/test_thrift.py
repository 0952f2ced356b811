import math

import numpy as np
import pytest
import scipy.linalg

from fl_lightning.codecs.base import Context
from fl_lightning.codecs.payload import WireError
from fl_lightning.codecs.spec import ModelSpec
from fl_lightning.codecs.statistics import decode_statistics, encode_statistics
from fl_lightning.codecs.thrift import codec
from fl_lightning.codecs.thrift.codec import Thrift, noise_at
from fl_lightning.codecs.thrift.rotations import compiled_kernels, rotate

RNG = np.random.default_rng(0)
SHAPES = {
    "gaussian": RNG.standard_normal(20_001),
    "heavy tails": RNG.standard_t(2, 20_001),
    "constant": np.ones(20_001),
    "one spike": np.eye(1, 20_001, 7)[0],
}


def encoded(vectors, bits, key=0):
    change = {str(i): np.asarray(vector, np.float32) for i, vector in enumerate(vectors)}
    context = Context(key, ModelSpec.of(change))
    return Thrift(bits).encode(change, None, context)[0], context


def through(vectors, bits, key=0):
    data, context = encoded(vectors, bits, key)
    return list(Thrift().decode(data, None, context)[0].values()), len(data)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("bits", "repeats"), [(0.1, 1), (0.3, 1), (2, 1), (0.03, 5), (2, 5)])
def test_any_values_come_close_to_the_gaussian_rate_distortion_bound(shape, bits, repeats):
    values = np.tile(SHAPES[shape], repeats)
    (decoded,), length = through([values], bits)
    conveyed = (values @ decoded) ** 2 / (values @ values) / (decoded @ decoded)
    assert -math.log2(1 - conveyed) / 2 > 0.72 * bits
    assert values @ decoded == pytest.approx(values @ values, rel=0.02)
    assert length == pytest.approx(bits * len(values) / 8, rel=0.025, abs=20)


@pytest.mark.parametrize("bits", [0.1, 0.45, 1, 2.6, 6])
@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
def test_the_noise_is_what_the_controller_takes_it_for_in_any_unit(bits, unit):
    values = SHAPES["gaussian"]
    (decoded,), _ = through([values * unit], bits)
    noise = np.square(decoded.astype(float) / unit - values).sum() / np.square(values).sum()
    assert noise == pytest.approx(noise_at(bits), rel=0.05 + 0.02 * bits)


def test_a_block_is_rotated_by_the_hadamard_matrix_between_random_signs():
    matrix = np.stack([rotate(row, [1], compiled_kernels()) for row in np.eye(2048, dtype="f4")])
    signs = np.sign(matrix) * np.sign(matrix[0]) * np.sign(matrix[:, :1] * matrix[0, 0])
    np.testing.assert_array_equal(signs, scipy.linalg.hadamard(2048))
    np.testing.assert_allclose(abs(matrix), 2048**-0.5, rtol=1e-6)


@pytest.mark.parametrize("bits", [0.02, 0.45, 1.5])
def test_a_device_without_numba_decodes_the_same_floats_and_encodes_as_well(bits, monkeypatch):
    vectors = [RNG.standard_normal(count, "f4") for count in (2**17 - 1, 0, 5, 2**11)]
    data, context = encoded(vectors, bits)
    compiled = list(Thrift().decode(data, None, context)[0].values())
    monkeypatch.setattr(codec, "compiled_kernels", lambda: None)
    assert all(map(np.array_equal, Thrift().decode(data, None, context)[0].values(), compiled))
    errors = [
        np.linalg.norm(each[0] - vectors[0]) for each in (through(vectors, bits)[0], compiled)
    ]
    assert errors[0] == pytest.approx(errors[1], rel=5e-3)


def test_threads_change_no_byte(monkeypatch):
    vectors, results = [RNG.standard_normal(2**21 + 7, "f4")], set()
    for cpus in (1, 3):
        monkeypatch.setattr(codec, "usable_cpus", lambda cpus=cpus: cpus)
        data, context = encoded(vectors, 0.7)
        results.add((data, Thrift().decode(data, None, context)[0]["0"].tobytes()))
    assert len(results) == 1


@pytest.mark.parametrize("bits", [0.3, 1])
def test_the_mean_over_keys_is_the_input(bits):
    values = np.linspace(-1, 3, 50) ** 3
    mean = np.mean(through([values] * 600, bits)[0], axis=0)
    assert np.linalg.norm(mean - values) < 0.1 * np.linalg.norm(values)


@pytest.mark.parametrize("count", [1, 2, 4, 10, 20, 64])
def test_no_key_gives_a_small_tensor_a_wild_error(count):
    values = RNG.standard_normal(count)
    errors = np.array(through([values] * 100, 0.02)[0]) - values
    assert np.linalg.norm(errors, axis=1).max() < 4 * np.linalg.norm(values)


def test_a_tensor_that_did_not_change_stays_exactly_and_costs_one_byte():
    decoded, length = through([np.zeros(1000), np.zeros(0), np.array([0.5])], 0.3)
    assert [vector.tolist() for vector in decoded] == [[0] * 1000, [], [0.5]]
    assert length == 3 + 2 + 1 + 4


def test_every_cut_flipped_bit_added_byte_or_other_key_is_an_error(damaged):
    data, context = encoded([np.linspace(-1, 2, 600)], 0.3)
    for broken in damaged(data):
        with pytest.raises(WireError, match="damaged"):
            Thrift().decode(broken, None, context)
    with pytest.raises(WireError, match="not for this model"):
        Thrift().decode(data, None, Context(1, context.spec))


@pytest.mark.parametrize("entropy", [False, True])
def test_statistics_keep_their_relative_precision_and_counters_are_exact(entropy):
    names = "running_mean", "running_var", "num_batches_tracked"
    base = np.float32([0, 5, 0, 1]), np.float32([1, 1e4, 1e-4, 0]), np.array(7)
    change = np.float32([0.3, -200, 0.004, 0]), np.float32([-1, 3e4, 1e-4, 0]), np.float32(25)
    base, change = (dict(zip(names, each, strict=True)) for each in (base, change))
    for key in range(20):
        decoded = decode_statistics(encode_statistics(change, base, 4, entropy, key), base, entropy)
        means, variances, count = (base[name] + decoded[name] for name in names)
        true_means, true_variances, _ = (base[name] + change[name] for name in names)
        assert (abs(means - true_means) <= np.sqrt(base["running_var"]) / 15).all()
        np.testing.assert_allclose(variances, true_variances, rtol=0.14, atol=3e-6)
        assert (variances >= 0).all()
        assert count == 32
