"""Calling a user's function, and reporting what goes wrong in it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fl_lightning.errors import InputError
from fl_lightning.plugins.loading import describe


def call_with(function: Callable[..., Any], **offered: Any) -> Any:
    """Call a user's function with those of the offered arguments that it names."""
    parameters = inspect.signature(function).parameters
    for name, parameter in parameters.items():
        is_open = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name not in offered and parameter.default is parameter.empty and not is_open:
            raise InputError(
                f"its argument {name} needs a default; it may ask for {', '.join(offered)}"
            )
    return function(**{name: value for name, value in offered.items() if name in parameters})


@contextmanager
def error_context(key: str, name: str) -> Iterator[None]:
    """Turn whatever goes wrong with a user's object into one line that names its setting."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key} = {name}: {error}") from error.__cause__
    except Exception as error:
        raise InputError(f"{key} = {name}: {describe(error)}") from error
