"""The Python state of a user's model: all that it holds beside its weights.

A worker has one model for many clients. A `Snapshot` notes what every list, dict, object and plain
tensor within it contains, and the attributes of its classes.

After a client has trained, the differences are that client's to keep,
and the model is put back as it was. All this happens in place, so whatever refers to an object,
such as a hook's closure, still does afterwards.

Differences are stored as JSON and tensors. Unlike a pickle, they can name no function to call.
"""

import json
import random
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from enum import Enum
from functools import reduce
from inspect import isgenerator
from operator import is_
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fl_lightning.errors import InputError
from fl_lightning.models.tensors import Tensors, named_tensors, weights_of

_ATOMS = {type(None), bool, int, float, str}
_SEQUENCES = (list, set, deque)
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_PLAIN_CLASSES = {
    *(*_ATOMS, *_SEQUENCES, tuple, dict, OrderedDict, defaultdict, Counter),
    *(SimpleNamespace, Namespace, random.Random),
}
"""Those of the standard library that hold only data. Its others are files, locks and the like."""
_SPELT: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    bytes: (bytes.hex, bytes.fromhex),
    complex: (str, complex),
    range: (lambda span: [span.start, span.stop, span.step], lambda ends: range(*ends)),
    datetime: (str, datetime.fromisoformat),
    timedelta: (timedelta.total_seconds, lambda seconds: timedelta(seconds=seconds)),
    type(Path()): (str, Path),
    torch.Size: (list, torch.Size),
    torch.device: (str, torch.device),
    torch.dtype: (str, {str(t): t for t in vars(torch).values() if type(t) is torch.dtype}.get),
}
"""Values that cannot change, with how to write and to read each."""
_LARGEST_WALKED = 10_000
"""The items of a larger list or dict, such as a vocabulary, are taken not to change inside."""
_CACHES = {"_metric_attributes", "_current_fx_name", "_flat_weight_refs"}
"""Attributes that Lightning and torch fill by themselves, with what holds only in one process."""
_LIBRARIES = {
    *("torch", "torchmetrics", "lightning", "pytorch_lightning", "lightning_fabric"),
    *("transformers", "peft", "fl_lightning", *sys.stdlib_module_names),
} - {"__main__"}
"""Their classes' own attributes are no client's state."""


class Changes(NamedTuple):
    description: bytes
    tensors: Mapping[str, Tensor]


