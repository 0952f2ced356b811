"""A few long-lived Ray actors, each pinned to its clients, here or on a cluster."""

import math
import pickle
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.app import Message

import fl_lightning
from fl_lightning.engines.actor import Actor
from fl_lightning.engines.base import CALL_BYTES, CALLS_AHEAD, Engine, Pending
from fl_lightning.engines.batching import Batching, plan_batching
from fl_lightning.engines.parcels import LARGE_BYTES, Parcel, content_parcel, payload_parcel
from fl_lightning.engines.placement import Placement, place_workers, this_machine
from fl_lightning.engines.ray_pool import ActorPool
from fl_lightning.engines.ray_session import cluster_ray, free_nodes, local_ray, uses_cluster
from fl_lightning.engines.worker import Job
from fl_lightning.errors import InputError, WorkerLostError
from fl_lightning.plugins.references import GIVEN

START_SECONDS = 600
"""For an actor to be placed and to import torch, which is slow on a network file system."""
RELEASE_SECONDS = 20
"""For a cluster to take back what killed actors held."""


def _store_bytes(job: Job, workers: int) -> int:
    """Size Ray's object store for the data and the calls under way, not at 30% of memory."""
    call = max(CALL_BYTES, job.model_bytes)
    return 2 * job.federation.nbytes + 2 * (CALLS_AHEAD + 1) * workers * call


class RayEngine(Engine):
    def __init__(self, job: Job) -> None:
        config = job.config
        config.engine.require_installed()
        self._on_cluster = uses_cluster(config.engine)
        self._pool: ActorPool | None = None
        self._lost = False
        self._first = config.engine, config.data.clients
        self._store = math.inf
        self._last_stored: tuple[object, Any] = None, None
        with ExitStack() as stack:
            if self._on_cluster:
                stack.enter_context(cluster_ray(config.engine.address))
                self._placement = place_workers(config, free_nodes(), shared=True)
            else:
                machine = this_machine(config)
                self._placement = place_workers(config, [machine], shared=False)
                workers = len(self._placement.nodes)
                cpus, store = int(min(machine.cpus, workers)), _store_bytes(job, workers)
                stack.enter_context(local_ray(cpus, int(machine.gpus), store))
                self._store = store
            stack.callback(self._stop_actors)
            super().__init__(job, len(self._placement.nodes))
            self._cleanup = stack.pop_all()

    def suits(self, job: Job) -> bool:
        """Whether `take` can give this job the workers and the room that a new engine would."""
        is_alike = (job.config.engine, job.config.data.clients) == self._first
        return is_alike and _store_bytes(job, self.workers) <= self._store

    def release(self) -> None:
        """Drop the clients' state and its files, and keep the actors for another job."""
        if not self._lost:
            self._call_all("forget")

    def _plan_batching(self, job: Job) -> Batching:
        return plan_batching(job.config, job.federation, on_gpu=self._placement.gpus_each > 0)

    def _build_workers(self) -> None:
        if self._lost:
            # The survivors may still be working through calls from before the loss.
            self._stop_actors()
            if self._on_cluster:
                self._placement = self._placed_again()
            self._lost = False
        pool = self._pool = self._pool or ActorPool(Actor, self._placement)
        config = self.job.config
        names = {t: name for t, name in config.own_names.items() if not name.startswith(GIVEN)}
        path = [str(Path(entry).absolute()) for entry in sys.path]
        preparing = pool.call_all("prepare", fl_lightning.__version__, path, names)
        job = self._shared_job()
        for worker, call in enumerate(preparing):
            self._result(worker, call, START_SECONDS)
        starts = [pool.call(w, "start", job, self.clients_of(w)) for w in range(self.workers)]
        for worker, call in enumerate(starts):
            self._result(worker, call, START_SECONDS)

    def _shared_job(self) -> Any:
        import ray

        config = self.job.config
        objects = {table: own for table, own in config.objects.items() if table != "data"}
        job = replace(self.job, config=config.holding(objects, config.row))
        try:
            # Other nodes do not see the run folder, and spill to their own temporary one.
            return ray.put(replace(job, scratch=None) if self._on_cluster else job)
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(
                f"your own {' or '.join(config.objects)} cannot be sent to Ray's workers "
                f"({error.__cause__ or error}); use engine.name=local"
            ) from error

    def _placed_again(self) -> Placement:
        same = {"workers": self.workers, "gpus_per_worker": self._placement.gpus_each}
        engine = self.job.config.engine.model_copy(update=same)
        config = self.job.config.model_copy(update={"engine": engine})
        deadline = time.monotonic() + RELEASE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(1)
            with suppress(InputError):
                return place_workers(config, free_nodes(), shared=True)
        return place_workers(config, free_nodes(), shared=True)

    def _stop_actors(self) -> None:
        if pool := self._pool:
            pool.stop()
        self._pool, self._last_stored = None, (None, None)

    def _call(self, worker: int, method: str, *arguments: Any) -> Pending:
        assert self._pool
        if method == "handle":
            call = self._pool.call(worker, method, *self._for_handle(*arguments))
        else:
            if method in ("evaluate", "own_test"):
                model, *rest = arguments
                arguments = self._stored(model, payload_parcel(model)), *rest
            call = self._pool.call(worker, "call", method, *arguments)
        return lambda: self._result(worker, call, self.time_limit)

    def _for_handle(self, messages: Sequence[Message]) -> list[Any]:
        """Return the arguments of `Actor.handle`."""
        contents = {id(message.content): message.content for message in messages}
        numbers = {key: number for number, key in enumerate(contents)}
        envelopes = [(message.metadata, numbers[id(message.content)]) for message in messages]
        parcels = (self._stored(c, content_parcel(c)) for c in contents.values())
        return [envelopes, *parcels]

    def _stored(self, source: object, parcel: Parcel) -> Any:
        """Put a large model into Ray's store only once for all the calls that follow with it."""
        import ray

        if parcel.size <= LARGE_BYTES:
            return parcel
        if self._last_stored[0] is not source:
            self._last_stored = source, ray.put(parcel)
        return self._last_stored[1]

    def _result(self, worker: int, call: Any, seconds: float | None) -> Any:
        assert self._pool
        try:
            return self._pool.result(worker, call, seconds)
        except WorkerLostError:
            self._lost = True
            raise

    def close(self) -> None:
        self._cleanup.close()
