"""A few long-lived Ray actors, each pinned to its clients."""

import sys
from contextlib import ExitStack
from typing import Any

from fl_lightning.engines.base import CALL_BYTES, CALLS_AHEAD, Engine, Pending
from fl_lightning.engines.ray_session import local_ray
from fl_lightning.engines.worker import Job, Worker
from fl_lightning.errors import RunError
from fl_lightning.machine import usable_cpus
from fl_lightning.models.build import model_bytes
from fl_lightning.models.devices import gpus_to_use
from fl_lightning.settings.config import Config


def worker_count(config: Config) -> int:
    settings = config.engine
    if settings.workers != "auto":
        return min(settings.workers, config.data.clients)
    room = gpus_to_use(settings) or usable_cpus() // settings.threads
    return max(1, min(room, config.data.clients))


class Actor:
    def start(self, path: list[str], job: Job, clients: list[int]) -> None:
        # Ray puts the working directory first, where a user's `clients` would shadow ours.
        sys.path[:] = path
        self._worker = Worker(job, clients)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._worker, method)(*arguments)


def _store_bytes(job: Job, workers: int) -> int:
    """Size Ray's object store for the data and the calls under way, not at 30% of memory."""
    call = max(CALL_BYTES, model_bytes(job.config, job.federation.task))
    return 2 * job.federation.image_bytes + 2 * (CALLS_AHEAD + 1) * workers * call


class RayEngine(Engine):
    def __init__(self, job: Job) -> None:
        workers, gpus = worker_count(job.config), gpus_to_use(job.config.engine)
        self._gpus_each = 10_000 // -(-workers // gpus) / 10_000 if gpus else 0
        self._actors: list[Any] = []
        with ExitStack() as stack:
            stack.enter_context(local_ray(workers, gpus, _store_bytes(job, workers)))
            stack.callback(self._stop_actors)
            super().__init__(job, workers)
            self._cleanup = stack.pop_all()

    def _build_workers(self) -> None:
        import ray

        if not self._actors:
            remote: Any = ray.remote(num_cpus=1, num_gpus=self._gpus_each)(Actor)
            self._actors = [remote.remote() for _ in range(self.workers)]
        shared = ray.put(self.job)
        starts = [
            actor.start.remote(sys.path, shared, self.clients_of(worker))
            for worker, actor in enumerate(self._actors)
        ]
        for worker, start in enumerate(starts):
            self._result(worker, start)

    def _stop_actors(self) -> None:
        import ray

        for actor in self._actors:
            ray.kill(actor)
        self._actors = []

    def _call(self, worker: int, method: str, *arguments: Any) -> Pending:
        reference = self._actors[worker].call.remote(method, *arguments)
        return lambda: self._result(worker, reference)

    def _result(self, worker: int, reference: Any) -> Any:
        import ray

        try:
            return ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            raise RunError(f"worker {worker} died\n{error}") from error

    def close(self) -> None:
        self._cleanup.close()
