import gc
import logging
import os
import runpy
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Before Ray or Flower is imported: whatever they write goes to a home of their own.
_home = tempfile.TemporaryDirectory(prefix="fl-home-")
Path(_home.name, "ray_bootstrap_config.yaml").write_text("{}")
os.environ["HOME"] = _home.name
# Tests run side by side, and threads that wait for a busy core spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
_quick_start = Path(__file__).with_name("quick_start")
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.getenv("PYTHONPATH"), str(_quick_start)])
)
runpy.run_path(str(_quick_start / "sitecustomize.py"))

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup():
    """Keep the libraries' objects from the collector, which takes a second to go through them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command in this process; return its exit status, output and errors."""
    from fl_lightning.cli.main import main

    log = logging.getLogger("fl_lightning")
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["fl-lightning", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return call
