import pytest
import torch

from fl_lightning.settings.whole_model import FedBiFSettings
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
    settings = FedBiFSettings(name="fedbif", active_bits=active_bits)
    assert [list(active_positions(settings, 0, r + 1)) for r in range(len(cycle))] == cycle


def test_a_random_order_is_even_and_follows_the_seed():
    settings = FedBiFSettings(name="fedbif", order="random")
    first, other = ([active_positions(settings, s, r)[0] for r in range(1, 401)] for s in (0, 1))
    assert all(70 < first.count(position) < 130 for position in range(4))
    assert first != other
