"""Running a user's LightningModule, so that a client's rounds add up to one `Trainer.fit`.

Each round has a new Trainer, which is told the length of the whole run. It has three parts.

1. The module starts as it would alone: `setup`, `configure_optimizers`, `on_train_start` and the
   like. What these do to the weights is part of the job's first model already, and is undone.
2. The client's own state is put in place: its counters, and whatever its earlier rounds changed in
   the module, the callbacks, the optimizers and the schedulers.
3. It trains the round's epochs. Only the run's last round goes on to `on_train_end`.
"""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from fl_lightning.data.batches import InOrder
from fl_lightning.data.items import BATCH_HOOKS, Batch, overrides
from fl_lightning.errors import InputError
from fl_lightning.models.custom import adapt_layers, in_training, lightning_package, own_test_step
from fl_lightning.models.devices import CPU, exact_switches_kept
from fl_lightning.models.lightning_setup import leave_fit, running, set_progress, trainer_on
from fl_lightning.models.snapshot import Changes, Snapshot
from fl_lightning.models.tensors import assign, checksums, named_tensors, tensors_of, weights_of
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config

_START_HOOKS = ("setup", "configure_model", "configure_callbacks", "on_fit_start", "on_train_start")
_LEFT_OUT = {"Checkpoint", "ProgressBar", "ModelSummary"}
"""Callbacks that change no result. The run has checkpoints and a display of its own."""
_TUNERS = {"LearningRateFinder", "BatchSizeFinder"}
_NOMINAL_STEPS = 100
"""The length of an epoch where a module is started without a client."""


@dataclass
class Loader:
    """Stands in for a DataLoader. `batches` gives those of an epoch, counted over the whole run."""

    length: int
    batches: Callable[[int], Iterable[Batch]]
    batch_size: int
    dataset: Sized
    epoch: int = 0

    @classmethod
    def of(cls, batches: InOrder) -> "Loader":
        return cls(len(batches), lambda _: batches, batches.size, batches.examples)

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        yield from map(_as_collated, self.batches(self.epoch))


@dataclass(frozen=True)
class Stretch:
    """The part of a client's fit that one Trainer runs."""

    loader: Loader
    epochs: range = range(0)
    validation: Loader | None = None
    datamodule: Any = None
    earlier: Changes | None = None
    """What the client's last stretch gave."""
    is_last: bool = False
    callbacks: Sequence[object] = ()
    """Objects with some of the methods of Lightning's `Callback`."""


class _Unstarted(NamedTuple):
    """A module as it was before its start hooks first ran, which may not bear a second run."""

    snapshot: Snapshot
    overwritten: tuple[str, ...]
    """The weights that those hooks write to."""


def has_start_hooks(module: nn.Module) -> bool:
    return bool(lightning_package(module)) and any(overrides(module, h) for h in _START_HOOKS)


def start(module: nn.Module, config: Config, datamodule: Any = None) -> None:
    """Give a new module the layers and the weights with which `fit` would take its first step."""
    snapshot = Snapshot(module)
    before = checksums(snapshot.weights)
    _Fit(module, config, CPU, _no_training(config, datamodule)).run()
    after = checksums(snapshot.weights)
    overwritten = tuple(name for name in before if before[name] != after[name])
    vars(module).update(_trainer=None, _unstarted=_Unstarted(snapshot, overwritten))


@contextmanager
def fitted(
    module: nn.Module, config: Config, device: torch.device, stretch: Stretch
) -> Iterator[Changes | None]:
    """Train a module, and yield the client's state. After the block, only the weights differ."""
    built = Snapshot(module)
    try:
        weights = _KeptWeights(module)
        changes = _Fit(module, config, device, stretch, weights).run()
        weights.collect()
        yield changes
    finally:
        built.restore()


@contextmanager
def testing(
    model: nn.Module, config: Config, device: torch.device, datamodule: Any = None
) -> Iterator[Callable[[Batch], Batch]]:
    """Make any model ready for test passes, and yield what a batch must go through first."""
    with _borrowed(model, config, device, datamodule):
        yield switch_to_testing(model, device, datamodule)


@contextmanager
def _borrowed(
    model: nn.Module, config: Config, device: torch.device, datamodule: Any
) -> Iterator[None]:
    with ExitStack() as stack:
        if device != CPU and has_start_hooks(model):  # they may make tensors on the device
            stack.enter_context(fitted(model, config, device, _no_training(config, datamodule)))
        elif config.model.is_own:
            stack.callback(Snapshot(model).restore)
        yield


