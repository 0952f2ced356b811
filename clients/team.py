"""Clients that one worker trains together: their data on its device, and their cohorts.

A team is fixed for a run, and never spread over workers, so its results depend on neither. At each
step, those of its members that have a batch of the same size form a cohort.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, repeat
from typing import NamedTuple, cast

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_lightning.codecs.payload import Payload
from fl_lightning.data.batches import Batches, Shard, augment
from fl_lightning.link.store import Store
from fl_lightning.models.optimizer import build_optimizer
from fl_lightning.models.stacking import one_after_another, side_by_side, stacked
from fl_lightning.models.tensors import Tensors, tensors_of
from fl_lightning.models.transfers import to_device, to_host
from fl_lightning.settings.config import Config
from fl_lightning.tasks.base import build_task

from .base import Client, S


@dataclass(eq=False)
class Member:
    """One client during one round. Once it is in a cohort, its tensors are views of that's."""

    shard: Shard
    batches: Batches
    weights: Tensors
    momentum: Tensors = field(default_factory=dict)
    """Its optimizer's state, which is empty before its first step."""

    def __post_init__(self) -> None:
        counts = (int(tensor) for tensor in self.momentum.values() if not tensor.dim())
        self.earlier_steps = max(counts, default=0)
        """AdamW's count as the round began. A cohort has one count, so its members must agree."""


class Cohort(LightningModule):
    """Its members have batches of one size. It takes and returns their rows one after another."""

    def __init__(self, model: nn.Module, members: Sequence[Member], config: Config) -> None:
        super().__init__()
        self.members, self._settings = tuple(members), config.train
        self._layout = torch.contiguous_format if config.model.is_own else torch.channels_last
        self.layers = stacked(model, len(members))
        self.optimizer = build_optimizer(self.layers.parameters(), config.train)
        _take_over(tensors_of(self.layers), [member.weights for member in members])
        _take_over(self.optimizer.state(), [member.momentum for member in members])

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = side_by_side(inputs, len(self.members))
        inputs = inputs.clone(memory_format=self._layout) if inputs.dim() == 4 else inputs
        return one_after_another(self.layers(inputs), len(self.members))

    def step(self, lr: float) -> None:
        if self._settings.clip_norm:
            self._clip(self._settings.clip_norm)
        self.optimizer.step(lr)

    def _clip(self, most: float) -> None:
        """Do for each member what `clip_grad_norm_` does."""
        gradients = [p.grad for p in self.layers.parameters() if p.grad is not None]
        own = [gradient.unflatten(0, (len(self.members), -1)) for gradient in gradients]
        if own:
            norms = [torch.linalg.vector_norm(g, dim=[*range(1, g.dim())]) for g in own]
            factors = (most / (torch.stack(norms).norm(dim=0) + 1e-6)).clamp(max=1)
            for gradient in own:
                gradient.mul_(factors.view(-1, *[1] * (gradient.dim() - 1)))


@torch.no_grad()
def _take_over(stack: Tensors, owners: Sequence[Tensors]) -> None:
    """Copy the owners' tensors into the stack, and give them views of it in their place."""
    for name, whole in stack.items():
        shares = whole.detach().chunk(len(owners)) if whole.dim() else repeat(whole.detach())
        views = list(zip(owners, shares, strict=False))
        parts = [own.get(name, view) for own, view in views]
        if whole.dim():
            whole.copy_(torch.cat(parts))
        else:
            whole.fill_(parts[0])
        for own, view in views:
            own[name] = view


class Turn(NamedTuple):
    """A message, and the client that it is for."""

    payload: Payload
    shard: Shard
    state: Store


