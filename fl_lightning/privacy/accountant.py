"""How much noise a client's DP-SGD needs, and what it has spent, by Opacus's Rényi accountant."""

import importlib
import logging
import math
import warnings
from bisect import bisect_left
from collections import Counter
from functools import cache, lru_cache
from types import ModuleType
from typing import NamedTuple, Self

from fl_lightning.seeding import turn_order
from fl_lightning.settings.config import Config

_HIGH_ORDERS = [96, 128, 256, 512, 1024]
"""Beside Opacus's own, which cannot show an ε of 0.1."""


@cache
def opacus() -> ModuleType:
    """Import it without letting it set up the program's logging."""
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        return importlib.import_module("opacus")
    finally:
        logging.root.removeHandler(placeholder)


class Budget(NamedTuple):
    """One client's DP-SGD over a whole run. Its number of examples counts as public."""

    epsilon: float
    delta: float
    rate: float
    """The chance of each example to be in a step's batch."""
    steps: int
    """In a round."""
    turns: int
    """The most rounds in which the client can be asked to train."""

    @classmethod
    def of(cls, config: Config, client: int, examples: int) -> Self:
        privacy, train, clients = config.privacy, config.train, config.data.clients
        turns = train.rounds
        if config.clients_per_round < clients and not train.buffer:
            turns = _turns(config.seed, train.rounds, clients, config.clients_per_round)[client]
        rate = 1 / math.ceil(examples / train.batch_size)
        return cls(float(privacy.epsilon), privacy.delta, rate, train.steps(examples), turns)

    @property
    def noise_multiplier(self) -> float:
        """The noise's standard deviation over the clipping norm."""
        return _noise_multiplier(self)

    def spent(self, turns: int) -> float:
        """Return the ε after so many rounds of training."""
        return _epsilon(self, self.noise_multiplier, turns) if turns else 0.0


def _epsilon(budget: Budget, noise_multiplier: float, turns: int) -> float:
    """Each Rényi order gives a true ε. They fall and then rise, so few need to be tried."""
    accountant = opacus().accountants.RDPAccountant()
    accountant.history = [(noise_multiplier, budget.rate, turns * budget.steps)]
    orders = [*accountant.DEFAULT_ALPHAS, *_HIGH_ORDERS]

    def at(place: int) -> float:
        return float(accountant.get_epsilon(budget.delta, alphas=[orders[place]]))

    with warnings.catch_warnings(action="ignore"):  # that other orders might give a lower ε
        return at(bisect_left(range(len(orders) - 1), True, key=lambda k: at(k) <= at(k + 1)))


@cache
def _noise_multiplier(budget: Budget) -> float:
    """Bisect as Opacus does, which would take over a second for each size of client."""
    low, high, tolerance = 0.0, 20.0, min(0.01, budget.epsilon / 100)
    while (spent := _epsilon(budget, high, budget.turns)) > budget.epsilon:
        high *= 2
    while budget.epsilon - spent > tolerance:
        if (tried := _epsilon(budget, middle := (low + high) / 2, budget.turns)) < budget.epsilon:
            high, spent = middle, tried
        else:
            low = middle
    return high


@lru_cache(maxsize=1)
def _turns(seed: int, rounds: int, clients: int, a_round: int) -> Counter[int]:
    draws = (turn_order(seed, round_, clients)[:a_round] for round_ in range(1, rounds + 1))
    return Counter(client for drawn in draws for client in drawn)
