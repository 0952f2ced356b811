"""Finding a config or a sweep by path or name, and reading its TOML."""

import difflib
import os
from pathlib import Path
from typing import Any, Literal

from natsort import natsorted

from fl_lightning.errors import InputError
from fl_lightning.locations import shipped_folder
from fl_lightning.settings.fields import match_name, shortened
from fl_lightning.settings.toml import decode, parse

SHIPPED = shipped_folder("configs")
SWEEPS = SHIPPED / "sweeps"
MAX_CONFIG_BYTES = 1_000_000
MAX_PATH_LENGTH = 4096


def _shipped(folder: Path) -> dict[str, Path]:
    found = {p.relative_to(folder).with_suffix("").as_posix(): p for p in folder.rglob("*.toml")}
    return {name: found[name] for name in natsorted(found)}


def shipped_configs() -> dict[str, Path]:
    return {name: path for name, path in _shipped(SHIPPED).items() if SWEEPS not in path.parents}


def shipped_sweeps() -> dict[str, Path]:
    return _shipped(SWEEPS)


def is_possible_path(path: str | os.PathLike[str]) -> bool:
    """Return whether a file system could take this path at all."""
    return len(text := str(path)) <= MAX_PATH_LENGTH and "\0" not in text


def find_config(config: str | os.PathLike[str]) -> Path:
    return _find(config, "config")


def find_sweep(sweep: str | os.PathLike[str]) -> Path:
    return _find(sweep, "sweep")


def _find(source: str | os.PathLike[str], kind: Literal["config", "sweep"]) -> Path:
    """Return the file that `source` names: a path if there is such a file, else a shipped one."""
    if not is_possible_path(source):
        raise InputError(f"no {kind} can be named {shortened(repr(os.fspath(source)))}")
    configs, sweeps = shipped_configs(), shipped_sweeps()
    shipped = configs if kind == "config" else sweeps
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on an unknown user)
    if not os.path.isfile(path) and (name := match_name(path.as_posix(), shipped)):  # noqa: PTH113
        return shipped[name]
    if not os.fspath(source):
        raise InputError(f"the {kind}'s name is empty")
    if os.path.lexists(path):
        return path
    if name := match_name(path.as_posix(), configs):
        raise InputError(f"{name} is a config, not a sweep: `fl-lightning run {name}`")
    if name := match_name(path.as_posix(), sweeps):
        raise InputError(f"{name} is a sweep, not a config: `fl-lightning sweep {name}`")
    close = difflib.get_close_matches(path.as_posix(), shipped, n=1)
    hint = f"did you mean {close[0]}?" if close else "`fl-lightning list` shows the shipped ones"
    raise InputError(f"no {kind} file or shipped {kind} named {source}; {hint}")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise InputError(
            f"{path} is larger than {MAX_CONFIG_BYTES:,} bytes, the limit for a config"
        )
    try:
        return parse(decode(data))
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {shortened(str(error), 200)}") from None
