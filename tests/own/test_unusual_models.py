"""Models and rows as people publish them."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fl_lightning
from fl_lightning.data.items import as_tensors
from tests.jobs import outcome
from tests.tasks.jobs import JOBS, run

_, MLP, DATA = JOBS["classes"]


def test_a_head_may_be_wider_than_the_labels_seen():
    assert run({"train.lr": 0.5}, model=lambda: nn.Linear(6, 10), data=DATA).accuracy > 0.7


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("hook", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_weights_that_a_hook_computes_are_trained(hook):
    rows = run(model=hook(nn.Linear(6, 3)), data=DATA).metrics
    assert rows[1]["loss"] < rows[0]["loss"]


@pytest.mark.parametrize("key", ["label", "fine_label"])
def test_a_rows_id_and_owner_are_no_inputs(key):
    rows = tuple(
        [{"id": n, "image": x, key: int(y), "writer": n % 3} for n, (x, y) in enumerate(split)]
        for split in DATA
    )
    assert (
        outcome(run(model=MLP, data=rows).folder)[0] == outcome(run(model=MLP, data=DATA).folder)[0]
    )


def test_a_sixteen_bit_image_in_a_dataset_does_not_wrap_around():
    image = Image.fromarray(np.array([[0, 40_000, 65_535]], np.uint16))
    assert as_tensors(image).flatten().tolist() == pytest.approx([0, 40_000 / 65_535, 1])


class Overwriting(nn.Linear):
    """It tests in batches of up to 8, and returns the same memory each time, as CUDA graphs do."""

    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("output", torch.zeros(8, 3), persistent=False)

    def forward(self, rows):
        scores = super().forward(rows)
        return scores if self.training else self.output[: len(rows)].copy_(scores)


def test_a_test_takes_batches_no_larger_than_training_and_copies_their_outputs():
    job = {"train.batch_size": 8, "task.metrics": ["auroc"]}
    plain = run(job, model=lambda: nn.Linear(6, 3), data=DATA)
    assert run(job, model=Overwriting, data=DATA).score == plain.score


class Complex(nn.Linear):
    def __init__(self):
        super().__init__(6, 3, dtype=torch.cfloat)

    def forward(self, rows):
        return super().forward(rows.cfloat()).abs()


class WithAuxiliaryOutput(nn.Linear):
    def forward(self, rows):
        return (super().forward(rows), rows) if self.training else super().forward(rows)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Complex(), "complex"),
        (MLP().append(nn.Softmax(1)), "ends in a softmax"),
        (WithAuxiliaryOutput(6, 3), "in training mode, forward returns"),
    ],
)
def test_a_model_that_would_train_wrongly_is_refused(model, cause):
    with pytest.raises(fl_lightning.InputError, match=cause):
        run(model=model, data=DATA)
