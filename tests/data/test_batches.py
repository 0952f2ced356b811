import numpy as np
import pytest
import torch

from fl_lightning.data.batches import Batches, Normalise, augment, draw_shifts
from fl_lightning.seeding import Draw
from tests.jobs import small_job, small_training


def test_each_epoch_holds_every_example_once_in_a_new_order():
    job = {"train.local_epochs": 2, "train.batch_size": 16}
    shard = small_training(job).engine._worker._nodes[0].shard
    batches = list(Batches(shard, round_=1))
    assert [len(labels) for _, labels in batches] == [16, 16, 2] * 2
    first, second = (torch.cat([y for _, y in epoch]) for epoch in (batches[:3], batches[3:]))
    assert sorted(first) == sorted(second) == sorted(shard.examples.labels)
    assert not torch.equal(first, second)


def test_training_pixels_come_out_standardised():
    federation = small_job().federation
    inputs = Normalise(federation.task, torch.device("cpu"))(federation.train.inputs)
    assert inputs.shape == (100, 1, 8, 8)
    assert (inputs.mean(), inputs.std(correction=0)) == pytest.approx((0, 1), abs=1e-5)


@pytest.mark.parametrize("mirror", [False, True])
def test_augmenting_gives_every_shift_and_nothing_else(mirror):
    image = np.arange(1, 8 * 9 * 2 + 1, dtype=np.uint8).reshape(8, 9, 2)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    crops = [padded[y : y + 8, x : x + 9] for y in range(3) for x in range(3)]
    crops += [crop[:, ::-1] for crop in crops if mirror]
    images = torch.from_numpy(image).expand(400, -1, -1, -1)
    augmented = augment(images, draw_shifts([Draw(0, "")], 400, images, mirror))
    assert {one.numpy().tobytes() for one in augmented} == {crop.tobytes() for crop in crops}


def test_validation_examples_are_taken_from_the_clients():
    federation = small_job({"data.validation": 0.25}).federation
    training, validation = (
        {image.numpy().tobytes() for image in examples.inputs}
        for examples in (federation.train, federation.held_out["validation"])
    )
    assert (len(training), len(validation), len(training | validation)) == (75, 25, 100)
