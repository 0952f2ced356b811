"""Programs that take turns on the cores, a round at a time, while the others are suspended."""

import re
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

ROUND = re.compile(r"round +\d")


class Contestant:
    """A command that prints a line starting with `round N` as each round ends."""

    def __init__(self, command: Sequence[object], log: Path, env: Mapping[str, str]) -> None:
        self._command, self._log, self._env = list(map(str, command)), log, env
        self._family: list[psutil.Process] = []
        self._closed = threading.Event()
        self._overrun = 0.0
        self.peak_memory = 0

    def start(self, until: re.Pattern[str] = ROUND) -> float:
        """Return the seconds from the command to such a line, and suspend it there."""
        began = time.perf_counter()
        with self._log.open("w") as errors:
            self._process = psutil.Popen(
                self._command,
                cwd=self._log.parent,
                env=self._env,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        threading.Thread(target=self._watch_memory, daemon=True).start()
        return self._suspend_at(until) - began

    def next_round(self) -> float:
        began = time.perf_counter() - self._overrun
        self._signal(signal.SIGCONT)
        return self._suspend_at(ROUND) - began

    def _suspend_at(self, pattern: re.Pattern[str]) -> float:
        if not any(map(pattern.match, self._process.stdout)):
            raise RuntimeError(f"{' '.join(self._command)} ended:\n{self._log.read_text()[-3000:]}")
        ended = time.perf_counter()
        self._signal(signal.SIGSTOP)
        self._overrun = time.perf_counter() - ended  # it had begun its next round
        self._family = [self._process, *self._process.children(recursive=True)]
        self._signal(signal.SIGSTOP)
        return ended

    def _signal(self, number: int) -> None:
        for member in self._family:
            with suppress(psutil.Error):
                member.send_signal(number)

    def _watch_memory(self) -> None:
        """Count private memory, and shared memory once. Libraries' pages are everyone's."""
        while not self._closed.wait(0.1):
            private, shared = 0, 0
            with suppress(psutil.Error, OSError, KeyError):
                if self._process.status() == psutil.STATUS_STOPPED:
                    continue
                for member in self._family:
                    status = Path(f"/proc/{member.pid}/status").read_text()
                    sizes = dict(re.findall(r"Rss(Anon|Shmem):\s*(\d+)", status))
                    private += int(sizes.get("Anon", 0))
                    shared = max(shared, int(sizes.get("Shmem", 0)))
            self.peak_memory = max(self.peak_memory, 1024 * (private + shared))

    def close(self) -> None:
        self._closed.set()
        with suppress(AttributeError, psutil.Error):  # it may never have started
            self._family += [self._process, *self._process.children(recursive=True)]
        self._signal(signal.SIGKILL)
        psutil.wait_procs(self._family, timeout=1)
