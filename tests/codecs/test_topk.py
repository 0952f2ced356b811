import struct

import pytest
import torch

from fl_lightning.codecs.backend import TORCH
from fl_lightning.codecs.payload import WireError
from fl_lightning.codecs.topk import TopK


def test_the_bytes_are_the_largest_values_and_their_positions():
    tensor = torch.tensor([[0.1, -5.0, 0.0, 3.0], [0.2, 0.3, 4.0, 0.0]])
    data = TopK(0.25).encode(tensor, None)
    assert data == struct.pack("<2f", -5, 4) + bytes([0b110_001])
    assert TopK(0.25).decode(data, (2, 4)).tolist() == [[0, -5, 0, 0], [0, 0, 4, 0]]


@pytest.mark.parametrize(
    ("fraction", "count", "length"),
    [(0.07, 100, 28 + 7), (0.01, 1000, 40 + 13), (0.5, 1000, 2000 + 125), (1e-9, 1, 4 + 1)],
)
def test_positions_are_a_list_or_a_mask_whichever_is_shorter(fraction, count, length):
    tensor = torch.arange(1.0, count + 1)
    data = TopK(fraction).encode(tensor, None)
    assert len(data) == length
    kept = TopK(fraction).decode(data, [count], TORCH)
    assert torch.equal(kept, tensor * (tensor > count - max(1, round(fraction * count))))


def test_entropy_coded_positions_cost_what_a_mask_of_that_density_holds():
    tensor = torch.randn(20_000, generator=torch.Generator().manual_seed(0))
    plain, coded = (TopK(0.05, entropy).encode(tensor, None) for entropy in (False, True))
    assert len(coded) - 4000 == pytest.approx(20_000 * 0.2864 / 8, rel=0.03)
    assert torch.equal(
        TopK(0.05, True).decode(coded, [20_000], TORCH), TopK(0.05).decode(plain, [20_000], TORCH)
    )


@pytest.mark.parametrize("positions", [0b001_110, 0b001_001, 0b111_001])
def test_positions_out_of_order_or_range_are_an_error(positions):
    with pytest.raises(WireError, match="positions are damaged"):
        TopK(0.25).decode(bytes(8) + bytes([positions]), [7])


@pytest.mark.parametrize("levels", [3, 2**20], ids=["ties", "no ties"])
def test_the_positions_are_those_of_torchs_topk(levels):
    values = torch.randint(levels, (500,), generator=torch.Generator().manual_seed(0)).float()
    expected = values.topk(40, sorted=False).indices.sort().values
    assert TORCH.largest(values, 40).tolist() == expected.tolist()


def test_a_small_tensor_can_be_sent_whole_and_without_positions():
    codec, tensor = TopK(0.25, dense_up_to=4), torch.tensor([[1.0, -5.0], [0.5, 3.0]])
    data = codec.encode(tensor, None)
    assert data == struct.pack("<4f", 1, -5, 0.5, 3)
    assert torch.equal(codec.decode(data, (2, 2), TORCH), tensor)
    assert len(codec.encode(torch.arange(5.0), None)) == 2 * 4 + 1
    with pytest.raises(WireError):
        codec.decode(data + bytes(4), (2, 2))
