"""Flower apps in one process, on NumPy alone."""

import copy
import random
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from fl_lightning import CompressedStrategy, CompressionMod
from fl_lightning.wire.flower_private import act_as_server
from fl_lightning.wire.messages import BaseGrid


class InProcess(BaseGrid):
    def __init__(self, app, nodes=4, keeps_messages=True):
        super().__init__(act_as_server(), range(10, 10 + nodes))
        self.app, self.states, self.lose = app, {}, lambda message: False
        self.seen = [] if keeps_messages else deque(maxlen=0)

    def send_and_receive(self, messages, *, timeout=None):
        replies = []
        for message in map(copy.deepcopy, messages):
            node = message.metadata.dst_node_id
            state = self.states.setdefault(node, RecordDict())
            self.seen.append(("down", copy.deepcopy(message.content)))
            reply = self.app(message, Context(1, node, {}, state, {}))
            if not self.lose(message):
                self.seen.append(("up", reply.has_content() and reply.content))
                replies.append(reply)
        return replies

    push_messages = pull_messages = None


def arrays_of(record):
    return {name: array.numpy() for name, array in record.items()}


def record_of(arrays):
    return ArrayRecord({name: Array(np.asarray(values)) for name, values in arrays.items()})


def reply_with(arrays, message, **metrics):
    metrics = MetricRecord({"num-examples": 1, **metrics})
    return Message(RecordDict({"arrays": record_of(arrays), "metrics": metrics}), reply_to=message)


def gaussian(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("f4")


def norm(values):
    """Of values of any size."""
    values = np.asarray(values, np.float64)
    peak = abs(values).max()
    return peak and peak * np.linalg.norm(values / peak)


@dataclass
class Walk:
    """In each round, each node moves every array three tenths of the way to its goal."""

    first: dict
    goal: dict
    seen: list = field(default_factory=list)

    @classmethod
    def of(cls, **shapes):
        first, goal = ({n: gaussian(s, seed) for n, s in shapes.items()} for seed in (0, 1))
        return cls(first, goal)

    def app(self, *mods):
        app = ClientApp(mods=list(mods))

        @app.train()
        def train(message, context):
            self.seen.append(held := arrays_of(message.content["arrays"]))
            moved = {
                name: np.where(
                    self.goal[name] == self.first[name], x, x + 0.3 * (self.goal[name] - x)
                ).astype(x.dtype)
                for name, x in held.items()
            }
            return reply_with(moved, message)

        return app

    def run(self, rounds=10, grid=InProcess, inner=None, mod=None, **both):
        random.seed(0)
        self.strategy = CompressedStrategy(inner or FedAvg(fraction_evaluate=0), **both)
        self.grid = grid(self.app(CompressionMod(**both, **mod or {})))
        self.end = arrays_of(self.strategy.start(self.grid, record_of(self.first), rounds).arrays)
        self.traffic = self.strategy.traffic
        return self

    def missed(self, name="w"):
        """Return the share of the way that is left."""
        goal = self.goal[name].astype(np.float64)
        return norm(self.end[name] - goal) / norm(self.first[name] - goal)
