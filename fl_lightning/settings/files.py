"""Finding a config or a sweep by path or name, and reading its TOML."""

import codecs
import difflib
import os
import re
import tomllib
from pathlib import Path
from typing import Any, Literal

from fl_lightning.errors import InputError
from fl_lightning.settings.fields import match_name

INSTALL_ROOT = Path(__file__).resolve().parents[2]
# Found by path, not by import: many projects have a `configs` of their own.
SHIPPED = INSTALL_ROOT / "configs"
SWEEPS = SHIPPED / "sweeps"
MAX_CONFIG_BYTES = 1_000_000
# Strings and comments are matched too, so that nothing inside them is.
_NEAR_TOML = re.compile(
    r"""\"{3}[\s\S]*?\"{3} | '{3}[\s\S]*?'{3} | "(?:\\.|[^"\\\n])*" | '[^'\n]*' | \#.*
    | (?<=[=\s\[,]) (?: (?P<truth>True|TRUE|False|FALSE)\b | (?P<point>\.)(?=\d) )
    | (?P<space>\xa0)""",
    re.VERBOSE,
)


def _shipped(folder: Path) -> dict[str, Path]:
    """Table 10 comes after Table 9."""
    found = {p.relative_to(folder).with_suffix("").as_posix(): p for p in folder.rglob("*.toml")}
    order = sorted(found, key=lambda name: re.sub(r"(?<=-)\d+", lambda n: n[0].zfill(3), name))
    return {name: found[name] for name in order}


def shipped_configs() -> dict[str, Path]:
    return {name: path for name, path in _shipped(SHIPPED).items() if SWEEPS not in path.parents}


def shipped_sweeps() -> dict[str, Path]:
    return _shipped(SWEEPS)


def find_config(config: str | os.PathLike[str]) -> Path:
    return _find(config, "config")


def find_sweep(sweep: str | os.PathLike[str]) -> Path:
    return _find(sweep, "sweep")


def _find(source: str | os.PathLike[str], kind: Literal["config", "sweep"]) -> Path:
    """Return the file that `source` names: a path if there is such a file, else a shipped one."""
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
        return _parse(_decode(data))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def _decode(data: bytes) -> str:
    """Return the text of a file from any common editor, Windows' included."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    elif 0 in data[:2]:
        text = data.decode("utf-16-be" if data[0] == 0 else "utf-16-le")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252")
    return re.sub(r"\r+\n?", "\n", text)


def _parse(text: str) -> dict[str, Any]:
    """Read TOML that may have Python's `True` or `.5`, or a web page's no-break spaces."""

    def mend(match: re.Match[str]) -> str:
        mended = {"truth": match[0].lower(), "point": "0.", "space": " "}
        return mended.get(str(match.lastgroup), match[0])

    return tomllib.loads(_NEAR_TOML.sub(mend, text))


def parse_value(text: str) -> Any:
    """Read an override's value as TOML, else as a string."""
    try:
        document = _parse(f"value = {text}")
    except (ValueError, RecursionError):
        return text
    return document["value"] if len(document) == 1 else text
