"""Small real jobs for tests to run."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fl_lightning
from fl_lightning.data.federation import load_federation
from fl_lightning.engines.worker import Job
from fl_lightning.settings.reader import read_config
from fl_lightning.training.loop import Training
from fl_lightning.training.runner import open_engine

REPOSITORY = Path(__file__).parents[1]
COMMAND = str(Path(sys.executable).with_name("fl-lightning"))
SMALL = {
    "data.clients": 3,
    "data.train_size": 100,
    "data.test_size": 60,
    "model.widths": [4, 8],
    "train.rounds": 3,
    "engine.name": "local",
    "engine.device": "cpu",
}


def small_config(overrides=None):
    return read_config("digits", SMALL | (overrides or {}))


def small_job(overrides=None):
    config = small_config(overrides)
    return Job(config, load_federation(config))


def small_training(overrides=None):
    return Training(open_engine(small_job(overrides)))


def small_run(overrides=None, out=None):
    return fl_lightning.run("digits", SMALL | (overrides or {}), out=out)


def finish(training):
    while not training.finished:
        training.run_round()
    return timeless(training.rows)


def timeless(rows):
    return [{key: value for key, value in row.items() if key != "wall_seconds"} for row in rows]


def read_metrics(folder):
    with Path(folder, "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def outcome(folder):
    """All of a run that must repeat exactly."""
    return timeless(read_metrics(folder)), Path(folder, "model.safetensors").read_bytes()


def words(overrides):
    return [f"{key}={value}" for key, value in overrides.items()]


def command(*arguments, **environment):
    return subprocess.run(
        [COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=240,
        env=os.environ | environment,
    )


def reference_job(name="reference.toml"):
    path = REPOSITORY.parent / "shared" / "jobs" / name
    if not path.exists():
        pytest.skip("needs the reference jobs and their CIFAR-10 sample beside the repository")
    return path


def record_payloads(engine):
    """Return a list that fills with (direction, client, payload) as the engine's workers run."""
    seen, call = [], engine._call

    def payloads(direction, messages, node_of):
        for message in messages:
            arrays = message.content["payload"]
            client = engine.get_node_ids().index(node_of(message.metadata))
            seen.append((direction, client, {name: array.data for name, array in arrays.items()}))

    def recording(worker, method, *arguments):
        pending = call(worker, method, *arguments)
        if method != "handle":
            return pending

        def result():
            replies = pending()
            payloads("downlink", arguments[0], lambda metadata: metadata.dst_node_id)
            payloads("uplink", replies, lambda metadata: metadata.src_node_id)
            return replies

        return result

    engine._call = recording
    return seen


def simulate(*arguments):
    program = Path(COMMAND).with_name("flower-simulation")
    return subprocess.run(
        [program, *map(str, arguments)], capture_output=True, text=True, timeout=240
    )
