"""The trained model as a plain state dict in safetensors."""

import json
from dataclasses import asdict
from pathlib import Path

import safetensors.torch

from fl_lightning.data.examples import Task
from fl_lightning.errors import InputError
from fl_lightning.models.build import build_model
from fl_lightning.models.tensors import assign, copy_of, tensors_of
from fl_lightning.runs.folder import RUN_FORMAT, replacing
from fl_lightning.settings.config import Config
from fl_lightning.wire.payload import Tensors


def write_model(path: Path, config: Config, task: Task, weights: Tensors) -> None:
    """The file's metadata says how inputs are normalised."""
    model = build_model(config, task)
    assign(tensors_of(model), weights)
    # One entry, since safetensors writes several in a random order and runs are compared by hash.
    metadata = {"fl-lightning": json.dumps({"format": RUN_FORMAT, **asdict(task)})}
    with replacing(path) as file:
        file.write(safetensors.torch.save(copy_of(model.state_dict()), metadata))


def read_model(path: Path, like: Tensors) -> Tensors:
    try:
        saved = safetensors.torch.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    for name, tensor in like.items():
        if name not in saved or saved[name].shape != tensor.shape:
            raise InputError(f"{path} is not the model that config.toml describes: see {name}")
    return {name: saved[name] for name in like}
