"""A user's own model: an `nn.Module`, or a class or function that makes one."""

import inspect
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map_only

from fl_lightning.data.items import lightning_base, overrides
from fl_lightning.errors import InputError
from fl_lightning.models.tensors import copy_on_host, mark_constants, move
from fl_lightning.plugins.loading import call_with
from fl_lightning.tasks.spec import TaskSpec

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
    model = _unwrapped(own if is_class else copy_on_host(own))
    for name, parameter in model.named_parameters():
        if parameter.is_complex():
            raise InputError(
                f"{name} is complex, and codecs take real numbers; keep it as torch.view_as_real "
                "of itself, and call torch.view_as_complex in forward"
            )
    move(model, "cpu", as_float32=True)
    for layer in model.modules():
        vars(layer)["stays_in_eval"] = model.training and not layer.training
    if any(map(nn.parameter.is_lazy, model.parameters())):
        with torch.no_grad():
            model.eval()(task.probe())
    mark_constants(model)
    adapt_layers(model)
    return in_training(model)


def _unwrapped(model: Any) -> nn.Module:
    """Return what `torch.compile` has wrapped, compiled in place: it keeps its class and names."""
    if (inner := model._modules.get("_orig_mod")) is None:
        return cast(nn.Module, model)
    inner._compiled_call_impl = model.dynamo_ctx(inner._call_impl)
    return cast(nn.Module, inner)


def adapt_layers(model: nn.Module) -> None:
    """Mend what two of torch's layers do wrong. A second call changes only layers that are new."""
    for layer in model.modules():
        if isinstance(layer, _BatchNorm) and _after_norm not in layer._forward_hooks.values():
            layer.register_forward_pre_hook(_before_norm)
            layer.register_forward_hook(_after_norm)
        elif isinstance(layer, nn.RNNBase):
            vars(layer).setdefault("forward", partial(_recur_in_float32, layer))


def in_training(model: M) -> M:
    """Switch to training mode, but for the layers that a user had put in evaluation mode."""
    for layer in model.train().modules():
        layer.training = layer.training and not vars(layer).get("stays_in_eval")
    return model


def _before_norm(layer: Any, inputs: tuple[Tensor, ...]) -> None:
    """BatchNorm raises on one value a channel, which is what a last batch of one may give it."""
    if layer.training and inputs[0].numel() == layer.num_features:
        layer.training, layer.sits_out = False, True


def _after_norm(layer: Any, inputs: object, output: object) -> None:
    if vars(layer).pop("sits_out", False):
        layer.training = True


def _recur_in_float32(layer: Any, *inputs: Any, **named: Any) -> Any:
    """Autocast runs cuDNN's layers in float16 even for bfloat16, and small gradients vanish."""
    if not next(layer.parameters()).is_cuda:
        return type(layer).forward(layer, *inputs, **named)
    inputs, named = tree_map_only(
        Tensor, lambda t: t.float() if t.is_floating_point() else t, (inputs, named)
    )
    with torch.autocast("cuda", enabled=False):
        return type(layer).forward(layer, *inputs, **named)


def has_users_hooks(layer: nn.Module) -> bool:
    forward = {*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()}
    backward = layer._backward_pre_hooks or layer._backward_hooks
    return bool(backward or forward - {_before_norm, _after_norm})


def lightning_package(model: nn.Module, step: str | None = "training_step") -> str | None:
    """Name the Lightning whose Trainer suits a model, if it has that step of its own."""
    base = lightning_base(model, "LightningModule")
    if base is None or (step and not overrides(model, step)):
        return None
    return base.__module__.partition(".core")[0]


def own_test_step(module: nn.Module) -> str | None:
    """Name the step by which a LightningModule tests itself, if it has one."""
    return next((s for s in ("test_step", "validation_step") if lightning_package(module, s)), None)
