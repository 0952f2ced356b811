import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl_lightning.codecs.thrift.trellis import best_bits, signs_of


def test_a_lone_one_spells_out_the_masks_of_the_usual_rate_half_code():
    parities = (1 - signs_of(np.array([1, 0, 0, 0, 0, 0, 0]), 14)) / 2
    assert parities.reshape(2, 7)[:, ::-1].tolist() == [
        [int(digit) for digit in f"{mask:07b}"] for mask in (0o133, 0o171)
    ]


@given(st.integers(1, 9), st.integers(0, 400), st.integers(0, 99))
def test_no_other_bits_do_better(length, more, seed):
    values = np.random.default_rng(seed).standard_normal(length + more, np.float32)
    (bits,) = best_bits([values], [length])
    every = itertools.product((0, 1), repeat=length)
    best = max(values @ signs_of(np.array(other), len(values)) for other in every)
    assert values @ signs_of(bits, len(values)) == pytest.approx(best, abs=1e-3)


def test_signs_that_are_a_codeword_are_found_exactly_across_runs_and_batches():
    rng = np.random.default_rng(0)
    sizes = [(70_001, 150_000), (1, 1), (257, 257), (300, 1000)]
    words = [rng.integers(2, size=length) for length, _ in sizes]
    signs = [signs_of(word, count) for word, (_, count) in zip(words, sizes, strict=True)]
    for word, found in zip(words, best_bits(signs, [len(word) for word in words]), strict=True):
        assert np.array_equal(word, found)
