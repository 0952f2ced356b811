"""Clients that train the whole model for a round."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from fl_lightning.codecs.payload import Payload, encode_count, encode_number
from fl_lightning.data.batches import Batches, Shard
from fl_lightning.data.items import labels_of
from fl_lightning.data.lazy import examples_an_epoch
from fl_lightning.errors import InputError
from fl_lightning.link.store import Store
from fl_lightning.models.custom import in_training, lightning_package
from fl_lightning.models.lightning_module import fitted
from fl_lightning.models.lightning_setup import fabric_on
from fl_lightning.models.optimizer import build_optimizer
from fl_lightning.models.personal import LOCAL, shared_and_local
from fl_lightning.models.snapshot import Changes, Snapshot
from fl_lightning.models.tensors import assign, checksums, copy_of, frozen_parameters
from fl_lightning.privacy.dp_sgd import PrivateBatches, example_gradients, takes_single_examples
from fl_lightning.settings.config import Config
from fl_lightning.tasks.base import IGNORED, build_task
from fl_lightning.tasks.spec import TaskSpec

from .base import Client, S, require_finite
from .own_steps import StepWatch, stretch_of
from .training import Learner, PrivateLearner, StepHook, hooks_for, train

OPTIMIZER = "optimizer"
"""The name under which a client's store has the state of our SGD or AdamW."""


class LocalTraining:
    """Trains one model for client after client.

    `tensors` are the model's own parameters and buffers by name, less the frozen ones and the
    `local` ones, which each client has in its store.
    """

    def __init__(self, config: Config, model: nn.Module, device: torch.device) -> None:
        self.config, self.model, self.device = config, model, device
        self.tensors, self.local = shared_and_local(model, config.model)
        self._first_local = copy_of(self.local)
        self.memory = Store()
        self._frozen = frozen_parameters(model)
        self._frozen_marks = self._marks()
        self._fabric = fabric_on(device, config.train.precision)

    def train(
        self,
        weights: Mapping[str, Tensor],
        round_: int,
        shard: Shard,
        *,
        hooks: Sequence[StepHook] = (),
    ) -> Payload:
        """Train `tensors`, starting from `weights`. Return the count and loss that open a reply."""
        self.load(weights)
        settings, examples = self.config.train, shard.examples
        hooks = [*hooks_for(settings, self.model), *hooks]
        batches = Batches(shard, round_, examples_an_epoch(examples.inputs, settings.batch_size))
        if self.config.privacy.has_budget:
            singly = takes_single_examples(self.model, self.config, examples)
            batches = PrivateBatches(shard, round_, singly=singly)
        fit = self._fit_by_trainer if lightning_package(self.model) else self._fit
        self.model.zero_grad()
        with shard.draw("dropout", round_).as_every_default(self.device):
            total, count = fit(batches, round_, shard, hooks)
        self.model.zero_grad()
        for name, mark in self._marks().items():
            if mark != self._frozen_marks[name]:
                raise InputError(
                    f"{name} was frozen, and so is never sent, but it has changed; leave its "
                    "requires_grad on in __init__, and freeze it in on_train_epoch_start"
                )
        reply = self.opening(total, count, shard)
        if shard.task.name == "language-model" and not self.config.privacy.has_budget:
            reply["train-tokens"] = encode_count(_tokens_in(batches, shard.task))
        if self.local:
            self.memory.put(LOCAL, copy_of(self.local))
        return reply

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Put these weights into the model, and the client's own local tensors."""
        assign(self.tensors, weights)
        assign(self.local, self.memory.get(LOCAL) or self._first_local)

    def _marks(self) -> dict[str, int]:
        """Return numbers that change with the frozen values. Only a user's code writes `.data`."""
        return checksums(self._frozen) if self.config.model.is_own else {}

    def _fit(
        self, batches: Batches, round_: int, shard: Shard, hooks: Sequence[StepHook]
    ) -> tuple[Tensor | float, int]:
        """Take a round's steps, and return the examples' summed loss and their number."""
        settings = self.config.train
        is_kept = settings.optimizer_copies(self.config.data.clients) > 0
        in_training(self.model)
        parts = self.model, build_task(shard.task), self._fabric
        with self._clients_own_state(), ExitStack() as stack:
            if isinstance(batches, PrivateBatches):
                stack.enter_context(example_gradients(self.model, singly=batches.singly))
                learner: Learner = PrivateLearner(*parts, batches)
            else:
                learner = Learner(*parts)
            optimizer = build_optimizer(self.model.parameters(), settings)
            for part in self.memory.pop_parts(OPTIMIZER) if is_kept else ():
                optimizer.load(part)
            rates = settings.rates(round_, len(batches))
            total, count = train(learner, batches, hooks, optimizer, rates)
        if is_kept:
            state = optimizer.used_state()
            self.memory.put_in_parts(OPTIMIZER, {name: x.cpu() for name, x in state.items()})
        return total if count else 0.0, count

    def _fit_by_trainer(
        self, batches: Batches, round_: int, shard: Shard, hooks: Sequence[StepHook]
    ) -> tuple[Tensor | float, int]:
        watch = StepWatch(batches, self.config.train, round_, hooks)
        stretch = stretch_of(shard, batches, round_, self._kept_changes(), watch)
        with fitted(self.model, self.config, self.device, stretch) as changes:
            self._keep(changes)
        watch.finish()
        return watch.loss_sum, watch.examples

    @contextmanager
    def _clients_own_state(self) -> Iterator[None]:
        """Give a user's plain module the Python state that this client's training left it with."""
        if not self.config.model.is_own:
            yield
            return
        snapshot = Snapshot(self.model)
        try:
            if earlier := self._kept_changes():
                snapshot.apply(earlier, self.device)
            yield
            snapshot.collect_weights()
            self._keep(snapshot.changes())
        finally:
            snapshot.restore()

    def _kept_changes(self) -> Changes | None:
        if description := self.memory.get("module"):
            return Changes(description, self.memory.get("module-tensors") or {})
        return None

    def _keep(self, changes: Changes | None) -> None:
        for slot, value in zip(("module", "module-tensors"), changes or (None, None), strict=True):
            if value:
                self.memory.put(slot, value)
            else:
                self.memory.pop(slot)

    def opening(self, total_loss: Tensor | float, count: int, shard: Shard) -> Payload:
        """Check the trained `tensors`, and return the count and the mean loss that open a reply."""
        loss = torch.as_tensor(total_loss, device=self.device) / max(1, count)
        require_finite([loss, *self.tensors.values(), *self.local.values()])
        # A module's step may return no loss.
        told = {"loss": encode_number(float(loss))} if count else {"no-loss": b""}
        return {"examples": encode_count(len(shard))} | told


def _tokens_in(batches: Batches, spec: TaskSpec) -> int:
    """Count the tokens that a loss is taken on, which are not those of padding or of a prompt."""
    task = build_task(spec)
    targets = (task.targets(labels_of(batch, spec.label_key)) for batch in batches)
    return int(sum((each != IGNORED).sum() for each in targets))


class WholeModelClient(LocalTraining, Client[S]):
    """The base of our own clients that train the whole model, and code it on its device."""

    def __init__(self, config: Config, model: nn.Module, device: torch.device) -> None:
        Client.__init__(self, config, model, device)
        LocalTraining.__init__(self, config, model, device)
