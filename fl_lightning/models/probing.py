"""Trying a model on a few of the job's examples, and letting what it does settle the task."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.optim.lr_scheduler import OneCycleLR

from fl_lightning.data.batches import InOrder, Normalise
from fl_lightning.data.federation import Federation, load_federation
from fl_lightning.data.items import Batch, labels_of, output_of, overrides
from fl_lightning.data.lazy import datamodule_in, examples_an_epoch
from fl_lightning.errors import InputError
from fl_lightning.models.build import build_model, place
from fl_lightning.models.custom import in_training, lightning_package
from fl_lightning.models.devices import CPU, own_device, usable_gpus
from fl_lightning.models.lightning_module import (
    Loader,
    Stretch,
    fitted,
    logged_in_test,
    switch_to_testing,
    testing,
)
from fl_lightning.models.lightning_setup import leave_fit
from fl_lightning.models.snapshot import Changes, Snapshot
from fl_lightning.models.tensors import checksums, frozen_parameters
from fl_lightning.plugins.loading import describe
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.tasks.base import build_task
from fl_lightning.tasks.spec import NO_TASK, TaskSpec

T = TypeVar("T")

_PROBE = Draw(0, "probe")
_FEW = 3
_RESHAPES = ("View", "Reshape", "Squeeze", "Unsqueeze", "Permute", "Transpose", "Clone")
_EPOCH_HOOKS = ("on_train_epoch_start", "on_train_epoch_end", "configure_callbacks")
_REHEARSED_EPOCHS = 30
"""For a module that may thaw layers in a later epoch. Others are tried for two."""


class Rehearsal(NamedTuple):
    """What a few training steps have shown."""

    thawed: tuple[str, ...]
    """The frozen parameters that changed, or got a gradient."""
    decisive: list[str]
    """The Python attributes that changed, if the model's test output depends on any of them."""


class Trial:
    """A job's first model, to be tried out. It is on the CPU unless it turns out to need a GPU."""

    def __init__(self, config: Config, federation: Federation) -> None:
        self.config, self.federation, self.device = config, federation, CPU
        self.model = build_model(config, federation.task)
        self.datamodule = datamodule_in(federation.train.inputs)

    def _attempt(self, work: Callable[[], T]) -> T:
        """This process may only coordinate, and so takes no GPU memory before it must."""
        try:
            with _PROBE.as_every_default(self.device):
                return work()
        except Exception as error:
            is_about_devices = re.search("cuda|cpu|gpu|device", str(error), re.IGNORECASE)
            if not (is_about_devices and self.device == CPU and usable_gpus(self.config.engine)):
                raise
            if (device := own_device(self.config.engine)) == CPU:
                raise
        self.device = device
        place(self.model, device, self.config.model)
        return self._attempt(work)

    def _batches(self, split: str, size: int = _FEW) -> InOrder:
        """Return one batch of a split's first examples."""
        federation = self.federation
        examples = federation.train if split == "train" else federation.held_out[split]
        normalise = Normalise(federation.task, self.device, row_major=True)
        return InOrder(examples[:size].to(self.device), normalise, size, _PROBE)

    def _forward(self, prepare: Callable[[Batch], Batch], split: str) -> tuple[Tensor, Batch]:
        (batch,) = map(prepare, self._batches(split))
        return output_of(self.model, batch, self.federation.task.label_key), batch

    def tested(self) -> tuple[Tensor, Batch]:
        """Return the output of a test pass, with its graph, and its batch."""

        def work() -> tuple[Tensor, Batch]:
            with testing(self.model, self.config, self.device, self.datamodule) as prepare:
                return self._forward(prepare, "test")

        try:
            return self._attempt(work)
        except InputError:
            raise
        except Exception as error:
            inputs = describe_inputs(self.federation.task)
            raise InputError(
                f"its forward fails on inputs that are {inputs}: {describe(error)}"
            ) from error

    def trained(self) -> tuple[Tensor, Batch]:
        """Return the same in training mode, for a model without a `training_step`."""
        in_training(self.model)
        return self._attempt(lambda: self._forward(lambda batch: batch, "train"))

    def logged(self) -> dict[str, float]:
        def work(size: int) -> dict[str, float]:
            batches = self._batches("test", size)
            return logged_in_test(self.model, self.config, self.device, batches, self.datamodule)

        with suppress(Exception):  # it may only mind so small a batch
            return self._attempt(lambda: work(_FEW))
        return self._attempt(lambda: work(self.config.train.batch_size))

    def rehearse(self) -> Rehearsal:
        """Train as a client would, with one small batch an epoch. This changes the weights."""
        size = self.config.train.batch_size
        if size > _FEW:
            with suppress(Exception):  # it may only mind so small a batch
                return self._attempt(lambda: self._rehearse(_FEW))
            self.model, self.device = build_model(self.config, self.federation.task), CPU
        return self._attempt(lambda: self._rehearse(size))

    def _rehearse(self, size: int) -> Rehearsal:
        model, frozen = self.model, frozen_parameters(self.model)
        before, built = checksums(frozen), Snapshot(model)
        with (self._fitted if lightning_package(model) else self._stepped)(size):
            after, changed = checksums(frozen), built.changed_attributes()
            thawed = [n for n, p in frozen.items() if p.requires_grad or before[n] != after[n]]
            own = self._output_or_none(switch_to_testing(model, self.device, self.datamodule))
        with testing(model, self.config, self.device, self.datamodule) as prepare:
            shared = self._output_or_none(prepare)
        is_alike = own is None or (
            shared is not None and torch.allclose(own, shared, 1e-4, 1e-6, equal_nan=True)
        )
        return Rehearsal(tuple(thawed), [] if is_alike else changed or ["self.current_epoch"])

    def _output_or_none(self, prepare: Callable[[Batch], Batch]) -> Tensor | None:
        with suppress(Exception), torch.no_grad(), _PROBE.as_every_default(self.device):
            return self._forward(prepare, "test")[0].clone()
        return None

    @contextmanager
    def _stepped(self, size: int) -> Iterator[None]:
        snapshot = Snapshot(self.model)
        try:
            (batch,) = self._batches("train", size)
            with torch.no_grad():
                output_of(in_training(self.model), batch, self.federation.task.label_key)
            snapshot.collect_weights()
            snapshot.changes()
            yield
        finally:
            snapshot.restore()

    @contextmanager
    def _fitted(self, size: int) -> Iterator[Changes | None]:
        """Run two stretches, so that the client's state is put away and taken up again."""
        config, federation, train = self.config, self.federation, self.config.train
        share = federation.share(federation.sizes.index(max(federation.sizes)))
        steps = train.steps(examples_an_epoch(share.inputs, train.batch_size)) // train.epochs
        loader = Loader(steps, lambda _: self._batches("train", size), train.batch_size, share)
        validation = None
        if "validation" in federation.held_out:
            validation = Loader.of(self._batches("validation", size))
        may_thaw = frozen_parameters(self.model) and any(
            overrides(self.model, hook) for hook in _EPOCH_HOOKS
        )
        last = min(train.rounds * train.epochs, _REHEARSED_EPOCHS if may_thaw else 2)
        stretch = Stretch(loader, range(1), validation, self.datamodule, callbacks=[_Rehearsing()])
        if last > 1:
            with fitted(self.model, config, self.device, stretch) as changes:
                stretch = replace(stretch, epochs=range(1, last), earlier=changes)
        with fitted(self.model, config, self.device, stretch) as changes:
            yield changes


