"""Lightning, set up to train one short, silent stretch on one device, many times over.

It is imported only on first use. That takes seconds, and a server whose clients are on Ray never
needs it.
"""

import importlib
import logging
import signal
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

import torch

if TYPE_CHECKING:
    from lightning.fabric import Fabric

_PRECISIONS: dict[str, Any] = {"float32": "32-true", "bf16": "bf16-mixed"}
_SILENT = {
    **dict.fromkeys(
        ["enable_autolog_hparams", "enable_checkpointing", "enable_progress_bar"], False
    ),
    **{"enable_model_summary": False, "num_sanity_val_steps": 0},
}
_PACKAGES = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
_LOGGERS = (*_PACKAGES, *(f"{package}.utilities.rank_zero" for package in _PACKAGES))


@cache
def _staying_on_device(package: str) -> Any:
    """Return a strategy that skips the move to the CPU after `fit`: the next client comes soon."""
    single = importlib.import_module(f"{package}.strategies").SingleDeviceStrategy
    return type("StayOnDevice", (single,), {"teardown": lambda _: None})


@cache
def _keeping_cuda_cache(package: str) -> Any:
    """Return an accelerator that does not empty torch's cache of GPU memory before each `fit`."""
    cuda = importlib.import_module(f"{package}.accelerators").CUDAAccelerator
    return type("KeepCudaCache", (cuda,), {"setup": lambda *_: None})


def _leave_cuda_alone(trainer: Any) -> None:
    """Skip two steps of `fit` that reach for CUDA, and that Lightning has no switch for.

    One empties the cache again, after a checkpoint that is never given. The other saves every
    GPU's random state, even in a job on the CPU, around a sanity check that never runs.
    """
    trainer._checkpoint_connector.resume_end = lambda: None

    def run_stage() -> Any:
        trainer.lightning_module.zero_grad()
        return trainer.fit_loop.run() if trainer.training else trainer._evaluation_loop.run()

    trainer._run_stage = run_stage


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back Lightning's banners and tips, without changing what a user's own Trainer shows."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGERS)}
    _set_levels(dict.fromkeys(levels, logging.ERROR))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="(pytorch_)?lightning")
            yield
    finally:
        _set_levels(levels)


def _set_levels(levels: dict[logging.Logger, int]) -> None:
    for logger, level in levels.items():
        logger.level = level
    logger.setLevel(level)  # only once: it visits each of the process's thousand loggers


def fabric_on(device: torch.device, precision: str) -> "Fabric":
    from lightning.fabric import Fabric
    from lightning.fabric.plugins.environments import LightningEnvironment

    with quietly():
        plugins: list[Any] = [LightningEnvironment()]
        return Fabric(
            accelerator=device.type, devices=1, precision=_PRECISIONS[precision], plugins=plugins
        )


def trainer_on(
    device: torch.device,
    precision: str = "float32",
    package: str = "lightning.pytorch",
    callbacks: Sequence[object] = (),
) -> Any:
    """Return a Trainer. A callback is any object with some of the methods of Lightning's."""
    environments = importlib.import_module(f"{package}.plugins.environments")
    with quietly():
        trainer = importlib.import_module(package).Trainer(
            accelerator=_keeping_cuda_cache(package)() if device.type == "cuda" else "cpu",
            devices=1,
            strategy=_staying_on_device(package)(device),
            # Under SLURM, a Trainer would otherwise take the job's tasks for its own ranks.
            plugins=[environments.LightningEnvironment()],
            precision=_PRECISIONS[precision],
            max_epochs=0,
            inference_mode=False,
            callbacks=[_as_callback(package, each) for each in callbacks],
            logger=_discarding_logger(package)(),
            **_SILENT,
        )
    _leave_cuda_alone(trainer)
    return trainer


@cache
def _discarding_logger(package: str) -> Any:
    """Return a logger that takes any call, so that a module may use `self.logger` as it likes."""
    dummy = importlib.import_module(f"{package}.loggers.logger").DummyLogger
    return type("Discarding", (dummy,), {"log_dir": ".", "save_dir": "."})


@cache
def _callback_class(package: str) -> Any:
    """Lightning comes under two names, and a Trainer takes only its own one's classes."""
    return type("Delegating", (importlib.import_module(package).Callback,), {})


def _as_callback(package: str, source: object) -> Any:
    callback = _callback_class(package)()
    for hook in vars(type(source)):
        if hook == "setup" or hook.startswith("on_"):
            setattr(callback, hook, getattr(source, hook))
    return callback


def set_progress(trainer: Any, epochs: int, batches: int, steps: int) -> None:
    """Have a Trainer that is starting an epoch count as if it had done so much before."""
    loop = trainer.fit_loop.epoch_loop
    for counts in (trainer.fit_loop.epoch_progress.current, trainer.fit_loop.epoch_progress.total):
        vars(counts).update(ready=epochs + 1, started=epochs, processed=epochs, completed=epochs)
    total = vars(loop.batch_progress.total)
    total.update(dict.fromkeys(total, batches))
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = steps
    loop.manual_optimization.optim_step_progress.total.completed = steps


def leave_fit(trainer: Any) -> NoReturn:
    """End `fit` from within a hook, as Lightning's Tuner does. Only `teardown` is still called."""
    package = type(trainer).__module__.partition(".trainer")[0]
    raise importlib.import_module(f"{package}.utilities.exceptions")._TunerExitException


@contextmanager
def running() -> Iterator[None]:
    """Run a Trainer quietly, and let signals end the program as they otherwise would."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        with quietly():
            yield
    except SystemExit as stop:
        if not isinstance(stop.__context__, KeyboardInterrupt):
            # Lightning would answer SIGTERM with status 0.
            raise SystemExit(stop.code or 128 + signal.SIGTERM) from None
        # It answers Ctrl-C by ignoring any further one and exiting with status 1.
        if on_interrupt is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, on_interrupt)
        raise KeyboardInterrupt from None