class Team:
    def __init__(self, model: nn.Module, shards: Sequence[Shard], device: torch.device) -> None:
        """The shards stay on the host. `model` is on the device, and gives the members' shapes."""
        self.model, self.device, self._config = model, device, shards[0].config
        self.task, self._normalise = build_task(shards[0].task), shards[0].normalise
        self._inputs = torch.cat([cast(Tensor, s.examples.inputs) for s in shards]).to(device)
        self._targets = self.task.targets(torch.cat([s.examples.labels for s in shards])).numpy()
        starts = accumulate(map(len, shards), initial=0)
        self._starts = dict(zip((shard.client for shard in shards), starts, strict=False))
        self.members: list[Member] = []
        self.cohorts: list[Cohort] = []
        self.step = self._round = 0

    def begin(self, members: Sequence[Member], round_: int) -> None:
        """Start a round with members whose tensors are on the host."""
        self.members, self.cohorts, self.step = list(members), [], 0
        self._round = round_
        owners = [own for member in members for own in (member.weights, member.momentum)]
        distinct = {id(t): t for own in owners for t in own.values() if t.dim()}
        moved = dict(zip(distinct, to_device([*distinct.values()], self.device), strict=True))
        for member in members:
            member.weights = {name: moved.get(id(t), t) for name, t in member.weights.items()}
            member.momentum = {name: moved.get(id(t), t) for name, t in member.momentum.items()}
        self._regroup()

    def advance(self) -> list[Member]:
        """Go on to the next step. Return the members that have none, their tensors on the host."""
        self.step += 1
        done = [member for member in self.members if len(member.batches) == self.step]
        if done:
            self.members = [member for member in self.members if len(member.batches) > self.step]
            _bring_to_host([[m.weights for m in done], [m.momentum for m in done]])
        self._regroup()
        return done

    def update(self, cohort: Cohort) -> None:
        """Take a cohort's optimizer step."""
        cohort.step(self._rate(cohort.members[0], self.step))

    def _rate(self, member: Member, step: int) -> float:
        settings = self._config.train
        return settings.lr * settings.lr_factor(self._round, step, len(member.batches))

    def _alike(self, step: int) -> list[tuple[Member, ...]]:
        alike: defaultdict[tuple[int, int, float], list[Member]] = defaultdict(list)
        for member in self.members:
            if step < len(sizes := member.batches.sizes):
                alike[sizes[step], member.earlier_steps, self._rate(member, step)].append(member)
        return [tuple(members) for members in alike.values()]

    def _regroup(self) -> None:
        kept = {cohort.members: cohort for cohort in self.cohorts}
        self.cohorts = [
            kept[members] if members in kept else Cohort(self.model, members, self._config)
            for members in self._alike(self.step)
        ]

    def plans(self, step: int) -> tuple[list[Tensor], list[np.ndarray]]:
        """Return what `inputs` needs for each of a step's cohorts, and its targets, on the host."""
        plans, targets = [], []
        for members in self._alike(step):
            rows = np.concatenate(
                [
                    self._starts[member.shard.client] + member.batches.rows(step)
                    for member in members
                ]
            )
            plan = torch.from_numpy(rows)[None]
            if self._config.data.augment:
                plan = torch.cat([plan, Batches.shifts([m.batches for m in members], step)])
            plans.append(plan)
            targets.append(self._targets[rows])
        return plans, targets

    def inputs(self, plan: Tensor) -> Tensor:
        """Gather, augment and standardise a batch, given its plan on the device."""
        images = self._inputs.index_select(0, plan[0])
        return self._normalise(augment(images, plan[1:]) if len(plan) > 1 else images)


def _bring_to_host(kinds: Sequence[Sequence[Tensors]]) -> None:
    """Replace tensors by copies on the host. The dicts of one kind have the same names."""
    entries = [(owners, name) for owners in kinds for name in owners[0]]
    stacks = to_host([torch.stack([own[name] for own in owners]) for owners, name in entries])
    for (owners, name), stack in zip(entries, stacks, strict=True):
        for own, tensor in zip(owners, stack, strict=True):
            own[name] = tensor.clone()


Replies = Iterator[tuple[int, Callable[[], Payload]]]
"""For each client, what packs its reply from the results."""


class BatchedClient(Client[S]):
    """A worker announces a call's messages with `expect`, and then has each answered as usual.

    The first answer does the work of all, so its time and its errors are reported like any other.
    """

    def form_teams(self, teams: Sequence[Sequence[Shard]]) -> None:
        self._team_of: dict[int, Team] = {}
        for shards in teams:
            team = Team(self.model_of(shards[0].client), shards, self.device)
            self._team_of |= dict.fromkeys((shard.client for shard in shards), team)

    def expect(self, turns: Iterable[tuple[Payload, Shard, Store]]) -> None:
        """These must be all of their teams' messages of one exchange."""
        self._expected: defaultdict[Team, list[Turn]] = defaultdict(list)
        self._replies: dict[int, Callable[[], Payload]] = {}
        for turn in map(Turn._make, turns):
            self._expected[self._team_of[turn.shard.client]].append(turn)

    def respond(self, payload: Payload, round_: int, shard: Shard, state: Store) -> Payload:
        if turns := self._expected.pop(team := self._team_of[shard.client], None):
            self._replies.update(self.work(team, turns, round_))
        return self._replies.pop(shard.client)()

    @abstractmethod
    def model_of(self, client: int) -> nn.Module:
        """Return what a client trains."""

    @abstractmethod
    def work(self, team: Team, turns: Sequence[Turn], round_: int) -> Replies:
        """Do all that a team's messages ask for."""
