"""SignSGD with majority vote (Bernstein et al., 2018): w += step · sign(Σ_k sign(Δw_k))."""

from collections.abc import Mapping
from typing import Any

from fl_lightning.codecs.payload import Payload
from fl_lightning.models.tensors import Tensors
from fl_lightning.settings.whole_model import SignSGDSettings

from .averaging import average_replies
from .base import Metrics, Replies
from .fedavg import FedAvg


class SignSGD(FedAvg[SignSGDSettings]):
    def aggregate(self, round_: int, replies: Replies) -> Metrics:
        tally: Tensors = {}

        def count_votes(client: int, payload: Payload) -> Tensors:
            """Add one vote a client, whatever its size, and leave its statistics to be averaged."""
            tensors = self.decode(round_, client, payload)
            for name in self.moving:
                tally[name] = tensors.pop(name).sign_().add_(tally.get(name, 0))
            return tensors

        statistics, metrics = average_replies(
            self.without_stale(replies), count_votes, self.weights
        )
        if tally:
            step = {name: self.settings.step * total.sign() for name, total in tally.items()}
            self.take_step(round_, statistics | step)
        return metrics

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "ledger" in state:  # a checkpoint of format 1
            weights, ledgers = state["weights"], [state["ledger"]]
            state = {**state, "target": weights, "replicas": [weights], "ledgers": ledgers}
        super().load_state_dict(state)
