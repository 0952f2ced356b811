import logging
import sys

import pytest

from fl_lightning.cli.main import main


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command in this process; return its exit status, output and errors."""
    log = logging.getLogger("fl_lightning")
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["fl-lightning", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return call
