"""The tables `[network]` and `[engine]`: the clients' links, and where they run."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator

from fl_lightning.errors import InputError
from fl_lightning.machine import has_ray
from fl_lightning.settings.fields import (
    COMMA_LIST,
    NonNegative,
    Section,
    match_name,
)


class NetworkSettings(Section):
    shares: Annotated[
        tuple[Annotated[float, Field(gt=0, le=1)], ...],
        COMMA_LIST,
        Field(min_length=1, max_length=64),
    ] = (1.0,)
    """Each group's share of the clients, slowest first. Equal shares if left out."""
    mbps: Annotated[
        tuple[Annotated[float, Field(ge=1e-6, allow_inf_nan=False)], ...],
        Field(min_length=1, max_length=64),
        COMMA_LIST,
    ] = (10.0,)
    """Each group's link rate in megabits a second, both ways. 10 each if left out."""
    step_seconds: Annotated[tuple[NonNegative, ...], Field(max_length=64), COMMA_LIST] = ()
    """The simulated time of one training step: a value for each group, or one for all. If left out,
    computing takes no time."""
    latency_ms: NonNegative = 0.0
    """The delay of one message, one way."""
    dropout: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The chance that a client misses a round, drawn by the seed."""

    def group_sizes(self, clients: int) -> list[int]:
        """Return the clients in each group, rounded by the largest remainders."""
        exact = [round(clients * share / sum(self.shares), 9) for share in self.shares]
        sizes = [math.floor(size) for size in exact]
        by_remainder = sorted(range(len(sizes)), key=lambda g: round(sizes[g] - exact[g], 9))
        for group in by_remainder[: clients - sum(sizes)]:
            sizes[group] += 1
        return sizes


class EngineSettings(Section):
    name: Literal["ray", "local"] = "ray"
    """Where clients run: on `ray` actors, or `local` in this process. Where Ray is not
    installed, the default is `local`."""
    workers: Annotated[int, Field(ge=1, le=1024)] | Literal["auto"] = "auto"
    """`ray` only: how many actors. `auto` fills the CPUs or GPUs, with one a client at most."""
    threads: Annotated[int, Field(ge=1, le=1024)] = 1
    """Threads of torch and NumPy in each process. Results repeat exactly at the same count."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`cpu`, `cuda`, or `auto` for a GPU where there is one. Apple's GPU (`mps`) is not used."""
    gpus_per_worker: Annotated[float, Field(ge=0, le=1)] | Literal["auto"] = "auto"
    """`ray` only: a worker's share of a GPU, up to 1. `auto` shares out every visible GPU."""
    address: str = "local"
    """`ray` only: `local` starts a private Ray; `host:port` or `auto` joins a running cluster."""
    batch_clients: bool | Literal["auto"] = "auto"
    """Train many clients as one computation: `true`, `false`, or `auto` to do so on a GPU."""

    @field_validator("device", mode="before")
    @classmethod
    def _is_not_apples_gpu(cls, device: Any) -> Any:
        if match_name(device, ["mps", "mps:0"]):
            raise ValueError("Apple's GPU is not used; on a Mac, give cpu or auto")
        return device

    @field_validator("address", mode="before")
    @classmethod
    def _is_a_ray_address(cls, address: Any) -> str:
        if re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", str(address)):
            return str(address)
        if word := match_name(address, ["local", "auto"]):
            return word
        raise ValueError('must be "local", "auto", or the head node as host:port (not ray://)')

    def resolved(self) -> Self:
        """Fall back on `local` where Ray is not installed and was not asked for."""
        if "name" in self.model_fields_set or self.address != "local" or has_ray():
            return self
        return self.model_copy(update={"name": "local"})

    def require_installed(self) -> None:
        """Raise an InputError if these settings need Ray and it is not installed."""
        if self.name == "ray" and not has_ray():
            asked = "name = ray" if self.address == "local" else f"address = {self.address}"
            raise InputError(
                f"engine.{asked}: Ray is not installed; install it, or give engine.name=local"
            )
