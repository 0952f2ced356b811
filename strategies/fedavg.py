"""FedAvg (McMahan et al., 2017): w = Σ p_k · w_k, with float32 both ways."""

from collections.abc import Mapping, Sequence

from fl_lightning.wire.payload import Payload, read_plain, write_plain

from .averaging import average_replies
from .base import FederatedStrategy, Metrics, Replies


class FedAvg(FederatedStrategy):
    def downlink(self, round_: int, clients: Sequence[int]) -> Mapping[int, Payload]:
        return dict.fromkeys(clients, write_plain(self.weights))

    def aggregate(self, round_: int, replies: Replies) -> Metrics:
        mean, metrics = average_replies(
            replies, lambda _, payload: read_plain(payload, self.weights), self.weights
        )
        self.weights |= mean
        return metrics
