import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fl_lightning.codecs.backend import TORCH
from fl_lightning.codecs.codes import CHUNK
from fl_lightning.codecs.payload import WireError
from fl_lightning.codecs.quantizers import FixedStep, FixedWidth
from fl_lightning.codecs.signs import Signs, pack_votes, unpack_votes

QUANTIZERS = [FixedWidth(1), FixedWidth(3), FixedWidth(11), FixedStep(0.01)]
values = st.floats(-1000, 1000, width=32)


def through(codec, tensor):
    return codec.decode(codec.encode(tensor, torch.Generator().manual_seed(0)), tensor.shape, TORCH)


def test_the_bytes_are_minimum_maximum_and_codes():
    data = FixedWidth(2).encode(torch.tensor([-1.0, 0.0, 2.0, 1.0]), torch.Generator())
    assert data == struct.pack("<2f", -1, 2) + bytes([0b10_11_01_00])


@pytest.mark.parametrize("codec", QUANTIZERS, ids=str)
@given(values, st.integers(1, 9))
def test_constant_and_one_element_tensors_survive_exactly(codec, value, count):
    for tensor in (torch.zeros(count), torch.full((count, 1), value)):
        assert torch.equal(through(codec, tensor), tensor)


@given(st.lists(values, min_size=1, max_size=30), st.integers(1, 16))
def test_a_value_moves_by_less_than_one_level(numbers, bits):
    tensor, level = torch.tensor(numbers), (max(numbers) - min(numbers)) / (2**bits - 1)
    assert (through(FixedWidth(bits), tensor) - tensor).abs().max() <= level + 1e-3


@given(st.floats(0, 1), st.integers(1, 4))
def test_rounding_is_unbiased(value, bits):
    mean = through(FixedWidth(bits), torch.tensor([0, 1] + [value] * 20_000))[2:].mean()
    five_errors = 5 * 0.5 / (2**bits - 1) / 20_000**0.5
    assert mean == pytest.approx(value, abs=five_errors)


@pytest.mark.parametrize(
    ("span", "bits"), [(0, 1), (0.005, 1), (0.02, 1), (0.03, 2), (0.16, 4), (0.17, 5), (1e9, 24)]
)
def test_a_fixed_step_sets_the_width(span, bits):
    assert FixedStep(0.01).bits_for(span) == bits


def test_by_default_a_sign_stands_for_its_tensors_mean_magnitude():
    assert through(Signs(), torch.tensor([0.5, -1.0, 3.0])).tolist() == [1.5, -1.5, 1.5]


def test_signs_take_one_bit_and_zeros_fall_both_ways():
    assert through(Signs(1), torch.tensor([0.3, -1e-20, 5.0])).tolist() == [1, -1, 1]
    assert len(Signs(1).encode(torch.zeros(1001), torch.Generator())) == 126
    assert through(Signs(1), torch.zeros(10_000)).mean().abs() < 0.04


@given(st.lists(st.integers(-1, 1), max_size=30))
def test_votes_round_trip_at_five_a_byte(votes):
    data = pack_votes(torch.tensor(votes))
    assert len(data) == (len(votes) + 4) // 5
    assert unpack_votes(data, [len(votes)]).tolist() == votes


def test_a_byte_that_is_no_five_votes_is_an_error():
    with pytest.raises(WireError, match="damaged"):
        unpack_votes(bytes([243]), [5])


@pytest.mark.parametrize("bits", [1, 4, 8])
def test_values_on_the_grid_stay_there_across_many_chunks(bits):
    tensor = (torch.arange(200_001) % 2**bits).float()
    assert torch.equal(through(FixedWidth(bits), tensor), tensor)


def test_each_chunk_and_each_call_has_noise_of_its_own():
    tensor, generator = torch.tensor([0, 1] + [0.5] * (2 * CHUNK - 2)), torch.Generator()
    first, second = (FixedWidth(1).encode(tensor, generator)[8:] for _ in range(2))
    halves = [
        data[start : start + CHUNK // 8] for data in (first, second) for start in (0, CHUNK // 8)
    ]
    assert len({half[1:] for half in halves}) == 4
