"""Small whole-model clients, trained together. Each still decodes and encodes its own messages."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from fl_lightning.codecs.payload import Payload
from fl_lightning.data.batches import Batches
from fl_lightning.link.client import STALE, Received
from fl_lightning.models.custom import in_training
from fl_lightning.models.devices import at_precision
from fl_lightning.models.tensors import assign
from fl_lightning.models.transfers import to_device, to_host

from .base import S
from .fedavg import FedAvgClient
from .team import BatchedClient, Cohort, Member, Replies, Team, Turn
from .whole_model import OPTIMIZER


class BatchedFedAvgClient(BatchedClient[S], FedAvgClient[S]):
    def model_of(self, client: int) -> nn.Module:
        return self.model

    def work(self, team: Team, turns: Sequence[Turn], round_: int) -> Replies:
        started: dict[Member, tuple[Received, Turn]] = {}
        for turn in turns:
            if received := self.receive(turn.payload, round_, turn.shard, turn.state):
                weights = dict(received.weights)
                moments = dict(ChainMap(*turn.state.pop_parts(OPTIMIZER)))
                member = Member(turn.shard, Batches(turn.shard, round_), weights, moments)
                started[member] = received, turn
            else:
                yield turn.shard.client, STALE.copy
        in_training(self.model)
        team.begin(list(started), round_)
        steps = list(self._steps(team))
        totals = dict.fromkeys(started, np.float32(0))
        for (members, _), sums in zip(steps, to_host([sums for _, sums in steps]), strict=True):
            for member, loss in zip(members, sums.numpy(), strict=True):
                totals[member] += loss
        for member, total in totals.items():
            reply = partial(self._reply, member, float(total), *started[member])
            yield member.shard.client, reply

    def _steps(self, team: Team) -> Iterator[tuple[Sequence[Member], Tensor]]:
        """Train, and yield the members of each cohort's step with their summed losses."""
        while team.members:
            plans, targets = team.plans(team.step)
            tensors = [*plans, *map(torch.from_numpy, targets)]
            moved = to_device(tensors, self.device)
            for cohort, plan, own in zip(team.cohorts, moved, moved[len(plans) :], strict=False):
                losses = self._mean_losses(team, cohort, team.inputs(plan), own)
                losses.sum().backward()
                team.update(cohort)
                yield cohort.members, losses.detach().float() * (len(own) // len(losses))
            team.advance()

    def _mean_losses(self, team: Team, cohort: Cohort, inputs: Tensor, targets: Tensor) -> Tensor:
        with at_precision(self.device, self.config.train.precision):
            by_example = team.task.summed_losses(team.task.scores(cohort(inputs)), targets)
        sums, terms = (values.view(len(cohort.members), -1).sum(1) for values in by_example)
        return sums / terms.clamp(min=1)

    def _reply(self, member: Member, total_loss: float, received: Received, turn: Turn) -> Payload:
        assign(self.tensors, member.weights)
        if self.config.train.optimizer_copies(self.config.data.clients):
            turn.state.put_in_parts(OPTIMIZER, member.momentum)
        opening = self.opening(total_loss, sum(member.batches.sizes), member.shard)
        return opening | self.link.reply(received, self.tensors, turn.state)
