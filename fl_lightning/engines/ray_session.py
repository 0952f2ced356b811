"""A private Ray on this machine, for the length of a run."""

import logging
import shutil
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import psutil

from fl_lightning.offline import confine_ray

LONGEST_TEMP_DIR = 43  # Ray's sockets lie below it, and a socket's path takes 107 bytes


@contextmanager
def local_ray(cpus: int, gpus: int, store_bytes: int) -> Iterator[None]:
    """Start Ray, unless the caller already has; on the way out, leave no process or file."""
    confine_ray()
    import ray

    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        fits = len(tempfile.gettempdir().encode()) + len("/fl-12345678") <= LONGEST_TEMP_DIR
        folder = tempfile.mkdtemp(prefix="fl-", dir=None if fits else "/tmp")
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        others = set(psutil.Process().children())
        started: list[psutil.Process] = []
        stack.callback(_shut_down, started)
        with (
            _keeping_sigterm_handler(),
            warnings.catch_warnings(action="ignore"),
            # Even with the dashboard off, its process asks cloud metadata addresses where it is.
            mock.patch("ray._private.node.Node.start_api_server"),
        ):
            ray.init(
                address="local",  # or Ray joins whichever cluster it finds
                num_cpus=cpus,
                num_gpus=gpus,
                resources={"TPU": 0},  # or Ray may ask a metadata address about TPUs
                object_store_memory=store_bytes,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _temp_dir=folder,
            )
        started.extend(set(psutil.Process().children()) - others)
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

    descendants = []
    for process in started:
        with suppress(psutil.Error):
            descendants += process.children(recursive=True)
    ray.shutdown()
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(descendants, timeout=1)
