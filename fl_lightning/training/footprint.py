"""Estimating a job's memory and disk, so that one that cannot fit is refused before it trains."""

import logging
import math
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fl_lightning.data.batches import Normalise, as_batch
from fl_lightning.data.federation import Federation
from fl_lightning.data.items import output_of
from fl_lightning.engines.base import CALL_BYTES, CALLS_AHEAD, test_batch_size
from fl_lightning.engines.batching import plan_batching
from fl_lightning.engines.placement import local_workers, this_machine
from fl_lightning.engines.ray_session import uses_cluster, uses_ray
from fl_lightning.errors import InputError
from fl_lightning.machine import available_memory
from fl_lightning.models.build import meta_model, model_bytes
from fl_lightning.models.devices import gpu_memory_bytes
from fl_lightning.models.split import halves
from fl_lightning.runs.folder import RunFolder
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.settings.fields import as_text
from fl_lightning.settings.pipeline import CODECS
from fl_lightning.settings.split import SplitSettings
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

# These have not been compared with a real GPU.
_CUDA_BYTES = 700_000_000  # a process's context, with cuDNN's kernels and workspace
_MODELS_ON_A_GPU = 6  # weights, gradients, the optimizer's state or virtual bits, a change
_GPU_MARGIN = 2
"""So a job is refused only if its estimate is that many times the GPU's memory."""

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
    state = model * min(
        clients * (config.method.models_kept(turns) + kept),
        turns * config.clients_per_round * (config.method.models_kept(1) + kept),
    )
    on_disk = state > MAX_STATE_IN_MEMORY_BYTES

    batch = min(config.train.batch_size, max(federation.sizes))
    gpus, is_local = int(this_machine(config).gpus), not uses_ray(config)
    is_split = isinstance(config.method, SplitSettings)
    teams = () if is_split else plan_batching(config, federation, on_gpu=gpus > 0).teams
    together = math.ceil(max(map(len, teams)) * config.clients_per_round / clients) if teams else 1
    # A test pass keeps no graph, so it holds only a few layers' outputs at a time.
    examples = max(batch * together, test_batch_size(federation.task) // 4)
    example = _activation_bytes(layers, federation)
    training = examples * example + (together - 1) * _MODELS_IN_A_TEAM * model
    back = 0
    coding = (
        max(config.method.coding_models(), 6 if config.uplink or config.downlink else 0) * model
    )
    worker = _MODELS_IN_A_WORKER * model + coding
    worker += frozen + (0 if gpus else training)
    server = (server + config.method.server_models(clients)) * model
    memory = _MODELS_IN_THE_SERVER * model + coding + 2 * server + (0 if on_disk else state)
    if isinstance(config.method, SplitSettings):
        front, _ = halves(layers)
        # Each client holds a front, its gradient and momentum, and all batches are live at once.
        fronts = clients * sum(parameter.nbytes for parameter in front.parameters())
        state += 2 * fronts + model
        back = batch * config.clients_per_round * max(1, len(config.method.widths())) * example
        memory += 3 * fronts + (0 if gpus else back)
        back += 3 * (fronts + model)
    gpu_memory = 0
    if gpus and not uses_cluster(config.engine):
        sharing = 1 if is_local else math.ceil(local_workers(config) / gpus)
        gpu_memory = sharing * (_CUDA_BYTES + _MODELS_ON_A_GPU * model + frozen + training)
        gpu_memory += back + (_CUDA_BYTES if back and not is_local else 0) + federation.nbytes
    if is_local:
        memory += worker + PROCESS_BYTES // 2
    elif not uses_cluster(config.engine):  # a cluster's nodes are not ours to measure
        workers = local_workers(config)
        in_flight = min(CALLS_AHEAD * workers * max(CALL_BYTES, model), clients * model)
        memory += workers * (worker + PROCESS_BYTES) + 2 * in_flight
        memory += _RAY_BYTES + federation.nbytes
    seen = min(clients, turns * config.clients_per_round)
    has_copies = (
        seen > config.clients_per_round and config.coding("downlink").codec == CODECS["thrift"].path
    )
    copies = seen * model / 2 if has_copies else 0
    checkpoint = state + server + copies + 2 * model
    disk = (
        2 * checkpoint
        + copies
        + model
        + (state if on_disk and not uses_cluster(config.engine) else 0)
    )
    return Footprint(int(memory), int(disk), int(checkpoint), on_disk, int(gpu_memory))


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
        server += 1 + estimate + 2 * min(config.coding("downlink").lanes, config.data.clients)
    return client, server


@torch.no_grad()
def _activation_bytes(model: nn.Module, federation: Federation) -> int:
    """Return the bytes of every layer's output for one example. Our models compute none for it."""
    is_ours, sizes = next(model.parameters()).is_meta, []

    def note(layer: object, inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            each = output.shape[1:].numel() * output.itemsize
            sizes.append(each if is_ours else output.nbytes // 2)

    for layer in model.modules():
        if not any(layer.children()):
            layer.register_forward_hook(note)
    if not is_ours:
        normalise = Normalise(federation.task, torch.device("cpu"), row_major=True)
        with (draw := Draw(0, "")).as_every_default():
            batch = as_batch(federation.train[:2], normalise, draw)
            with suppress(Exception):  # a LightningModule need have no forward
                output_of(model.eval(), batch, federation.task.label_key)
    elif model_bytes(model) < available_memory():
        # An empty batch, since a pass on the meta device takes two seconds of imports.
        blank = {
            name: torch.empty(t.shape, dtype=t.dtype) for name, t in model.state_dict().items()
        }
        model.load_state_dict(blank, assign=True)
        model.eval()(federation.task.probe()[:0])
    return 2 * sum(sizes)  # and as much again for gradients and the allocator's slack


def require_room(config: Config, federation: Federation, folder: RunFolder) -> Footprint:
    """Return the job's footprint, or refuse it and name settings with which it would fit."""
    memory, disk = available_memory(), shutil.disk_usage(folder.nearest_existing()).free
    replaced = (path for path in folder.path.glob("checkpoint/*") if path.suffix != ".damaged")
    disk += sum(path.stat().st_size for path in replaced)

    gpu = gpu_memory_bytes(config.engine)

    def fits(change: Change) -> bool:
        footprint = estimate(_changed(config, change), federation)
        return footprint.memory <= memory and footprint.disk <= disk and footprint.gpu_memory <= gpu

    footprint = estimate(config, federation)
    shortages = [
        f"about {format_bytes(needed)} of {what}, but {format_bytes(free)} is free"
        for what, needed, free in (
            ("memory", footprint.memory, memory),
            (f"disk under {folder.nearest_existing()}", footprint.disk, disk),
        )
        if needed > free
    ]
    is_refused = bool(shortages) or footprint.gpu_memory > _GPU_MARGIN * gpu
    if footprint.gpu_memory > gpu:
        needed, size = format_bytes(footprint.gpu_memory), format_bytes(int(gpu))
        shortages.append(f"about {needed} of GPU memory, but the GPU has {size}")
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
    if config.engine.batch_clients and not isinstance(config.method, SplitSettings):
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
