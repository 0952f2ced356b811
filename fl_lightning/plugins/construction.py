"""A part's settings are its constructor's arguments. This reads them, and builds the part."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from fl_lightning.plugins.loading import import_object

_STORABLE = (bool, int, float, str, tuple, list)


def constructor_fields(part: Any) -> dict[str, Any]:
    """Return (annotation, default) for each argument that a config can hold.

    `part` is a class or an instance. Only a dataclass's instance can be built again, and so has
    any.
    """
    if not (inspect.isclass(part) or dataclasses.is_dataclass(part)):
        return {}
    fields = {}
    cls = part if inspect.isclass(part) else type(part)
    for name, parameter in inspect.signature(cls, eval_str=True).parameters.items():
        kind, default = parameter.annotation, parameter.default
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if default is parameter.empty or default is None or isinstance(default, _STORABLE):
            kind = Any if kind is parameter.empty else kind
            fields[name] = (kind, ... if default is parameter.empty else default)
    return fields


def instance_settings(part: Any) -> dict[str, Any]:
    """Return the settings that an instance already has."""
    names = () if inspect.isclass(part) else constructor_fields(part)
    return {name: getattr(part, name) for name in names}


def construct(part: Any, settings: Mapping[str, Any]) -> Any:
    """Build an import path, a class or an instance with those of the settings that it takes."""
    part = import_object(part)
    if not (inspect.isclass(part) or dataclasses.is_dataclass(part)):
        return part
    wanted = inspect.signature(part if inspect.isclass(part) else type(part)).parameters
    arguments = {name: value for name, value in settings.items() if name in wanted}
    if inspect.isclass(part):
        return part(**arguments)
    return dataclasses.replace(part, **arguments) if arguments else part
