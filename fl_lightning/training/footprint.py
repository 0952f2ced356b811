"""Estimating a job's memory and disk, so that one that cannot fit is refused before it trains."""

import logging
import math
import shutil
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from fl_lightning.data.batches import Normalise, as_batch
from fl_lightning.data.federation import Federation
from fl_lightning.data.items import predict
from fl_lightning.engines.base import CALL_BYTES, CALLS_AHEAD, test_batch_size
from fl_lightning.engines.batching import plan_batching
from fl_lightning.engines.placement import local_workers, this_machine
from fl_lightning.engines.ray_session import uses_cluster, uses_ray
from fl_lightning.errors import InputError
from fl_lightning.machine import available_memory
from fl_lightning.models.build import build_model, meta_model, model_bytes, place
from fl_lightning.models.custom import lightning_package
from fl_lightning.models.devices import CPU, at_precision, gpu_memory_bytes, own_device
from fl_lightning.models.personal import shared_and_local
from fl_lightning.models.split import halves
from fl_lightning.runs.folder import RunFolder
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.settings.fields import as_text
from fl_lightning.settings.method_settings import FLOAT32
from fl_lightning.tasks.base import build_task
from fl_lightning.units import format_bytes

log = logging.getLogger(__name__)

MAX_STATE_IN_MEMORY_BYTES = 256_000_000
"""Clients' state goes to disk between rounds when there is more of it than this."""

# benchmarks/memory.py compares the estimate that these give with a real run.
PROCESS_BYTES = 500_000_000  # Python with torch and Lightning loaded
_RAY_BYTES = 300_000_000
_MODELS_IN_A_WORKER = 10  # weights, gradients, momentum, frozen and virtual bits, payloads
_MODELS_IN_THE_SERVER = 10  # weights, float64 sums, a decoded reply, payloads, a checkpoint
_MODELS_IN_A_TEAM = 4  # for each further member: weights, gradients, momentum, a regrouped copy

_CUDA_BYTES = 700_000_000  # a process's context, with the kernels that it has loaded
_MODELS_BESIDE_A_STEP = 2  # received weights, a change or virtual bits, which a GPU holds too

_TRIAL = Draw(0, "trial step")
Change = dict[str, Any]


@dataclass(frozen=True)
class Footprint:
    """Bytes at the peak. Memory is the host's, over all processes."""

    memory: int
    disk: int
    checkpoint: int
    spills_to_disk: bool
    gpu_memory: int = 0
    """On the fullest of this machine's GPUs."""


def estimate(config: Config, federation: Federation) -> Footprint:
    layers = meta_model(config, federation.task)
    model, clients = model_bytes(layers), config.data.clients
    frozen = sum(p.nbytes for p in layers.parameters() if not p.requires_grad)
    turns = config.train.rounds
    kept, server = _pipeline_models(config)
    local = sum(tensor.nbytes for tensor in shared_and_local(layers, config.model)[1].values())
    kept += local / max(1, model)
    if lightning_package(layers):  # its optimizer is taken to be of Adam's kind
        kept += 2 * config.train.keeps_optimizer(clients, is_modules_own=True)
    elif not config.method.splits_model:
        kept += config.train.optimizer_copies(clients)
    if config.privacy.secure_aggregation:  # its copy, its error, and the change until it is summed
        kept += 3 - config.method.models_kept(1)
    state = model * min(
        clients * (config.method.models_kept(turns) + kept),
        turns * config.clients_per_round * (config.method.models_kept(1) + kept),
    )
    on_disk = state > MAX_STATE_IN_MEMORY_BYTES

    has_gpus, is_local = bool(this_machine(config).gpus), not uses_ray(config)
    example = 0 if has_gpus else _example_bytes(config, federation, model)
    together, examples = _step_size(config, federation, on_gpu=has_gpus)
    coding = (
        max(config.method.coding_models(), 6 if config.uplink or config.downlink else 0) * model
    )
    worker = _MODELS_IN_A_WORKER * model + coding + frozen
    worker += 0 if has_gpus else (together - 1) * _MODELS_IN_A_TEAM * model
    server = (server + config.method.server_models(clients)) * model
    memory = _MODELS_IN_THE_SERVER * model + coding + (0 if on_disk else state)
    memory += 3 * clients * local  # to test them, to save them, and those of the best round
    if config.method.splits_model:
        front, _ = halves(layers)
        # Each client holds a front, its gradient and momentum, and all batches are live at once.
        fronts = clients * sum(parameter.nbytes for parameter in front.parameters())
        state += 2 * fronts + model
        memory += 3 * fronts + examples * example
    else:
        # A test pass keeps no graph, so it holds only a few layers' outputs at a time.
        tested = 0 if config.model.is_external else test_batch_size(federation.task) // 4
        worker += max(examples, tested) * example
    if is_local:
        memory += worker + PROCESS_BYTES // 2
    elif not uses_cluster(config.engine):  # a cluster's nodes are not ours to measure
        workers = local_workers(config)
        in_flight = min(CALLS_AHEAD * workers * max(CALL_BYTES, model), clients * model)
        memory += workers * (worker + PROCESS_BYTES) + 2 * in_flight
        memory += _RAY_BYTES + federation.nbytes
    seen = min(clients, turns * config.clients_per_round)
    # The server stores the clients' copies, and the versions that they are copies of.
    down, copies = config.coding("downlink"), 0
    if down.codec != FLOAT32 and down.feedback == "ef":
        is_shared = seen == config.clients_per_round and not config.network.dropout
        is_shared &= not config.train.buffer
        copies = model * (min(down.lanes, seen) + 3 if is_shared else seen + min(seen, turns))
    if config.train.buffer:  # a reply under way, and the model that it was trained from
        copies += 2 * model * (config.clients_per_round - config.train.buffer)
    checkpoint = state + server + copies + 2 * model
    disk = (
        2 * checkpoint
        + copies
        + server
        + model
        + (state if on_disk and not uses_cluster(config.engine) else 0)
    )
    return Footprint(int(memory), int(disk), int(checkpoint), on_disk)


