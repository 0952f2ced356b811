"""FedAvg under secure aggregation (Bonawitz et al., 2017): the server sees only the mean change."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from torch import nn

from fl_lightning.codecs.payload import Payload, WireError
from fl_lightning.errors import RunError
from fl_lightning.privacy.aggregation import Aggregator, invitation
from fl_lightning.settings.config import Config
from fl_lightning.tasks.spec import TaskSpec
from fl_lightning.wire.messages import Roster, requests

from .base import Metrics, Replies, S
from .fedavg import FedAvg


class SecureFedAvg(FedAvg[S]):
    def __init__(self, config: Config, task: TaskSpec, model: nn.Module, roster: Roster) -> None:
        super().__init__(config, task, model, roster)
        self._aggregator = Aggregator()

    def run_round(self, round_: int, grid: Grid) -> Metrics:
        self._grid = grid
        return super().run_round(round_, grid)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._grid = grid
        return super().configure_train(server_round, arrays, config, grid)

    def downlink(self, round_: int, clients: Sequence[int]) -> Mapping[int, Payload]:
        cohort = self.participants(round_)
        return {
            client: payload | invitation(cohort.index(client), len(cohort))
            for client, payload in super().downlink(round_, clients).items()
        }

    def aggregate(self, round_: int, replies: Replies) -> Metrics:
        cohort = self.participants(round_)
        openings = [(cohort.index(k), reply) for k, reply in self.without_stale(replies)]
        tickets = {place: self._tickets[cohort[place]] for place, _ in openings}
        for ticket in tickets.values():
            self.link.acknowledge(ticket)

        def exchange(payloads: Mapping[int, Payload]) -> Replies:
            by_node = {self.roster.node_ids[cohort[k]]: each for k, each in payloads.items()}
            answers = self._opened(self._grid.send_and_receive(requests(by_node, round_)))
            return ((cohort.index(client), answer) for client, answer in answers)

        try:
            mean = self._aggregator.mean(
                exchange, len(cohort), openings, self.link, tickets, 2, self.moving
            )
        except WireError as error:
            raise RunError(f"a client sent a bad reply: {error}") from error
        self.left_out = {*cohort} - {cohort[place] for place in (mean.places if mean else ())}
        if mean is None:
            return self.take_step({})
        if self.format.uplink.has_rates:
            self._code_bytes["uplink"] = [round(mean.code_bytes)]
        loss, share_with_loss = mean.numbers.tolist()
        metrics = {"train_loss": loss / share_with_loss} if share_with_loss else {}
        return metrics | self.take_step(mean.arrays)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"aggregator": asdict(self._aggregator)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._aggregator = Aggregator(**state["aggregator"])
