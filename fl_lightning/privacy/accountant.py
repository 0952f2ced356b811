"""How much noise a client's DP-SGD needs, and what it has spent, by Opacus's Rényi accountant."""

import importlib
import logging
import math
import warnings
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
        if not turns:
            return 0.0
        accountant = opacus().accountants.RDPAccountant()
        accountant.history = [(self.noise_multiplier, self.rate, turns * self.steps)]
        with warnings.catch_warnings(action="ignore"):  # that other orders might give a lower ε
            return float(accountant.get_epsilon(self.delta, alphas=_orders()))


def _orders() -> list[float]:
    return [*opacus().accountants.RDPAccountant.DEFAULT_ALPHAS, *_HIGH_ORDERS]


@cache
def _noise_multiplier(budget: Budget) -> float:
    with warnings.catch_warnings(action="ignore"):
        found = opacus().accountants.utils.get_noise_multiplier(
            target_epsilon=budget.epsilon,
            target_delta=budget.delta,
            sample_rate=budget.rate,
            steps=budget.turns * budget.steps,
            epsilon_tolerance=min(0.01, budget.epsilon / 100),
            alphas=_orders(),
        )
    return float(found)


@lru_cache(maxsize=1)
def _turns(seed: int, rounds: int, clients: int, a_round: int) -> Counter[int]:
    draws = (turn_order(seed, round_, clients)[:a_round] for round_ in range(1, rounds + 1))
    return Counter(client for drawn in draws for client in drawn)
