"""A real SuperLink and SuperNodes on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.jobs import REPOSITORY, words


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)


class Cluster:
    def __init__(self, folder, *link_flags):
        self.folder, self.port, self.nodes, self._started = folder, free_port(), {}, []
        (folder / "flwr").mkdir()
        (folder / "flwr/config.toml").write_text(
            f'[superlink]\ndefault = "here"\n'
            f'[superlink.here]\naddress = "127.0.0.1:{self.port}"\ninsecure = true\n'
        )
        self._environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "FLWR_HOME": str(folder / "flwr"),
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        }
        self._start("link", "flower-superlink", "--insecure", "--port", self.port, *link_flags)
        wait_until(self._is_listening)

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _start(self, name, *command, **environment):
        with (self.folder / f"{name}.log").open("a") as log:
            process = psutil.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env=self._environment | environment,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self._started.append(process)
        return process

    def start_node(self, client):
        self.nodes[client] = self._start(
            f"node-{client}",
            *("flower-supernode", "--insecure", "--superlink", f"127.0.0.1:{self.port}"),
            *("--port", free_port(), "--node-config", f"partition-id={client}"),
            FLWR_HOME=str(self.folder / f"flwr-{client}"),
        )

    def submit(self, name, overrides, *flags):
        """Start `flwr run` on this repository, and return the run's folder."""
        config = f'config="digits" set="{" ".join(words(overrides))}" out="{name}"'
        self._start(name, "flwr", "run", REPOSITORY, "--stream", "--run-config", config, *flags)
        return self.folder / name

    def finished(self, folder):
        """Wait for the last run to end, and return its log."""
        next(p for p in reversed(self._started) if "--stream" in p.args).wait(400)
        log = folder.with_suffix(".log").read_text()
        assert (folder / "summary.json").exists(), log
        assert json.loads((folder / "summary.json").read_text())["status"] == "finished", log
        return log

    def kill(self, process):
        with suppress(psutil.Error):
            for member in [process, *process.children(recursive=True)]:
                with suppress(psutil.Error):
                    member.kill()
        process.wait()

    def close(self):
        for process in self._started:
            self.kill(process)
