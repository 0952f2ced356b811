import numpy as np
import pytest

from fl_lightning.codecs.base import Context
from fl_lightning.codecs.eden import Eden
from fl_lightning.codecs.feedback import EF21, ErrorFeedback
from fl_lightning.codecs.floats import Float32
from fl_lightning.codecs.isolated import Isolated
from fl_lightning.codecs.per_tensor import PerTensor
from fl_lightning.codecs.qsgd import QSGD
from fl_lightning.codecs.quantizers import FixedStep, FixedWidth
from fl_lightning.codecs.round import Round
from fl_lightning.codecs.signs import Signs
from fl_lightning.codecs.spec import ModelSpec
from fl_lightning.codecs.topk import TopK

COARSE = [
    *map(PerTensor, [TopK(0.1), FixedWidth(1), FixedStep(10), QSGD(2, "tensor")]),
    *map(Isolated, [Eden(0.2), Round(4)]),
]


def received(codec, *changes):
    sender = receiver = None
    for key, values in enumerate(changes):
        change = {"w": np.asarray(values, np.float32)}
        context = Context(key, ModelSpec.of(change))
        payload, sender = codec.encode(change, sender, context)
        decoded, receiver = codec.decode(payload, receiver, context)
        yield decoded["w"].tolist()


def test_error_feedback_adds_what_was_left_out_to_the_next_change():
    codec, change = ErrorFeedback(PerTensor(TopK(0.5))), [1.5, -3, 2, 0.5]
    assert list(received(codec, change, change)) == [[0, -3, 2, 0], [3, -3, 0, 0]]


def test_ef21_sends_the_news_about_an_estimate_that_both_sides_keep():
    codec = EF21(PerTensor(TopK(0.5)))
    # Δ − g is (1.5, 0, −0.25, 0.5) in the second round.
    decoded = received(codec, [1.5, -3, 2, 0.5], [1.5, -3, 1.75, 0.5])
    assert list(decoded) == [[0, -3, 2, 0], [1.5, -3, 2, 0.5]]


def test_ef21_with_the_identity_changes_nothing():
    changes = [[1, 2], [-4, 0.5], [0, 8]]
    assert list(received(EF21(PerTensor(Float32())), *changes)) == changes


@pytest.mark.parametrize("codec", [*COARSE, PerTensor(Signs(3))], ids=str)
def test_all_arrives_in_the_end_even_through_a_codec_that_errs_by_more_than_its_input(codec):
    change = np.random.default_rng(0).standard_normal(256)
    mean = np.mean(list(received(ErrorFeedback(codec), *[change] * 400)), axis=0)
    assert np.linalg.norm(mean - change) < 0.1 * np.linalg.norm(change)


@pytest.mark.parametrize("codec", COARSE, ids=str)
def test_ef21s_estimate_converges_to_a_steady_change(codec):
    change = np.random.default_rng(0).standard_normal(256)
    *_, last = received(EF21(codec), *[change] * 100)
    assert np.linalg.norm(last - change) < 0.05 * np.linalg.norm(change)
