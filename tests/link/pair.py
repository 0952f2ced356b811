"""A server and its clients on one link, with no engine between them."""

import itertools

import numpy as np

from fl_lightning.codecs.backend import NUMPY, to_numpy
from fl_lightning.codecs.spec import ModelSpec
from fl_lightning.codecs.trees import dump_tree, load_tree
from fl_lightning.link.client import ClientLink
from fl_lightning.link.server import ServerLink
from fl_lightning.link.store import Scratch, Store, join_state, split_state
from fl_lightning.settings.reader import read_config
from fl_lightning.wire.formats import link_format

THRIFT = {"method.name": "thrift"}


def gaussian(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("f4")


def flat(arrays, names=None):
    return np.concatenate([to_numpy(arrays[name]).reshape(-1) for name in names or arrays])


class Pair:
    def __init__(self, first, settings, backend=NUMPY, *, holds_first=True):
        self.first = {name: backend.array(np.asarray(x, "f4")) for name, x in first.items()}
        config = read_config("digits", {"method.name": "fedavg", **settings})
        self.format = link_format(config, ModelSpec.of(self.first))
        self.server, self.client = ServerLink(self.format, Scratch()), ClientLink(self.format)
        version = self.server.publish(self.first.items())
        if holds_first:
            self.server.assume(version)
        self.stores, self.serials, self.bytes = {}, itertools.count(1), 0

    @property
    def model(self):
        return dict(self.server.version.weights)

    def request(self, *clients, **options):
        return self.server.request({k: next(self.serials) for k in clients}, **options)

    def deliver(self, payload, ticket):
        store = self.stores.setdefault(ticket.client, Store(Scratch()))
        return self.client.receive(payload, ticket.serial, store, self.first, lambda: self.first)

    def round(self, train, clients=(0,), aggregate=lambda changes: sum(changes) / len(changes)):
        """`train(client, weights)` returns weights. Return the requests and the replies."""
        changes, sent = [], []
        for client, (payload, ticket) in self.request(*clients).items():
            received = self.deliver(payload, ticket)
            assert dump_tree(received.weights) == dump_tree(ticket.copy.weights)
            trained = train(client, dict(received.weights))
            reply = self.client.reply(received, trained, self.stores[client])
            changes.append(dict(self.server.receive(ticket, reply, {"": 1}, self.first)))
            sent.append((payload, reply))
            self.bytes += sum(len(data) for each in (payload, reply) for data in each.values())
        self.changes = changes
        model = self.model.items()
        self.server.publish((n, x + aggregate([each[n] for each in changes])) for n, x in model)
        return sent

    def reload(self):
        outline, entries = split_state(self.server.state_dict())
        self.server = ServerLink(self.format, Scratch())
        self.server.load_state_dict(join_state(load_tree(dump_tree(outline)), entries, Scratch()))
        self.stores = {k: Store.loaded(store.dumped()) for k, store in self.stores.items()}
