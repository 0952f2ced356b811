"""Finding out, before training, whether a job's model suits its data and its method."""

import hashlib
import logging
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from fl_lightning.data.batches import Normalise, as_batch
from fl_lightning.data.federation import Federation
from fl_lightning.data.items import BATCH_HOOKS, overrides
from fl_lightning.data.lazy import LazyDataset, datamodule_in
from fl_lightning.errors import InputError
from fl_lightning.models.build import build_model, meta_model
from fl_lightning.models.custom import in_training, lightning_package, own_test_step
from fl_lightning.models.devices import CPU
from fl_lightning.models.personal import shared_and_local
from fl_lightning.models.probing import Trial, describe_inputs, final_layer, require_suitable
from fl_lightning.models.scoring import plan_scoring
from fl_lightning.models.snapshot import Snapshot
from fl_lightning.models.tensors import frozen_parameters, tensors_of, trained_names
from fl_lightning.plugins.loading import describe, error_context
from fl_lightning.privacy.dp_sgd import require_private, takes_single_examples
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.settings.no_effect import own_optimizer_rule, warn_of_no_effect
from fl_lightning.tasks.base import build_task
from fl_lightning.tasks.spec import NO_TASK

log = logging.getLogger(__name__)


class ModelTraits(NamedTuple):
    """What is known of a model only once it has been built."""

    has_own_optimizer: bool


def inspect_model(config: Config, federation: Federation, *, is_new: bool = True) -> Config:
    """Check a single run's model, say what it is to learn, and warn of settings that it ignores.

    Return the config with the batch size of a LightningDataModule, unless the user chose one.
    """
    if size := _loaders_batch_size(config, federation):
        config = config.model_copy(
            update={"train": config.train.model_copy(update={"batch_size": size})}
        )
    if check_model(config, federation, is_new=is_new).has_own_optimizer:
        warn_of_no_effect([config], [own_optimizer_rule({config.model.name})])
    if config.privacy.has_budget and config.privacy.delta * (most := max(federation.sizes)) >= 1:
        log.warning(
            "privacy.delta = %g allows whole examples to leak from a client that has %d; give one "
            "well below %.1g",
            config.privacy.delta,
            most,
            1 / most,
        )
    task = federation.task
    if (
        config.task.name == "auto"
        and task.name != NO_TASK
        and (task.shape is not None or not task.has_classes)
    ):
        outputs = f" of {task.outputs} classes" if task.has_classes else ""
        log.info("the task is %s%s; task.name changes that", task.name, outputs)
    return config


def _loaders_batch_size(config: Config, federation: Federation) -> int | None:
    """Return it if it differs from a new run's `train.batch_size`, which the user left alone."""
    inputs, is_open = (
        federation.train.inputs,
        config.chosen and "train.batch_size" not in config.chosen,
    )
    size = inputs.source.batch_size if isinstance(inputs, LazyDataset) and inputs.source else None
    return size if is_open and size != config.train.batch_size else None


def check_model(config: Config, federation: Federation, *, is_new: bool = True) -> ModelTraits:
    """Raise an InputError unless the model suits the job. Only a new run's is tried in training."""
    if size := _loaders_batch_size(config, federation):
        raise InputError(f"the data's loader has batches of {size}; give that as train.batch_size")
    if config.model.local:
        shared_and_local(meta_model(config, federation.task), config.model)
    if not config.model.is_external:
        _require_no_batch_hooks(datamodule_in(federation.train.inputs))
        plan_scoring(config, federation)
        _require_ours_suits(config.model.name, federation)
        _check_privacy(config, federation)
        return ModelTraits(has_own_optimizer=False)
    trial = Trial(config, federation)
    scoring = plan_scoring(config, federation, trial)
    has_own_step = lightning_package(trial.model) is not None
    with error_context("model.name", config.model.name):
        if not trained_names(trial.model):
            raise InputError("it has no parameter to train")
        if scoring.metrics or not has_own_step:
            with torch.no_grad():
                require_suitable(*trial.tested(), federation.task)
        if not scoring.metrics and config.method.name == "dadaquant":
            raise InputError("dadaquant needs a task's loss, and the model's forward suits none")
        if has_own_step and not overrides(trial.model, "configure_optimizers"):
            raise InputError("it has a training_step, and so needs configure_optimizers too")
        # A plain Trainer can fit and test a module without ever calling its `validation_step`.
        if is_new and scoring.problem and own_test_step(trial.model) == "test_step":
            raise InputError(scoring.problem)
        if is_new and not has_own_step:
            _require_no_batch_hooks(trial.model, trial.datamodule)
            _check_training_output(trial)
        if is_new and config.model.is_own:
            _check_rehearsal(trial)
    _check_privacy(config, federation)
    if scoring.problem:
        log.warning("the model is tested through forward, because %s", scoring.problem)
    return ModelTraits(has_own_optimizer=has_own_step)