def _pipeline_models(config: Config) -> tuple[float, float]:
    """Return the copies of the model that the optional tables add, to a client and the server."""
    client, server = 0, 2 if config.server else 0
    if config.uplink and config.uplink.codec != "float32":
        client += config.uplink.feedback != "none"
        seen = min(config.data.clients, config.train.rounds * config.clients_per_round)
        server += seen if config.uplink.feedback == "ef21" else 0
    if config.downlink and config.downlink.codec != "float32":
        estimate = config.downlink.feedback == "ef21"
        client += 1 + estimate
    return client, server


def _step_size(config: Config, federation: Federation, *, on_gpu: bool) -> tuple[int, int]:
    """Return the clients and the examples of a process's largest training step."""
    batch, clients = min(config.train.batch_size, max(federation.sizes)), config.clients_per_round
    if config.method.splits_model:  # the server runs every client's batch, at up to every width
        return 1, batch * clients * max(1, len(cast(Any, config.method).widths()))
    teams = plan_batching(config, federation, on_gpu=on_gpu).teams
    together = math.ceil(max(map(len, teams)) * clients / config.data.clients) if teams else 1
    return together, batch * together


def _trial_loss(
    config: Config, federation: Federation, model: nn.Module, count: int, device: torch.device
) -> Tensor:
    """Run a training step's forward pass on the first `count` examples."""
    examples = federation.train[np.arange(count) % len(federation.train)].to(device)
    normalise = Normalise(federation.task, device, row_major=config.model.is_own)
    with _TRIAL.as_every_default(device), at_precision(device, config.train.precision):
        batch = as_batch(examples, normalise, _TRIAL)
        try:
            task = build_task(federation.task)
            return task.loss(*predict(model, batch, task))
        except Exception as error:  # a LightningModule need have no forward
            if isinstance(error, torch.OutOfMemoryError) or not lightning_package(model):
                raise
        with warnings.catch_warnings(action="ignore"):  # that `self.log` has no Trainer
            step = cast(Any, model).training_step(batch, 0)
        return cast(Tensor, step["loss"] if isinstance(step, dict) else step)


