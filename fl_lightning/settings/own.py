"""A user's own model, data or method, as a config names it."""

import ast
import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from fl_lightning.errors import InputError
from fl_lightning.settings.imports import (
    GIVEN,
    describe,
    import_root,
    import_users,
    is_installed,
    label_of,
    locate,
)

OWN_TABLES = ("method", "data", "model")


def resolve(value: Any, folder: Path) -> tuple[str, Any]:
    """Return the name under which a reference or an object is stored, and the object."""
    if not isinstance(value, str):
        return label_of(value), value
    if value.startswith(GIVEN):
        raise ValueError(
            "this was passed to fl_lightning.run as an object, so pass it again, as in "
            "fl_lightning.resume(folder, model=..., data=..., method=...)"
        )
    name = locate(value, folder)
    return name, import_users(name)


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
def blaming(key: str, name: str) -> Iterator[None]:
    """Turn whatever goes wrong with a user's object into one line that names its setting."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key} = {name}: {error}") from error.__cause__
    except Exception as error:
        raise InputError(f"{key} = {name}: {describe(error)}") from error


def code_fingerprints(names: Mapping[str, str], objects: Mapping[str, Any]) -> dict[str, str]:
    """Return a hash of the source behind each of the user's objects, by its setting."""
    return {
        f"{table}.name": hashlib.sha256(b"\0".join(_sources(names[table], own))).hexdigest()
        for table, own in objects.items()
    }


def _sources(name: str, own: Any) -> list[bytes]:
    where = name.rpartition(":")[0]
    defined = own if inspect.isclass(own) or inspect.isroutine(own) else type(own)
    with suppress(OSError, TypeError):  # a notebook's classes have no source
        if where == GIVEN:
            return [inspect.getsource(defined).encode()]
        file = where if where.endswith(".py") else inspect.getfile(import_module(where))
        return sorted(path.read_bytes() for path in _with_imports(Path(file)))
    return []


def _with_imports(file: Path) -> set[Path]:
    """Return the file and all that it imports from its own folder, directly or not."""
    files, unread, root = {file}, [] if is_installed(str(file)) else [file], import_root(file)
    while unread:
        new = {path for path in _imported(unread.pop(), root) if path.is_file()} - files
        files |= new
        unread += new
    return files


def _imported(file: Path, root: Path) -> Iterator[Path]:
    """Yield every file that an import statement in this one could mean."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level, module = getattr(node, "level", 0), getattr(node, "module", None)
                for alias in node.names:
                    path = file.parents[level - 1] if level else root
                    for word in f"{module or ''}.{alias.name}".strip(".").split("."):
                        path /= word
                        yield from (path.with_suffix(".py"), path / "__init__.py")
