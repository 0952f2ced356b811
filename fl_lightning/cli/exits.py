"""Running a command so that it ends in one line and the right status, whatever goes wrong."""

import logging
import sys
import traceback
from typing import NoReturn

import click
import typer

from fl_lightning.errors import InputError, RunError
from fl_lightning.training.progress import say


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time: a live progress bar replaces it, to print above itself.
        say(prefix + record.getMessage(), file=sys.stderr)


def _stop(status: int, message: str) -> NoReturn:
    say(message, file=sys.stderr)
    sys.exit(status)


def _show_traceback(_kind: type, error: BaseException, _frames: object) -> None:
    say("".join(traceback.format_exception(error)).rstrip(), file=sys.stderr)


def run_command(app: typer.Typer, name: str) -> None:
    log = logging.getLogger("fl_lightning")
    log.handlers, log.propagate = [_Notices()], False
    log.setLevel(logging.INFO)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    sys.excepthook = _show_traceback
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