@torch.enable_grad()
def _example_bytes(config: Config, federation: Federation, model_size: int) -> int:
    """Return twice what autograd keeps of one example, to allow for gradients and slack."""
    if _MODELS_IN_A_WORKER * model_size > available_memory():
        return 0  # the job is refused for its model alone
    model = build_model(config, federation.task)

    def kept(count: int) -> int:
        storages = {}

        def keep(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        # `check_model` reports a model that cannot run.
        with suppress(Exception), torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
            _trial_loss(config, federation, model, count, CPU)
        return sum(storage.nbytes() for storage in storages.values())

    return 2 * max(0, kept(3) - kept(2))  # the weights are kept too, and cancel


@torch.enable_grad()
def measure_gpu(config: Config, federation: Federation) -> float:
    """Take one real step, and return the bytes that the job needs of this machine's fullest GPU.

    They are infinite if that step does not fit. They are 0 if no GPU is used here, or if each
    worker has its own: that may be an exclusive one, which this process must leave alone.
    """
    gpus = int(this_machine(config).gpus)
    if not gpus or uses_cluster(config.engine):
        return 0
    processes = math.ceil(local_workers(config) / gpus) if uses_ray(config) else 1
    if (uses_ray(config) and processes == 1) or (device := own_device(config.engine)) == CPU:
        return 0
    together, examples = _step_size(config, federation, on_gpu=True)
    model = build_model(config, federation.task)
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    try:
        place(model, device, config.model)
        _trial_loss(config, federation, model, examples, device).backward()
    except torch.OutOfMemoryError:
        return math.inf
    except Exception:  # round 1 reports it, and the peak so far stands
        log.debug("the trial step failed", exc_info=True)
    finally:
        step = torch.cuda.max_memory_allocated(device) - before
        model.zero_grad()
        model.cpu()
        torch.cuda.empty_cache()
    moments = 2 if config.train.optimizer == "adamw" else bool(config.train.momentum)
    copies = _MODELS_BESIDE_A_STEP + moments + (together - 1) * _MODELS_IN_A_TEAM
    needed = _CUDA_BYTES + step + copies * model_bytes(model)
    if config.method.splits_model:  # the step was the server's, and workers hold only fronts
        return needed + federation.nbytes + uses_ray(config) * processes * _CUDA_BYTES
    return processes * needed + federation.nbytes


def require_room(
    config: Config, federation: Federation, folder: RunFolder, *, uses_gpu: bool = True
) -> Footprint:
    """Return the job's footprint, or refuse it and name settings with which it would fit.

    Unless this process `uses_gpu`, the GPU's memory is not checked.
    """
    memory, disk = available_memory(), shutil.disk_usage(folder.nearest_existing()).free
    replaced = (path for path in folder.path.glob("checkpoint/*") if path.suffix != ".damaged")
    disk += sum(path.stat().st_size for path in replaced)

    gpu = gpu_memory_bytes(config.engine)

    def fits(change: Change) -> bool:
        footprint = estimate(changed := _changed(config, change), federation)
        if footprint.memory > memory or footprint.disk > disk:
            return False
        # On Ray a step may go unmeasured, which must not pass for fitting.
        alone = _changed(changed, {"engine.name": "local"})
        return not uses_gpu or all(measure_gpu(c, federation) <= gpu for c in (changed, alone))

    footprint = estimate(config, federation)
    shortages = [
        f"about {format_bytes(needed)} of {what}, but {format_bytes(free)} is free"
        for what, needed, free in (
            ("memory", footprint.memory, memory),
            (f"disk under {folder.nearest_existing()}", footprint.disk, disk),
        )
        if needed > free
    ]
    gpu_memory = measure_gpu(config, federation) if uses_gpu and not shortages else 0
    # What lies beside the measured step is an estimate, so only a failed step refuses the job.
    is_refused = bool(shortages) or math.isinf(gpu_memory)
    if math.isinf(gpu_memory):
        shortages.append("more GPU memory for one training step than is free")
    elif gpu_memory > gpu:
        needed, size = format_bytes(int(gpu_memory)), format_bytes(int(gpu))
        shortages.append(f"about {needed} of GPU memory, but the GPU has {size}")
    if not is_refused:
        footprint = replace(footprint, gpu_memory=int(gpu_memory))
    if not shortages:
        return footprint

    ladders = list(_ladders(config))
    remedies = [change for ladder in ladders if (change := next(filter(fits, ladder), None))]
    together = {key: value for ladder in ladders if ladder for key, value in ladder[-1].items()}
    if not remedies and fits(together):
        remedies = [together]
    spelled = [" ".join(f"{key}={as_text(value)}" for key, value in r.items()) for r in remedies]
    advice = "it would fit with " + ", or ".join(spelled) if spelled else _LAST_RESORT
    problem = f"this job needs {', and '.join(shortages)}; {advice}"
    if is_refused:
        raise InputError(problem)
    log.warning("%s", problem)
    return footprint


_LAST_RESORT = "choose a smaller model.name or fewer data.clients, or make room"


def _ladders(config: Config) -> Iterator[list[Change]]:
    """Yield series of changes, each step of which saves more than the one before."""
    yield [
        {f"method.{key}": value for key, value in c.items()}
        for c in config.method.smaller_settings()
    ]
    if config.engine.name == "ray" and not uses_cluster(config.engine):
        fewer = [{"engine.workers": count} for count in _halves(local_workers(config))]
        yield [*fewer, {"engine.name": "local"}]
    if config.engine.batch_clients and not config.method.splits_model:
        yield [{"engine.batch_clients": False}]
    yield [{"train.batch_size": size} for size in _halves(config.train.batch_size)]


def _halves(number: int) -> list[int]:
    return [number >> shift for shift in range(1, number.bit_length())]


def _changed(config: Config, change: Change) -> Config:
    for key, value in change.items():
        table, name = key.split(".")
        section = getattr(config, table).model_copy(update={name: value})
        config = config.model_copy(update={table: section})
    return config
