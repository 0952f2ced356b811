import csv

import pytest
from lightning.pytorch.loggers import CSVLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fl_lightning
from tests.jobs import SMALL


def test_tensorboard_gets_each_round_once_across_a_resume():
    fl_lightning.run("digits", SMALL, out="a", loggers="tensorboard")
    result = fl_lightning.resume("a", {"train.rounds": 5}, loggers="tensorboard")
    events = EventAccumulator("a/tensorboard").Reload().Scalars("accuracy")
    assert [event.step for event in events] == [1, 2, 3, 4, 5]
    assert [e.value for e in events] == pytest.approx([row["accuracy"] for row in result.metrics])


def test_any_lightning_logger_will_do(tmp_path):
    result = fl_lightning.run("digits", SMALL, loggers=[CSVLogger("logs", name="", version="")])
    with (tmp_path / "logs/metrics.csv").open() as file:
        assert sum(int(row["uplink_bytes"]) for row in csv.DictReader(file)) == result.uplink_bytes
    with pytest.raises(fl_lightning.InputError, match="is no Lightning logger"):
        fl_lightning.run("digits", SMALL, loggers=["wandb"])
