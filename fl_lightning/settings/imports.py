"""Turning the method table's import paths into objects."""

import importlib
import importlib.util
from pathlib import Path
from typing import Any

from fl_lightning.errors import InputError

INSTALL_ROOT = Path(__file__).resolve().parents[2]


def import_object(path: str) -> Any:
    """Import `module:object` from one of our packages, and not from a user's of the same name."""
    module, _, name = path.partition(":")
    package = module.partition(".")[0]
    spec = importlib.util.find_spec(package)
    found = Path(spec.origin).resolve() if spec and spec.origin else None
    if found != (INSTALL_ROOT / package / "__init__.py").resolve():
        raise InputError(
            f"{found or 'another module'} shadows fl-lightning's own package `{package}`; "
            "rename it, or use the fl-lightning command, which does not import from your folder"
        )
    return getattr(importlib.import_module(module), name)
