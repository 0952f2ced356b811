"""SignSGD with majority vote (Bernstein et al., 2018): w += step · sign(Σ_k sign(Δw_k))."""

from collections.abc import Iterator

from torch import Tensor

from fl_lightning.codecs.payload import Payload
from fl_lightning.models.tensors import Tensors
from fl_lightning.settings.whole_model import SignSGDSettings

from .averaging import average_replies
from .base import Metrics, Replies
from .fedavg import FedAvg


class SignSGD(FedAvg[SignSGDSettings]):
    def aggregate(self, round_: int, replies: Replies) -> Metrics:
        tally: Tensors = {}

        def count_votes(client: int, payload: Payload) -> Iterator[tuple[str, Tensor]]:
            """Add one vote a client, whatever its size, and leave its statistics to be averaged."""
            vote = self.discount(client)
            for name, values in self.decode(client, payload):
                if name in self.moving:
                    tally[name] = values.sign_().mul_(vote).add_(tally.get(name, 0))
                else:
                    yield name, values

        statistics, metrics = average_replies(self.without_stale(replies), count_votes, None)
        step = {name: self.settings.step * total.sign() for name, total in tally.items()}
        return metrics | self.take_step(statistics | step)
