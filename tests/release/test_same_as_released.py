"""Release 0.2.0's jobs and stored runs must give its payloads and results, bit for bit."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.jobs import REPOSITORY
from tests.release.record import NAMES, machine, record

pytestmark = pytest.mark.slow

RELEASE = "93d954b"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Another CPU or torch rounds differently, so there the release itself is run again."""
    recorded = json.loads(Path(__file__).with_name("0.2.0.json").read_text())
    if recorded["machine"] == machine():
        return recorded["results"]
    folder = tmp_path_factory.mktemp("release")
    packages = ["fl_lightning", "strategies", "clients", "configs"]
    archive = ["git", "archive", "--output", folder / "release.tar", RELEASE, *packages]
    if subprocess.run(archive, cwd=REPOSITORY, capture_output=True).returncode:
        pytest.skip("needs the machine that made the record, or the release in git's history")
    subprocess.run(["tar", "xf", "release.tar"], cwd=folder, check=True)
    command = [sys.executable, "-m", "tests.release.record", "again.json"]
    path = f"{REPOSITORY}{os.pathsep}{os.environ['PYTHONPATH']}"
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": path}, check=True)
    return json.loads((folder / "again.json").read_text())["results"]


@pytest.mark.parametrize("name", NAMES)
def test_it_is_what_the_release_gave(released, name):
    assert record(name) == released[name]
