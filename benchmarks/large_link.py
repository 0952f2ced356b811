"""The memory of a large model's way through Thrift's link: python benchmarks/large_link.py.

The server and its clients share one process, and nothing is trained: a client's model is its copy
plus noise. Like a run's strategy, the server holds the mean reply in memory. Linux only.
"""

import argparse
import itertools
import resource
import time
from pathlib import Path

import numpy as np

from fl_lightning.codecs.payload import size_of
from fl_lightning.codecs.spec import ModelSpec, Role
from fl_lightning.link.client import ClientLink
from fl_lightning.link.server import ServerLink
from fl_lightning.link.store import Lazy, Scratch, Store
from fl_lightning.settings.reader import read_config
from fl_lightning.wire.formats import link_format

SHAPE = (4096, 2048)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=float, default=1e9)
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--folder", type=Path, help="for the copies; the temporary one by default")
    arguments = parser.parse_args()
    weights, step = np.random.default_rng(0).standard_normal((2, *SHAPE), np.float32)
    names = [f"layer{number}" for number in range(int(np.ceil(arguments.parameters / step.size)))]
    spec = ModelSpec(dict.fromkeys(names, SHAPE), dict.fromkeys(names, Role.PARAMETER))
    format_ = link_format(read_config("digits", {"method.name": "thrift"}), spec)
    scratch, first, serials = (
        Scratch(arguments.folder),
        dict.fromkeys(names, weights),
        itertools.count(1),
    )
    server, client, step = ServerLink(format_, scratch), ClientLink(format_), step / 100
    server.assume(server.publish(first.items()))
    stores, model = [Store(scratch) for _ in range(arguments.clients)], len(names) * step.nbytes
    for round_ in range(1, arguments.rounds + 1):
        began, sent, mean = time.process_time(), 0, dict[str, np.ndarray]()
        requests = server.request({number: next(serials) for number in range(len(stores))})
        for store, (payload, ticket) in zip(stores, requests.values(), strict=True):
            received = client.receive(payload, ticket.serial, store, first, lambda: first)
            assert received
            trained = Lazy(names, lambda name, copy=received.weights: copy[name] + step)
            reply = client.reply(received, trained, store)
            for name, change in server.receive(ticket, reply, {"": 1}, first):
                mean[name] = mean.get(name, 0) + change / len(stores)
            sent += size_of(payload) + size_of(reply)
        before = server.version.weights
        server.publish((name, before[name] + mean.pop(name)) for name in names)
        del before, requests, ticket, received, trained
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(
            f"Round {round_}: {2 * len(stores) * model / sent:.0f}× fewer bytes, in "
            f"{time.process_time() - began:.0f} s of CPU. Peak memory {peak / 1e9:.2f} GB, or "
            f"{peak / model:.2f} copies of {model // 4:,} parameters",
            flush=True,
        )


if __name__ == "__main__":
    main()
