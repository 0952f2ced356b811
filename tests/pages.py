"""Running the commands of a docs page from the built wheel, as its reader would."""

import os
import re
import subprocess
import sys
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.jobs import REPOSITORY


def blocks(page, language):
    text = (REPOSITORY / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


class Terminals:
    def __init__(self, folder, **environment):
        build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
        subprocess.run(build, cwd=REPOSITORY, check=True, capture_output=True)
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            wheel.extractall(installed := folder / "site-packages")
        self._folder, self._started = folder, []
        self._environment = (
            os.environ
            | environment
            | {
                "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
                "PYTHONPATH": f"{installed}{os.pathsep}{os.environ['PYTHONPATH']}",
                "STARTED_FROM": str(folder),
            }
        )

    def start(self, command, **options):
        """Its output goes through a pipe, so that a limit on the size of its files spares that."""
        script = command if command.startswith("export") else f"exec {command}"
        process = psutil.Popen(
            ["sh", "-ec", script],
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **options,
        )
        process.log = self._folder / f"{len(self._started)}.log"
        with process.log.open("w") as log:
            process.copier = subprocess.Popen(["cat"], stdin=process.stdout, stdout=log)
        process.stdout.close()
        self._started.append(process)
        return process

    def ended(self, process, status=0):
        """Wait for a command, and return its output."""
        code = process.wait(300)
        with suppress(subprocess.TimeoutExpired):
            process.copier.wait(2)
        assert code == status, process.log.read_text()
        return process.log.read_text()

    def run(self, command, **options):
        return self.ended(self.start(command, **options))

    def close(self):
        """End all that was started here, such as the SuperLink that `flwr run` leaves behind."""
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("STARTED_FROM") == str(self._folder):
                    process.kill()
        for process in self._started:
            process.wait(), process.copier.wait()
