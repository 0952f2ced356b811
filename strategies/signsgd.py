"""SignSGD with majority vote (Bernstein et al., 2018): w += step · sign(Σ_k sign(Δw_k))."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, cast

from torch import nn

from fl_lightning.data.examples import Task
from fl_lightning.models.build import is_pretrained
from fl_lightning.settings.config import Config
from fl_lightning.settings.whole_model import SignSGDSettings
from fl_lightning.wire.payload import Payload, Tensors
from fl_lightning.wire.roster import Roster
from fl_lightning.wire.votes import apply_vote, write_vote

from .averaging import average_replies
from .base import Metrics, Replies
from .ledger import Ledger, LedgerStrategy
from .updates import CompressedUpdates


class SignSGD(LedgerStrategy, CompressedUpdates):
    def __init__(self, config: Config, task: Task, model: nn.Module, roster: Roster) -> None:
        super().__init__(config, task, model, roster)
        self.ledger = Ledger(is_pretrained=is_pretrained(config, task, model))

    def ledger_of(self, client: int) -> Ledger:
        return self.ledger

    def downlink(self, round_: int, clients: Sequence[int]) -> Mapping[int, Payload]:
        return self.ledger.catch_up(clients, self.weights)

    def aggregate(self, round_: int, replies: Replies) -> Metrics:
        tally: Tensors = {}

        def count_votes(client: int, payload: Payload) -> Tensors:
            """Add one vote a client, whatever its size, and leave its statistics to be averaged."""
            tensors = self.decode(client, payload)
            for name in self.trained:
                tally[name] = tensors.pop(name).sign_().add_(tally.get(name, 0))
            return tensors

        statistics, metrics = average_replies(self.acknowledged(replies), count_votes, self.weights)
        if tally:
            settings = cast(SignSGDSettings, self.config.method)
            votes = {name: total.sign() for name, total in tally.items()}
            vote = write_vote(votes, statistics, settings.entropy)
            self.weights = apply_vote(
                self.weights, vote, self.trained, settings.step, settings.entropy
            )
            self.ledger.advance(vote)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"ledger": asdict(self.ledger)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.ledger = Ledger.from_state(state["ledger"])
