"""`--backend-config`, and the number of workers that it leaves room for."""

from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from fl_lightning.errors import InputError


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _underscored(cls, table: Any) -> Any:
        is_table = isinstance(table, dict)
        return {key.replace("-", "_"): value for key, value in table.items()} if is_table else table


class _Resources(_Table):
    num_cpus: Annotated[float, Field(strict=True, gt=0, lt=1e6)] | None = None
    num_gpus: Annotated[float, Field(strict=True, ge=0, lt=1e6)] | None = None

    @field_validator("num_gpus")
    @classmethod
    def _whole_above_one(cls, gpus: float | None) -> float | None:
        if gpus and gpus > 1 and gpus % 1:
            raise ValueError("above 1 it must be a whole number")
        return gpus


class _RayOptions(_Resources, extra="allow"):
    object_store_memory: ByteSize | None = None


class BackendConfig(_Table):
    client_resources: _Resources = _Resources()
    init_args: _RayOptions = _RayOptions()
    actor: Any = None
    """Flower took this, and it is ignored."""

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            return cls.model_validate_json(text or "{}")
        except ValidationError as error:
            first = error.errors()[0]
            where = [".".join(map(str, first["loc"]))] if first["loc"] else []
            problem = first["msg"].removeprefix("Value error, ")
            problem = "unknown key" if first["type"] == "extra_forbidden" else problem
            raise InputError(": ".join(["--backend-config", *where, problem])) from None

    @property
    def cpus_each(self) -> float | None:
        return self.client_resources.num_cpus

    @property
    def gpus_each(self) -> float | None:
        return self.client_resources.num_gpus

    @property
    def ray_options(self) -> dict[str, Any]:
        """The arguments of `ray.init` that were given."""
        return self.init_args.model_dump(exclude_none=True)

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