class Snapshot:
    def __init__(
        self,
        model: nn.Module,
        others: Mapping[str, Any] | None = None,
        constants: Mapping[str, Any] | None = None,
    ) -> None:
        """Note the state of a model and of `others`. `constants` are not looked into."""
        self._model, self.weights = model, weights_of(model)
        self._keys = set(model.state_dict(keep_vars=True))
        self._gradients = [
            (tensor, tensor.requires_grad, dict(tensor._backward_hooks or {}))
            for tensor in self.weights.values()
        ]
        self._storages = {_address(tensor) for tensor in self.weights.values()}
        self._objects = {f"weight {name}": tensor for name, tensor in self.weights.items()}
        self._objects |= constants or {}
        self._paths = {id(value): path for path, value in self._objects.items()}
        self._contents: dict[str, Any] = {}
        self._walk({"self": model, **(others or {})})
        # A class's attributes are no dict that can be written to, so a copy stands in for them.
        self._copies = {cls: _attributes_of(cls) for cls in _users_classes(self._objects.values())}
        for cls, attributes in self._copies.items():
            name = cls.__name__
            while f"{name}.__dict__" in self._objects:
                name += "'"
            self._walk({f"{name}.__dict__": attributes})

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _walk(self, roots: Mapping[str, Any]) -> None:
        waiting = deque(roots.items())
        while waiting:
            path, value = waiting.popleft()
            if type(value) in _ATOMS or id(value) in self._paths:
                continue
            self._objects[path], self._paths[id(value)] = value, path
            if isgenerator(value):
                raise InputError(f"{_shown(path)} is a generator, which clients would share")
            if _is_constant(type(value)):
                continue
            is_weight = isinstance(value, Tensor) and _address(value) in self._storages
            if not is_weight and (content := _content(value)) is not None:
                self._contents[path] = content
            waiting.extend((path + step, child) for step, child in _children(value))

    def _changed(self) -> Iterator[tuple[str, Any, Any]]:
        for cls, attributes in self._copies.items():
            _fill(attributes, _attributes_of(cls))
        for path, content in self._contents.items():
            value = self._objects[path]
            if content is None or not _holds(value, content):
                yield path, value, content

    def _update_classes(self) -> None:
        for cls, attributes in self._copies.items():
            now = _attributes_of(cls)
            for key in now.keys() - attributes.keys():
                delattr(cls, key)
            for key, value in _edits(attributes, now).items():
                setattr(cls, key, value)

    def restore(self) -> None:
        """Undo every change but those to the weights' values."""
        for _, value, content in self._changed():
            _fill(value, content)
        self._update_classes()
        for tensor, requires_grad, hooks in self._gradients:
            tensor.grad = None
            tensor.requires_grad_(requires_grad)
            if tensor._backward_hooks:
                _fill(tensor._backward_hooks, hooks)

    @torch.no_grad()
    def collect_weights(self) -> None:
        """Copy each buffer that the model has assigned anew into the tensor that it replaced."""
        now = named_tensors(self._model)
        if odd := self._keys ^ set(self._model.state_dict(keep_vars=True)):
            raise InputError(f"{min(odd)} comes or goes in training; make it in __init__ or setup")
        for name, tensor in self.weights.items():
            if now[name] is tensor:
                continue
            if isinstance(tensor, nn.Parameter) or now[name].shape != tensor.shape:
                raise InputError(f"{name} is replaced in training; change it in place")
            layer, _, attribute = name.rpartition(".")
            setattr(self._model.get_submodule(layer), attribute, tensor.copy_(now[name]))

    def changed_attributes(self) -> list[str]:
        """Name what has changed, leaving out what is private unless nothing else has."""
        names = []
        for path, value, content in self._changed():
            is_object = path.endswith(".__dict__")
            names += [f"{path}.{key}" for key in _edits(value, content)] if is_object else [path]
        shown = [_shown(name) for name in names if not name.endswith(".training")]
        return [name for name in shown if "._" not in name] or shown

    def count_as_changed(self, since: "Snapshot") -> None:
        """Have `changes` include the tensors and floats that are newer than another snapshot.

        A start hook may have worked them out from the weights, which differ at the next start.
        After this, nothing can be restored.
        """
        dicts = (content for content in since._contents.values() if isinstance(content, dict))
        old = {*since._paths, *(id(item) for content in dicts for item in content.values())}
        for path, content in self._contents.items():
            if isinstance(content, dict):
                for key in [k for k, v in content.items() if type(v) is float and id(v) not in old]:
                    content[key] = None
            elif isinstance(content, Tensor | np.ndarray) and id(self._objects[path]) not in old:
                self._contents[path] = None

    def changes(self) -> Changes | None:
        """Return what has changed, in a form that `apply` takes in any process."""
        writer = _Writer(self._paths, self._classes(), self._storages)
        objects = {}
        for path, value, content in self._changed():
            if isinstance(value, dict):
                removed = [writer.write(key, path) for key in content if key not in value]
                objects[path] = [removed, writer.write(_edits(value, content), path)]
            else:
                objects[path] = [[], writer.write(_content(value), path)]
        flags = {
            str(i): not was
            for i, (t, was, _) in enumerate(self._gradients)
            if t.requires_grad != was
        }
        if not (objects or flags):
            return None
        return Changes(json.dumps([objects, flags]).encode(), writer.tensors)

    def apply(self, changes: Changes, device: torch.device) -> None:
        objects, flags = json.loads(changes.description)
        reader = _Reader(self._objects, self._classes(), changes.tensors, device)
        for path, (removed, content) in objects.items():
            value = reader.read(["known", path])
            if isinstance(value, dict):
                for key in removed:
                    value.pop(reader.read(key), None)
                for key, item in reader.read(content).items():
                    value[key] = item
            else:
                _fill(value, reader.read(content))
        self._update_classes()
        for index, requires_grad in flags.items():
            self._gradients[int(index)][0].requires_grad_(requires_grad)

    def _classes(self) -> dict[str, type]:
        """Name the classes that are in use, since a local one has no import path."""
        return {_name_of(cls): cls for cls in set(map(type, self._objects.values()))}


def _users_classes(objects: Iterable[Any]) -> list[type]:
    """Return the user's own classes of layers, callbacks, optimizers and schedulers."""
    kinds = (cls for cls in dict.fromkeys(map(type, objects)) if hasattr(cls, "state_dict"))
    bases = dict.fromkeys(base for cls in kinds for base in cls.__mro__)
    return [cls for cls in bases if cls.__module__.partition(".")[0] not in _LIBRARIES]


def _attributes_of(cls: type) -> dict[str, Any]:
    """Return a class's own data: neither Python's entries, nor methods and properties."""
    return {
        key: value
        for key, value in vars(cls).items()
        if not (key.startswith("__") or hasattr(type(value), "__get__"))
    }


def _address(tensor: Tensor) -> int | None:
    is_dense = tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
    return tensor.untyped_storage().data_ptr() if is_dense else None


