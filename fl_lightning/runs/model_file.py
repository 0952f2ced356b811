"""The trained model as a plain state dict in safetensors."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from fl_lightning.data.examples import Task
from fl_lightning.errors import InputError
from fl_lightning.models.build import build_model
from fl_lightning.models.tensors import assign, copy_of, tensors_of
from fl_lightning.runs.files import replacing
from fl_lightning.runs.folder import RUN_FORMAT, RunFolder
from fl_lightning.settings.config import Config
from fl_lightning.wire.payload import Tensors


def _files(folder: RunFolder, models: Mapping[str, Tensors]) -> dict[str, Path]:
    """Return each model's file. Another name for the main model shares its file."""
    return {
        suffix: folder.path / f"model{'' if weights is models[''] else suffix}.safetensors"
        for suffix, weights in models.items()
    }


def write_models(
    folder: RunFolder, config: Config, task: Task, models: Mapping[str, Tensors]
) -> None:
    """A file's metadata says how inputs are normalised."""
    model = build_model(config, task)
    # One entry, since safetensors writes several in a random order and runs are compared by hash.
    metadata = {"fl-lightning": json.dumps({"format": RUN_FORMAT, **task.to_dict()})}
    for path, suffix in {path: suffix for suffix, path in _files(folder, models).items()}.items():
        assign(tensors_of(model), models[suffix])
        with replacing(path) as file:
            state = {k: v for k, v in model.state_dict().items() if isinstance(v, Tensor)}
            file.write(safetensors.torch.save(copy_of(state), metadata))


def read_models(folder: RunFolder, like: Mapping[str, Tensors]) -> dict[str, Tensors]:
    files = _files(folder, like)
    models = {path: _read(path, like[""]) for path in dict.fromkeys(files.values())}
    return {suffix: models[path] for suffix, path in files.items()}


def _read(path: Path, like: Tensors) -> Tensors:
    try:
        saved = safetensors.torch.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    for name, tensor in like.items():
        if name not in saved or saved[name].shape != tensor.shape:
            raise InputError(f"{path} is not the model that config.toml describes: see {name}")
    return {name: saved[name] for name in like}
