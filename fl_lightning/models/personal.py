"""Personal layers: the tensors that `model.local` keeps with each client.

A run's model then has the shared tensors under their own names, and each client's local ones as
``client_3/head.weight``. So it holds every client's model, and cannot be mistaken for one.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fl_lightning.errors import InputError
from fl_lightning.models.tensors import Tensors, named_tensors, tensors_of, trained_names
from fl_lightning.settings.model import ModelSettings

LOCAL = "local"
"""The slot of a client's store that has its local tensors by name, once it has trained."""
FIRST_VALUES = "first/"
"""Starts the names of the parts that bring a new client its local tensors from `model.weights`."""


def shared_and_local(model: nn.Module, settings: ModelSettings) -> tuple[Tensors, Tensors]:
    """Divide `tensors_of` a model. A tied tensor is local if any of its names matches."""
    tensors, kept = tensors_of(model), set[int]()
    for pattern in settings.local:
        if not (matched := _matches(model, pattern.strip()) & set(map(id, tensors.values()))):
            layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in tensors))
            shown = layers if len(layers) <= 8 else [*layers[:4], "…", *layers[-4:]]
            raise InputError(
                f"model.local: {pattern!r} matches no tensor that training changes; the model has "
                + ", ".join(shown)
            )
        kept |= matched
    shared = {name: tensor for name, tensor in tensors.items() if id(tensor) not in kept}
    if kept and shared.keys().isdisjoint(trained_names(model)):
        raise InputError("model.local matches every parameter, so the clients would share none")
    return shared, {name: tensor for name, tensor in tensors.items() if name not in shared}


def _matches(model: nn.Module, pattern: str) -> set[int]:
    """Return the ids of the tensors that a pattern names, by themselves or by a layer above."""
    if pattern.lower() == "batchnorm":
        norms = (layer for layer in model.modules() if isinstance(layer, _BatchNorm))
        return {id(tensor) for layer in norms for tensor in named_tensors(layer).values()}
    return {
        id(tensor)
        for name, tensor in named_tensors(model).items()
        if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
    }


def personal_name(client: int, name: str) -> str:
    return f"client_{client}/{name}"


def is_personal(name: str) -> bool:
    return fnmatchcase(name, "client_[0-9]*/*")


def model_of(client: int, weights: Mapping[str, Tensor]) -> Tensors:
    """Return one client's whole model, given a run's."""
    own = personal_name(client, "")
    names = (name for name in weights if name.startswith(own) or not is_personal(name))
    return {name.removeprefix(own): weights[name] for name in names}
