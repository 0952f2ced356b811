"""Finding out, before training, whether a job's model suits its data and its method."""

import hashlib
import logging
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fl_lightning.data.batches import Normalise, as_batch
from fl_lightning.data.federation import Federation
from fl_lightning.data.items import classify
from fl_lightning.errors import InputError
from fl_lightning.models.build import build_model
from fl_lightning.models.custom import lightning_package
from fl_lightning.models.tensors import tensors_of, trained_names
from fl_lightning.plugins.calls import error_context
from fl_lightning.plugins.loading import describe
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.settings.no_effect import own_optimizer_rule, warn_of_no_effect

log = logging.getLogger(__name__)


class ModelTraits(NamedTuple):
    """What is known of a model only once it has been built."""

    has_own_optimizer: bool


def inspect_model(config: Config, federation: Federation) -> None:
    """Check a single run's model, and warn of the settings that its own optimizer ignores."""
    if check_model(config, federation).has_own_optimizer:
        warn_of_no_effect([config], [own_optimizer_rule({config.model.name})])


def check_model(config: Config, federation: Federation) -> ModelTraits:
    """Raise an InputError unless the model suits the job."""
    if not config.model.is_own:
        if not federation.task.channels:
            raise InputError(
                f"model.name = {config.model.name} needs float images of channels × height × "
                f"width, but the inputs are {_inputs(federation)}; give your own model"
            )
        return ModelTraits(has_own_optimizer=False)
    model = build_model(config, federation.task)
    with error_context("model.name", config.model.name):
        if not trained_names(model):
            raise InputError("it has no parameter to train")
        _require_logits(model, federation)
        if lightning_package(model) and not _overrides(model, "configure_optimizers"):
            raise InputError("it has a training_step, and so needs configure_optimizers too")
    if lightning_package(model) and _has_scheduler(model):
        log.warning("the model's scheduler starts afresh each round; train.schedule spans rounds")
    return ModelTraits(has_own_optimizer=lightning_package(model) is not None)


def _has_scheduler(model: Any) -> bool:
    with suppress(Exception):  # it may need its Trainer
        leaves = tree_leaves(model.configure_optimizers())
        return any(isinstance(leaf, torch.optim.lr_scheduler.LRScheduler) for leaf in leaves)
    return False


def _overrides(model: nn.Module, method: str) -> bool:
    return sum(method in vars(cls) for cls in type(model).__mro__) > 1


def _inputs(federation: Federation) -> str:
    task = federation.task
    return f"{task.dtype} of shape {task.input_shape}" if task.shape != () else "several tensors"


@torch.no_grad()
def _require_logits(model: nn.Module, federation: Federation) -> None:
    task, draw = federation.task, Draw(0, "probe")
    normalise = Normalise(task, torch.device("cpu"), row_major=True)
    try:
        with draw.as_every_default():
            batch = as_batch(federation.held_out["test"][:3], normalise, draw)
            logits, labels = classify(model.eval(), batch)
    except Exception as error:
        raise InputError(
            f"its forward fails on inputs that are {_inputs(federation)}: {describe(error)}"
        ) from error
    wanted = (len(labels), len(task.classes))
    if not isinstance(logits, Tensor) or logits.shape != wanted:
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits)
        raise InputError(
            f"the data has {wanted[1]} classes, so the output for {wanted[0]} examples must have "
            f"shape {wanted}, but it has {found}"
        )


def model_fingerprint(model: nn.Module) -> str:
    """Return a hash of what training takes for granted: the shapes, and the frozen values."""
    digest, changing = hashlib.sha256(), tensors_of(model)
    digest.update(repr([(name, tuple(t.shape)) for name, t in changing.items()]).encode())
    for parameter in model.parameters():
        if not parameter.requires_grad:
            digest.update(parameter.detach().cpu().numpy().tobytes())
    return digest.hexdigest()
