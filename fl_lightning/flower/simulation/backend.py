"""`--backend-config`, and the number of workers that it leaves room for."""

import json
from dataclasses import dataclass
from typing import Any, Self

from fl_lightning.errors import InputError

_SECTIONS = ("client_resources", "init_args", "actor")


@dataclass(frozen=True)
class Backend:
    cpus_each: float | None
    gpus_each: float | None
    init_args: dict[str, Any]
    """For `ray.init`."""

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            sections = _underscored(json.loads(text or "{}"), "the whole", _SECTIONS)
            resources = sections.get("client_resources", {})
            resources = _underscored(resources, "client_resources", ("num_cpus", "num_gpus"))
            init_args = _underscored(sections.get("init_args", {}), "init_args")
            for table in (resources, init_args):
                for key in table.keys() & {"num_cpus", "num_gpus"}:
                    _require_amount(key, table[key])
            if not isinstance(init_args.get("object_store_memory") or 0, int | float):
                raise ValueError("object_store_memory must be a number of bytes")
        except (ValueError, RecursionError) as error:
            raise InputError(f"--backend-config: {error}") from None
        return cls(resources.get("num_cpus"), resources.get("num_gpus"), init_args)

    def workers(self, cpus: float, gpus: float, nodes: int) -> int:
        """Return how many clients fit at once. Each takes one CPU unless told otherwise."""
        rooms = [cpus / (self.cpus_each or 1), nodes]
        if share := self.gpus_each:  # a share must lie within one GPU
            rooms.append(gpus * int(1 / share + 1e-6) if share < 1 else gpus / share)
        if min(rooms) + 1e-6 < 1:
            raise InputError(
                f"--backend-config: a client needs {self.cpus_each or 1:g} CPUs and "
                f"{share or 0:g} GPUs, but there are {cpus:g} and {gpus:g}"
            )
        return int(min(rooms) + 1e-6)


def _underscored(table: Any, name: str, known: tuple[str, ...] | None = None) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ValueError(f"{name} must be a JSON object")
    table = {key.replace("-", "_"): value for key, value in table.items()}
    if known and (unknown := sorted(table.keys() - set(known))):
        raise ValueError(f"unknown key {unknown[0]}; there are {', '.join(known)}")
    return table


def _require_amount(key: str, value: Any) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and 0 <= value < 1e6) or (key, value) == ("num_cpus", 0):
        raise ValueError(f"{key} = {json.dumps(value)} is not an amount that a client can have")
    if key == "num_gpus" and value > 1 and value % 1:
        raise ValueError(f"num_gpus = {value}: above 1 it must be a whole number")
