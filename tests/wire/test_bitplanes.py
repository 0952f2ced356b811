import pytest
import torch

from fl_lightning.wire.bitplanes import CodedTensor, active_positions


def quantized(values, bits=4):
    return CodedTensor.quantize(torch.tensor(values), bits, torch.Generator().manual_seed(0))


def decoded(coded):
    return coded.step * coded.codes.float() - coded.radius


def test_weights_on_the_grid_get_their_codes_and_the_top_is_clipped():
    coded = quantized([-2.0, -0.25, 0.0, 1.0, 2.0])
    assert (coded.radius, coded.step) == (2.0, 0.25)
    assert coded.codes.tolist() == [0, 7, 8, 12, 15]


def test_rounding_is_unbiased():
    values = decoded(quantized([-1.0] + [0.3] * 40_000))[1:]
    assert set(values.tolist()) == {0.25, 0.375}
    assert values.mean() == pytest.approx(0.3, abs=0.001)


def test_an_all_zero_tensor_survives():
    assert decoded(quantized([0.0] * 5)).tolist() == [0.0] * 5


def test_frozen_leaves_out_the_active_bits():
    coded = CodedTensor(torch.tensor([0b1111, 0b0110], dtype=torch.uint8), radius=8.0, bits=4)
    assert coded.frozen(range(2, 3)).tolist() == [0b1011 - 8, 0b0010 - 8]


@pytest.mark.parametrize(
    ("active_bits", "cycle"),
    [
        (1, [[3], [2], [1], [0], [3]]),
        (2, [[2, 3], [0, 1], [2, 3]]),
        (3, [[1, 2, 3], [0, 1, 2], [1, 2, 3]]),
        (4, [[0, 1, 2, 3]] * 2),
    ],
)
def test_active_bits_run_from_the_most_significant_down(active_bits, cycle):
    assert [list(active_positions(r + 1, 4, active_bits)) for r in range(len(cycle))] == cycle
