"""Setting a process up to compute."""

import torch

from fl_lightning.errors import InputError
from fl_lightning.settings.sections import EngineSettings


def gpus_to_use(settings: EngineSettings) -> int:
    """Return how many of this machine's GPUs the job may use."""
    visible = 0 if settings.device == "cpu" else torch.cuda.device_count()
    if settings.device == "cuda" and not visible:
        raise InputError('engine.device = "cuda": torch sees no GPU on this machine')
    return visible


def own_device(settings: EngineSettings) -> torch.device:
    """Return where this process computes. Ray shows a worker only the GPU it was given."""
    if settings.device == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    torch.backends.cudnn.deterministic = True
    return torch.device("cuda", 0)
