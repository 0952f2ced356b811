"""Split clients of one width, stepped together with one copy each way between host and device."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor, nn

from fl_lightning.link.meter import coding
from fl_lightning.models.tensors import Tensors, tensors_of
from fl_lightning.models.transfers import to_device, to_host
from fl_lightning.settings.config import Config
from fl_lightning.settings.split import SplitSettings
from fl_lightning.wire.split import SentBatch, read_values

from .split import SplitClient
from .team import BatchedClient, Cohort, Member, Replies, Team, Turn


class BatchedSplitClient(BatchedClient[SplitSettings], SplitClient):
    """Between rounds a client keeps only its momentum, in the slot that `SplitClient` uses."""

    def __init__(self, config: Config, model: nn.Module, device: torch.device) -> None:
        super().__init__(config, model, device)
        self._sent: dict[Team, list[tuple[Cohort, Tensor]]] = {}
        """The values whose gradients are awaited, with their graphs."""
        self._received: dict[int, Tensors] = {}

    def model_of(self, client: int) -> nn.Module:
        return self.front_of(client)

    def work(self, team: Team, turns: Sequence[Turn], round_: int) -> Replies:
        turn_of = {turn.shard.client: turn for turn in turns}
        if opens_round := "gradients" not in turns[0].payload:
            team.begin(self._members(team, turns, round_), round_)
        awaiting = [] if opens_round else self._sent.pop(team)
        gradients = [self._gradients(cohort, sent, turn_of) for cohort, sent in awaiting]
        plans, targets = team.plans(0 if opens_round else team.step + 1)
        moved = to_device([*plans, *gradients], self.device)

        for (cohort, sent), gradient in zip(awaiting, moved[len(plans) :], strict=True):
            if sent.requires_grad:  # or the whole front is frozen
                self.fabric.backward(sent, gradient)
            team.update(cohort)
        for member in [] if opens_round else team.advance():
            shard, since = member.shard, self._received.pop(member.shard.client)
            turn_of[shard.client].state.keep("momentum", member.momentum)
            yield shard.client, partial(self.front_reply, member.weights, since, shard, round_)
        if plans:
            yield from self._activations(team, moved[: len(plans)], targets, turn_of, round_)

    def _members(self, team: Team, turns: Sequence[Turn], round_: int) -> list[Member]:
        """The server sends all of one width the same front, which is decoded once."""
        members, like = [], tensors_of(team.model)
        fronts: dict[tuple[bytes, ...], Tensors] = {}
        for payload, shard, state in turns:
            key = tuple(data for name, data in payload.items() if name != "counts")
            front = fronts[key] = fronts.get(key) or self.fronts.read(payload, like)
            self._received[shard.client] = front
            momentum = state.get("momentum") or {}
            members.append(Member(shard, self.batches_of(shard, round_), front, momentum))
        return members

    @coding()
    def _gradients(self, cohort: Cohort, sent: Tensor, turn_of: Mapping[int, Turn]) -> Tensor:
        shape = (len(sent) // len(cohort.members), sent.shape[1])
        data = (turn_of[member.shard.client].payload["gradients"] for member in cohort.members)
        return torch.from_numpy(np.concatenate([read_values(self.codec, d, shape) for d in data]))

    def _activations(
        self,
        team: Team,
        plans: Sequence[Tensor],
        targets: Sequence[np.ndarray],
        turn_of: Mapping[int, Turn],
        round_: int,
    ) -> Replies:
        self._sent[team], selections = [], []
        for cohort, plan in zip(team.cohorts, plans, strict=True):
            with self.fabric.autocast():
                activations = cohort(team.inputs(plan))
            selections.append(self.selected(activations, cohort.members[0].shard.client))
            self._sent[team].append((cohort, selections[-1][0]))
        size, on_host = activations.shape[1:].numel(), iter(to_host([*chain(*selections)]))
        for cohort, labels, selection in zip(team.cohorts, targets, selections, strict=True):
            arrays = [labels, *(tensor.numpy() for tensor in islice(on_host, len(selection)))]
            by_member = (x.reshape(len(cohort.members), -1, *x.shape[1:]) for x in arrays)
            for member, *own in zip(cohort.members, *by_member, strict=True):
                request, shard, _ = turn_of[member.shard.client]
                batch, draw = SentBatch(*own), shard.draw("activations", round_, team.step)
                yield shard.client, partial(self.batch_reply, batch, size, request, shard, draw)
