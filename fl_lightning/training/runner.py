"""A run from its start or its last checkpoint to its end, through whatever goes wrong."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from fl_lightning.engines.base import Engine
from fl_lightning.engines.local import LocalEngine
from fl_lightning.engines.ray_actors import RayEngine
from fl_lightning.engines.ray_session import uses_cluster, uses_ray
from fl_lightning.engines.worker import Job
from fl_lightning.errors import InputError, RunError, WorkerLostError
from fl_lightning.machine import keep_freed_memory
from fl_lightning.models.devices import SHORTAGES, check_gpus, torch_settings_restored, use_threads
from fl_lightning.models.inspection import inspect_model
from fl_lightning.models.probing import federation_for
from fl_lightning.plugins.references import short_name
from fl_lightning.runs.folder import RunFolder
from fl_lightning.runs.layout import BEST, RECORD, as_csv, checkpoint_paths
from fl_lightning.runs.model_file import earlier_task, encode_models
from fl_lightning.runs.record import write_record
from fl_lightning.runs.result import Observer, Result
from fl_lightning.settings.config import Config
from fl_lightning.training.checkpoints import Checkpoints
from fl_lightning.training.footprint import require_room
from fl_lightning.training.loop import Training, require_startable
from fl_lightning.training.progress import Loggers
from fl_lightning.training.signals import sigterm_as_interrupt
from fl_lightning.training.summary import client_table, inexact_changes, summarise

log = logging.getLogger(__name__)

DEATHS_IN_A_ROW = 3
Opener = Callable[[Job], AbstractContextManager[Engine]]


def open_engine(job: Job) -> Engine:
    return RayEngine(job) if uses_ray(job.config) else LocalEngine(job)


def train(
    config: Config,
    folder: RunFolder,
    observer: Observer,
    loggers: Loggers | None = None,
    opener: Opener = open_engine,
    *,
    is_deployed: bool = False,
) -> Result:
    """Train in a vacant folder, or go on with the run in one that the caller has locked.

    If it `is_deployed`, the clients are a Flower runtime's nodes, which `opener` reaches.
    """
    try:
        with sigterm_as_interrupt(), ExitStack() as stack:
            engine, checkpoints = _prepared(config, folder, observer, is_deployed, opener, stack)
            return Run(engine, folder, checkpoints, observer, loggers or Loggers()).finish()
    except SHORTAGES as error:
        raise RunError(f"could not start: {error}") from error


@contextmanager
def computing(config: Config) -> Iterator[None]:
    """Set this process up for a job's arithmetic."""
    with torch_settings_restored(config.engine):
        use_threads(config.engine.threads)
        keep_freed_memory()
        yield


def _prepared(
    config: Config,
    folder: RunFolder,
    observer: Observer,
    is_deployed: bool,
    opener: Opener,
    stack: ExitStack,
) -> tuple[Engine, Checkpoints]:
    stack.enter_context(computing(config))
    if not (is_deployed or uses_cluster(config.engine)):
        check_gpus(config.engine)
    observer.preparing(f"reading {short_name(config.data.name)}")
    recorded = folder.recorded_task()
    earlier = None if recorded else earlier_task(config)
    federation = federation_for(
        config, may_lack_train=is_deployed, recorded=recorded, earlier=earlier
    )
    config = inspect_model(config, federation, is_new=folder.is_new)
    if folder.is_new:
        require_startable(config, federation)
    if is_deployed:
        stack.enter_context(folder.created(config))
        return stack.enter_context(opener(Job(config, federation))), Checkpoints(folder, 0)
    if not folder.is_new:
        folder.require_same_data(federation.fingerprint())
        folder.clear_scratch()
    footprint = require_room(config, federation, folder)
    if folder.is_new:
        stack.enter_context(folder.created(config))
    stack.callback(folder.clear_scratch)

    observer.preparing("starting the clients")
    job = Job(config, federation, footprint.spills_to_disk, folder.scratch)
    return stack.enter_context(opener(job)), Checkpoints(folder, footprint.checkpoint)


