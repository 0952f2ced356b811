"""Clients that one worker trains together: their data on its device, and their cohorts.

A team is fixed for a run, and never spread over workers, so its results depend on neither. At each
step, those of its members that have a batch of the same size form a cohort.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from fl_lightning.codecs.payload import Payload
from fl_lightning.data.batches import Batches, Shard, augment
from fl_lightning.link.store import Store
from fl_lightning.models.tensors import Tensors
from fl_lightning.models.transfers import to_device, to_host
from fl_lightning.tasks.base import build_task

from .cohort import Cohort, Member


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
