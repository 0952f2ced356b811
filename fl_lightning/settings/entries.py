"""Settings as the user gave them: each a dotted key and a value, with the place it came from."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from fl_lightning.errors import InputError
from fl_lightning.plugins.references import (
    OWN_TABLES,
    label_of,
    name_key,
)
from fl_lightning.settings.config import Config
from fl_lightning.settings.fields import match_name, shortened
from fl_lightning.settings.files import MAX_DEPTH, require_printable

MAX_SETTINGS = 1000
MAX_KEY_LENGTH = 200
_FIRST_WORDS = (*Config.model_fields, "presets")


@dataclass(frozen=True)
class Entry:
    """One setting as the user gave it, in a file or (with no file) as an override."""

    key: str
    value: Any
    file: Path | None = None

    @property
    def folder(self) -> Path:
        """What a relative path in it starts from."""
        return self.file.parent if self.file else Path()

    @property
    def place(self) -> str:
        return f" in {self.file}" if self.file else ""

    @property
    def is_object(self) -> bool:
        """Whether this names a model, data, method or codec by the thing itself."""
        is_name = match_name(self.key, [name_key(table) for table in OWN_TABLES])
        is_plain = self.value is None or isinstance(self.value, str | int | float | os.PathLike)
        return bool(is_name) and not (self.file or is_plain)

    def refused(self, problem: str) -> InputError:
        value = label_of(self.value) if self.is_object else self.value
        shown = json.dumps(value, default=str, ensure_ascii=False, skipkeys=True)
        return InputError(f"{shortened(self.key)} = {shortened(shown)}{self.place}: {problem}")


def flatten(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's values by their dotted names."""
    return {entry.key: entry.value for entry in entries_of(document, None)}


def entries_of(table: Mapping[str, Any], file: Path | None, prefix: str = "") -> list[Entry]:
    """Return the values in nested tables, each under its dotted key."""
    entries = list(islice(_walk(table, file, prefix), MAX_SETTINGS + 1))
    if len(entries) > MAX_SETTINGS:
        raise InputError(f"there are more than {MAX_SETTINGS:,} settings{entries[0].place}")
    return entries


def _walk(table: Mapping[str, Any], file: Path | None, prefix: str) -> Iterator[Entry]:
    for name, value in table.items():
        key = f"{prefix}{name}"
        if len(key) > MAX_KEY_LENGTH or key.count(".") > MAX_DEPTH:
            raise InputError(f"the key {shortened(key)}{Entry(key, value, file).place} is too long")
        if isinstance(value, Mapping) and (file or key != "data.name"):
            yield from _walk(value, file, f"{key}.")
            continue
        head, dot, rest = key.partition(".")
        entry = Entry((match_name(head, _FIRST_WORDS) or head) + dot + rest, value, file)
        if not file and isinstance(value, int | list | tuple) and not entry.is_object:
            try:
                require_printable(value)  # a file's values were checked as it was parsed
            except ValueError as error:
                raise InputError(f"{key}: {error}") from None
        yield entry