class Run:
    def __init__(
        self,
        engine: Engine,
        folder: RunFolder,
        checkpoints: Checkpoints,
        observer: Observer,
        loggers: Loggers,
        loop: type[Training] = Training,
    ) -> None:
        self._loop = loop
        self.engine, self.folder, self.observer = engine, folder, observer
        self.checkpoints, self.loggers = checkpoints, loggers
        engine.time_limit = engine.job.config.train.time_limit(0)
        if obstacle := engine.job.batching.obstacle:
            log.warning("the clients train one at a time, because %s", obstacle)
        self.training = self._restored()
        before = folder.read_summary()
        if before.get("status") == "finished" and not self.training.rows:
            raise InputError(f"{folder.path} has no checkpoint left to extend the run from")
        if changes := inexact_changes(before, summarise(self.training, "running")):
            log.warning("the result will no longer be exact: %s", "; ".join(changes))
        # A run that went on with edited code is not that code's run.
        self._first_code = {key: before[key] for key in ["code_fingerprints"] if key in before}
        self._furthest, self._deaths, self._slowest = len(self.training.rows), 0, 0.0

    def _restored(self) -> Training:
        """Return the server as it was at the last sound checkpoint, or else at the start."""
        is_new = not checkpoint_paths(self.folder.path)
        training = self._loop(self.engine, is_new=is_new)
        self.folder.require_same_model(training.model_fingerprint)
        self.checkpoints.restore(training)
        return training if is_new or training.rows else self._loop(self.engine)

    def finish(self) -> Result:
        config = self.training.config
        try:
            self._write_status("running")
            self.folder.write_config(config)
            if self.engine.holds_data:
                self.folder.write(
                    "clients.csv", as_csv(client_table(config, self.engine.job.federation))
                )
            self.observer.training(
                config, self.training.parameters, self.training.rows, self.training.tester.score
            )
            self.loggers.begin(config, self.folder.path, len(self.training.rows))
            self._train_through_losses()
            self._write_models()
            # Someone may have saved the file from a spreadsheet while the run went on.
            self.folder.write_metrics(self.training.columns, self.training.rows)
            self._write_status("finished")
        except KeyboardInterrupt:
            with suppress(OSError):
                self._write_status("interrupted")
            if self.engine.keeps_state:
                log.info("stopped; to go on: %s", self.folder.way_on)
            raise
        except Exception as error:
            message = f"round {min(len(self.training.rows) + 1, config.train.rounds)}: {error}"
            if isinstance(error, SHORTAGES) and self.engine.keeps_state:
                message += f"; when that is mended: {self.folder.way_on}"
            with suppress(OSError):
                self._write_status("failed", message)
            if isinstance(error, (RunError, InputError, *SHORTAGES)):
                raise RunError(message) from error
            raise
        result = self.folder.result()
        if not result.uplink_bytes:
            log.warning("no client ever replied, so nothing was trained and there is no saving")
        return result

    def _train_through_losses(self) -> None:
        """A lost worker takes its clients' state with it, so everything goes back together."""
        while True:
            try:
                if self._deaths:
                    self.engine.take(self.engine.job)
                    self.training = self._restored()
                return self._train()
            except WorkerLostError as error:
                self._deaths += 1
                if self._deaths == DEATHS_IN_A_ROW:
                    raise RunError(
                        f"lost a worker {self._deaths} times in a row: {error}"
                    ) from None
                log.warning("%s; going back to the last checkpoint", str(error).splitlines()[0])

    def _train(self) -> None:
        training = self.training
        if training.finished:  # it was given a new end at the very round that it had reached
            training.test_last_round()
            self.checkpoints.save(training)
        self.folder.write_metrics(training.columns, training.rows)
        while not training.finished:
            self.engine.time_limit = training.config.train.time_limit(self._slowest)
            self.folder.append_metrics(training.run_round())
            # A wait must not count as work, or the limit would grow with each one.
            waited = self.engine.time_limit if self.engine.has_timed_out else 0
            self._slowest = max(self._slowest, training.last_round_seconds - waited, 1e-3)
            self.engine.has_timed_out = False
            self.observer.progressed(training.rows)
            self.loggers.log(training.rows)
            if len(training.rows) > self._furthest:
                self._furthest, self._deaths = len(training.rows), 0
            if not self.engine.keeps_state:
                self._write_models()  # all that a stopped run can leave
            elif training.finished or self.checkpoints.due():
                self.checkpoints.save(training)

    def _write_status(self, status: str, error: str | None = None) -> None:
        summary = summarise(self.training, status, error) | self._first_code
        summary["checkpoint_seconds"] = round(self.checkpoints.seconds, 3)
        (self.folder.path / RECORD).unlink(missing_ok=True)
        self.folder.write_summary(summary)
        if status == "finished":
            models = self.training.model_files()
            write_record(self.folder.path, summary, self.training.rows, models)
        if status != "running":
            self.loggers.end(status)

    def _write_models(self) -> None:
        files = self.training.model_files()
        for name, content in encode_models(self.training.config, self.training.task, files):
            self.folder.write(name, content)
        if BEST not in files:  # it would be that of a shorter run
            (self.folder.path / BEST).unlink(missing_ok=True)
