"""The table `[train]`."""

import math
from itertools import cycle, islice
from typing import Annotated, Literal, Self

from pydantic import Field

from fl_lightning.settings.fields import (
    NonNegative,
    Positive,
    Section,
    one_of,
)

_PRECISIONS = {
    **dict.fromkeys(["32", "32-true", "fp32"], "float32"),
    **dict.fromkeys(["bf16-mixed", "bfloat16"], "bf16"),
}


class TrainSettings(Section):
    rounds: Annotated[int, Field(ge=1, le=1_000_000)] = 20
    """How many rounds to train."""
    local_epochs: Annotated[int, Field(ge=1, le=10_000)] = 1
    """Passes over its own data that a client makes in a round."""
    local_steps: Annotated[int, Field(ge=1, le=1_000_000)] | Literal["auto"] = "auto"
    """Batches that each client trains on in a round, whatever its size. `auto` goes by
    `local_epochs`."""
    batch_size: Annotated[int, Field(ge=1, le=1_000_000)] = 32
    """Examples in one client's batch."""
    optimizer: Literal["sgd", "adamw"] = "sgd"
    """The clients' optimizer: `sgd`, or `adamw` with PyTorch's β and ε."""
    lr: Positive = 0.1
    """The clients' learning rate. With `adamw` the default is 0.001."""
    server_lr: Positive | Literal["auto"] = "auto"
    """Split methods only: the learning rate of the server's half. `auto` is `lr`."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """SGD momentum."""
    weight_decay: NonNegative = 0.0
    """Weight decay, which `adamw` decouples from the gradient."""
    clip_norm: NonNegative = 0.0
    """The largest L2 norm of a step's gradient. 0 leaves it as it is."""
    proximal: NonNegative = 0.0
    """FedProx's μ: adds μ/2 · ‖w − w_received‖² to the loss. `train_loss` leaves that term out."""
    schedule: Literal["constant", "cosine"] = "constant"
    """The learning rate over the rounds: `constant`, or `cosine` from full towards zero."""
    warmup_steps: Annotated[int, Field(ge=0, le=1_000_000_000)] = 0
    """The learning rate rises linearly over a client's first so many steps, counted from the run's
    first round on."""
    keep_optimizer: bool | Literal["auto"] = "auto"
    """Whether a client's optimizer state lasts from round to round. `auto` keeps that of `adamw`
    and of a LightningModule's own optimizers, if most of the clients take part in a round."""
    clients_per_round: Annotated[int, Field(ge=1)] | Literal["all"] = "all"
    """How many clients take part in a round, drawn by the seed."""
    buffer: Annotated[int, Field(ge=0)] = 0
    """A round closes at this many replies, and later ones go into later rounds (FedBuff). With 0 it
    waits for all its clients."""
    precision: Annotated[str, one_of("float32", "bf16", **_PRECISIONS)] = "float32"
    """`float32`, or `bf16` for mixed precision in training steps. Weights, messages and the test
    pass stay float32."""
    evaluate_every: Annotated[int, Field(ge=1)] = 1
    """Rounds between test passes. The last round always has one."""
    patience: Annotated[int, Field(ge=0)] = 0
    """End the run after this many tested rounds without a better validation score. 0 never does."""
    round_timeout: Annotated[float, Field(gt=0, le=1e7)] | Literal["auto"] = "auto"
    """The seconds after which a Ray worker counts as hung, or a round under `flwr run` goes on
    without a node. `auto` is 20 times the slowest round so far and at least 10 minutes, or 6 hours
    in the first round."""
    min_replies: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    """The run stops if fewer clients answer in a round. `auto` stops only where no real node
    answers, never for `network.dropout`."""

    def resolved(self) -> Self:
        is_usual = self.optimizer == "sgd" or "lr" in self.model_fields_set
        return self if is_usual else self.model_copy(update={"lr": 1e-3})

    def steps(self, examples: int) -> int:
        """Return the batches in a round of a client with that many examples."""
        if self.local_steps != "auto":
            return self.local_steps
        return self.local_epochs * math.ceil(examples / self.batch_size)

    def batch_sizes(self, examples: int) -> list[int]:
        """Return the size of each of those batches. An epoch's last one may be short."""
        epoch = [min(self.batch_size, examples - at) for at in range(0, examples, self.batch_size)]
        return list(islice(cycle(epoch), self.steps(examples)))

    def tests(self, round_: int) -> bool:
        return round_ % self.evaluate_every == 0 or round_ == self.rounds

    def time_limit(self, slowest_round: float) -> float:
        if self.round_timeout != "auto":
            return self.round_timeout
        return max(600, 20 * slowest_round) if slowest_round else 6 * 3600

    @property
    def epochs(self) -> int:
        """The epochs of a round for a LightningModule. `local_steps` steps count as one."""
        return self.local_epochs if self.local_steps == "auto" else 1

    def keeps_optimizer(self, clients: int, *, is_modules_own: bool = False) -> bool:
        """Where few take part, a client's moments would be those of a model of long ago."""
        if self.keep_optimizer != "auto":
            return self.keep_optimizer
        is_most = self.clients_per_round == "all" or 2 * self.clients_per_round > clients
        return is_most and (is_modules_own or self.optimizer == "adamw")

    def optimizer_copies(self, clients: int) -> int:
        """Return the size of a client's kept optimizer state, in copies of the model."""
        copies = 2 if self.optimizer == "adamw" else int(self.momentum > 0)
        return copies if self.keeps_optimizer(clients) else 0

    def lr_factor(self, round_: int, step: int, steps: int) -> float:
        """Return what the learning rates are multiplied by at one of a round's `steps`.

        Rounds count from 1, and steps from 0.
        """
        warmed = min(1.0, ((round_ - 1) * steps + step + 1) / max(1, self.warmup_steps))
        if self.schedule == "constant":
            return warmed
        return warmed * (1 + math.cos(math.pi * (round_ - 1) / self.rounds)) / 2

    def rates(self, round_: int, steps: int) -> list[float]:
        """Return the learning rate of each step of a client's round."""
        return [self.lr * self.lr_factor(round_, step, steps) for step in range(steps)]
