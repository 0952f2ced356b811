"""All that we use of Ray's private API. Flower's simulation extra pins the version of Ray."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_QUICK_CALLS = {
    # A split step's messages go with their call, which saves a detour through the object store.
    "max_direct_call_object_size": 2_000_000,
    "task_events_report_interval_ms": 0,  # only the dashboard reads them
}


def init_options(temporary_folder: str) -> dict[str, Any]:
    """Return the undocumented arguments of `ray.init` that a local Ray is started with."""
    return {"_temp_dir": temporary_folder, "_system_config": _QUICK_CALLS}


def free_resources() -> dict[str, dict[str, float]]:
    """Return what is free on each machine of the cluster, by its node id."""
    from ray._private.state import available_resources_per_node

    return dict(available_resources_per_node())


@contextmanager
def without_side_processes(*, forwards_logs: bool) -> Iterator[None]:
    """Keep `ray.init` from starting processes that a local Ray has no use for.

    Ray has no option for this. Even with the dashboard off, it starts an API server that asks cloud
    metadata addresses where it is. The two monitors cost a Python process each.
    """
    from ray._private.node import Node

    starters = ["start_api_server", "start_monitor"]
    if not forwards_logs:
        starters.append("start_log_monitor")
    with ExitStack() as stack:
        for name in starters:
            stack.callback(setattr, Node, name, getattr(Node, name))
            setattr(Node, name, lambda *_, **__: None)
        yield


def allowed_store_bytes(wanted: int) -> int:
    """Return the size nearest to `wanted` that Ray accepts for an object store on this machine.

    What does not fit in the store, Ray keeps in files.
    """
    from ray._private import ray_constants, utils

    limits = [wanted, utils.estimate_available_memory() // 2]
    if sys.platform == "darwin" and os.environ.get("RAY_ENABLE_MAC_LARGE_OBJECT_STORE") != "1":
        limits.append(ray_constants.MAC_DEGRADED_PERF_MMAP_SIZE_LIMIT)
    if sys.platform == "linux" and not os.environ.get("RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE"):
        shared = 0.95 * utils.get_shared_memory_bytes()  # some may be taken before Ray looks
        limits.append(max(shared, ray_constants.REQUIRE_SHM_SIZE_THRESHOLD))
    return int(max(min(limits), ray_constants.OBJECT_STORE_MINIMUM_MEMORY_BYTES))


def reread_environment() -> None:
    """Make a Ray that the caller imported earlier see what `confine_ray` has set since."""
    from ray._private import ray_constants
    from ray._raylet import Config  # type: ignore[attr-defined]

    ray_constants.ENABLE_RAY_CLUSTER = os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] != "0"
    Config.initialize("")
