"""Runs in a process of their own, which a fault can really kill."""

import multiprocessing
import os
import resource
import signal
import time

import psutil
import pytest

import fl_lightning
from fl_lightning.engines.base import Engine
from fl_lightning.training.checkpoints import Checkpoints
from fl_lightning.training.meter import Meter
from tests.jobs import small_run

# Forked from a server that has imported torch, so that a process starts in milliseconds.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["tests.processes", *(f"fl_lightning.clients.{name}" for name in ("fedbif", "split"))]
)


def in_a_process(function, *arguments):
    """Return the exit status: negative for a signal."""
    process = _CONTEXT.Process(target=function, args=arguments)
    process.start()
    process.join(240)
    process.kill()
    return process.exitcode


def strike(setattr_, moment, round_, act, times=1):
    """Call `act(engine)` in the middle of that round or of its checkpoint, and save each."""
    setattr_(Checkpoints, "due", lambda _: True)
    exchange, snapshot, now = Meter.send_and_receive, Engine.snapshot, [0]
    left = [times]

    def fire(engine, here):
        if (here, now[0]) == (moment, round_) and left[0]:
            left[0] -= 1
            act(engine)

    def exchanging(meter, messages, **options):
        now[0] = int(messages[0].metadata.group_id)
        for index, reply in enumerate(exchange(meter, messages, **options)):
            yield reply
            if index == 0:
                fire(meter._engine, "round")

    def saving(engine):
        for item in snapshot(engine):
            yield item
            fire(engine, "checkpoint")

    setattr_(Meter, "send_and_receive", exchanging)
    setattr_(Engine, "snapshot", saving)


def run_until_signal(overrides, moment, round_, number):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    strike(setattr, moment, round_, lambda _: os.kill(os.getpid(), number))
    try:
        small_run(overrides, out="stopped")
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def run_until_the_disk_is_full(overrides, round_):
    def no_more_room(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    strike(setattr, "round", round_, no_more_room)
    small_run(overrides, out="stopped")


def locked_out():
    with pytest.raises(fl_lightning.InputError, match="in use by another run"):
        fl_lightning.resume("stopped")


def worker_process(engine, worker):
    import ray

    pid = ray.get(
        engine._pool.actors[worker].__ray_call__.remote(lambda _: __import__("os").getpid())
    )
    return psutil.Process(pid)


def survivors(processes, patience=20):
    """Return those of the processes that are still running after a while."""

    def running():
        alive = []
        for process in processes:
            try:
                alive += [process] if process.status() != psutil.STATUS_ZOMBIE else []
            except psutil.NoSuchProcess:
                continue
        return alive

    deadline = time.monotonic() + patience
    while running() and time.monotonic() < deadline:
        time.sleep(0.2)
    return running()