def _check_privacy(config: Config, federation: Federation) -> None:
    if not config.privacy.has_budget:
        return
    config.privacy.require_installed()
    model, task, train = build_model(config, federation.task), federation.task, federation.train
    if lightning_package(model):
        raise InputError(
            "privacy.epsilon: the model has a training_step, whose use of the examples DP-SGD "
            "cannot account for; give its network as a plain nn.Module"
        )
    normalise, draw = Normalise(task, CPU, row_major=True), Draw(0, "probe")
    rows = np.array([[0, 0, -1], [0, -1, -1]]) % len(train)
    batches = [as_batch(train[each], normalise, draw) for each in rows]
    singly = takes_single_examples(model, config, train)
    try:
        require_private(in_training(model), build_task(task), *batches, singly=singly)
    except InputError:
        raise
    except Exception as error:
        layers = sorted({type(layer).__name__ for layer in model.modules() if layer._parameters})
        raise InputError(
            f"privacy.epsilon: Opacus cannot take a gradient for each example through this model's "
            f"{', '.join(layers)}: {describe(error)}"
        ) from error


def _require_ours_suits(name: str, federation: Federation) -> None:
    task = federation.task
    if task.name in ("segmentation", "language-model") or len(task.label_shape) > 1:
        raise InputError(
            f"model.name = {name} gives one row for each example, which does not suit these "
            "labels; give your own model"
        )
    has_floats = task.dtype == "float32" and bool(task.input_shape)
    if not (has_floats if name == "mlp" else task.channels):
        needs = (
            "one tensor of floats" if name == "mlp" else "float images of channels × height × width"
        )
        other = "model.name=mlp or " if has_floats else ""
        raise InputError(
            f"model.name = {name} needs {needs}, but the inputs are {describe_inputs(task)}; "
            f"give {other}your own model"
        )


def _require_no_batch_hooks(*owners: object) -> None:
    for owner, hook in product(owners, BATCH_HOOKS):
        if overrides(owner, hook):
            raise InputError(
                f"{type(owner).__name__}.{hook} needs a LightningModule with a training_step"
            )


def _check_training_output(trial: Trial) -> None:
    task, built = trial.federation.task, Snapshot(trial.model)
    try:
        output, batch = trial.trained()
        require_suitable(output, batch, task)
    except InputError as error:
        raise InputError(f"in training mode, {error}") from None
    except Exception:  # it may only mind so small a batch
        return
    finally:
        built.restore()
    if not output.requires_grad:
        raise InputError("in training mode, its output has no gradient")
    if layer := final_layer(output, task):
        raise InputError(f"it ends in a {layer}, but the loss takes logits; take that layer off")


def _check_rehearsal(trial: Trial) -> None:
    try:
        rehearsal = trial.rehearse()
    except Exception as error:
        is_monitor = "conditioned on metric" in str(error)  # Lightning's words for a missing one
        if is_monitor and "validation" not in trial.federation.held_out:
            raise InputError(
                f"{str(error).partition(' which')[0]}, which training does not log, and the job "
                "has no validation split; give data.validation=0.1"
            ) from None
        raise
    if rehearsal.decisive:
        raise InputError(
            f"training changes {', '.join(rehearsal.decisive[:5])}, and with that its output in a "
            "test, but only weights reach the server; keep such a value in a buffer of floats"
        )


def model_fingerprint(model: nn.Module) -> str:
    """Return a hash of what training takes for granted: the shapes, and the frozen values."""
    digest, changing = hashlib.sha256(), tensors_of(model)
    digest.update(repr([(name, tuple(t.shape)) for name, t in changing.items()]).encode())
    for parameter in frozen_parameters(model).values():
        digest.update(parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
