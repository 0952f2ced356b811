"""The row of the method table for a user's `Codec` or `Method`."""

import dataclasses
import inspect
import typing
from typing import Any

from pydantic import create_model, field_validator

from fl_lightning.plugins.loading import import_object
from fl_lightning.settings.method_settings import MethodSettings
from fl_lightning.settings.methods import METHODS, Method
from fl_lightning.settings.whole_model import UpdateSettings

_STORABLE = (bool, int, float, str, tuple, list)


class _WithoutEntropy(UpdateSettings):
    @field_validator("entropy")
    @classmethod
    def _is_off(cls, entropy: bool) -> bool:
        if entropy:
            raise ValueError("this codec has no such setting")
        return entropy


def own_row(own: Any) -> Method:
    """Raises ValueError if `own` is not a method."""
    if isinstance(own, Method):
        _require_subclass(own.settings, MethodSettings, "MethodSettings")
        for half, name in ((own.strategy, "Strategy"), (own.client, "Client")):
            _require_subclass(half, import_object(f"exports:{name}"), name)
        return own
    is_rebuilt = inspect.isclass(own) or dataclasses.is_dataclass(own)
    cls = own if inspect.isclass(own) else type(own)
    if not issubclass(cls, import_object("wire.codecs:Codec")):
        raise ValueError("must be a fl_lightning.Codec or a fl_lightning.Method")
    _require_subclass(cls, object, "Codec")
    fields = _fields(cls) if is_rebuilt else {}
    base = UpdateSettings if "entropy" in fields else _WithoutEntropy
    settings = create_model("CodecSettings", __base__=base, **fields)
    return dataclasses.replace(METHODS["topk"], settings=settings, codec=own, description="")


def fixed_settings(own: Any, row: Method) -> dict[str, Any]:
    """Return the settings that an instance of a codec already has."""
    if row.codec is not own or inspect.isclass(own) or not dataclasses.is_dataclass(own):
        return {}
    return {name: getattr(own, name) for name in _fields(type(own))}


def _require_subclass(cls: Any, base: type, name: str) -> None:
    if not (inspect.isclass(cls) and issubclass(cls, base)):
        raise ValueError(f"{cls!r} is not a subclass of fl_lightning.{name}")
    if missing := sorted(getattr(cls, "__abstractmethods__", ())):
        raise ValueError(f"{cls.__name__} does not define {' and '.join(missing)}")


def _fields(codec: type) -> dict[str, Any]:
    """A codec's settings are those of its constructor's arguments that a config can hold."""
    fields = {}
    for name, parameter in inspect.signature(codec, eval_str=True).parameters.items():
        kind, default = parameter.annotation, parameter.default
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name in ("name", "error_feedback"):
            raise ValueError(f"a codec cannot have a setting called {name}")
        if default is parameter.empty or default is None or isinstance(default, _STORABLE):
            kind = typing.Any if kind is parameter.empty else kind
            fields[name] = (kind, ... if default is parameter.empty else default)
    return fields