def _shown(path: str) -> str:
    return path.replace(".__dict__", "").replace("._modules", "").replace("._buffers", "")


def _name_of(cls: Any) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _is_foreign(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names or module.startswith("torch._dynamo")


def _is_constant(cls: type) -> bool:
    """Return whether objects of a class are code, data sets or resources, and so no one's state."""
    if cls in _PLAIN_CLASSES or issubclass(cls, nn.Module):
        return False
    return _is_foreign(cls.__module__) or issubclass(
        cls, type | Enum | Dataset | DataLoader | Snapshot
    )


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (dict, tuple, *_SEQUENCES)) and len(value) > _LARGEST_WALKED:
        return
    if isinstance(value, dict):
        # Other keys, such as the numbers of hooks, differ between processes.
        for place, (key, child) in enumerate(value.items()):
            yield f".{key}" if isinstance(key, str) else f"[{place}]", child
    elif isinstance(value, (tuple, *_SEQUENCES)):
        yield from ((f"[{place}]", child) for place, child in enumerate(value))
    if _has_attributes(value):
        yield ".__dict__", vars(value)


def _has_attributes(value: Any) -> bool:
    is_data = type(value) is OrderedDict or isinstance(value, (Tensor, *_GENERATORS))
    return not is_data and isinstance(getattr(value, "__dict__", None), dict)


def _content(value: Any) -> Any:
    """Return a shallow copy of what may change in an object, other than its attributes, or None."""
    match value:
        case dict():
            return dict(value)
        case list() | set() | deque():
            return list(value)
        case Tensor() if _address(value) is not None:
            return value.detach().clone()
        case np.ndarray() if value.dtype.kind in "biuf":
            return value.copy()
        case torch.Generator() | np.random.RandomState():
            return value.get_state()
        case np.random.Generator():
            return value.bit_generator.state
        case random.Random():
            return value.getstate()
    return None


def _fill(value: Any, content: Any) -> None:
    """Undo `_content`."""
    match value:
        case dict():
            value.clear()
            for key, item in content.items():
                value[key] = item
        case list() | deque():
            value.clear()
            value.extend(content)
        case set():
            value.clear()
            value.update(content)
        case Tensor():
            value.data = content.clone()
        case np.ndarray():
            value[...] = content
        case torch.Generator() | np.random.RandomState():
            value.set_state(content)
        case np.random.Generator():
            value.bit_generator.state = content
        case random.Random():
            value.setstate(content)


def _holds(value: Any, content: Any) -> bool:
    """Return whether an object still has this content. A generator is taken to have moved on."""
    if isinstance(value, (dict, *_SEQUENCES)):
        is_same = len(value) == len(content) and all(map(is_, value, content))
        if is_same and value and isinstance(value, dict):
            return all(map(is_, value.values(), content.values()))
        return is_same
    if isinstance(value, Tensor):
        return value.device == content.device and torch.equal(value, content)
    return isinstance(value, np.ndarray) and np.array_equal(value, content)


def _edits(now: dict[Any, Any], before: dict[Any, Any]) -> dict[Any, Any]:
    return {
        key: value
        for key, value in now.items()
        if (key not in before or before[key] is not value)
        and key not in _CACHES
        # A new scheduler wraps its optimizer's `step`, only to check the order of their calls.
        and not (key == "step" and hasattr(value, "_wrapped_by_lr_sched"))
    }


def _find(name: str, classes: Mapping[str, type]) -> Any:
    """Return a class or function that is loaded already and is no part of Python's own, or None."""
    module, _, path = name.partition(":")
    found = classes.get(name) or reduce(
        lambda owner, key: getattr(owner, key, None), path.split("."), sys.modules.get(module)
    )
    if not (callable(found) and hasattr(found, "__qualname__") and _name_of(found) == name):
        return None
    return found if found in _PLAIN_CLASSES or not _is_foreign(module) else None