def switch_to_testing(
    model: Any, device: torch.device, datamodule: Any
) -> Callable[[Batch], Batch]:
    """Do as `testing` does, to a model that is started already and will be restored."""
    model.eval()
    if not (package := lightning_package(model, None)):
        return lambda batch: batch
    model.trainer = trainer = model._trainer or trainer_on(device, package=package)
    trainer.testing, trainer.datamodule = True, _view(datamodule, trainer)
    model.log = lambda *_, **__: None  # `forward` may call it, and no loop is there to take it
    before, move, after = (
        getattr(trainer.datamodule if overrides(datamodule, hook) else model, hook)
        for hook in BATCH_HOOKS
    )
    return lambda batch: after(move(before(_as_collated(batch), 0), device, 0), 0)


def logged_in_test(
    module: Any, config: Config, device: torch.device, batches: InOrder, datamodule: Any = None
) -> dict[str, float]:
    """Run a module's own test, and return the mean of all that it logs."""
    step, loader = str(own_test_step(module)), Loader.of(batches)
    package, is_test = str(lightning_package(module, step)), step == "test_step"
    with _borrowed(module, config, device, datamodule), running(), ExitStack() as starting:
        starting.enter_context(exact_switches_kept(config.model.name))
        callbacks = [_Callbacks(), _KeptWeights(module), _AtFirstEpoch(starting.close)]
        trainer = trainer_on(device, package=package, callbacks=callbacks)
        view = _view(datamodule, trainer, test_dataloader=loader, val_dataloader=loader)
        run = trainer.test if is_test else trainer.validate
        (logged,) = run(module, loader if view is None else view, verbose=False)
        trainer.callbacks.clear()
    return dict(logged)


def _as_collated(batch: Batch) -> Batch:
    """A DataLoader gives a list, which a hook may assign to."""
    return list(batch) if type(batch) is tuple else batch


def _no_training(config: Config, datamodule: Any) -> Stretch:
    def unavailable(epoch: int) -> Iterable[Batch]:
        raise InputError("it reads training batches as it starts, and those are the clients' own")

    size = config.train.batch_size
    loader = Loader(_NOMINAL_STEPS, unavailable, size, range(_NOMINAL_STEPS * size))
    return Stretch(loader, datamodule=datamodule)


def _view(datamodule: Any, trainer: Any, **loaders: object) -> Any:
    """Return a copy of a LightningDataModule that needs no setting up, and has these loaders."""
    if datamodule is None:
        return None
    view = copy.copy(datamodule)
    view.trainer = trainer
    for hook in ("prepare_data", "setup", "teardown"):
        setattr(view, hook, lambda *_, **__: None)
    for name, loader in loaders.items():
        setattr(view, name, lambda loader=loader: loader)
    return view


class _Callbacks:
    """Goes through the callbacks that the module has added."""

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        for callback in list(trainer.callbacks):
            kinds = {cls.__name__ for cls in type(callback).__mro__}
            if kinds & _TUNERS:
                raise InputError(
                    f"its {type(callback).__name__} would tune each client by itself; tune first, "
                    "and take that callback out"
                )
            if kinds & _LEFT_OUT:
                trainer.callbacks.remove(callback)


@dataclass
class _AtFirstEpoch:
    """Calls a function once a module's start hooks have run for a test."""

    call: Callable[[], None]

    def on_test_epoch_start(self, trainer: Any, module: Any) -> None:
        self.call()

    on_validation_epoch_start = on_test_epoch_start


class _KeptWeights:
    """Keeps a module's weights from its start hooks, which may write to them or make new layers."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._own = module, weights_of(module)
        self._names = set(module.state_dict(keep_vars=True))
        self._copies = {}
        if any(overrides(module, hook) for hook in _START_HOOKS):
            _, overwritten = vars(module).get("_unstarted", (None, ()))
            names = self._own.keys() & {*tensors_of(module), *overwritten}
            self._copies = {name: self._own[name].detach().clone() for name in names}

    def put_back(self) -> None:
        """Have new layers share the old ones' memory, since an optimizer may hold them already."""
        now = named_tensors(self._module)
        for name in self._own.keys() & now.keys():
            if now[name] is not self._own[name] and now[name].shape == self._own[name].shape:
                now[name].data = self._own[name].data
        assign(self._own, self._copies)

    def finish(self) -> None:
        self.put_back()
        self._copies = {}
        now = named_tensors(self._module)
        odd = self._names ^ set(self._module.state_dict(keep_vars=True))
        if odd := odd or {n for n in self._own if now[n].shape != self._own[n].shape}:
            raise InputError(f"{min(odd)} differs from one start of the module to the next")

    def on_test_start(self, trainer: Any, module: Any) -> None:
        self.finish()

    on_validation_start = on_test_start

    def collect(self) -> None:
        now = named_tensors(self._module)
        moved = (name for name in self._own if now[name].data_ptr() != self._own[name].data_ptr())
        assign(self._own, {name: now[name] for name in moved})


