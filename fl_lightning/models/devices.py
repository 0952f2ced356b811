"""Choosing the device that a process computes on, and making a GPU's results repeat."""

import logging
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
from threadpoolctl import threadpool_limits

from fl_lightning.errors import InputError
from fl_lightning.settings.engine import EngineSettings

log = logging.getLogger(__name__)

SHORTAGES = (OSError, MemoryError, torch.OutOfMemoryError)
"""What goes wrong with a machine, and not with its job."""
CPU = torch.device("cpu")


def gpu_problem() -> str | None:
    """Say why torch cannot use a GPU that the driver lists, or return None if it can use all.

    No kernel is launched, because that would take the GPU's memory, or all of an exclusive GPU,
    for a process that may only coordinate.
    """
    for index in range(torch.cuda.device_count()):
        try:
            with warnings.catch_warnings(action="ignore"):
                major, minor = torch.cuda.get_device_capability(index)
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            return f"torch cannot start CUDA: {' '.join(str(error).split())}"
        if not _has_kernels_for(major, minor):
            return f"torch {torch.__version__} has no kernels for GPU {index} (sm_{major}{minor})"
    return None


def _has_kernels_for(major: int, minor: int) -> bool:
    """Compiled kernels (sm) serve later GPUs of one generation, and PTX (compute) any later one."""
    builds = [name.rstrip("af").split("_") for name in torch.cuda.get_arch_list() if "_" in name]
    return not builds or any(  # AMD's names have another form, and are taken on trust
        int(number) <= 10 * major + minor and (kind == "compute" or int(number) // 10 == major)
        for kind, number in builds
    )


def usable_gpus(settings: EngineSettings) -> int:
    """Return how many of this machine's GPUs a job may use."""
    return 0 if settings.device == "cpu" or gpu_problem() else torch.cuda.device_count()


def gpu_memory_bytes(settings: EngineSettings) -> float:
    """Return the size of the smallest usable GPU, or infinity if there is none or it will not say.

    Asking what is free would take a CUDA context on each.
    """
    with suppress(Exception):
        gpus = map(torch.cuda.get_device_properties, range(usable_gpus(settings)))
        return float(min(gpu.total_memory for gpu in gpus))
    return math.inf


def check_gpus(settings: EngineSettings) -> None:
    """For clients on this machine: refuse `cuda` without a GPU, and warn if `auto` loses one."""
    if settings.device == "cuda" and not usable_gpus(settings):
        raise InputError(f'engine.device = "cuda": {gpu_problem() or "torch sees no GPU"}')
    if settings.device == "auto" and (problem := gpu_problem()):
        log.warning("using the CPU, because %s", problem)
    _hide_unusable_gpus()


def _hide_unusable_gpus() -> None:
    """Lightning and torch's optimizers start CUDA wherever a GPU is listed, even for CPU work."""
    if gpu_problem():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def own_device(settings: EngineSettings) -> torch.device:
    """Return the first GPU if there is one to use, and set this process up for it.

    Ray shows a worker only the GPU that it was given. A server or a driver that has none computes
    on the CPU, whatever `engine.device` asks of the clients.
    """
    _hide_unusable_gpus()
    if settings.gpus_per_worker == 0 or not usable_gpus(settings):
        return CPU
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    _Switches().apply()
    return torch.device("cuda", 0)


def clients_device(settings: EngineSettings) -> torch.device:
    """Return `own_device`, but insist on a GPU if the settings ask for one."""
    if settings.device == "cuda":
        check_gpus(settings)
    if (device := own_device(settings)) == CPU and settings.device == "cuda":
        raise InputError('engine.device = "cuda": engine.gpus_per_worker = 0 leaves it no GPU')
    return device


def _tf32_backends() -> list[Any]:
    """Return the holders of torch's `fp32_precision` switches, parents before their children."""
    cudnn, cuda, mkldnn = torch.backends.cudnn, torch.backends.cuda, torch.backends.mkldnn
    return [torch.backends, cudnn, cudnn.conv, cudnn.rnn, cuda.matmul, mkldnn.matmul]  # type: ignore[attr-defined]


@dataclass(frozen=True)
class _Switches:
    """Torch's global switches for a GPU. The defaults give true float32, the same every time.

    Torch has an older and a newer set for TF32. Libraries use both, and reading an older switch
    raises if the newer one disagrees with it, so both are set.
    """

    matmul_precision: str = "highest"
    cudnn_tf32: bool = False
    fp32_precisions: tuple[str, ...] = ("ieee",) * 6
    cudnn_benchmark: bool = False
    cudnn_deterministic: bool = True
    deterministic: bool = True
    # A user's model may need an operation that has no deterministic kernel, and must still train.
    warn_only: bool = True
    # With `warn_only`, torch leaves the fused attention kernels nondeterministic.
    fused_attention: tuple[bool, bool, bool] = (False, False, False)
    fills_new_memory: bool = False

    @classmethod
    def current(cls) -> Self:
        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        matmul_precision, cudnn_tf32 = "highest", True  # torch's defaults
        with suppress(RuntimeError):
            matmul_precision = torch.get_float32_matmul_precision()
        with suppress(RuntimeError):
            cudnn_tf32 = cudnn.allow_tf32
        return cls(
            matmul_precision,
            cudnn_tf32,
            tuple(backend.fp32_precision for backend in _tf32_backends()),
            cudnn.benchmark,
            cudnn.deterministic,
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
            (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
            torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        )

    def apply(self) -> None:
        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        torch.set_float32_matmul_precision(self.matmul_precision)
        cudnn.allow_tf32 = self.cudnn_tf32
        for backend, precision in zip(_tf32_backends(), self.fp32_precisions, strict=True):
            backend.fp32_precision = "none"  # it goes on inheriting, if that gives the same
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision
        cudnn.benchmark, cudnn.deterministic = self.cudnn_benchmark, self.cudnn_deterministic
        torch.use_deterministic_algorithms(self.deterministic, warn_only=self.warn_only)
        switches = (cuda.enable_flash_sdp, cuda.enable_mem_efficient_sdp, cuda.enable_cudnn_sdp)
        for switch, is_on in zip(switches, self.fused_attention, strict=True):
            switch(is_on)
        torch.utils.deterministic.fill_uninitialized_memory = self.fills_new_memory  # type: ignore[attr-defined]


@contextmanager
def exact_switches_kept(model_name: str) -> Iterator[None]:
    """Keep a model's constructor or start hooks from undoing the switches of a job on a GPU."""
    was_exact = _Switches.current() == _Switches()
    try:
        yield
    finally:
        if was_exact and _Switches.current() != _Switches():
            _Switches().apply()
            _warn_of_switches(model_name)


@cache  # a job builds its model several times
def _warn_of_switches(model_name: str) -> None:
    log.warning(
        "%s changes torch's switches for TF32, benchmarking or determinism; they are set back so "
        "that the run repeats exactly, and train.precision=bf16 is the fast option",
        model_name,
    )


def use_threads(count: int) -> None:
    """NumPy's own threads would wait for one another on busy cores, ten times as long."""
    torch.set_num_threads(count)
    threadpool_limits(count, "blas")


@contextmanager
def torch_settings_restored(settings: EngineSettings) -> Iterator[None]:
    """Undo what a job changes in its caller's process: threads, torch's switches and GPUs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(threadpool_limits(None, "blas"))
        if usable_gpus(settings):
            stack.callback(_Switches.current().apply)
            _Switches().apply()
        if visible is None:
            stack.callback(os.environ.pop, "CUDA_VISIBLE_DEVICES", None)
        else:
            stack.callback(os.environ.update, CUDA_VISIBLE_DEVICES=visible)
        yield


def gpus_are_sound() -> bool:
    """Return False if a CUDA error has left this process unable to use its GPU."""
    try:
        if torch.cuda.memory_reserved(0):  # or waiting would open a context on an unused GPU
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def at_precision(device: torch.device, precision: str) -> AbstractContextManager[object]:
    """Return the context of one forward pass at `train.precision`."""
    return torch.autocast(device.type, torch.bfloat16) if precision == "bf16" else nullcontext()
