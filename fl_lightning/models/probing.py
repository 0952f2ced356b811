"""Trying a model on a few of the job's examples, and letting what it returns settle the task."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from fl_lightning.data.batches import Normalise, as_batch
from fl_lightning.data.federation import Federation, load_federation
from fl_lightning.data.items import Batch, labels_of, output_of
from fl_lightning.errors import InputError
from fl_lightning.models.build import build_model
from fl_lightning.models.custom import lightning_package
from fl_lightning.plugins.loading import describe
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.tasks.base import build_task
from fl_lightning.tasks.spec import NO_TASK

PROBE = Draw(0, "probe")


def few_examples(federation: Federation, split: str = "test") -> Batch:
    examples = federation.train if split == "train" else federation.held_out[split]
    normalise = Normalise(federation.task, torch.device("cpu"), row_major=True)
    return as_batch(examples[:3], normalise, PROBE)


def describe_inputs(federation: Federation) -> str:
    task = federation.task
    return f"{task.dtype} of shape {task.input_shape}" if task.shape != () else "several tensors"


def probed_output(model: nn.Module, federation: Federation, batch: Batch) -> Tensor:
    try:
        with PROBE.as_every_default():
            return output_of(model, batch, federation.task.label_key)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"its forward fails on inputs that are {describe_inputs(federation)}: {describe(error)}"
        ) from error


def require_suitable(output: Tensor, batch: Batch, federation: Federation) -> None:
    """Raise an InputError unless a model's output has the shape that the task needs."""
    spec, task = federation.task, build_task(federation.task)
    targets = task.targets(labels_of(batch, spec.label_key))
    scores = task.scores(output) if output.dim() else output
    if scores.shape != (wanted := task.wanted_shape(scores, targets)):
        cause = (
            f"the data has {spec.outputs} classes"
            if spec.has_classes
            else f"the task is {spec.name}"
        )
        raise InputError(
            f"{cause}, so the output for {len(targets)} examples must have shape {wanted}, but it "
            f"has shape {tuple(output.shape)}"
        )


def federation_for(
    config: Config, *, may_lack_train: bool = False, recorded: dict[str, Any] | None = None
) -> Federation:
    """Load a job's data, with its labels in the form that its model's output calls for."""
    federation = load_federation(config, may_lack_train=may_lack_train, recorded=recorded)
    task, is_users = federation.task, config.data.is_own or config.data.is_table
    is_open = task.name in ("classification", NO_TASK) and not task.label_shape
    if not (config.model.is_own and is_users and is_open):
        return federation
    width, has_own_step = None, False
    with suppress(InputError), torch.no_grad():  # `check_model` tells of it
        model = build_model(config, task).eval()
        has_own_step = lightning_package(model) is not None
        width = probed_output(model, federation, few_examples(federation)).shape[1:].numel()
    if width == 1 and task.outputs not in (1, 2) and config.task.name == "auto":
        settings = config.task.model_copy(update={"name": "regression"})
        return load_federation(config.model_copy(update={"task": settings}), recorded=recorded)
    if has_own_step and config.data.is_own and task.has_classes and width in (None, 1):
        return load_federation(config, keeps_labels=True)
    return federation
