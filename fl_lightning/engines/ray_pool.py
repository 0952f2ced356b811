"""The one pool of Ray actors, under our own runs and under any other Flower app."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from fl_lightning.engines.placement import Placement
from fl_lightning.errors import InputError, WorkerLostError

RESERVE_SECONDS = 15
"""For Ray to find a worker its share of a GPU, which takes milliseconds if there is one."""


def _reserve(node: str, cpus: float, gpus: float) -> Any:
    import ray

    selector = [{"ray.io/node-id": node}] if node else None
    return ray.util.placement_group([{"CPU": cpus, "GPU": gpus}], bundle_label_selector=selector)


def _reserve_evenly(node: str, workers: int, placement: Placement) -> deque[Any]:
    """Return a placement group for each of a node's workers, spread evenly over its GPUs.

    Ray gives a fraction to the fullest GPU that has room. So once a GPU has its workers, a filler
    holds the rest of it until all are placed. A node without a name stands for the whole cluster.
    """
    import ray

    share, nodes = placement.gpus_each, [n for n in ray.nodes() if node in ("", n["NodeID"])]
    gpus = int(sum(each["Resources"].get("GPU", 0) for each in nodes if each["Alive"]))
    groups: deque[Any] = deque()
    fillers: list[Any] = []

    def remove_fillers() -> None:
        while fillers:
            ray.util.remove_placement_group(fillers.pop())

    for count in Counter(worker % max(1, gpus) for worker in range(workers)).values():
        for _ in range(count):
            groups.append(_reserve(node, placement.cpus_each, share))
            if not groups[-1].wait(1):  # other jobs hold some of the GPUs
                remove_fillers()
            if not groups[-1].wait(RESERVE_SECONDS):
                for group in groups:
                    ray.util.remove_placement_group(group)
                raise InputError(
                    f"no single GPU has {share:g} free for a worker, since other jobs hold parts "
                    "of each; give a smaller engine.gpus_per_worker, or fewer engine.workers"
                )
        if (rest := round(1 - count * share, 4)) > 0 and len(groups) < workers:
            fillers.append(_reserve(node, 0, rest))
            fillers[-1].wait(1)
    remove_fillers()
    return groups


class ActorPool:
    """Long-lived instances of one class, one for each worker of a `Placement`.

    A call names its worker, so that whatever a worker holds for its clients never has to travel.
    """

    def __init__(self, cls: type, placement: Placement) -> None:
        import ray
        from ray.util import scheduling_strategies as ways

        self.actors: list[Any] = []
        self._groups: list[Any] = []
        reserved = {}
        try:
            for node, workers in Counter(placement.nodes if placement.gpus_each else ()).items():
                reserved[node] = _reserve_evenly(node, workers, placement)
                self._groups += reserved[node]
        except InputError:
            self.stop()
            raise
        remote: Any = ray.remote(cls)
        for node in placement.nodes:
            where: Any = ways.NodeAffinitySchedulingStrategy(node, True) if node else None
            if reserved:
                where = ways.PlacementGroupSchedulingStrategy(reserved[node].popleft())
            resources = {"num_cpus": placement.cpus_each, "num_gpus": placement.gpus_each}
            self.actors.append(remote.options(**resources, scheduling_strategy=where).remote())

    def call(self, worker: int, method: str, *arguments: Any) -> Any:
        """Start a call, and return the reference that `result` and `finished` take."""
        return getattr(self.actors[worker], method).remote(*arguments)

    def call_all(self, method: str, *arguments: Any) -> list[Any]:
        return [self.call(worker, method, *arguments) for worker in range(len(self.actors))]

    def finished(self, calls: Sequence[Any], seconds: float | None) -> set[Any]:
        """Wait for all of the calls, and return those that have ended in that time."""
        import ray

        return set(ray.wait(list(calls), num_returns=len(calls), timeout=seconds)[0])

    def result(self, worker: int, call: Any, seconds: float | None = None) -> Any:
        """Return what a call returned, or raise what it raised, or else a WorkerLostError."""
        import ray

        try:
            return ray.get(call, timeout=seconds)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.GetTimeoutError:
            problem = f"gave no answer in {seconds:g} s (see train.round_timeout)"
        except ray.exceptions.OutOfMemoryError as error:
            problem = f"ran out of memory\n{error}"
        except ray.exceptions.RayError as error:
            problem = f"died\n{error}"
        raise WorkerLostError(f"worker {worker} {problem}")

    def stop(self) -> None:
        import ray

        while self.actors:
            ray.kill(self.actors.pop())
        while self._groups:
            ray.util.remove_placement_group(self._groups.pop())
