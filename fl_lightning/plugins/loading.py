"""From `module:object` or `file.py:object` to the object, and calling it."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from fl_lightning.errors import InputError
from fl_lightning.plugins.references import GIVEN, label_of, locate

_loaded_at: dict[Path, tuple[int, int]] = {}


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


def import_users(reference: str) -> Any:
    """Import what `locate` returned. Raises ValueError with the cause."""
    where, _, name = reference.rpartition(":")
    try:
        module = _run_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise ValueError(f"cannot import {where}: {describe(error)}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        own = (key for key, value in vars(module).items() if _is_from(module, value))
        raise ValueError(f"{where} has no {name}; it defines {_listed(own)}") from None


def _is_from(module: ModuleType, value: object) -> bool:
    return getattr(value, "__module__", None) == module.__name__


def _listed(names: Iterable[str]) -> str:
    return ", ".join([name for name in names if not name.startswith("_")][:8]) or "nothing"


def describe(error: BaseException) -> str:
    """Return an error in a user's code on one line, with the last line of theirs that it passed."""
    ours = str(Path(__file__).parents[1])
    frames = [
        f" ({frame.filename}, line {frame.lineno})"
        for frame in traceback.extract_tb(error.__traceback__)
        if not (frame.filename.startswith(("<frozen", ours)) or is_installed(frame.filename))
    ]
    return f"{type(error).__name__}: {' '.join(str(error).split())}{''.join(frames[-1:])}"


def is_installed(file: str) -> bool:
    """Return whether a file is part of Python or of a package, and so not the user's to edit."""
    in_packages = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return bool(in_packages) or file.startswith(str(Path(os.__file__).parent))


def import_root(file: Path) -> Path:
    """Return the folder that holds the file, or its outermost package."""
    return next(folder for folder in file.parents if not (folder / "__init__.py").is_file())


def _run_file(file: Path) -> ModuleType:
    """Import a file, or its package, under a name of its own: it may well be called `data.py`."""
    root = import_root(file)
    if str(root) not in sys.path:
        sys.path.append(str(root))  # for what it imports from beside it
    top, *inner = file.with_suffix("").relative_to(root).parts
    if not inner:
        return _run_as_own(file)
    package = root / top / "__init__.py"
    found = PathFinder.find_spec(top)
    if top in sys.modules or found is None or found.origin != str(package):
        is_same = getattr(sys.modules.get(top), "__file__", None) == str(package)
        top = top if is_same else _run_as_own(package).__name__
    return importlib.import_module(".".join([top, *inner]).removesuffix(".__init__"))


def _run_as_own(file: Path) -> ModuleType:
    """Run a file once, and again if it has been edited since."""
    name = f"_fl_lightning_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    status = file.stat()
    if _loaded_at.get(file) != (stamp := (status.st_mtime_ns, status.st_size)):
        spec = importlib.util.spec_from_file_location(name, file)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)  # type: ignore[arg-type]
        # Not through the loader, whose cached bytecode misses an edit within the same second.
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
        _loaded_at[file] = stamp
    return sys.modules[name]


def import_object(path: Any) -> Any:
    """Import ``module:name`` from within this package. A user's table row holds the part itself."""
    if not isinstance(path, str):
        return path
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(f"fl_lightning.{module}"), name)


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
