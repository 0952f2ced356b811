"""From a file and overrides to a `Config`, or to one line that names what is wrong."""

import difflib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from fl_lightning.errors import InputError
from fl_lightning.plugins.loading import resolve
from fl_lightning.plugins.references import GIVEN, OWN_TABLES, is_reference, label_of, short_name
from fl_lightning.settings.config import CONFIG_FORMAT, Config
from fl_lightning.settings.custom_methods import fixed_settings, own_row
from fl_lightning.settings.fields import ConflictError, Section, match_name, shortened
from fl_lightning.settings.files import SHIPPED, find_config, is_possible_path, read_toml
from fl_lightning.settings.methods import METHODS, Method
from fl_lightning.settings.toml import MAX_DEPTH, parse_value, require_printable

DEFAULT_CONFIG = "digits"
DEFAULT_METHOD = "fedavg"
MAX_SETTINGS = 1000
MAX_KEY_LENGTH = 200
TABLES: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
_FIRST_WORDS = (*Config.model_fields, "presets")

S = TypeVar("S", bound=Section)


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
        """Whether this names a model, data or method by the thing itself."""
        is_name = match_name(self.key, [f"{table}.name" for table in OWN_TABLES])
        is_plain = self.value is None or isinstance(self.value, str | int | float | os.PathLike)
        return bool(is_name) and not (self.file or is_plain)

    def refused(self, problem: str) -> InputError:
        value = label_of(self.value) if self.is_object else self.value
        shown = json.dumps(value, default=str, ensure_ascii=False, skipkeys=True)
        return InputError(f"{shortened(self.key)} = {shortened(shown)}{self.place}: {problem}")


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Read a command line's ``key=value`` words."""
    overrides = {}
    for argument in arguments:
        key, equals, text = (part.strip() for part in argument.partition("="))
        if not (key and equals):
            shown = shortened(repr(argument))
            raise InputError(f"expected key=value, such as train.rounds=5, but got {shown}")
        value = parse_value(text)
        # A folder may well be called 2024 or 1e5.
        is_path = match_name(key, ["data.root"]) and not isinstance(value, str)
        overrides[key] = text if is_path else value
    return overrides


def read_config(
    config: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    sweep_entries: Iterable[Entry] = (),
    *,
    is_new: bool = False,
) -> Config:
    """Read a config file or a shipped config, apply the overrides, and check the result.

    For a run that `is_new`, the result also records which settings the user has `chosen`.
    """
    path = find_config(config)
    document = read_toml(path)
    later = [*sweep_entries, *entries_of(overrides or {}, None)]
    if len(later) > MAX_SETTINGS:
        raise InputError(f"a run is given more than {MAX_SETTINGS:,} settings")
    if not document and not later:
        raise InputError(f"{path} holds no settings")
    is_resolved = document.keys() >= {"format", *TABLES}  # as `Config.to_toml` writes it
    version = document.pop("format", CONFIG_FORMAT)
    if version != CONFIG_FORMAT:
        raise Entry("format", version, path).refused(
            f"this fl-lightning reads config format {CONFIG_FORMAT}; upgrade it"
        )
    if "base" in document:
        raise InputError(f"{path} is a sweep, not a config; start it with `fl-lightning sweep`")
    built, given = _build(entries_of(document, path), later)
    if not is_new:
        return built
    return built.with_chosen(_chosen(built, given, path if is_resolved else None))


def _chosen(config: Config, given: Mapping[str, Entry], resolved: Path | None) -> Iterator[str]:
    """Yield the keys that the user set, leaving out the defaults that a `resolved` file lists."""
    files = {entry.file for entry in given.values() if entry.file}
    shipped = {file for file in files if SHIPPED in file.resolve().parents}
    for key, entry in given.items():
        table, _, name = key.rpartition(".")
        section = getattr(config, table) if table else config
        value, default = getattr(section, name), type(section).model_fields[name].default
        if key == "data.root":  # its default is relative, and is written out in full
            value = Path(value.name)
        is_listed_default = resolved is not None and entry.file == resolved and value == default
        if not (entry.file in shipped or is_listed_default or value == "auto"):
            yield key


def config_from(document: Mapping[str, Any]) -> Config:
    """The inverse of `Config.to_dict`."""
    return _build([], [entry for entry in entries_of(document, None) if entry.key != "format"])[0]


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


def _last(entries: list[Entry], key: str) -> Entry | None:
    return next((entry for entry in reversed(entries) if match_name(entry.key, [key])), None)


def _method_name(entries: list[Entry], default: str) -> str:
    """Return one of the table's names, or what a user's method is called within its module."""
    entry = _last(entries, "method.name")
    if entry is None:
        return default
    if entry.is_object or is_reference(entry.value):
        return ":" + short_name(label_of(entry.value) if entry.is_object else entry.value)
    if name := match_name(entry.value, METHODS):
        return name
    raise entry.refused(f"must be one of {', '.join(METHODS)}, or file.py:object or module:object")


