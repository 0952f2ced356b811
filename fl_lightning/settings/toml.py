"""From bytes or text to TOML's values, in a time that grows no faster than their length."""

import math
import re
from typing import Any

import charset_normalizer
import tomli

MAX_DEPTH = 16
_MAX_INTEGER_BITS = 1024
_MAX_KEYS_AND_TABLES = 30_000
_MAX_LIST_ITEMS = 150_000  # a sweep's grid may list 100,000 seeds
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_TOO_DEEP = f"tables and lists are nested more than {MAX_DEPTH} deep"

# No quantifier gives back what it took, and a string needs no end, so nothing is scanned twice.
_STRING_OR_COMMENTS = re.compile(
    r""" "{3}(?:[^"\\]++|\\[\s\S]|"(?!""))*+"{0,5} | '{3}(?:[^']++|'(?!''))*+'{0,5}
    | "(?:[^"\\\n]++|\\.)*+"? | '[^'\n]*+'? | \#.*+(?:\n\s*+\#.*+)*+ """,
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
