"""Processes that do a sweep's runs in turn, so that a crash costs one run at most."""

import logging
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Literal

from fl_lightning.errors import InputError, RunError
from fl_lightning.machine import lasting_objects
from fl_lightning.plugins.loading import describe
from fl_lightning.runs.result import Observer, Row
from fl_lightning.settings.reader import config_from
from fl_lightning.training.signals import sigterm_as_interrupt

STOP_SECONDS = 30

News = tuple[Literal["rounds", "warning", "ended", "retired", "died"], Any]
"""The rounds finished; a warning; the run's error or None; or how the process died.

A slot says "retired" in place of "ended" when it will take no further run. After a CUDA error
every later call in that process fails, and there is no telling what else a failed run has left.
"""


@dataclass(frozen=True)
class Order:
    path: Path
    config: dict[str, Any]
    code: dict[str, str]


class Slot:
    def __init__(self, gpu: str | None) -> None:
        self.gpu, context = gpu, multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, gpu))
        self._process.start()
        theirs.close()

    def begin(self, order: Order) -> None:
        with suppress(OSError):  # `news` tells of its death
            self.pipe.send(order)

    def news(self) -> News:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.wait()
            status = self._process.exitcode or 0
            return "died", signal.strsignal(-status) if status < 0 else f"exit status {status}"

    def stop(self) -> None:
        """Have it end its run as Ctrl-C would, so that it can be resumed."""
        self._process.terminate()

    def wait(self) -> None:
        self._process.join(STOP_SECONDS)
        self._process.kill()
        self._process.join()


class _Relay(Observer, logging.Handler):
    def __init__(self, pipe: Connection) -> None:
        logging.Handler.__init__(self, logging.WARNING)
        self._pipe = pipe

    def progressed(self, rows: Sequence[Row]) -> None:
        self._pipe.send(("rounds", len(rows)))

    def emit(self, record: logging.LogRecord) -> None:
        self._pipe.send(("warning", record.getMessage()))


def _die_with_parent() -> None:
    """Or a killed sweep would train on, and keep its folders locked against the next one."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _serve(pipe: Connection, gpu: str | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep hears Ctrl-C, and stops its slots
    threading.Thread(target=_die_with_parent, daemon=True).start()
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    relay, log = _Relay(pipe), logging.getLogger("fl_lightning")
    log.handlers, log.propagate = [relay], False
    with lasting_objects():
        from fl_lightning.models.devices import gpus_are_sound
        from fl_lightning.sweeps.one_run import KeptRay, complete

    with closing(KeptRay()) as ray, sigterm_as_interrupt(), suppress(EOFError):
        while order := pipe.recv():
            error = None
            try:
                complete(order.path, config_from(order.config), order.code, relay, ray)
            except Exception as cause:
                error = str(cause) if isinstance(cause, InputError | RunError) else describe(cause)
            if error is None and gpus_are_sound():
                pipe.send(("ended", None))
            else:
                pipe.send(("retired", error))
                return


def gpus_of_slots(slots: int, gpus: int) -> list[str | None]:
    """Deal the visible GPUs out. None leaves a slot's environment alone."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
    return [visible.split(",")[slot % gpus].strip() if gpus else None for slot in range(slots)]


def work_through(
    orders: Sequence[Order], gpus: Sequence[str | None]
) -> Generator[tuple[Order, str, Any], None, None]:
    """Yield each order's "began" and its slot's news, with one slot for each of `gpus`.

    A run whose process dies is resumed once. Closing the iterator stops every slot.
    """
    waiting, retried = deque(orders), set()
    slots: list[Slot] = []
    busy: dict[Slot, Order] = {}
    try:
        slots.extend(Slot(gpu) for gpu in gpus[: len(orders)])
        while waiting or busy:
            for slot in slots:
                if waiting and slot not in busy:
                    busy[slot] = waiting.popleft()
                    slot.begin(busy[slot])
                    yield busy[slot], "began", None
            ready = wait([slot.pipe for slot in busy])
            for slot in [slot for slot in busy if slot.pipe in ready]:
                kind, content = slot.news()
                order = busy[slot] if kind in ("rounds", "warning") else busy.pop(slot)
                if kind == "retired":
                    slot.wait()  # its GPU's memory is then free for the next
                    slots.remove(slot)
                    if waiting:
                        slots.append(Slot(slot.gpu))
                    kind = "ended"
                elif kind == "died":
                    slots[slots.index(slot)] = Slot(slot.gpu)
                    kind, content = "ended", f"its process died ({content})"
                    if order.path not in retried:
                        retried.add(order.path)
                        waiting.appendleft(order)
                        kind, content = "warning", f"{content}; resuming it"
                yield order, kind, content
    finally:
        for slot in slots:
            slot.stop()
        for slot in slots:
            slot.wait()
