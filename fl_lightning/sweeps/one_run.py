"""Taking one of a sweep's runs to its end, from wherever it stands."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fl_lightning.engines.base import Engine
from fl_lightning.engines.ray_actors import RayEngine
from fl_lightning.engines.ray_session import uses_ray
from fl_lightning.engines.worker import Job
from fl_lightning.errors import RunError, WorkerLostError
from fl_lightning.plugins.loading import describe
from fl_lightning.runs.folder import RunFolder, fingerprints
from fl_lightning.runs.layout import DamagedError
from fl_lightning.runs.result import Observer
from fl_lightning.settings.config import Config
from fl_lightning.training.evaluation import evaluate
from fl_lightning.training.reopening import restore
from fl_lightning.training.runner import open_engine, train

log = logging.getLogger(__name__)


class KeptRay:
    """Lends one Ray and its actors to run after run."""

    def __init__(self) -> None:
        self._engine: RayEngine | None = None

    @contextmanager
    def open(self, job: Job) -> Iterator[Engine]:
        if not uses_ray(job.config):
            with open_engine(job) as engine:
                yield engine
            return
        if self._engine and self._engine.suits(job):
            self._engine.take(job)
        else:
            self.close()
            self._engine = RayEngine(job)
        try:
            yield self._engine
        except (KeyboardInterrupt, SystemExit):
            self.close()
            raise
        finally:
            if self._engine:
                with suppress(WorkerLostError):
                    self._engine.release()

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.close()


def complete(
    path: Path, config: Config, code: dict[str, str], observer: Observer, ray: KeptRay
) -> None:
    # This process may have imported the code before or after the edit.
    if fingerprints(config) != code:
        raise RunError(
            "your code or model.weights has changed since the sweep began; start it again"
        )
    if not RunFolder(path).config_path.exists():
        train(config, RunFolder(path), observer, opener=ray.open)
    with (folder := RunFolder.existing(path)).locked():
        try:
            is_finished = restore(folder, config)
        except DamagedError as error:  # only a model is lost, and the run's figures stand
            log.warning("%s", error)
            return
        if not is_finished:
            train(config, folder, observer, opener=ray.open)
        try:
            evaluate(folder, config, config.engine.threads)
        except Exception as error:  # the run itself stands
            log.warning("no sparsity or Lipschitz constant: %s", describe(error))
