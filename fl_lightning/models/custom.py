"""A user's own model: an `nn.Module`, or a class or function that makes one."""

import inspect
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fl_lightning.errors import InputError
from fl_lightning.models.tensors import copy_model, mark_constants, move
from fl_lightning.plugins.loading import call_with
from fl_lightning.tasks.spec import TaskSpec

_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")

M = TypeVar("M", bound=nn.Module)


def build_own(own: Any, task: TaskSpec) -> nn.Module:
    if not callable(own):
        raise InputError(f"must be an nn.Module, or make one, but is a {type(own).__name__}")
    is_class = inspect.isclass(own)
    if not isinstance(own, nn.Module):
        if inspect.isfunction(own) and inspect.getfullargspec(inspect.unwrap(own)).varkw:
            own = partial(own, num_classes=task.outputs)  # as torchvision's and timm's take it
        shape = task.input_shape
        channels = shape[0] if shape else None
        own = call_with(own, num_classes=task.outputs, in_channels=channels, input_shape=shape)
    if not isinstance(own, nn.Module):
        raise InputError(f"must return an nn.Module, not {type(own).__name__}")
    # Even a function's result may be an object that its author still holds.
    model = own if is_class else copy_model(own)
    for name, parameter in model.named_parameters():
        if parameter.is_complex():
            raise InputError(
                f"{name} is complex, and codecs take real numbers; keep it as torch.view_as_real "
                "of itself, and call torch.view_as_complex in forward"
            )
    move(model, "cpu", as_float32=True)
    for layer in model.modules():
        vars(layer)["rests"] = model.training and not layer.training
    if any(map(nn.parameter.is_lazy, model.parameters())):
        with torch.no_grad():
            model.eval()(task.probe())
    mark_constants(model)
    for layer in model.modules():
        if isinstance(layer, _BatchNorm):
            layer.register_forward_pre_hook(_rest_on_a_lone_value)
            layer.register_forward_hook(_wake)
    return in_training(model)


def in_training(model: M) -> M:
    """Switch to training mode, but for the layers that a user had put in evaluation mode."""
    for layer in model.train().modules():
        layer.training = layer.training and not vars(layer).get("rests")
    return model


def _rest_on_a_lone_value(layer: Any, inputs: tuple[Tensor, ...]) -> None:
    """BatchNorm raises on one value a channel, which is what a last batch of one may give it."""
    layer.was_training = layer.training
    layer.training = layer.training and inputs[0].numel() > layer.num_features


def _wake(layer: Any, inputs: object, output: object) -> None:
    layer.training = layer.was_training


def has_users_hooks(layer: nn.Module) -> bool:
    forward = {*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()}
    backward = layer._backward_pre_hooks or layer._backward_hooks
    return bool(backward or forward - {_rest_on_a_lone_value, _wake})


def lightning_package(model: nn.Module, step: str = "training_step") -> str | None:
    """Name the Lightning whose Trainer suits a model, if it has that step of its own."""
    for cls in type(model).__mro__:
        if cls.__name__ == "LightningModule" and cls.__module__.startswith(_LIGHTNINGS):
            is_own = getattr(type(model), step, None) is not getattr(cls, step)
            return next(name for name in _LIGHTNINGS if name in cls.__module__) if is_own else None
    return None
