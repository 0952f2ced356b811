import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl_lightning.codecs.rotated import RotatedCode, share_out

RNG = np.random.default_rng(0)
SHAPES = {
    "gaussian": RNG.standard_normal(20_001),
    "heavy tails": RNG.standard_t(2, 20_001),
    "constant": np.ones(20_001),
    "one spike": np.eye(1, 20_001, 7)[0],
}


def through(vectors, bits, key=0):
    code = RotatedCode(bits, [len(vector) for vector in vectors], key)
    data, sent = code.encode([vector.astype(np.float32) for vector in vectors], [1] * len(vectors))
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
