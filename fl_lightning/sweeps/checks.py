"""Checking runs against their data and this machine, and deciding how many go at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fl_lightning.data.federation import Federation
from fl_lightning.engines.placement import local_workers, this_machine
from fl_lightning.engines.ray_session import uses_cluster
from fl_lightning.errors import InputError
from fl_lightning.machine import available_memory
from fl_lightning.models.devices import clients_device, gpu_memory_bytes
from fl_lightning.models.inspection import check_model
from fl_lightning.models.probing import federation_for
from fl_lightning.runs.folder import RunFolder
from fl_lightning.runs.model_file import earlier_task
from fl_lightning.settings.config import Config
from fl_lightning.settings.no_effect import own_optimizer_rule, warn_of_no_effect
from fl_lightning.sweeps.folders import State, state_of
from fl_lightning.sweeps.plan import Planned
from fl_lightning.training.footprint import PROCESS_BYTES, require_room
from fl_lightning.training.loop import require_startable

_ASKS_FOR_RAY = {"name", "workers", "gpus_per_worker", "address"}
_GPU_FILL = 0.7
"""The share of a GPU's memory that the runs' estimates may add up to."""


@dataclass(frozen=True)
class Checked:
    run: Planned
    """With the engine that it will run on."""
    data_fingerprint: str
    memory: int = 0
    gpu_memory: int = 0


def check(runs: Sequence[Planned], out: Path, jobs: int | None) -> Iterator[Checked]:
    """Read each distinct draw of the data once. Raise at the first run that could not start."""
    # Whole runs side by side keep more cores busy than one run's workers do.
    left = sum(state_of(out / run.name, run) != State.FINISHED for run in runs)
    sharing: dict[str, list[Planned]] = {}
    for run in runs:
        is_crowd = jobs > 1 if jobs else 2 * left > _places(run.config)
        if is_crowd and not run.config.engine.model_fields_set & _ASKS_FOR_RAY:
            engine = run.config.engine.model_copy(update={"name": "local"})
            run = replace(run, config=run.config.model_copy(update={"engine": engine}))
        config = run.config  # a model of the user's may settle the task, and a checkpoint tokenises
        model = config.model if config.model.is_external else config.model.weights
        reading = config.seed, config.data, config.task.name, model, config.privacy.has_budget
        sharing.setdefault(repr(reading), []).append(run)

    with_own_optimizer = set()
    for alike in sharing.values():
        run = alike[0]
        try:
            federation = federation_for(run.config, earlier=earlier_task(run.config))
            fingerprint = federation.fingerprint()
            for run in alike:
                is_done = state_of(out / run.name, run, fingerprint) == State.FINISHED
                if not is_done and check_model(run.config, federation).has_own_optimizer:
                    with_own_optimizer.add(run.config.model.name)
                if not is_done:
                    require_startable(run.config, federation)
                needs = () if is_done else _memories(run.config, federation, out / run.name, jobs)
                yield Checked(run, fingerprint, *needs)
        except InputError as error:
            raise InputError(f"{error} (run: {run.name})") from None
    warn_of_no_effect([run.config for run in runs], [own_optimizer_rule(with_own_optimizer)])


def _memories(
    config: Config, federation: Federation, path: Path, jobs: int | None
) -> tuple[int, int]:
    """Return what a run takes of the host's memory, and of a GPU's."""
    if config.engine.name == "local":
        clients_device(config.engine)
    elif not uses_cluster(config.engine):
        local_workers(config)
    # With `jobs` given, this process stays off the GPU, which may be an exclusive one.
    footprint = require_room(config, federation, RunFolder(path), uses_gpu=not jobs)
    return footprint.memory + PROCESS_BYTES + 2 * federation.nbytes, footprint.gpu_memory


def _places(config: Config) -> int:
    machine = this_machine(config)
    return max(1, int(machine.gpus or machine.cpus // config.engine.threads))


def runs_at_a_time(runs: Sequence[Checked]) -> int:
    """Return a run for each core, or at least for each GPU, as far as their memory allows.

    One process seldom keeps a GPU busy, since the GPU waits while Python prepares each step.
    """

    def places(each: Checked) -> int:
        config = each.run.config
        machine = this_machine(config)
        room = _GPU_FILL * gpu_memory_bytes(config.engine) / max(1, each.gpu_memory)
        if not (machine.gpus and math.isfinite(room)):
            return _places(config)
        on_each = min(room, machine.cpus // config.engine.threads // machine.gpus)
        return int(machine.gpus) * max(1, int(on_each))

    fitting = available_memory() // max(1, *(each.memory for each in runs))
    return max(1, min(fitting, *map(places, runs)))


def gpu_count(runs: Sequence[Checked]) -> int:
    return max(int(this_machine(each.run.config).gpus) for each in runs)
