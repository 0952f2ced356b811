"""Running a Flower app from its start to its end."""

import logging
import sys
import traceback
from contextlib import AbstractContextManager
from typing import Any

from flwr.app import Context, RecordDict
from flwr.serverapp import ServerApp

from fl_lightning.engines.ray_session import cluster_ray, local_ray
from fl_lightning.errors import InputError, RunError
from fl_lightning.flower.deployment.run_config import read_job, vacant_folder
from fl_lightning.flower.simulation.backend import BackendConfig
from fl_lightning.flower.simulation.project import Project
from fl_lightning.machine import has_ray, usable_cpus
from fl_lightning.settings.reader import review_new_runs
from fl_lightning.training.progress import print_result, show_progress
from fl_lightning.training.signals import sigterm_as_interrupt
from fl_lightning.wire.flower_private import SERVER_NODE_ID, act_as_server

log = logging.getLogger(__name__)


def run_app(project: Project, nodes: int, backend: BackendConfig, run_id: int) -> None:
    """Raises RunError if the ServerApp does, or if all nodes failed the last message of a type."""
    if not has_ray():
        raise InputError(f"the app in {project.folder} needs Ray, which is not installed")
    with sigterm_as_interrupt(), _ray(backend):
        from fl_lightning.flower.simulation.grid import AppGrid

        grid = AppGrid(project, act_as_server(run_id), nodes, backend)
        server: ServerApp = project.load("serverapp", ServerApp)  # while the workers start
        grid.await_start()
        log.info("%d nodes on %d Ray workers", nodes, grid.workers)
        try:
            server(
                grid, Context(run_id, SERVER_NODE_ID, {}, RecordDict(), dict(project.run_config))
            )
        except (InputError, RunError):
            raise
        except Exception as error:
            traceback.print_exc()
            raise RunError(f"the ServerApp raised {type(error).__name__}: {error}") from error
    for kind, errors in grid.errors.items():
        if None not in errors.values():
            raise RunError(
                f"every node failed its last {kind} message: {next(iter(errors.values()))}"
            )


def _ray(backend: BackendConfig) -> AbstractContextManager[None]:
    options: dict[str, Any] = {"log_to_driver": True, **backend.ray_options}
    if (address := options.pop("address", None) or "local") != "local":
        return cluster_ray(address, **options)
    cpus, gpus = options.pop("num_cpus", usable_cpus()), options.pop("num_gpus", None)
    if gpus is not None or not backend.gpus_each:  # or Ray must count the GPUs first
        backend.workers(cpus, gpus or 0, nodes=1)
    return local_ray(int(cpus), gpus and int(gpus), None, **options)


def run_ours(project: Project, nodes: int, backend: BackendConfig) -> None:
    """Our own app goes straight to the engine, and so has checkpoints and can be resumed."""
    sys.path.append(str(project.folder))  # for a model, data or method that lives there
    config = read_job(project.run_config, app=project.folder)
    if config.data.clients != nodes:
        raise InputError(
            f"--num-supernodes {nodes}, but data.clients = {config.data.clients}; change one, "
            f"as in --run-config 'set=\"data.clients={nodes}\"'"
        )
    engine = _engine_settings(backend, nodes)
    config = read_job(project.run_config, engine, project.folder, is_new=True)
    review_new_runs([config])
    folder = vacant_folder(project.run_config, config)
    with show_progress() as observer:
        from fl_lightning.training.runner import train

        result = train(config, folder, observer)
    print_result(result)


def _engine_settings(backend: BackendConfig, nodes: int) -> dict[str, Any]:
    """The threads stay as the config has them, since they decide the result's last bits."""
    settings = {"engine.address": backend.ray_options.get("address")}
    settings["engine.gpus_per_worker"] = backend.gpus_each
    if (backend.cpus_each or "num_cpus" in backend.ray_options) and not settings["engine.address"]:
        gpus = backend.ray_options.get("num_gpus", 0)
        if backend.gpus_each and not gpus:
            import torch

            gpus = torch.cuda.device_count()
        cpus = backend.ray_options.get("num_cpus", usable_cpus())
        settings["engine.workers"] = backend.workers(cpus, gpus, nodes)
    return {key: value for key, value in settings.items() if value is not None}
