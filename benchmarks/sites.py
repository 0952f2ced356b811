"""Rounds between real processes over throttled loopback: python -m benchmarks.sites [--help]."""

import argparse
import csv
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path
from typing import Any

import fl_lightning
from fl_lightning.flower.deployment.directory import polling
from fl_lightning.flower.sites.flower_private import SuperLink, SuperNode
from fl_lightning.flower.sites.invitations import IDENTITY, Invitation, invite, listen
from tests.flower.sites.relay import Relay, free_port

ROUNDS = {"fedavg": 2, "thrift": 10}
"""The first is neither throttled nor timed. FedAvg's others are all alike, a minute each."""


def empty_exchange(folder: Path, mbps: float) -> float:
    """Return the seconds from a request of one byte to its reply."""
    address = f"127.0.0.1:{(port := free_port())}"
    keys = invite(folder, 1, address)
    own = Invitation.read(folder / "invitations/site-0.toml")
    with (
        closing(SuperLink(listen(address), folder / IDENTITY, keys)) as link,
        closing(Relay(port, mbps)) as relay,
        closing(SuperNode(relay.address, own.certificate, own.key)) as node,
    ):
        node.connect(0)

        def echo() -> None:
            for _ in range(10):
                node.reply(next(filter(None, (node.receive() for _ in polling(60)))))

        (thread := threading.Thread(target=echo)).start()
        times = [time.perf_counter()]
        for _ in range(10):
            link.exchange(0, str(link.session(0)), b"0", threading.Event())
            times.append(time.perf_counter())
        thread.join()
    return statistics.median(b - a for a, b in pairwise(times))


def served(folder: Path, job: dict[str, Any], mbps: float, rounds: int) -> tuple[float, float]:
    """Return a round's median seconds, and a site's mean bytes in it, both ways together."""
    port, metrics = free_port(), folder / "run/metrics.csv"
    with ExitStack() as stack:
        processes, relays = [], []

        def start(*arguments: Any) -> None:
            command = [sys.executable, "-m", "fl_lightning", *map(str, arguments)]
            processes.append(process := subprocess.Popen(command, stdout=subprocess.DEVNULL))
            stack.callback(process.wait)
            stack.callback(process.kill)

        def wait_for(path: Path, lines: int) -> None:
            while not (path.exists() and path.read_text().count("\n") >= lines):
                if any(process.poll() is not None for process in processes):
                    raise SystemExit("a command has stopped")
                time.sleep(0.02)

        words = [f"{key}={value}" for key, value in (job | {"train.rounds": 1000}).items()]
        start("serve", "digits", *words, "--out", folder / "run", "--address", f"127.0.0.1:{port}")
        for site in range(job["data.clients"]):
            wait_for(invitation := folder / f"run/invitations/site-{site}.toml", 1)
            relays.append(relay := stack.enter_context(closing(Relay(port))))
            start("join", invitation, "--state", folder / str(site), "--address", relay.address)
        wait_for(metrics, 2)  # the sites now train, so nothing of round 2 is under way
        for relay in relays:
            relay.mbps = mbps
        wait_for(metrics, 1 + rounds)
    with metrics.open() as file:
        rows = list(csv.DictReader(file))[:rounds]
    seconds = [float(b["wall_seconds"]) - float(a["wall_seconds"]) for a, b in pairwise(rows)]
    sizes = [int(row["uplink_bytes"]) + int(row["downlink_bytes"]) for row in rows[1:]]
    return statistics.median(seconds), statistics.mean(sizes) / job["data.clients"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbps", type=float, default=2, help="each site's rate, each way")
    parser.add_argument("--width", type=int, default=1400, help="of the MLP's two hidden layers")
    parser.add_argument("--sites", type=int, default=2, help="give each a core")
    parser.add_argument("--epochs", type=int, default=5, help="of a site in a round")
    options = parser.parse_args()
    job = {"model.name": "mlp", "model.widths": [options.width] * 2, "engine.device": "cpu"}
    job |= {"data.clients": options.sites, "train.local_epochs": options.epochs}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        empty = empty_exchange(folder, options.mbps)
        alone = {"method.name": "fedavg", "engine.name": "local", "train.rounds": 3}
        plain = fl_lightning.run("digits", job | alone, out=folder / "plain")
        first, *_, last = (row["wall_seconds"] for row in plain.metrics)
        training = (last - first) / 2 / options.sites
        print(
            f"{plain.summary['parameters']:,} parameters, {options.sites} sites at "
            f"{options.mbps:g} Mbit/s; training {training:.2f} s, an empty exchange {empty:.3f} s"
        )
        seconds = {}
        for method, rounds in ROUNDS.items():
            own = job | {"method.name": method}
            seconds[method], size = served(folder / method, own, options.mbps, rounds)
            floor = training + 8 * size / (options.mbps * 1e6) + empty
            print(
                f"{method}: {size / 1e6:.3f} MB and {seconds[method]:.2f} s a round, "
                f"{seconds[method] / floor:.2f}× (training + bytes ÷ rate + an empty exchange)",
                flush=True,
            )
    print(f"Thrift's round is {seconds['fedavg'] / seconds['thrift']:.1f}× as fast as FedAvg's")


if __name__ == "__main__":
    main()
