"""Running a command so that it ends in one line and the right status, whatever goes wrong."""

import logging
import sys
from typing import NoReturn

import click
import typer

from fl_lightning.errors import InputError, RunError


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time: a live progress bar replaces it, to print above itself.
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def _stop(status: int, message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)


def run_command(app: typer.Typer, name: str) -> None:
    log = logging.getLogger("fl_lightning")
    log.handlers, log.propagate = [_Notices()], False
    log.setLevel(logging.INFO)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    try:
        status = app(prog_name=name, standalone_mode=False)
    except click.UsageError as error:
        _stop(2, f"error: {error.format_message()} (see {name} --help)")
    except InputError as error:
        _stop(2, f"error: {' '.join(str(error).splitlines())}")
    except RunError as error:
        # What follows the first line is a traceback, which summary.json keeps.
        _stop(1, f"error: {str(error).splitlines()[0]}")
    except (KeyboardInterrupt, click.Abort):
        status = 130
    sys.exit(status)
