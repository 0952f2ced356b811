"""The one pool of Ray actors, under our own runs and under any other Flower app."""

from collections.abc import Sequence
from typing import Any

from fl_lightning.engines.placement import Placement
from fl_lightning.errors import WorkerLostError


class ActorPool:
    """Long-lived instances of one class, one for each worker of a `Placement`.

    A call names its worker, so that whatever a worker holds for its clients never has to travel.
    """

    def __init__(self, cls: type, placement: Placement) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        remote: Any = ray.remote(cls)
        self.actors = [
            remote.options(
                num_cpus=placement.cpus_each,
                num_gpus=placement.gpus_each,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, True) if node else None,
            ).remote()
            for node in placement.nodes
        ]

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
