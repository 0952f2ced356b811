"""Where a process computes."""

from contextlib import AbstractContextManager, nullcontext

import torch

from fl_lightning.errors import InputError
from fl_lightning.settings.sections import EngineSettings


def own_device(settings: EngineSettings) -> torch.device:
    """Return the first GPU if there is one to use. Ray shows a worker only the one it was given."""
    if settings.device == "cpu" or settings.gpus_per_worker == 0 or not torch.cuda.is_available():
        return torch.device("cpu")
    torch.backends.cudnn.deterministic = True
    return torch.device("cuda", 0)


def clients_device(settings: EngineSettings) -> torch.device:
    """Clients must have the GPU that was asked for, though a cluster's driver may go without."""
    device = own_device(settings)
    if settings.device == "cuda" and device.type != "cuda":
        raise InputError('engine.device = "cuda": torch sees no GPU where the clients run')
    return device


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def at_precision(device: torch.device, precision: str) -> AbstractContextManager[object]:
    """Return the context of one forward pass at `train.precision`."""
    return torch.autocast(device.type, torch.bfloat16) if precision == "bf16" else nullcontext()
