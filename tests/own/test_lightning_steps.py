"""A LightningModule is taken at its word."""

import pytest
import torch
import torch.nn.functional as F
from lightning import LightningModule
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

import fl_lightning
from tests.jobs import outcome
from tests.tasks.jobs import JOBS, run, trained

UNLABELLED = tuple(TensorDataset(split.tensors[0]) for split in JOBS["classes"][2])


class Autoencoder(LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 3), nn.Linear(3, 6))

    def training_step(self, batch):
        loss = F.mse_loss(self.layers(batch[0]), batch[0])
        self.log("fit", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", F.mse_loss(self.layers(batch[0]), batch[0]))
        self.log("spread", self.layers(batch[0]).abs().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2)


def test_what_its_step_logs_on_unlabelled_batches_becomes_columns():
    result = run(model=Autoencoder, data=UNLABELLED)
    (inputs,), row = UNLABELLED[1].tensors, result.metrics[-1]
    output = trained(Autoencoder, result).layers(inputs)
    assert row["val_loss"] == pytest.approx(F.mse_loss(output, inputs).item(), rel=1e-5)
    assert row["spread"] == pytest.approx(output.abs().mean().item(), rel=1e-5)
    assert (result.summary["score"], result.summary["score_mode"]) == ("val_loss", "min")
    assert "accuracy" not in row


def test_a_score_whose_name_does_not_tell_its_direction_is_asked_about():
    job = {"task.score": "spread", "model.name": Autoencoder, "data.name": UNLABELLED}
    with pytest.raises(fl_lightning.InputError, match=r"task\.mode=min or max"):
        run(job)
    result = run(job | {"task.mode": "max", "data.validation": 0.2})
    best = max(result.metrics, key=lambda row: row["validation_spread"])
    assert result.summary["best_round"] == best["round"]


class Watched(Autoencoder):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        # No epoch is good enough, so the rate is next to nothing after the first.
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, "max", factor=1e-20, patience=0, threshold=100
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "fit"}}


def test_a_scheduler_can_watch_what_training_logs():
    def loss(model, epochs):
        return run({"train.local_epochs": epochs}, model=model, data=UNLABELLED).score

    assert loss(Watched, 5) == pytest.approx(loss(Watched, 2), rel=1e-6)
    assert loss(Autoencoder, 5) < loss(Watched, 5)


class Silent(Autoencoder):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


def test_a_loss_that_is_not_returned_is_empty():
    rows = run(model=Silent, data=UNLABELLED).metrics
    assert [row["train_loss"] for row in rows] == [None, None]
    assert rows[1]["val_loss"] < rows[0]["val_loss"]


class Ragged(list):
    """Rows of ones, whose class says whether they are long."""

    @staticmethod
    def collate_fn(items):
        rows, labels = zip(*items, strict=True)
        return pad_sequence(list(rows), batch_first=True), torch.tensor(labels)


class Summed(nn.Linear):
    def forward(self, rows):
        return super().forward(rows.sum(1, keepdim=True) - 3.5)


def test_a_datasets_collate_fn_pads_its_batches():
    data = Ragged((torch.ones(1 + row % 6), int(row % 6 > 2)) for row in range(60))
    job = {"model.name": lambda: Summed(1, 2), "data.name": (data, data), "train.lr": 0.5}
    result = run(job)
    assert result.accuracy == 1
    assert outcome(result.folder) == outcome(run(job).folder)
