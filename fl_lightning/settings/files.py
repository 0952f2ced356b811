"""Finding a config or a sweep, and reading its TOML in a time that grows only with its length."""

import difflib
import math
import os
import re
from pathlib import Path
from typing import Any, Literal

import charset_normalizer
import tomli
from natsort import natsorted

from fl_lightning.errors import InputError
from fl_lightning.locations import shipped_folder
from fl_lightning.settings.fields import match_name, shortened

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


MAX_DEPTH = 16
_MAX_INTEGER_BITS = 1024
_MAX_KEYS_AND_TABLES = 30_000
_MAX_LIST_ITEMS = 150_000  # a sweep's grid may list 100,000 seeds
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_TOO_DEEP = f"tables and lists are nested more than {MAX_DEPTH} deep"

# No quantifier gives back what it took, and a string needs no end, so nothing is scanned twice.
# Groups are atomic, since Python before 3.11.5 matches a possessive one wrongly.
_STRING_OR_COMMENTS = re.compile(
    r""" "{3}(?>(?:[^"\\]++|\\[\s\S]|"(?!""))*)"{0,5} | '{3}(?>(?:[^']++|'(?!''))*)'{0,5}
    | "(?>(?:[^"\\\n]++|\\.)*)"? | '[^'\n]*+'? | \#.*+(?>(?:\n\s*+\#.*+)*) """,
    re.VERBOSE,
)
# Strings and comments are matched too, so that nothing inside them is.
_NEAR_TOML = re.compile(
    rf"""{_STRING_OR_COMMENTS.pattern}
    | (?<=[=\s\[,]) (?: (?P<truth>True|TRUE|False|FALSE)\b | (?P<point>\.)(?=\d) )
    | (?P<spaces>\xa0[ \t\xa0]*+)""",
    re.VERBOSE,
)
_DEEP_KEY = re.compile(rf"\.(?:[\w \t\xa0-]++\.){{{MAX_DEPTH - 1}}}")


def decode(data: bytes) -> str:
    """Return the text of a file from any common editor, Windows' included. Raises ValueError."""
    match = charset_normalizer.from_bytes(
        data,
        cp_isolation=_ENCODINGS,
        steps=1,
        chunk_size=128,  # of the samples tried on configs, their start misled it least
        threshold=math.inf,  # a config has more punctuation than the library expects of text
        preemptive_behaviour=False,  # a comment that names an encoding may be out of date
    ).best()
    if match is None:
        raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252")
    return re.sub(r"\r+\n?", "\n", str(match))


def parse(text: str) -> dict[str, Any]:
    """Read TOML that may have Python's `True` or `.5`, or a web page's no-break spaces.

    Raises ValueError.
    """
    _require_quick_to_parse(text)
    try:
        document = tomli.loads(_NEAR_TOML.sub(_mended, text))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    require_printable(document)
    return document


def _require_quick_to_parse(text: str) -> None:
    """Refuse what the parser would spend seconds on, judging by the punctuation alone."""
    structure = _STRING_OR_COMMENTS.sub("_", text)
    if sum(map(structure.count, "=.[{")) > _MAX_KEYS_AND_TABLES:
        raise ValueError(f"it has more than {_MAX_KEYS_AND_TABLES:,} keys, tables and decimals")
    if structure.count(",") > _MAX_LIST_ITEMS:
        raise ValueError(f"its lists have more than {_MAX_LIST_ITEMS:,} values")
    if _DEEP_KEY.search(structure):
        raise ValueError(_TOO_DEEP)


def _mended(found: re.Match[str]) -> str:
    match found.lastgroup:
        case "truth":
            return found[0].lower()
        case "point":
            return "0."
        case "spaces":
            return " " * len(found[0])
    return found[0]


def require_printable(value: Any) -> None:
    """Raise ValueError for a value that is too deep, or a number too long, for Python to print."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if any(type(each) is int and each.bit_length() > _MAX_INTEGER_BITS for each in level):
            raise ValueError("a number is too large")
        # By identity, since a list from Python may hold itself.
        nested = {id(each): each for each in level if isinstance(each, (dict, list, tuple))}
        level = [
            inner
            for each in nested.values()
            for inner in (each.values() if isinstance(each, dict) else each)
        ]
        if not level:
            return
    raise ValueError(_TOO_DEEP)


def parse_value(text: str) -> Any:
    """Read an override's value as TOML, else as a string."""
    try:
        document = parse(f"value = {text}")
    except ValueError:
        return text
    return document["value"] if len(document) == 1 else text
