"""The kinds of value that a setting can take, each with an error that says what is wanted."""

import numbers
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, TypeAdapter, ValidationError

from fl_lightning.plugins.references import is_reference

_FLOAT32_MAX = 3.4e38


class Section(BaseModel):
    """One table of a config."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class ConflictError(Exception):
    """A setting that is fine alone but does not fit the others."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key, self.problem = key, problem


def first_problem(error: ValidationError) -> tuple[str, str]:
    """Return the first bad key, which is empty for a whole table, and what its value must be."""
    first = error.errors()[0]
    problem = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if first["type"] == "missing":
        problem = "has no default, and must be given"
    elif first["type"].startswith("bool"):
        problem = "must be true or false"
    elif len(first["loc"]) > 1:
        problem = f"each value {problem}"
    return str(first["loc"][0]) if first["loc"] else "", problem


@lru_cache(maxsize=4096)
def normalised(name: str) -> str:
    """Return a name without its case, spaces, hyphens and underscores."""
    return "".join(name.split()).replace("_", "").replace("-", "").casefold()


def match_name(text: object, names: Iterable[str]) -> str | None:
    """Return the name that `text` spells, whatever its case and punctuation."""
    wanted = normalised(str(text))
    for name in names:
        if normalised(str(name)) == wanted:
            return name
    return None


def shortened(text: str, length: int = 80) -> str:
    """Return a user's text, cut to a length that suits a message."""
    return text if len(text) <= length else f"{text[: length - 3]}..."


def as_text(value: Any) -> str:
    """Return a setting's value as one would type it after `key=`."""
    if isinstance(value, list | tuple):
        return ",".join(map(as_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _number(value: Any) -> float | None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real | str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if abs(number) <= _FLOAT32_MAX else None  # false for NaN too


def _alternatives(word: str | tuple[str, ...]) -> tuple[tuple[str, ...], str]:
    """Return the words that may stand for a number, and how an error lists them."""
    words = (word,) if isinstance(word, str) else word
    return words, "".join(f', or "{each}"' for each in words)


def whole(
    low: int, high: int | None = None, *, word: str | tuple[str, ...] = ()
) -> BeforeValidator:
    """A whole number from `low` to `high`, or else `word` or one of several."""
    words, alternative = _alternatives(word)

    def check(value: Any) -> int | str:
        if spelled := match_name(value, words):
            return spelled
        number = _number(value)
        if number is None or not number.is_integer():
            raise ValueError(f"must be a whole number{alternative}")
        if number < low or (high is not None and number > high):
            span = f"at least {low}" if high is None else f"between {low} and {high}"
            raise ValueError(f"must be {span}{alternative}")
        return int(value) if isinstance(value, numbers.Integral) else int(number)

    return BeforeValidator(check)


def real(
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    word: str | tuple[str, ...] = (),
) -> BeforeValidator:
    """A finite number within the given bounds, or else `word` or one of several."""
    bounds = {"above": above, "at least": at_least, "below": below, "at most": at_most}
    span = " and ".join(f"{name} {bound:g}" for name, bound in bounds.items() if bound is not None)
    words, alternative = _alternatives(word)

    def check(value: Any) -> float | str:
        if spelled := match_name(value, words):
            return spelled
        number = _number(value)
        if (
            number is None
            or (above is not None and number <= above)
            or (at_least is not None and number < at_least)
            or (below is not None and number >= below)
            or (at_most is not None and number > at_most)
        ):
            raise ValueError(f"must be a number {span}{alternative}")
        return number

    return BeforeValidator(check)


def one_of(*names: str, **synonyms: str) -> BeforeValidator:
    """One of `names`, in any spelling."""

    def check(value: Any) -> str:
        if name := match_name(value, [*names, *synonyms]):
            return synonyms.get(name, name)
        raise ValueError(f"must be one of {', '.join(names)}")

    return BeforeValidator(check)


def switch_or_auto() -> BeforeValidator:
    """True or false, in any spelling that other switches take, or else "auto"."""

    def check(value: Any) -> bool | str:
        try:
            return match_name(value, ["auto"]) or TypeAdapter(bool).validate_python(value)
        except ValidationError:
            raise ValueError('must be true, false or "auto"') from None

    return BeforeValidator(check)


def name_or_reference(*names: str) -> BeforeValidator:
    """One of `names`, or what the reader has resolved a user's own object to."""

    def check(value: Any) -> str:
        if is_reference(value):
            return str(value)
        if name := match_name(value, names):
            return name
        raise ValueError(f"must be one of {', '.join(names)}, or file.py:object or module:object")

    return BeforeValidator(check)


def listed(most: int, fewest: int = 1) -> BeforeValidator:
    """A list of up to `most` entries. A lone value is a list of one."""

    def check(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            entries = tuple(value.strip("[]() ").split(","))  # a shell user's 16,32,64
        else:
            entries = tuple(value) if isinstance(value, Iterable) else (value,)
        if not fewest <= len(entries) <= most:
            raise ValueError(f"must list between {fewest} and {most} values")
        return entries

    return BeforeValidator(check)


def ray_address() -> BeforeValidator:
    def check(value: Any) -> str:
        if re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", str(value)):
            return str(value)
        if word := match_name(value, ["local", "auto"]):
            return word
        raise ValueError('must be "local", "auto", or the head node as host:port (not ray://)')

    return BeforeValidator(check)
