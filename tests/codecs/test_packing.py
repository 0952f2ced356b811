import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fl_lightning.codecs.packing import MAX_BITS, pack, unpack
from fl_lightning.codecs.payload import WireError


def packed_by_big_integer(codes, bits):
    number = sum(code << (bits * index) for index, code in enumerate(codes))
    return number.to_bytes(-(-len(codes) * bits // 8), "little")


@pytest.mark.parametrize(("bits", "length"), [(1, 126), (3, 376), (4, 501), (8, 1001)])
def test_1001_codes_take_their_true_width(bits, length):
    assert len(pack(torch.ones(1001), bits)) == length


@pytest.mark.parametrize("bits", range(1, MAX_BITS + 1))
def test_every_width_and_length_round_trips(bits):
    generator = torch.Generator().manual_seed(bits)
    for count in [*range(18), 1001]:
        codes = torch.randint(2**bits, (count,), generator=generator)
        data = pack(codes, bits)
        assert data == packed_by_big_integer(codes.tolist(), bits)
        assert unpack(data, count, bits).tolist() == codes.tolist()


@given(st.data(), st.integers(1, MAX_BITS))
def test_any_codes_round_trip(data, bits):
    codes = data.draw(st.lists(st.integers(0, 2**bits - 1), max_size=40))
    assert unpack(pack(torch.tensor(codes), bits), len(codes), bits).tolist() == codes


def test_the_order_is_row_major_in_any_memory_format():
    codes = torch.arange(24).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    assert pack(codes, 8) == bytes(range(24))


@pytest.mark.parametrize("length", [0, 3, 5])
def test_a_wrong_length_is_an_error(length):
    with pytest.raises(WireError, match=f"must take 4 bytes, but {length} arrived"):
        unpack(bytes(length), 10, 3)


@pytest.mark.parametrize("bits", [3, 5, 6, 7])
def test_a_long_series_of_odd_width_is_numpys_bits_in_a_row(bits):
    codes = np.random.default_rng(bits).integers(2**bits, size=300_001, dtype=np.uint8)
    in_a_row = np.unpackbits(codes[:, None], axis=1, count=bits, bitorder="little")
    data = pack(codes, bits)
    assert data == np.packbits(in_a_row, bitorder="little").tobytes()
    assert np.array_equal(unpack(data, len(codes), bits), codes)
