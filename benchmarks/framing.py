"""Set the mod's meter beside the bytes that really pass between SuperNodes and a SuperLink.

    python benchmarks/framing.py [--app examples/compressed-app] [--run-config rounds=5]

The nodes connect through a relay on loopback that counts. The interface's own counter also sees
TCP's headers, the relay's second leg, and each app's talk with its own SuperLink or SuperNode.
"""

import argparse
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

import fl_lightning  # noqa: F401 (turns Flower's telemetry off)


class Relay:
    def __init__(self, target: int) -> None:
        self._target, self._listener = target, socket.create_server(("127.0.0.1", 0))
        self.port, self.sizes = self._listener.getsockname()[1], {"up": [], "down": []}
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            node, link = self._listener.accept()[0], socket.socket()
            link.connect(("127.0.0.1", self._target))
            for ends in ((node, link, "up"), (link, node, "down")):
                threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source: socket.socket, sink: socket.socket, way: str) -> None:
        with suppress(OSError):
            while data := source.recv(65536):
                self.sizes[way].append(len(data))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def total(self) -> int:
        return sum(map(sum, self.sizes.values()))


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def stop(process: psutil.Popen) -> None:
    for member in [*process.children(recursive=True), process]:
        with suppress(psutil.Error):
            member.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--app", default=Path(__file__).parents[1] / "examples/compressed-app")
    parser.add_argument("--run-config", default="rounds=5")
    parser.add_argument("--nodes", type=int, default=2)
    args, port = parser.parse_args(), free_port()
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        os.environ |= {"FLWR_HOME": home, "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1"}
        Path(home, "config.toml").write_text(
            f'[superlink.here]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
        )

        def start(*command: str) -> None:
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            stack.callback(stop, psutil.Popen([*command, "--insecure"], cwd=home, **quiet))

        start("flower-superlink", "--port", port)
        time.sleep(8)
        relay = Relay(int(port))
        for node in range(args.nodes):
            own = f"partition-id={node} num-partitions={args.nodes}"
            link = f"127.0.0.1:{relay.port}"
            start(
                "flower-supernode", "--superlink", link, "--port", free_port(), "--node-config", own
            )
        time.sleep(10)
        before = relay.total()
        time.sleep(30)
        idle = (relay.total() - before) / 30 / args.nodes

        before = {way: sum(sizes) for way, sizes in relay.sizes.items()}
        interface, began = psutil.net_io_counters(pernic=True)["lo"].bytes_sent, time.monotonic()
        command = ["flwr", "run", str(args.app), "here", "--stream", "-c", args.run_config]
        log = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
        seconds = time.monotonic() - began
        interface = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - interface
        up, down = (sum(sizes) - before[way] for way, sizes in relay.sizes.items())
    exchanges = sum(map(int, re.findall(r"Received (\d+) results", log)))
    print("meter:", *re.findall(r"Traffic: (.*)", log))
    print(f"relay: {up:,} B up, {down:,} B down, in {seconds:.0f} s")
    print(f"messages answered: {exchanges}; an idle node: {idle:.0f} B/s")
    print(f"loopback interface: {interface:,} B")


if __name__ == "__main__":
    main()
