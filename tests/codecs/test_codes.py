import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fl_lightning.codecs.codes import read_codes, write_codes
from fl_lightning.codecs.packing import pack
from fl_lightning.codecs.payload import WireError
from fl_lightning.codecs.qsgd import QSGD
from fl_lightning.codecs.quantizers import FixedWidth
from fl_lightning.codecs.signs import pack_votes, unpack_votes
from fl_lightning.codecs.topk import TopK


def biased_bits(count, share, seed=0):
    return (torch.rand(count, generator=torch.Generator().manual_seed(seed)) < share).byte()


def entropy_bytes(bits):
    p = bits.float().mean().item()
    return -len(bits) * (p * math.log2(p) + (1 - p) * math.log2(1 - p)) / 8


@given(st.integers(1, 24), st.integers(1, 600), st.floats(0, 1), st.booleans(), st.integers(0, 99))
def test_codes_come_back_exactly_and_never_take_more_than_packed(bits, count, share, related, seed):
    generator = torch.Generator().manual_seed(seed)
    base, other = torch.randint(2**bits, (2, count), generator=generator)
    codes = torch.where(biased_bits(count, share, seed).bool(), other, base if related else 0)
    against = base if related else None
    data = write_codes(codes, bits, True, against)
    assert len(data) <= math.ceil(count * bits / 8)
    assert read_codes(data, count, bits, True, against).tolist() == codes.tolist()


def test_the_length_is_within_two_percent_of_shannons():
    bits = biased_bits(100_000, 0.05)
    assert 1 < len(write_codes(bits, 1, True)) / entropy_bytes(bits) < 1.02


def test_against_the_bits_that_the_reader_holds_only_the_flips_cost():
    held, flips = biased_bits(100_000, 0.5), biased_bits(100_000, 0.05, seed=1)
    assert len(write_codes(held ^ flips, 1, True, held)) < 1.02 * entropy_bytes(flips)


def test_random_codes_fall_back_to_plain_packing():
    bits = biased_bits(5000, 0.5)
    assert write_codes(bits, 1, True) == pack(bits, 1)


def test_every_cut_flipped_bit_or_added_byte_is_an_error(damaged):
    for data in damaged(write_codes(biased_bits(2000, 0.05), 1, True)):
        with pytest.raises(WireError, match="damaged"):
            read_codes(data, 2000, 1, True)


@pytest.mark.parametrize(
    "codec", [FixedWidth(4, True), QSGD(4, 300, True), TopK(0.05, True)], ids=str
)
def test_a_streams_checksum_covers_the_numbers_that_give_it_meaning(codec, damaged):
    values = biased_bits(1200, 0.05).float()
    for data in damaged(codec.encode(values, torch.Generator())):
        with pytest.raises(WireError):
            codec.decode(data, values.shape)


def test_a_stream_is_not_read_as_another_tensors():
    with pytest.raises(WireError, match="not for this model"):
        read_codes(write_codes(biased_bits(2000, 0.05), 1, True), 2001, 1, True)


def test_votes_are_entropy_coded_only_where_that_beats_base_three():
    even = torch.arange(3000) % 3 - 1
    assert pack_votes(even, entropy=True) == pack_votes(even)
    untied = 2 * biased_bits(3000, 0.5).long() - 1
    data = pack_votes(untied, entropy=True)
    assert len(data) < 3000 / 8 + 12
    assert unpack_votes(data, [3000], entropy=True).tolist() == untied.tolist()
