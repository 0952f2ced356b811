import math
import struct

import pytest
import torch

from fl_lightning.codecs.backend import TORCH
from fl_lightning.codecs.payload import WireError
from fl_lightning.codecs.qsgd import QSGD


def test_the_bytes_are_each_buckets_l2_norm_and_the_levels():
    tensor = torch.tensor([2.0, -2.0, 1.0, 0.0, 0.0, 0.0, -7.0])
    data = QSGD(bits=3, bucket=3).encode(tensor, torch.Generator())
    codes = [5, 1, 4, 3, 3, 3, 0]
    packed = sum(code << 3 * i for i, code in enumerate(codes)).to_bytes(3, "little")
    assert data == struct.pack("<3f", 3, 0, 7) + packed
    torch.testing.assert_close(QSGD(3, 3).decode(data, [7], TORCH), tensor)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_it_is_unbiased_and_within_the_papers_variance_bound(bits):
    generator = torch.Generator().manual_seed(0)
    codec, tensor = QSGD(bits, "tensor"), torch.randn(64, generator=generator)
    draws = torch.stack(
        [codec.decode(codec.encode(tensor, generator), [64], TORCH) for _ in range(500)]
    )
    s = 2 ** (bits - 1) - 1
    bound = min(64 / s**2, math.sqrt(64) / s) * tensor.square().sum()
    assert (draws - tensor).square().sum(1).mean() <= bound
    assert (draws.mean(0) - tensor).square().sum() <= 2 * bound / 500


@pytest.mark.parametrize("data", [struct.pack("<fB", math.nan, 1), struct.pack("<fB", 1, 3)])
def test_an_impossible_norm_or_level_is_an_error(data):
    with pytest.raises(WireError, match="damaged"):
        QSGD(2, 4).decode(data, [1])
