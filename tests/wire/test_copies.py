import numpy as np
import pytest

from fl_lightning.wire.copies import Copy, StoredCopy
from fl_lightning.wire.own_differences import on_grid


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64"])
@pytest.mark.parametrize("shape", [(), (0,), (7,), (9, 11)])
def test_a_copy_comes_back_exactly_and_its_error_within_half_a_step(dtype, shape):
    first, change, error = np.random.default_rng(0).normal(0, 9, (3, *shape))
    origin = {"w": np.asarray(first, dtype)}
    weights = {"w": np.asarray(np.where(change > 0, first + change, first), dtype)}
    stored = StoredCopy.of(Copy(3, weights, {"w": np.asarray(error, "f4")}), origin, 0.1, None)
    copy = stored.read(origin)
    assert copy.version == 3
    np.testing.assert_array_equal(copy.weights["w"], weights["w"], strict=True)
    np.testing.assert_allclose(copy.error["w"], error, atol=0.05 * abs(error).max(initial=0))


def test_the_grid_spares_what_did_not_move_and_makes_no_zero():
    values = np.array([0.3, 0.3, 0.001, -0.001, 1e30], "f4")
    change = np.array([0, 0.75, 0.1, 0.1, 0.1], "f4")
    # The largest change is under 1, so the step is 1/32.
    expected = np.array([0.3, 9.5 / 32, 0.5 / 32, -0.5 / 32, 1e30], "f4")
    np.testing.assert_array_equal(on_grid(values, change, 0.5), expected, strict=True)
