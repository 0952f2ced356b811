"""The row of the method table for a user's codec or `Method`."""

import dataclasses
import inspect
from typing import Any

from pydantic import create_model, field_validator

import fl_lightning
from fl_lightning.plugins.construction import constructor_fields
from fl_lightning.settings.method_settings import MethodSettings
from fl_lightning.settings.methods import METHODS, Method
from fl_lightning.settings.whole_model import UpdateSettings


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
            _require_subclass(half, getattr(fl_lightning, name), name)
        return own
    require_codec(own, "a fl_lightning.Codec or a fl_lightning.Method, or a ModelCodec")
    fields = constructor_fields(own)
    if taken := sorted(fields.keys() & {"name", "error_feedback"}):
        raise ValueError(f"a codec cannot have a setting called {taken[0]}")
    base = UpdateSettings if "entropy" in fields else _WithoutEntropy
    settings = create_model("CodecSettings", __base__=base, **fields)
    return dataclasses.replace(METHODS["fedpaq"], settings=settings, codec=own, description="")


def require_codec(own: Any, wanted: str = "a fl_lightning.Codec or ModelCodec") -> None:
    """Raise a ValueError unless `own` is a complete codec, as a class or an instance."""
    from fl_lightning.codecs.base import Codec, ModelCodec

    cls = own if inspect.isclass(own) else type(own)
    if not issubclass(cls, Codec | ModelCodec):
        raise ValueError(f"must be {wanted}")
    _require_subclass(cls, object, "Codec")


def _require_subclass(cls: Any, base: type, name: str) -> None:
    if not (inspect.isclass(cls) and issubclass(cls, base)):
        raise ValueError(f"{cls!r} is not a subclass of fl_lightning.{name}")
    if missing := sorted(getattr(cls, "__abstractmethods__", ())):
        raise ValueError(f"{cls.__name__} does not define {' and '.join(missing)}")