def _own(entries: list[Entry]) -> tuple[dict[str, str], dict[str, Any], Method | None]:
    """Import the user's own parts. Return their names and objects, and their method's row."""
    names, objects, row = {}, {}, None
    for table in OWN_TABLES:
        entry = _last(entries, f"{table}.name")
        if entry and (entry.is_object or is_reference(entry.value)):
            if not (entry.is_object or is_possible_path(entry.value)):
                raise entry.refused("must have the form module:object or file.py:object")
            try:
                names[table], objects[table] = resolve(entry.value, entry.folder)
                row = own_row(objects[table]) if table == "method" else row
            except ValueError as error:
                raise entry.refused(str(error)) from error.__cause__
    return names, objects, row


def _preset(entries: list[Entry], method: str) -> Iterator[Entry]:
    for entry in entries:
        if entry.key.startswith("presets."):
            owner, _, key = entry.key.removeprefix("presets.").partition(".")
            if not (key and match_name(owner, METHODS)):
                raise entry.refused(f"a preset is a table named for one of {', '.join(METHODS)}")
            if match_name(owner, [method]):
                yield Entry(f"method.{key}", entry.value, entry.file)


def _build(in_file: list[Entry], overrides: list[Entry]) -> tuple[Config, dict[str, Entry]]:
    """Return the config, and for each setting that was given the entry that decided it."""
    files_method = _method_name(in_file, DEFAULT_METHOD)
    method = _method_name(overrides, files_method)
    dropped = ("presets.",) if method == files_method else ("presets.", "method.")
    names, objects, row = _own([*in_file, *overrides])
    row, method = row or METHODS[method], names.get("method", method)
    fixed = entries_of(fixed_settings(objects.get("method"), row), None, "method.")
    tables = {**TABLES, "method": row.settings}
    known = ["seed", *(f"{name}.{key}" for name, cls in tables.items() for key in cls.model_fields)]

    given: dict[str, Entry] = {}
    kept = (entry for entry in in_file if not entry.key.startswith(dropped))
    # An instance that is passed in overrides the file. One that the file names gives defaults.
    layers = (kept, fixed) if method.startswith(GIVEN) else (fixed, kept)
    plain = (entry for entry in overrides if not entry.key.startswith("presets."))
    for entry in chain(_preset(in_file, method), *layers, _preset(overrides, method), plain):
        key = match_name(entry.key, known)
        if key is None:
            raise InputError(f"unknown setting {entry.key}{entry.place}; {_hint(entry.key, known)}")
        given[key] = entry
    values = {key: entry.value for key, entry in given.items()}
    values |= {f"{table}.name": name for table, name in names.items()}
    root = given.get("data.root", Entry("data.root", "data"))
    values |= {"method.name": method, "data.root": _absolute(root)}

    def validated(cls: type[S], prefix: str, **tables: Section) -> S:
        own = {key: values[prefix + key] for key in cls.model_fields if prefix + key in values}
        try:
            return cls(**own, **tables)
        except ValidationError as error:
            first = error.errors()[0]
            problem = first["msg"].removeprefix("Value error, ")
            if first["type"] == "missing":
                problem = "has no default, and must be given"
            elif not first["loc"]:
                raise InputError(f"[{prefix.rstrip('.')}]: {problem}") from None
            elif first["type"].startswith("bool"):
                problem = "must be true or false"
            elif len(first["loc"]) > 1:
                problem = f"each value {problem}"
            raise ConflictError(f"{prefix}{first['loc'][0]}", problem) from None

    try:
        built = {name: validated(cls, f"{name}.") for name, cls in tables.items()}
        return validated(Config, "", **built).holding(objects, row).resolved(), given
    except ConflictError as conflict:
        if conflict.key in given:
            raise given[conflict.key].refused(conflict.problem) from None
        raise InputError(str(conflict)) from None


def _absolute(entry: Entry) -> Path:
    if not isinstance(entry.value, str | os.PathLike) or not is_possible_path(entry.value):
        raise entry.refused("must be a path, in quotes")
    return Path(os.path.realpath(entry.folder / os.path.expanduser(entry.value)))  # noqa: PTH111


def _hint(key: str, known: list[str]) -> str:
    table, _, name = key.lower().rpartition(".")
    if key in TABLES:
        return f"{key} is a table, so did you mean {next(k for k in known if k.startswith(key))}?"
    siblings = {k.rpartition(".")[2]: k for k in known if k.rpartition(".")[0] == table}
    candidates = [
        *(k for k in known if k.rpartition(".")[2] == name),
        *(k for short, k in siblings.items() if len(name) > 2 and name in short),
        *(siblings[short] for short in difflib.get_close_matches(name, siblings, cutoff=0.7)),
        *([] if table in TABLES else difflib.get_close_matches(key, known, cutoff=0.7)),
    ]
    owners = [method for method, row in METHODS.items() if name in row.settings.model_fields]
    if table == "method" and owners:
        return (
            f"it belongs to {', '.join(owners)}; presets.{owners[0]}.{name} sets it for one alone"
        )
    if candidates:
        return f"did you mean {candidates[0]}?"
    if table in TABLES:
        return f"[{table}] takes {', '.join(siblings)}"
    return f"a config has seed and the tables {', '.join(TABLES)}"
