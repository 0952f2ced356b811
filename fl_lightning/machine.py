"""What this process may use of its machine, within a container's or a scheduler's limits."""

import ctypes
import gc
import importlib.util
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fl_lightning.errors import InputError
from fl_lightning.units import format_bytes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OWN_CONTROL_GROUPS = Path("/proc/self/cgroup")
_CONTROL_GROUP_ROOT = Path("/sys/fs/cgroup")


def has_ray() -> bool:
    """Return whether Ray is installed, without importing it."""
    spec = importlib.util.find_spec("ray")
    return spec is not None and spec.origin is not None  # a mere folder called ray has no origin


def _control_group_folders() -> Iterator[Path]:
    """Yield where this process's control groups, and those above them, may be mounted.

    A container often sees its own group at the root, whatever path the kernel lists for it.
    """
    with suppress(OSError):
        for line in _OWN_CONTROL_GROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            relative = Path(group.lstrip("/"))
            # Version 1 mounts `cpu,cpuacct` under that name, or under each of the two.
            for mount in {controllers, *controllers.split(",")}:
                for folder in (relative, *relative.parents):
                    yield _CONTROL_GROUP_ROOT / mount / folder


def _control_group_values(*names: str) -> Iterator[list[str]]:
    """Yield the words of the named files, for each control group that has them all."""
    for folder in _control_group_folders():
        with suppress(OSError):
            yield [word for name in names for word in (folder / name).read_text().split()]


def usable_cpus() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    for quota, period in (
        *_control_group_values("cpu.max"),
        *_control_group_values("cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ):
        if quota.isdigit():  # no limit is "max" in version 2, and -1 in version 1
            limits.append(math.ceil(int(quota) / int(period)))
    given = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
    if given.isdigit():
        limits.append(int(given))
    return min((limit for limit in limits if limit), default=1)


def available_memory() -> int:
    """Return the bytes that this process and its children can still take."""
    import psutil  # here, since the small install for the mod lacks it

    limits = [*_control_group_values("memory.max"), *_control_group_values("memory.limit_in_bytes")]
    used = psutil.Process().memory_info().rss
    left = [int(words[0]) - used for words in limits if words[0].isdigit()]
    return int(min([psutil.virtual_memory().available, *left]))


def require_memory(needed: int, what: str, advice: str) -> None:
    if needed > (available := available_memory()):
        raise InputError(
            f"{what} need about {format_bytes(needed)} of memory, but {format_bytes(available)} "
            f"is available; {advice}"
        )


def keep_freed_memory() -> None:
    """Have glibc reuse the blocks that a training step frees, unless the user has tuned it.

    By default it returns them to the system, and every step pays for its page faults again.
    """
    is_tuned = any(name.endswith("_THRESHOLD_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.system() == "Linux" and not is_tuned:
        with suppress(AttributeError):  # another C library
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
            mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)


@contextmanager
def lasting_objects() -> Iterator[None]:
    """Spare a process of our own the garbage collector's passes over what is made here.

    They take a quarter of the time of importing torch and Lightning, and find next to nothing.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()
