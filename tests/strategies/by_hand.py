"""A strategy over a model small enough to work through on paper."""

import torch
from torch import nn

from fl_lightning.codecs.payload import encode_count, encode_number
from fl_lightning.plugins.loading import import_object
from fl_lightning.tasks.spec import TaskSpec
from fl_lightning.wire.messages import Roster
from tests.jobs import small_config


def strategy_over(weights, sizes, overrides):
    """The model is one linear layer without bias, whose tensor is named `weight`."""
    config = small_config({"data.clients": len(sizes), **overrides})
    model = nn.Linear(len(weights), 1, bias=False)
    model.weight.data = torch.tensor([weights])
    roster = Roster(tuple(range(10, 10 + len(sizes))), tuple(sizes))
    task = TaskSpec(1, 1, ("a", "b"), (0.0,), (1.0,))
    return import_object(config.row.strategy)(config, task, model, roster)


def aggregate(strategy, round_, replies):
    """Ask the clients of these replies, and fold the replies in."""
    strategy.downlink(round_, [client for client, _ in replies])
    return strategy.aggregate(round_, replies)


def reply_of(client, examples, parts):
    return client, {"examples": encode_count(examples), "loss": encode_number(1.0), **parts}