class _Writer:
    """Turns values into JSON, with their tensors beside it. Known objects are only named."""

    def __init__(
        self, paths: Mapping[int, str], classes: Mapping[str, type], storages: set[int | None]
    ) -> None:
        self._paths, self._classes, self._storages = dict(paths), classes, storages
        self._written: list[Any] = []
        self.tensors: Tensors = {}

    def write(self, value: Any, where: str) -> Any:
        if type(value) in _ATOMS:
            return value
        if id(value) in self._paths:
            return ["known", self._paths[id(value)]]
        self._written.append(value)  # so that its id is not used again
        self._paths[id(value)] = label = f"new {len(self._written)}"
        return ["new", label, *self._described(value, where)]

    def _described(self, value: Any, where: str) -> list[Any]:
        cls = type(value)
        if isinstance(value, Tensor) and _address(value) is not None:
            is_leaf = value.requires_grad and value.is_leaf
            return ["tensor", self._put(value), value.is_cpu, is_leaf, cls is nn.Parameter]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return ["array", self._put(torch.from_numpy(np.array(value))), cls is np.ndarray]
        if cls is np.ndarray and value.dtype.kind == "U":
            return ["texts", value.tolist()]
        if cls in _SPELT:
            return ["spelt", cls.__name__, _SPELT[cls][0](value)]
        if hasattr(value, "__qualname__") and _find(_name_of(value), self._classes) is value:
            return ["code", _name_of(value)]
        if isinstance(value, Enum):
            return ["member", self.write(cls, where), value.name]
        is_readable = (
            isinstance(value, tuple) or _has_attributes(value) or _content(value) is not None
        )
        if _is_constant(cls) or not is_readable or _find(_name_of(cls), self._classes) is not cls:
            raise InputError(
                f"{_shown(where)} becomes a {cls.__name__} in training, which a client cannot keep "
                "between rounds; make it in __init__ or setup"
            )
        if isinstance(value, tuple):
            return ["tuple", _name_of(cls), [self.write(item, where) for item in value]]
        option = getattr(value, "default_factory" if cls is defaultdict else "maxlen", None)
        if isinstance(value, dict):
            content = [
                [
                    self.write(k, where),
                    self.write(v, f"{where}.{k}" if isinstance(k, str) else where),
                ]
                for k, v in value.items()
            ]
        elif isinstance(value, _SEQUENCES):
            content = [self.write(item, where) for item in value]
        else:
            content = self.write(_content(value), where)
        attributes = _edits(vars(value), {}) if _has_attributes(value) else None
        return [
            "object",
            _name_of(cls),
            self.write(option, where),
            content,
            self.write(attributes, where),
        ]

    def _put(self, tensor: Tensor) -> str:
        key, is_weight = str(len(self.tensors)), _address(tensor) in self._storages
        self.tensors[key] = tensor.detach().to("cpu", copy=is_weight).contiguous()
        return key


class _Reader:
    """Undoes `_Writer`."""

    def __init__(
        self,
        objects: Mapping[str, Any],
        classes: Mapping[str, type],
        tensors: Mapping[str, Tensor],
        device: torch.device,
    ) -> None:
        self._objects, self._classes = dict(objects), classes
        self._tensors, self._device = tensors, device

    def read(self, node: Any) -> Any:
        match node:
            case ["known", path]:
                if path not in self._objects:
                    raise InputError(f"a client's state has {_shown(path)}, which the model lacks")
                return self._objects[path]
            case ["new", label, "object", name, option, content, attributes]:
                # It is known before it is filled, since what it holds may refer to it.
                self._objects[label] = value = _blank(self._code(name), self.read(option))
                if isinstance(value, dict):
                    _fill(value, {self.read(key): self.read(item) for key, item in content})
                elif isinstance(value, _SEQUENCES):
                    _fill(value, [self.read(item) for item in content])
                else:
                    _fill(value, self.read(content))
                if attributes:
                    vars(value).update(self.read(attributes))
                return value
            case ["new", label, *described]:
                self._objects[label] = self._made(described)
                return self._objects[label]
        return node

    def _made(self, described: list[Any]) -> Any:
        match described:
            case ["tensor", key, is_cpu, requires_grad, is_parameter]:
                tensor = self._tensors[key].to("cpu" if is_cpu else self._device, copy=True)
                if is_parameter:
                    return nn.Parameter(tensor, requires_grad)
                return tensor.requires_grad_(requires_grad)
            case ["array", key, is_array]:
                array = self._tensors[key].numpy().copy()
                return array if is_array else array[()]
            case ["tuple", name, items]:
                return tuple.__new__(self._code(name), map(self.read, items))
            case ["texts", texts]:
                return np.array(texts)
            case ["spelt", name, spelling]:
                return next(read for c, (_, read) in _SPELT.items() if c.__name__ == name)(spelling)
            case ["member", cls, name]:
                return self.read(cls)[name]
        return self._code(described[1])

    def _code(self, name: str) -> Any:
        if (found := _find(name, self._classes)) is None:
            raise InputError(f"a client's state has a {name}, which is not loaded")
        return found


def _blank(cls: Any, option: Any) -> Any:
    if cls is defaultdict:
        return defaultdict(option)
    if cls is deque:
        return deque(maxlen=option)
    if cls is np.random.Generator:
        return np.random.default_rng()
    return cls() if cls in _GENERATORS else cls.__new__(cls)
