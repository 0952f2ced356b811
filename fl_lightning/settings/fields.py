"""The base of every table of settings, and errors that say what a setting's value must be."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from fl_lightning.plugins.references import is_reference

_FLOAT32_MAX = 3.4e38
Positive = Annotated[float, Field(gt=0, le=_FLOAT32_MAX)]
NonNegative = Annotated[float, Field(ge=0, le=_FLOAT32_MAX)]
_BOUNDS = {
    "exclusiveMinimum": "above",
    "minimum": "at least",
    "exclusiveMaximum": "below",
    "maximum": "at most",
}


class Section(BaseModel):
    """One table of a config."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        """Take a word in any spelling, and do not take `true` for the number 1."""
        kinds = list(_leaves(cls.model_fields[str(info.field_name)].annotation))
        is_numeric = bool not in kinds and (int in kinds or float in kinds)
        given = value if isinstance(value, list | tuple) else [value]
        if is_numeric and any(isinstance(each, bool) for each in given):
            raise ValueError(_requirement(cls, str(info.field_name), value) or "must be a number")
        words = [kind for kind in kinds if isinstance(kind, str)]
        return (match_name(value, words) or value) if isinstance(value, str) else value


class ConflictError(Exception):
    """A setting that is fine alone but does not fit the others."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key, self.problem = key, problem


def _leaves(annotation: Any) -> Iterator[Any]:
    """Yield the plain types in an annotation, and the words of its literals."""
    if get_origin(annotation) is Literal or not get_args(annotation):
        yield from get_args(annotation) or [annotation]
    else:
        for inner in get_args(annotation):
            yield from _leaves(inner)


def first_problem(cls: type[BaseModel], error: ValidationError) -> tuple[str, str]:
    """Return the first bad key, which is empty for a whole table, and what its value must be."""
    first = error.errors()[0]
    key = str(first["loc"][0]) if first["loc"] else ""
    if first["type"] == "missing":
        return key, "has no default, and must be given"
    if first["type"] == "value_error" or key not in cls.model_fields:
        each = "each value " if len(first["loc"]) > 1 else ""
        return key, each + first["msg"].removeprefix("Value error, ")
    if first["type"] == "too_short":
        return key, f"must list {first['ctx']['min_length']} or more values"
    if first["type"] == "too_long":
        return key, f"must list at most {first['ctx']['max_length']} values"
    own_words = first["msg"].replace("Input should", "must")
    return key, _requirement(cls, key, first["input"]) or own_words


def _requirement(cls: type[BaseModel], key: str, given: Any) -> str:
    """Say all that a setting may be, where pydantic names only the first bound that was missed."""
    schema = TypeAdapter(cls.model_fields[key].rebuild_annotation()).json_schema()
    item = schema.get("items", schema)
    choices = [_choice(each, given) for each in item.get("anyOf", [item])]
    subject = "each value " if "items" in schema else ""
    return f"{subject}must be {', or '.join(choices)}" if all(choices) else ""


def _choice(schema: Mapping[str, Any], given: Any) -> str:
    bounds = {word: schema[k] for k, word in _BOUNDS.items() if k in schema}
    if not (isinstance(given, int | float) and given > _FLOAT32_MAX):
        bounds = {word: bound for word, bound in bounds.items() if bound != _FLOAT32_MAX}
    span = " and ".join(f"{word} {bound:g}" for word, bound in bounds.items())
    is_whole = type(given) is int or (type(given) is float and given.is_integer())
    match schema:
        case {"const": word}:
            return f'"{word}"'
        case {"enum": words}:
            return f"one of {', '.join(map(str, words))}"
        case {"type": "boolean"}:
            return "true or false"
        case {"type": "number"}:
            return f"a number {span}".strip()
        case {"type": "integer", "minimum": low, "maximum": high} if is_whole:
            return f"between {low} and {high}"
        case {"type": "integer"}:
            return span if span and is_whole else "a whole number"
    return ""


@lru_cache(maxsize=4096)
def normalised(name: str) -> str:
    """Return a name without its case, spaces, hyphens and underscores."""
    letters = unicodedata.normalize("NFKC", name)  # an input method may type full-width ones
    return "".join(letters.split()).replace("_", "").replace("-", "").casefold()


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


def one_of(*names: str, **synonyms: str) -> BeforeValidator:
    """One of `names`, in any spelling."""

    def check(value: Any) -> str:
        if name := match_name(value, [*names, *synonyms]):
            return synonyms.get(name, name)
        raise ValueError(f"must be one of {', '.join(names)}")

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


def _as_list(value: Any) -> tuple[Any, ...]:
    if isinstance(value, str):
        return tuple(value.strip("[]() ").split(","))
    return tuple(value) if isinstance(value, Iterable) else (value,)


COMMA_LIST = BeforeValidator(_as_list)
"""Lets a list be given as a shell user's `16,32,64`, or as one value alone."""
