"""Ray for the length of a run: a private one on this machine, or a cluster that was named."""

import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

import psutil

from fl_lightning.engines import ray_private, watchdog
from fl_lightning.engines.placement import Machine, place_workers, this_machine
from fl_lightning.errors import InputError
from fl_lightning.offline import confine_ray, ray_is_confined
from fl_lightning.settings.config import Config
from fl_lightning.settings.engine import EngineSettings
from fl_lightning.units import format_bytes

log = logging.getLogger(__name__)

_LONGEST_SOCKET = "/fl-12345678/session_2000-01-01_00-00-00_000000_1234567/sockets/plasma_store"
"""What we and Ray add to the temporary folder's path."""


def _is_running() -> bool:
    ray = sys.modules.get("ray")
    return ray is not None and bool(ray.is_initialized())


def uses_cluster(settings: EngineSettings) -> bool:
    """A Ray that the caller started counts as a cluster: we neither size it nor stop it."""
    return settings.name == "ray" and (settings.address != "local" or _is_running())


def uses_ray(config: Config) -> bool:
    """Return whether a job's clients run on Ray's actors, and not in the command's own process.

    A split server and a lone worker on its GPU would only take turns, each with a CUDA context of
    its own, and pay for a call between processes at every step.
    """
    if config.engine.name != "ray":
        return False
    if not config.method.splits_model or uses_cluster(config.engine):
        return True
    placement = place_workers(config, [this_machine(config)], shared=False)
    return len(placement.nodes) > 1 or not placement.gpus_each


@contextmanager
def cluster_ray(address: str, **more: Any) -> Iterator[None]:
    if _is_running():
        yield
        return
    if ray_is_confined():
        raise InputError(
            f"engine.address = {address}: this process has already set Ray up for local runs, and "
            "Ray reads its settings only once; join the cluster from a new process"
        )
    import ray

    try:
        if address != "auto":
            # Ray itself would keep trying for minutes.
            parts = urlsplit(f"//{address}")
            socket.create_connection((parts.hostname, parts.port or 0), timeout=5).close()
        with _keeping_sigterm_handler(), warnings.catch_warnings(action="ignore"):
            ray.init(address, **{"log_to_driver": False, "logging_level": logging.ERROR, **more})
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(
            f"engine.address = {address}: cannot join a Ray cluster: {error}"
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def free_nodes() -> list[Machine]:
    import ray

    with_gpus = {node["NodeID"] for node in ray.nodes() if node["Resources"].get("GPU")}
    return [
        Machine(node, free.get("CPU", 0), free.get("GPU", 0), node in with_gpus)
        for node, free in sorted(ray_private.free_resources().items())
    ]


def _temporary_root() -> str:
    """Return the usual temporary folder, unless Ray's sockets would have too long a path there."""
    usual = tempfile.gettempdir()
    if sys.platform == "win32":  # where Ray uses ports instead
        return usual
    longest = 103 if sys.platform == "darwin" else 107
    return usual if len(os.fsencode(usual + _LONGEST_SOCKET)) <= longest else "/tmp"


@contextmanager
def local_ray(cpus: int, gpus: int | None, store_bytes: int | None, **more: Any) -> Iterator[None]:
    """Start Ray, with `more` for `ray.init`; on the way out, leave no process or file."""
    confine_ray()
    # Ray's default of 15 would leave the workers 3% of a core that anything else is using.
    os.environ.setdefault("RAY_worker_niceness", "0")
    if "ray" in sys.modules:
        ray_private.reread_environment()
    import ray

    store_bytes = store_bytes and ray_private.allowed_store_bytes(store_bytes)
    if asked := more.pop("object_store_memory", None):
        store_bytes = ray_private.allowed_store_bytes(asked)
        if store_bytes != asked:
            log.warning(
                "object_store_memory is %s, to suit this machine", format_bytes(store_bytes)
            )
    with ExitStack() as stack:
        folder = tempfile.mkdtemp(prefix="fl-", dir=_temporary_root())
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        others = set(psutil.Process().children())
        started: list[psutil.Process] = []
        stack.callback(_shut_down, started)
        with (
            _keeping_sigterm_handler(),
            warnings.catch_warnings(action="ignore"),
            ray_private.without_side_processes(forwards_logs=bool(more.get("log_to_driver"))),
        ):
            options: dict[str, Any] = {
                "object_store_memory": store_bytes,
                "log_to_driver": False,
                "logging_level": logging.ERROR,
                **ray_private.init_options(folder),
                **more,
                # Or Ray may ask a metadata address about TPUs.
                "resources": {"TPU": 0, **more.get("resources", {})},
                "include_dashboard": False,
                "address": "local",  # or Ray joins whichever cluster it finds
            }
            ray.init(num_cpus=cpus, num_gpus=gpus, **options)
        started.extend(set(psutil.Process().children()) - others)
        pids = [str(process.pid) for process in watchdog.families(started)]
        command = [sys.executable, "-P", watchdog.__file__, folder, *pids]
        guard = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        stack.enter_context(guard)
        stack.callback(guard.kill)
        yield


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _shut_down(started: list[psutil.Process]) -> None:
    """Stop Ray and its descendants, which `ray.shutdown` alone leaves to die in their own time."""
    import ray

    processes = watchdog.families(started)
    ray.shutdown()
    watchdog.kill_all(processes)
