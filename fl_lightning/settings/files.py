"""Finding a config by path or name, and reading its TOML."""

import difflib
import os
import tomllib
from pathlib import Path
from typing import Any

from fl_lightning.errors import InputError
from fl_lightning.settings.fields import match_name
from fl_lightning.settings.imports import INSTALL_ROOT

# Found by path, not by import: many projects have a `configs` of their own.
SHIPPED = INSTALL_ROOT / "configs"


def shipped_configs() -> dict[str, Path]:
    paths = SHIPPED.rglob("*.toml")
    named = {path.relative_to(SHIPPED).with_suffix("").as_posix(): path for path in paths}
    return dict(sorted(named.items()))


def find_config(config: str | os.PathLike[str]) -> Path:
    """Return the file that `config` names: a path if there is such a file, else a shipped one."""
    path = Path(os.path.expanduser(config))  # noqa: PTH111 (Path's raises on an unknown user)
    shipped = shipped_configs()
    if not os.path.isfile(path) and (name := match_name(path.as_posix(), shipped)):  # noqa: PTH113
        return shipped[name]
    if os.path.lexists(path):
        return path
    close = difflib.get_close_matches(path.as_posix(), shipped, n=1)
    hint = f"did you mean {close[0]}?" if close else "`fl-lightning list` shows the shipped ones"
    raise InputError(f"no config file or shipped config named {config}; {hint}")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def parse_value(text: str) -> Any:
    """Read an override's value as TOML, else as a string."""
    try:
        document = tomllib.loads(f"value = {text}")
    except (ValueError, RecursionError):
        return text
    return document["value"] if len(document) == 1 else text
