"""The trained model as a plain state dict in safetensors."""

import json
from dataclasses import asdict

import safetensors.torch

from fl_lightning.data.examples import Task
from fl_lightning.models.build import build_model
from fl_lightning.models.tensors import assign, copy_of, tensors_of
from fl_lightning.runs.folder import RUN_FORMAT
from fl_lightning.settings.config import Config
from fl_lightning.wire.payload import Tensors


def model_file(config: Config, task: Task, weights: Tensors) -> bytes:
    """Return the file's content. Its metadata says how inputs are normalised."""
    model = build_model(config, task)
    assign(tensors_of(model), weights)
    # One entry, since safetensors writes several in a random order and runs are compared by hash.
    metadata = {"fl-lightning": json.dumps({"format": RUN_FORMAT, **asdict(task)})}
    return safetensors.torch.save(copy_of(model.state_dict()), metadata)
