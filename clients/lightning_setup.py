"""Lightning, set up to train one short, silent stretch on one device, many times over."""

import logging
import signal
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from lightning.fabric import Fabric
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy

from fl_lightning.data.batches import Batch


class _StayOnDevice(SingleDeviceStrategy):
    def teardown(self) -> None:
        """Skip the move to the CPU after `fit`: the next client needs the model where it is."""


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back Lightning's banners and tips, without changing what a user's own Trainer shows."""
    names = ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero")
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def fabric_on(device: torch.device) -> Fabric:
    with quietly():
        return Fabric(accelerator=device.type, devices=1, plugins=[LightningEnvironment()])


def fit(module: LightningModule, batches: Iterable[Batch], device: torch.device) -> None:
    """Train on each batch once. A Trainer fits only once, so each call builds its own."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    with quietly():
        trainer = Trainer(
            accelerator=device.type,
            devices=1,
            strategy=_StayOnDevice(device),
            # Under SLURM, a Trainer would otherwise take the job's tasks for its own ranks.
            plugins=[LightningEnvironment()],
            max_epochs=1,
            barebones=True,
        )
        try:
            trainer.fit(module.train(), batches)
        except SystemExit as stop:
            if not isinstance(stop.__context__, KeyboardInterrupt):
                # Lightning would answer SIGTERM with status 0.
                raise SystemExit(stop.code or 128 + signal.SIGTERM) from None
            # It answers Ctrl-C by ignoring any further one and exiting with status 1.
            if on_interrupt is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGINT, on_interrupt)
            raise KeyboardInterrupt from None
