"""Logits here are logarithms of probabilities, so that each term can be worked by hand."""

from math import log

import pytest
import torch
from fl_lightning.strategies.heterosfl import distillation_over, shared_losses, under_represented
from fl_lightning.strategies.split import JoinedBatch, calibrated, calibration_offsets

from fl_lightning.settings.split import HeteroSFLSettings
from fl_lightning.tasks.base import build_task, kl_divergence
from fl_lightning.tasks.spec import TaskSpec
from tests.jobs import small_training

TASK = build_task(TaskSpec.of_tensors(None, tuple("abc")))
NARROW, MEDIUM, WIDE = [1 / 2, 1 / 4, 1 / 4], [1 / 4, 1 / 2, 1 / 4], [1 / 8, 1 / 8, 3 / 4]
FIRST, SECOND = torch.tensor([True, False, False]), torch.tensor([False, True, False])
W2N = 1 / 8 * log(1 / 4) + 1 / 8 * log(1 / 2) + 3 / 4 * log(3)
W2M = 1 / 8 * log(1 / 2) + 1 / 8 * log(1 / 4) + 3 / 4 * log(3)
M2N = 1 / 4 * log(1 / 2) + 1 / 2 * log(2)
N2W = 1 / 2 * log(4) + 1 / 2 * log(4 / 7)  # the first class against the other two together
N2M = 1 / 2 * log(2) + 1 / 2 * log(2 / 3)
M2W = 1 / 2 * log(4) + 1 / 2 * log(4 / 7)  # the second class against the other two


def logits(*rows):
    return torch.tensor(rows).log().requires_grad_()


def losses(by_width, rare, offsets=(0.0, 0.0, 0.0), **settings):
    """One example of class 0 from each width."""
    count = len(by_width)
    rows = {width: slice(index, index + 1) for index, width in enumerate(by_width)}
    labels = torch.zeros(count, dtype=torch.long)
    batch = JoinedBatch(None, labels, torch.tensor([offsets] * count), rows)
    return shared_losses(
        by_width, batch, rare, HeteroSFLSettings(name="heterosfl", **settings), TASK
    )


def test_calibration_lowers_the_logits_of_classes_that_a_client_has_few_of():
    offsets = calibration_offsets(torch.tensor([16, 0, 1]), tau=2 * log(2), floor=1)
    assert offsets.tolist() == pytest.approx([log(2), log(4), log(4)])
    # Equal logits become weights of 1/2, 1/4 and 1/4.
    loss = TASK.example_losses(calibrated(torch.zeros(2, 3), offsets), torch.tensor([0, 1]))
    assert loss.tolist() == pytest.approx([log(2), log(4)])


def test_two_groups():
    by_width = {1: logits(NARROW, NARROW), 16: logits(WIDE)}
    expected = [log(2), log(8) + W2N + 3 * N2W]
    assert losses(by_width, {16: FIRST}, alpha=3).tolist() == pytest.approx(expected)


def test_every_term_sees_calibrated_logits():
    # Halving the last class turns these into NARROW and WIDE.
    narrow, wide = [2 / 5, 1 / 5, 2 / 5], [1 / 14, 1 / 14, 12 / 14]
    by_width = {1: logits(narrow, narrow), 16: logits(wide)}
    values = losses(by_width, {16: FIRST}, offsets=(0, 0, log(2)), alpha=3)
    assert values.tolist() == pytest.approx([log(2), log(8) + W2N + 3 * N2W])


def test_without_wide_to_narrow_the_narrow_width_learns_from_the_label():
    by_width = {1: logits(NARROW, NARROW), 16: logits(WIDE)}
    expected = [log(2), log(8) + log(2) + 3 * N2W]
    assert losses(by_width, {16: FIRST}, alpha=3, w2n=False).tolist() == pytest.approx(expected)


def test_three_groups_give_equations_9_10_and_11():
    by_width = {1: logits(NARROW, NARROW, NARROW), 4: logits(MEDIUM, MEDIUM), 16: logits(WIDE)}
    expected = [log(2), log(4) + 2 * N2M + M2N, log(8) + 2 * M2W + W2M + 2 * N2M + M2N]
    assert losses(by_width, {4: FIRST, 16: SECOND}, alpha=2).tolist() == pytest.approx(expected)


def test_no_rare_class_shares_nothing_and_all_rare_needs_no_bucket():
    student, teacher = logits(NARROW), logits(WIDE)
    assert distillation_over(torch.zeros(3, dtype=torch.bool), student, teacher).item() == 0
    assert distillation_over(torch.ones(3, dtype=torch.bool), student, teacher).item() == (
        pytest.approx(W2N)
    )


def test_no_gradient_flows_into_a_teacher():
    student, teacher = logits(NARROW), logits(WIDE)
    (kl_divergence(student, teacher) + distillation_over(FIRST, student, teacher)).backward()
    assert teacher.grad is None

    narrow, wide = logits(NARROW, NARROW), logits(WIDE)
    losses({1: narrow, 16: wide}, {16: FIRST}, alpha=1)[1].backward()
    # Only as a student: softmax − teacher for the narrow side; for the wide side, softmax − label
    # and, within each bucket, its share of (student − teacher).
    assert narrow.grad[1].tolist() == pytest.approx([3 / 8, 1 / 8, -1 / 2])
    expected = [-7 / 8 - 3 / 8, 1 / 8 + 3 / 8 / 7, 3 / 4 + 3 / 8 * 6 / 7]
    assert wide.grad[0].tolist() == pytest.approx(expected)


def test_a_class_is_under_represented_below_theta_of_its_examples():
    held, total = torch.tensor([9, 10, 0, 0]), torch.tensor([100, 100, 5, 0])
    assert under_represented(held, total, theta=0.1).tolist() == [True, False, True, False]


def test_a_width_is_reached_by_its_own_clients_and_all_wider_ones():
    job = {"method.name": "heterosfl", "method.channels": [1, 2, 4], "model.cut": 1}
    strategy = small_training(job).strategy
    counts = {1: [95, 90, 0], 2: [5, 5, 50], 4: [0, 5, 50]}
    strategy.counts = {k: torch.tensor(counts[width]) for k, width in enumerate(strategy.width_of)}
    assert strategy.rare_classes(2).tolist() == [True, False, False]
    assert strategy.rare_classes(4).tolist() == [True, True, False]
