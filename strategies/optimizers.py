"""Server optimizers (Reddi et al., 2021), from the clients' mean change Δ to the model's step.

Each gives what Flower's strategy of the same name gives. Its fields are the keys of `[server]`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from fl_lightning.codecs.backend import Array, backend_of

State = dict[str, Any]
Rate = Annotated[float, Field(gt=0, le=1e6, description="The server's learning rate.")]
Beta1 = Annotated[float, Field(ge=0, lt=1, description="β₁, the past's weight in the mean change.")]
Beta2 = Annotated[float, Field(ge=0, lt=1, description="β₂, the past's weight in its square.")]
Tau = Annotated[float, Field(gt=0, le=1e6, description="τ. The smaller, the more adaptive.")]


class ServerOptimizer(ABC):
    @abstractmethod
    def step(self, change: Array, state: State) -> tuple[Array, State]:
        """Return what is added to one parameter, and that parameter's state, which starts empty."""


@dataclass(frozen=True)
class Sgd(ServerOptimizer):
    """m ← βm + Δ, and the step is lr·m, or lr·(Δ + βm) by Nesterov's rule."""

    lr: Rate = 1.0
    momentum: Annotated[float, Field(ge=0, lt=1, description="β, as in FedAvgM.")] = 0.0
    nesterov: Annotated[bool, Field(description="Look ahead along the momentum.")] = False

    def step(self, change: Array, state: State) -> tuple[Array, State]:
        if self.momentum:
            state = {"m": self.momentum * state.get("m", 0) + change}
            change = change + self.momentum * state["m"] if self.nesterov else state["m"]
        return change if self.lr == 1 else self.lr * change, state


@dataclass(frozen=True)
class Adagrad(ServerOptimizer):
    """v ← v + Δ², and the step is lr·Δ / (√v + τ)."""

    lr: Rate = 0.1
    tau: Tau = 1e-3

    def step(self, change: Array, state: State) -> tuple[Array, State]:
        v = state.get("v", 0) + change**2
        return self.lr * change / (v**0.5 + self.tau), {"v": v}


@dataclass(frozen=True)
class Adam(ServerOptimizer):
    """m and v are running means of Δ and Δ², and the step is lr·m / (√v + τ).

    The rate has Flower's correction of the means' bias, which counts the first step as the second.
    """

    lr: Rate = 0.01
    beta_1: Beta1 = 0.9
    beta_2: Beta2 = 0.99
    tau: Tau = 1e-3

    def step(self, change: Array, state: State) -> tuple[Array, State]:
        m = self.beta_1 * state.get("m", 0) + (1 - self.beta_1) * change
        v = self.beta_2 * state.get("v", 0) + (1 - self.beta_2) * change**2
        t = state.get("t", 1) + 1
        lr = self.lr * math.sqrt(1 - self.beta_2**t) / (1 - self.beta_1**t)
        return lr * m / (v**0.5 + self.tau), {"m": m, "v": v, "t": t}


@dataclass(frozen=True)
class Yogi(ServerOptimizer):
    """As Adam without its correction, but v ← v − (1 − β₂)·Δ²·sign(v − Δ²)."""

    lr: Rate = 0.01
    beta_1: Beta1 = 0.9
    beta_2: Beta2 = 0.99
    tau: Tau = 1e-3

    def step(self, change: Array, state: State) -> tuple[Array, State]:
        m = self.beta_1 * state.get("m", 0) + (1 - self.beta_1) * change
        v, square = state.get("v", 0), change**2
        v = v - (1 - self.beta_2) * square * backend_of(change).xp.sign(v - square)
        return self.lr * m / (v**0.5 + self.tau), {"m": m, "v": v}
