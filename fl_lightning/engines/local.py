"""Every client in this process. It never imports Ray."""

import gc
from functools import partial
from typing import Any

from fl_lightning.engines.base import Engine, Pending
from fl_lightning.engines.batching import Batching, plan_batching
from fl_lightning.engines.worker import Job, Worker
from fl_lightning.models.devices import CPU, own_device


class LocalEngine(Engine):
    def __init__(self, job: Job) -> None:
        super().__init__(job, workers=1)

    def _plan_batching(self, job: Job) -> Batching:
        return plan_batching(
            job.config, job.federation, on_gpu=own_device(job.config.engine) != CPU
        )

    def _build_workers(self) -> None:
        self._worker = Worker(self.job, self.clients_of(0))

    def _call(self, worker: int, method: str, *arguments: Any) -> Pending:
        return partial(getattr(self._worker, method), *arguments)

    def close(self) -> None:
        self._worker.forget()
        if own_device(self.job.config.engine) != CPU:
            del self._worker
            gc.collect()  # or cycles of references would keep its model on the GPU
