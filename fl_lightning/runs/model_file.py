"""The trained model as a plain state dict in safetensors."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from fl_lightning.models.build import build_model
from fl_lightning.models.tensors import Tensors, assign, copy_of, tensors_of
from fl_lightning.runs.folder import RunFolder
from fl_lightning.runs.layout import RUN_FORMAT, damage_error
from fl_lightning.settings.config import Config
from fl_lightning.tasks.spec import TaskSpec


def file_names(models: Mapping[str, Tensors]) -> dict[str, str]:
    """Return each model's file, by its suffix. Another name for the main model shares its file."""
    return {
        suffix: f"model{'' if weights is models[''] else suffix}.safetensors"
        for suffix, weights in models.items()
    }


def encode_models(
    config: Config, task: TaskSpec, models: Mapping[str, Tensors], *, with_base: bool = False
) -> Iterator[tuple[str, bytes]]:
    """Yield each file's name and content. Its metadata says how inputs are normalised.

    The frozen base of a peft model is left out, unless the file is to be as release 0.2.0 wrote it.
    """
    model = build_model(config, task)
    has_adapters = any("peft_config" in vars(layer) for layer in model.modules())
    # One entry, since safetensors writes several in a random order and runs are compared by hash.
    metadata = {"fl-lightning": json.dumps({"format": RUN_FORMAT, **task.to_dict()})}
    for name, suffix in {name: suffix for suffix, name in file_names(models).items()}.items():
        assign(tensors_of(model), models[suffix])
        state = {k: v for k, v in model.state_dict().items() if isinstance(v, Tensor)}
        state = tensors_of(model) if has_adapters and not with_base else state
        yield name, safetensors.torch.save(copy_of(state), metadata)


def write_models(
    folder: RunFolder, config: Config, task: TaskSpec, models: Mapping[str, Tensors]
) -> None:
    for name, content in encode_models(config, task, models):
        folder.write(name, content)


def changed_models(
    folder: RunFolder, config: Config, task: TaskSpec, models: Mapping[str, Tensors]
) -> list[str]:
    """Name the files that do not hold these models."""
    changed = list(dict.fromkeys(file_names(models).values()))
    for with_base in (False, True):
        for name, content in (
            encode_models(config, task, models, with_base=with_base) if changed else ()
        ):
            if name in changed and _parsed(folder.read(name)) == _parsed(content):
                changed.remove(name)
    return changed


def _parsed(content: bytes) -> tuple[Any, Any] | None:
    """Return the tensors and the metadata, which another safetensors may lay out otherwise."""
    with suppress(safetensors.SafetensorError):
        tensors = dict(safetensors.deserialize(content))
        header = content[8 : 8 + int.from_bytes(content[:8], "little")]
        return tensors, json.loads(header).get("__metadata__")
    return None


def read_models(folder: RunFolder, like: Mapping[str, Tensors]) -> dict[str, Tensors]:
    names = file_names(like)
    models = {name: _read(folder.path / name, like[""]) for name in dict.fromkeys(names.values())}
    return {suffix: models[name] for suffix, name in names.items()}


def _read(path: Path, like: Tensors) -> Tensors:
    try:
        saved = safetensors.torch.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise damage_error(path, f"cannot read {path}: {error}") from None
    for name, tensor in like.items():
        if name not in saved or saved[name].shape != tensor.shape:
            cause = f"{path} is not the model that config.toml describes: see {name}"
            raise damage_error(path, cause)
    return {name: saved[name] for name in like}
