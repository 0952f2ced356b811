"""How a config names a user's object: as `module:object` or `file.py:object`."""

import os
import sys
from pathlib import Path

GIVEN = "<object>"
"""Stands in a config for the module of an object that was passed to `run`."""
OWN_TABLES = ("method", "data", "model", "uplink", "downlink")
"""The tables of a config that may name a user's object."""


def name_key(table: str) -> str:
    """Return the dotted key that says which part a table is about."""
    keys = {"uplink": "codec", "downlink": "codec", "server": "optimizer"}
    return f"{table}.{keys.get(table, 'name')}"


def is_reference(name: object) -> bool:
    return isinstance(name, str) and ":" in name


def short_name(name: str) -> str:
    return name.rpartition(":")[2]


def label_of(given: object) -> str:
    """Return what a config calls an object that has no import path."""
    return f"{GIVEN}:{getattr(given, '__name__', type(given).__name__)}"


def locate(reference: str, folder: Path) -> str:
    """Return a reference that holds in any working directory. Raises ValueError.

    A file or module is looked for in `folder`, in the working directory, and then where Python
    would look. One of the first two becomes an absolute file name.
    """
    module, _, name = (text.strip() for text in reference.rpartition(":"))
    is_file = module.endswith(".py")
    if not (_is_dotted(name) and (is_file or _is_dotted(module))) or "\0" in module:
        raise ValueError("must have the form module:object or file.py:object")
    stem = module.replace(".", "/")
    files = [os.path.expanduser(module)] if is_file else [f"{stem}.py", f"{stem}/__init__.py"]  # noqa: PTH111
    for base in (folder, Path(), *map(Path, sys.path if is_file else ())):
        for file in files:
            if os.path.isfile(base / file):  # noqa: PTH113 (Path's raises on a name too long)
                return f"{(base / file).resolve()}:{name}"
    if is_file:
        raise ValueError(f"there is no file {(folder / files[0]).absolute()}")
    return f"{module}:{name}"


def _is_dotted(text: str) -> bool:
    return all(word.isidentifier() for word in text.split("."))
