import math

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from fl_lightning.codecs import rotated, rotations
from fl_lightning.codecs.rotated import RotatedCode, share_out
from fl_lightning.codecs.rotations import BLOCKS, hadamard

RNG = np.random.default_rng(0)
SHAPES = {
    "gaussian": RNG.standard_normal(20_001),
    "heavy tails": RNG.standard_t(2, 20_001),
    "constant": np.ones(20_001),
    "one spike": np.eye(1, 20_001, 7)[0],
}


def through(vectors, bits, key=0, **options):
    code = RotatedCode(bits, [len(vector) for vector in vectors], key, **options)
    data, sent, _ = code.encode(
        [vector.astype(np.float32) for vector in vectors], [1] * len(vectors)
    )
    decoded, rest = code.decode(data + b"rest")
    assert rest == b"rest"
    assert all(map(np.array_equal, sent, decoded))
    return decoded, len(data)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("bits", [0.1, 0.3, 2])
def test_any_values_come_close_to_the_gaussian_rate_distortion_bound(shape, bits):
    values = SHAPES[shape]
    (decoded,), length = through([values], bits)
    conveyed = (values @ decoded) ** 2 / (values @ values) / (decoded @ decoded)
    assert -math.log2(1 - conveyed) / 2 > 0.8 * bits
    assert length == pytest.approx(bits * len(values) / 8, abs=3 * math.ceil(2 * bits))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("bits", [0.03, 0.3, 2])
def test_blocks_come_as_close(shape, bits):
    values = np.tile(SHAPES[shape], 5)
    (decoded,), length = through([values], bits, has_blocks=True)
    conveyed = (values @ decoded) ** 2 / (values @ values) / (decoded @ decoded)
    assert -math.log2(1 - conveyed) / 2 > 0.7 * bits
    assert values @ decoded == pytest.approx(values @ values, rel=0.05)
    assert length < bits * len(values) / 8 + 8 * math.ceil(2 * bits)


@pytest.mark.parametrize("count", BLOCKS[-2:])
def test_a_block_is_rotated_by_the_hadamard_matrix(count, monkeypatch):
    block, flips = RNG.standard_normal(count, "f4"), RNG.integers(0, 2, (2, count), "u1")
    before, after = 1 - 2.0 * flips
    expected = after * (scipy.linalg.hadamard(count, "f4") @ (before * block).astype("f4"))
    for _ in ("compiled", "NumPy"):
        rotated = hadamard(block, *np.packbits(flips, axis=1, bitorder="little"))
        np.testing.assert_allclose(rotated, expected / math.sqrt(count), atol=1e-4)
        monkeypatch.setattr(rotations, "compiled_kernels", lambda: None)


@pytest.mark.parametrize("bits", [0.02, 0.45, 1.5])
def test_a_device_without_numba_decodes_the_same_floats_and_encodes_as_well(bits, monkeypatch):
    vectors = [RNG.standard_normal(count, "f4") for count in (2**17 - 1, 0, 5, 2**11)]
    code = RotatedCode(bits, [len(vector) for vector in vectors], 3, has_blocks=True)
    data, compiled, _ = code.encode(vectors, [1] * 4)
    for module in (rotations, rotated):
        monkeypatch.setattr(module, "compiled_kernels", lambda: None)
    assert all(map(np.array_equal, code.decode(data)[0], compiled))
    plain = code.encode(vectors, [1] * 4)[1]
    errors = [np.linalg.norm(each[0] - vectors[0]) for each in (plain, compiled)]
    assert errors[0] == pytest.approx(errors[1], rel=1e-3)


def test_threads_change_no_byte(monkeypatch):
    monkeypatch.setattr(rotated, "usable_cpus", lambda: 3)
    vectors = [RNG.standard_normal(2**21 + 7, "f4")]
    one, three = (RotatedCode(0.7, [2**21 + 7], 0, True, n).encode(vectors, [1]) for n in (1, 3))
    assert one[0] == three[0]
    assert np.array_equal(one[1][0], three[1][0])


@pytest.mark.parametrize("bits", [0.3, 1])
def test_the_mean_over_keys_is_the_input(bits):
    values = np.linspace(-1, 3, 50) ** 3
    mean = np.mean([through([values], bits, key)[0][0] for key in range(600)], axis=0)
    assert np.linalg.norm(mean - values) < 0.1 * np.linalg.norm(values)


@pytest.mark.parametrize("count", [2, 4, 10, 20, 64])
def test_no_key_gives_a_small_tensor_a_wild_error(count):
    values = RNG.standard_normal(count)
    errors = [through([values], 0.02, key)[0][0] - values for key in range(100)]
    assert np.linalg.norm(errors, axis=1).max() < 4 * np.linalg.norm(values)


def test_a_tensor_that_did_not_change_stays_exactly_and_costs_its_two_bytes():
    decoded, length = through([np.zeros(1000), np.zeros(0), np.array([0.5])], 0.3)
    assert [vector.tolist() for vector in decoded] == [[0] * 1000, [], [0.5]]
    assert length == 3 * 2 + 1
    assert through([np.zeros(9)], 0.3)[1] == 2


def test_half_of_the_bits_go_by_count_and_half_by_claim():
    assert share_out(0.4, [100, 100, 50], [3, 1, 0]) == [20 + 30, 20 + 10, 0]
    assert share_out(0.1, [10, 40, 1000], [1, 1, 1]) == [10, 17, 78]
    assert share_out(0.4, [10, 190], [1000, 1]) == [10, 70]


@given(
    st.floats(0.02, 0.5),
    st.lists(st.tuples(st.integers(1, 10**7), st.integers(1, 2**40)), min_size=1, max_size=9),
)
def test_the_shares_add_up_to_the_budget(bits, tensors):
    counts, claims = zip(*tensors, strict=True)
    shares = share_out(bits, counts, claims)
    assert all(
        min(16, count) <= share <= count for share, count in zip(shares, counts, strict=True)
    )
    assert sum(shares) == pytest.approx(bits * sum(counts), abs=16 * len(counts) + 1)
