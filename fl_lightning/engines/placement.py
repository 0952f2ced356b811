"""How many workers a job gets, where, and with what share of the CPUs and GPUs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fl_lightning.errors import InputError
from fl_lightning.machine import usable_cpus
from fl_lightning.settings.config import Config


@dataclass(frozen=True)
class Machine:
    """What is free on one machine."""

    id: str
    cpus: float
    gpus: float
    owns_gpus: bool = False
    """Even if none is free: a job must not slip onto CPUs because the GPUs are busy."""


@dataclass(frozen=True)
class Placement:
    nodes: tuple[str, ...]
    """The node of each worker."""
    cpus_each: float
    gpus_each: float


def this_machine(config: Config) -> Machine:
    # Not at the top: `flower-simulation` runs apps that have no use for torch.
    from fl_lightning.models.devices import usable_gpus

    return Machine("", usable_cpus(), usable_gpus(config.engine))


def place_workers(config: Config, nodes: Sequence[Machine], *, shared: bool) -> Placement:
    """Deal the workers out over the nodes, or say at once why they do not fit.

    CPUs of a `shared` cluster are a hard limit. On our own machine, workers may share cores.
    """
    settings, share = config.engine, config.engine.gpus_per_worker
    gpus = sum(int(node.gpus) for node in nodes)
    if share == "auto":
        any_gpu = any(node.gpus or node.owns_gpus for node in nodes)
        needs_gpu = settings.device == "cuda" or (settings.device == "auto" and any_gpu)
        share = 1.0 if needs_gpu else 0.0

    def rooms(share: float, cpus_bind: bool) -> list[int]:
        limits = [
            (
                node.cpus // settings.threads if cpus_bind else math.inf,
                _workers_on(node.gpus, share) if share else math.inf,
            )
            for node in nodes
        ]
        return [int(min(*limit, config.data.clients)) for limit in limits]

    # By default each local GPU gets a worker, however few the CPUs.
    cpus_bind = shared or not (share and settings.gpus_per_worker == "auto")
    wanted = sum(rooms(share, cpus_bind)) if settings.workers == "auto" else settings.workers
    workers = max(1, min(wanted, config.data.clients))
    if settings.gpus_per_worker == "auto" and share and gpus:
        share = _rounded_down(1 / math.ceil(workers / gpus))

    room = rooms(share, shared)
    turns = [
        node.id for turn in range(workers) for node, n in zip(nodes, room, strict=True) if turn < n
    ]
    if len(turns) < workers:
        free = "; ".join(f"{node.cpus:g} CPUs and {node.gpus:g} GPUs" for node in nodes)
        there = f"the cluster's nodes have {free} free" if shared else f"this machine has {free}"
        raise InputError(
            f"engine.workers = {workers}, each with engine.threads = {settings.threads} and "
            f"engine.gpus_per_worker = {share:g}, cannot be met: {there}"
        )
    cpus = settings.threads if shared else min(1, _rounded_down(nodes[0].cpus / workers))
    return Placement(tuple(turns[:workers]), cpus, share)


def _workers_on(gpus: float, share: float) -> int:
    """A worker's share must lie within one GPU."""
    return int(gpus) * int(1 / share + 1e-6) + int(gpus % 1 / share + 1e-6)


def _rounded_down(share: float) -> float:
    return math.floor(share * 10_000) / 10_000  # Ray's own resolution


def local_workers(config: Config) -> int:
    return len(place_workers(config, [this_machine(config)], shared=False).nodes)
