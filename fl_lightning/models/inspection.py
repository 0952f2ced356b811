"""Finding out, before training, whether a job's model suits its data and its method."""

import hashlib
import logging
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils._pytree import tree_leaves

from fl_lightning.data.federation import Federation
from fl_lightning.data.items import output_of
from fl_lightning.errors import InputError
from fl_lightning.models.build import build_model
from fl_lightning.models.custom import in_training, lightning_package
from fl_lightning.models.devices import CPU
from fl_lightning.models.lightning_setup import fit, trainer_on
from fl_lightning.models.probing import (
    PROBE,
    describe_inputs,
    few_examples,
    probed_output,
    require_suitable,
)
from fl_lightning.models.scoring import plan_scoring
from fl_lightning.models.tensors import tensors_of, trained_names
from fl_lightning.plugins.loading import error_context
from fl_lightning.settings.config import Config
from fl_lightning.settings.no_effect import own_optimizer_rule, warn_of_no_effect
from fl_lightning.tasks.spec import NO_TASK

log = logging.getLogger(__name__)

_RESHAPES = ("View", "Reshape", "Squeeze", "Unsqueeze", "Permute", "Transpose", "Clone")


class ModelTraits(NamedTuple):
    """What is known of a model only once it has been built."""

    has_own_optimizer: bool


def inspect_model(config: Config, federation: Federation) -> None:
    """Check a single run's model, say what it is to learn, and warn of settings that it ignores."""
    if check_model(config, federation).has_own_optimizer:
        warn_of_no_effect([config], [own_optimizer_rule({config.model.name})])
    task = federation.task
    if (
        config.task.name == "auto"
        and task.name != NO_TASK
        and (task.shape is not None or not task.has_classes)
    ):
        outputs = f" of {task.outputs} classes" if task.has_classes else ""
        log.info("the task is %s%s; task.name changes that", task.name, outputs)


def check_model(config: Config, federation: Federation) -> ModelTraits:
    """Raise an InputError unless the model suits the job."""
    if not config.model.is_external:
        plan_scoring(config, federation)
        _require_ours_suits(config.model.name, federation)
        return ModelTraits(has_own_optimizer=False)
    scoring = plan_scoring(config, federation)
    model = build_model(config, federation.task)
    has_own_step = lightning_package(model) is not None
    with error_context("model.name", config.model.name):
        if not trained_names(model):
            raise InputError("it has no parameter to train")
        if scoring.metrics or not has_own_step:
            _check_outputs(model, federation, in_training_too=not has_own_step)
        if not scoring.metrics and config.method.name == "dadaquant":
            raise InputError("dadaquant needs a task's loss, and the model's forward suits none")
        if has_own_step and not _overrides(model, "configure_optimizers"):
            raise InputError("it has a training_step, and so needs configure_optimizers too")
    if scoring.problem:
        log.warning("the model is tested through forward, because %s", scoring.problem)
    if has_own_step:
        _warn_of_schedulers(model, federation)
    return ModelTraits(has_own_optimizer=has_own_step)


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
            f"model.name = {name} needs {needs}, but the inputs are {describe_inputs(federation)}; "
            f"give {other}your own model"
        )


def _check_outputs(model: nn.Module, federation: Federation, *, in_training_too: bool) -> None:
    batch = few_examples(federation)
    with torch.no_grad():
        require_suitable(probed_output(model.eval(), federation, batch), batch, federation)
    if not in_training_too:
        return
    batch = few_examples(federation, "train")
    try:
        with PROBE.as_every_default():
            output = output_of(in_training(model), batch, federation.task.label_key)
        require_suitable(output, batch, federation)
    except InputError as error:
        raise InputError(f"in training mode, {error}") from None
    except Exception:  # it may only mind so small a batch, and round 1 will tell
        return
    if not output.requires_grad:
        raise InputError("in training mode, its output has no gradient")
    if federation.task.name != "regression" and (squash := _final_squash(output)):
        log.warning(
            "the model ends in a %s, but the loss expects logits, so it will train badly; take "
            "that layer off",
            squash,
        )


def _final_squash(output: Tensor) -> str | None:
    """Name the function that has turned logits into probabilities, if any has."""
    step = output.grad_fn
    while step and step.name().startswith(_RESHAPES):
        step = step.next_functions[0][0]
    name = step.name().lower() if step else ""
    return next((each for each in ("softmax", "sigmoid") if name.startswith(each)), None)


def _warn_of_schedulers(model: Any, federation: Federation) -> None:
    leaves = []
    with suppress(Exception):  # it may need its Trainer
        leaves = tree_leaves(model.configure_optimizers())
    if any(isinstance(leaf, LRScheduler) for leaf in leaves):
        log.warning("the model's scheduler starts afresh each round; train.schedule spans rounds")
    if any(isinstance(leaf, ReduceLROnPlateau) for leaf in leaves):
        trainer = trainer_on(CPU, package=str(lightning_package(model)), logs=True)
        with suppress(Exception), PROBE.as_every_default():
            fit(trainer, model, [few_examples(federation, "train")])
        for scheduler in trainer.lr_scheduler_configs:
            if scheduler.monitor and scheduler.monitor not in trainer.callback_metrics:
                log.warning(
                    "the model's scheduler never steps: it monitors %s, which training_step does "
                    "not log, and clients run no validation",
                    scheduler.monitor,
                )


def _overrides(model: nn.Module, method: str) -> bool:
    return sum(method in vars(cls) for cls in type(model).__mro__) > 1


def model_fingerprint(model: nn.Module) -> str:
    """Return a hash of what training takes for granted: the shapes, and the frozen values."""
    digest, changing = hashlib.sha256(), tensors_of(model)
    digest.update(repr([(name, tuple(t.shape)) for name, t in changing.items()]).encode())
    for parameter in model.parameters():
        if not parameter.requires_grad:
            digest.update(parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
