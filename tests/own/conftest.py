import sys

import pytest

import fl_lightning
from tests.own import things


@pytest.fixture(autouse=True)
def _path_restored(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def own_run():
    """Run three clients on `things.clouds`, unless told otherwise."""

    def run(overrides=None, **own):
        job = {
            "engine.name": "local",
            "data.clients": 3,
            "train.rounds": 4,
            "method.name": "fedavg",
        }
        own = {"model": things.mlp, "data": things.clouds} | own
        return fl_lightning.run("digits", job | (overrides or {}), **own)

    return run
