"""The commands of docs/flower.md. A SuperNode imports torch for each message, so runs are short."""

import json
import shutil
import socket
from contextlib import closing
from pathlib import Path

import pytest

import fl_lightning
from tests.flower.sites.relay import free_port
from tests.jobs import REPOSITORY, outcome
from tests.pages import Terminals, blocks, wait_until

pytestmark = pytest.mark.slow

SIMULATIONS, FLOWERS_SIMULATION, SERVERS, SUBMISSION = blocks("flower.md", "sh")
APP, CONNECTION = blocks("flower.md", "toml")
JOB = '[model]\nname = "own.py:net"\n[data]\ntrain_size = 100\n[method]\nname = "fedpaq"\n'
MODEL = "from torch import nn\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))"


@pytest.fixture
def shell(tmp_path_factory):
    """The working directory has an app with its own model and config, in `app`."""
    Path("app").mkdir()
    for name, text in {"pyproject.toml": APP, "job.toml": JOB, "own.py": MODEL}.items():
        Path("app", name).write_text(text)
    settings = {
        "FLWR_HOME": str(Path("flwr").absolute()),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    with closing(Terminals(tmp_path_factory.mktemp("wheel"), **settings)) as shell:
        yield shell


def assert_as_local(folder, log):
    assert json.loads((folder / "summary.json").read_text())["status"] == "finished", log
    job = {"data.clients": 2, "train.rounds": 1, "engine.name": "local"}
    assert outcome(folder) == outcome(fl_lightning.run("app/job.toml", job).folder)


def test_an_app_of_your_own_runs_on_a_superlink_in_another_folder(shell):
    port = free_port()
    Path("flwr").mkdir()
    Path("flwr/config.toml").write_text(CONNECTION.replace("8000", str(port)))
    link, *nodes = SERVERS.replace("8000", str(port)).splitlines()
    shell.start(f"{link} --port {port}")

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(is_listening)
    for number, node in enumerate(nodes):
        shell.start(node.replace(str(9094 + number), str(free_port())))
    log = shell.run(SUBMISSION, cwd="app")
    assert Path("runs/trial/summary.json").exists(), log
    assert_as_local(Path("runs/trial"), log)


def test_it_runs_in_flowers_own_simulation(shell):
    log = shell.run(FLOWERS_SIMULATION, cwd="app")
    folders = list(Path("app/runs").glob("*"))
    assert len(folders) == 1, log
    assert_as_local(folders[0], log)


def test_flower_simulation_runs_this_project_and_its_example(shell):
    shutil.copy(REPOSITORY / "pyproject.toml", ".")
    shutil.copytree(REPOSITORY / "examples/compressed-app", "examples/compressed-app")
    ours, example = map(shell.run, SIMULATIONS.splitlines())
    assert "round 3/3" in ours
    assert "× less" in example