class _Rehearsing:
    """A callback that ends each epoch after one batch, and the fit before its closing hooks."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        for config in trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, OneCycleLR) and config.interval == "step":
                steps, needed = config.scheduler.total_steps, trainer.estimated_stepping_batches
                if steps < needed // config.frequency:
                    raise InputError(
                        f"its OneCycleLR ends after {steps} steps, and the run has {needed}; give "
                        "it total_steps=self.trainer.estimated_stepping_batches"
                    )

    def on_train_batch_start(self, trainer: Any, *_: object) -> None:
        trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True
        trainer.val_check_batch = 1

    def on_train_end(self, trainer: Any, module: Any) -> None:
        leave_fit(trainer)


def describe_inputs(task: TaskSpec) -> str:
    return f"{task.dtype} of shape {task.input_shape}" if task.shape != () else "several tensors"


def require_suitable(output: Tensor, batch: Batch, spec: TaskSpec) -> None:
    """Raise an InputError unless a model's output has the shape that the task needs."""
    task = build_task(spec)
    targets = task.targets(labels_of(batch, spec.label_key))
    scores = task.scores(output) if output.dim() else output
    if scores.shape != (wanted := task.wanted_shape(scores, targets)):
        cause = (
            f"the data has {spec.outputs} classes"
            if spec.has_classes
            else f"the task is {spec.name}"
        )
        raise InputError(
            f"{cause}, so the output for {len(targets)} examples must have shape {wanted}, but it "
            f"has shape {tuple(output.shape)}"
        )


def final_layer(output: Tensor, task: TaskSpec) -> str:
    """Name the function that has turned logits into probabilities, if any has."""
    step = None if task.name in ("regression", NO_TASK) else output.grad_fn
    while step and step.name().startswith(_RESHAPES):
        step = step.next_functions[0][0]
    name = step.name().lower() if step else ""
    return next((each for each in ("softmax", "sigmoid") if name.startswith(each)), "")


def federation_for(
    config: Config,
    *,
    may_lack_train: bool = False,
    recorded: dict[str, Any] | None = None,
    earlier: TaskSpec | None = None,
    load: Callable[..., Federation] = load_federation,
) -> Federation:
    """Load a job's data, with its task in the form that its model calls for."""
    load = partial(load, recorded=recorded, earlier=earlier)
    federation = load(config, may_lack_train=may_lack_train)
    if not config.model.is_own:
        return federation
    try:
        trial = Trial(config, federation)
    except InputError:  # `check_model` reports this, and any failure below
        return federation
    task, output = federation.task, None
    with suppress(InputError):
        output, _ = trial.tested()
    width = None if output is None else output.shape[1:].numel()
    has_own_step = lightning_package(trial.model) is not None
    is_users = config.data.is_own or config.data.is_table
    if is_users and task.name in ("classification", NO_TASK) and not task.label_shape:
        if width == 1 and task.outputs not in (1, 2) and config.task.name == "auto":
            settings = config.task.model_copy(update={"name": "regression"})
            federation = load(config.model_copy(update={"task": settings}))
        elif has_own_step and config.data.is_own and task.has_classes and width in (None, 1):
            federation = load(config, keeps_labels=True)

    task, trial.federation = federation.task, federation
    if recorded:  # a stored run goes on with the tensors and the scores that it had
        thawed, layer = tuple(recorded.get("thawed", ())), recorded.get("final_layer", "")
        return replace(federation, task=replace(task, thawed=thawed, final_layer=layer))
    if has_own_step and output is not None:
        task = replace(task, final_layer=final_layer(output, task))
    if frozen_parameters(trial.model) and not config.method.splits_model:
        with suppress(Exception):
            task = replace(task, thawed=trial.rehearse().thawed)
    return replace(federation, task=task)
