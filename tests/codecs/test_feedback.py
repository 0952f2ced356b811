import pytest
import torch

from fl_lightning.codecs.feedback import encode_keeping_error
from fl_lightning.codecs.qsgd import QSGD
from fl_lightning.codecs.quantizers import FixedStep, FixedWidth
from fl_lightning.codecs.signs import Signs
from fl_lightning.codecs.topk import TopK


def test_the_residual_is_what_the_bytes_leave_out():
    data, residual = encode_keeping_error(TopK(0.5), torch.tensor([1.0, -3.0, 2.0, 0.5]), None)
    assert TopK(0.5).decode(data, [4]).tolist() == [0, -3, 2, 0]
    assert residual.tolist() == [1, 0, 0, 0.5]


@pytest.mark.parametrize(
    "codec", [TopK(0.1), FixedWidth(1), FixedStep(10), QSGD(2, "tensor"), Signs(3)], ids=str
)
def test_all_arrives_in_the_end_even_through_a_codec_that_errs_by_more_than_its_input(codec):
    generator = torch.Generator().manual_seed(0)
    update = torch.randn(256, generator=generator)
    arrived, residual = torch.zeros(256), torch.zeros(256)
    for _ in range(400):
        data, residual = encode_keeping_error(codec, update + residual, generator)
        arrived += codec.decode(data, [256])
    assert (arrived / 400 - update).norm() < 0.1 * update.norm()