class _Fit:
    """One stretch. It is its Trainer's first callback."""

    def __init__(
        self,
        module: Any,
        config: Config,
        device: torch.device,
        stretch: Stretch,
        weights: _KeptWeights | None = None,
    ) -> None:
        self._module, self._config, self._device = module, config, device
        self._stretch, self._weights = stretch, weights
        self._unstarted: _Unstarted | None = vars(module).get("_unstarted")
        self._starting = ExitStack()
        self._started: Snapshot | None = None
        self._progress = {"epoch": 0, "step": 0, "has_stopped": False}
        self._changes = stretch.earlier

    def run(self) -> Changes | None:
        config, stretch, module = self._config, self._stretch, self._module
        if self._unstarted:
            self._unstarted.snapshot.restore()
        callbacks = [self, _Callbacks(), *stretch.callbacks]
        package = str(lightning_package(module))
        trainer = trainer_on(self._device, config.train.precision, package, callbacks)
        trainer.fit_loop.max_epochs = config.train.rounds * config.train.epochs
        validation = stretch.validation if lightning_package(module, "validation_step") else None
        trainer.limit_val_batches = 1.0 if validation else 0
        loaders: tuple[Any, ...] = (stretch.loader, validation)
        if stretch.datamodule is not None and stretch.epochs:
            own: dict[str, object] = {
                "train_dataloader": stretch.loader,
                "val_dataloader": validation or [],
            }
            loaders = (_view(stretch.datamodule, trainer, **own),)
        else:
            trainer.datamodule = _view(stretch.datamodule, trainer)
        try:
            with self._starting, running(), torch.enable_grad():
                # Every start draws alike, so a random projection is the same for all.
                draw = Draw(config.seed, "start")
                self._starting.enter_context(draw.as_every_default(self._device))
                self._starting.enter_context(exact_switches_kept(config.model.name))
                trainer.fit(in_training(module), *loaders)
            if self._started:
                self._started.collect_weights()
            return self._changes
        finally:  # a Trainer waits for the cycle collector, and must hold nothing large
            trainer.callbacks.clear()
            for optimizer in trainer.optimizers:
                optimizer.state.clear()

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        adapt_layers(module)
        if self._weights:
            self._weights.put_back()

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if self._started is None:
            self._take_over(trainer)
        elif trainer.current_epoch == self._stretch.epochs.stop and not self._stretch.is_last:
            self.on_train_end(trainer, module)
            leave_fit(trainer)
        self._stretch.loader.epoch = trainer.current_epoch

    def _take_over(self, trainer: Any) -> None:
        """The module has started. Put the client where it left off."""
        stretch, progress = self._stretch, self._progress
        self._starting.close()
        if self._weights:
            self._weights.finish()
        if not stretch.epochs:
            leave_fit(trainer)
        ours = 2 + len(stretch.callbacks)
        state = {
            "progress": progress,
            "optimizers": trainer.optimizers,
            "schedulers": trainer.lr_scheduler_configs,
            "callbacks": trainer.callbacks[ours:],
            "callback_metrics": trainer.callback_metrics,
        }
        constants = {"trainer": trainer, "strategy": trainer.strategy, "logger": trainer.logger}
        constants["datamodule"] = trainer.datamodule
        if not self._config.train.keeps_optimizer(self._config.data.clients, is_modules_own=True):
            constants |= {f"moments {i}": each.state for i, each in enumerate(trainer.optimizers)}
        self._started = Snapshot(self._module, state, constants)
        if self._unstarted:
            self._started.count_as_changed(since=self._unstarted.snapshot)
        if stretch.earlier:
            self._started.apply(stretch.earlier, self._device)
        if progress["has_stopped"]:
            leave_fit(trainer)
        missed, steps = range(progress["epoch"], stretch.epochs.start), len(stretch.loader)
        self._catch_up(trainer, missed)
        step = progress["step"] + len(missed) * steps
        set_progress(trainer, missed.stop, missed.stop * steps, step)

    def _catch_up(self, trainer: Any, epochs: range) -> None:
        """Step the schedulers through epochs that the client sat out, to keep the run's time."""
        for config in trainer.lr_scheduler_configs if self._module.automatic_optimization else ():
            steps = len(self._stretch.loader) // config.frequency
            for epoch in () if config.reduce_on_plateau else epochs:
                set_progress(trainer, epoch, 0, epoch * len(self._stretch.loader))
                is_due = (epoch + 1) % config.frequency == 0
                with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
                    for _ in range(steps if config.interval == "step" else is_due):
                        self._module.lr_scheduler_step(config.scheduler, None)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self._started:
            self._progress.update(
                epoch=trainer.current_epoch,
                step=trainer.global_step,
                has_stopped=trainer.should_stop,
            )
            self._started.collect_weights()
            self._changes = self._started.changes()
