"""From a file and overrides to a `Config`, or to one line that names what is wrong."""

import difflib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from fl_lightning.errors import InputError
from fl_lightning.machine import has_ray
from fl_lightning.plugins.construction import instance_settings
from fl_lightning.plugins.loading import resolve
from fl_lightning.plugins.references import (
    GIVEN,
    OWN_TABLES,
    is_reference,
    label_of,
    name_key,
    short_name,
)
from fl_lightning.settings.config import CONFIG_FORMAT, Config
from fl_lightning.settings.custom_methods import own_row, require_codec
from fl_lightning.settings.earlier import former_defaults, is_earlier
from fl_lightning.settings.entries import MAX_SETTINGS, Entry, entries_of
from fl_lightning.settings.fields import (
    ConflictError,
    Section,
    first_problem,
    match_name,
    shortened,
)
from fl_lightning.settings.files import (
    SHIPPED,
    find_config,
    is_possible_path,
    parse_value,
    read_toml,
)
from fl_lightning.settings.methods import METHODS, Method
from fl_lightning.settings.no_effect import ON_OUR_ENGINES, warn_of_no_effect
from fl_lightning.settings.pipeline import PARTS, CodecSettings, table_class

log = logging.getLogger(__name__)

DEFAULT_CONFIG = "digits"
DEFAULT_METHOD = "fedavg"
TABLES: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
"""The tables that every config has. Those of `PARTS` are there only if they were given."""

_PATHS = ("data.root", "model.checkpoint", "model.weights")

S = TypeVar("S", bound=Section)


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
        is_path = match_name(key, _PATHS) and not isinstance(value, str)
        overrides[key] = text if is_path else value
    return overrides


def read_config(
    config: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    sweep_entries: Iterable[Entry] = (),
    *,
    is_new: bool = False,
    former: Mapping[str, Any] | None = None,
    began_earlier: bool = False,
) -> Config:
    """Read a config file or a shipped config, apply the overrides, and check the result.

    For a run that `is_new`, the result also records which settings the user has `chosen`.
    `former` are the settings that a file of an earlier release lacks, or meant otherwise.
    A new run has an earlier release's defaults if its sweep `began_earlier`, or if that release
    wrote the file.
    """
    path = find_config(config)
    document = read_toml(path)
    later = [*sweep_entries, *entries_of(overrides or {}, None)]
    if len(later) > MAX_SETTINGS:
        raise InputError(f"a run is given more than {MAX_SETTINGS:,} settings")
    if not document and not later:
        raise InputError(f"{path} holds no settings")
    is_resolved = document.keys() >= {"format", *TABLES} - {"task", "privacy"}  # as a run writes it
    version = document.pop("format", CONFIG_FORMAT)
    if version != CONFIG_FORMAT:
        raise Entry("format", version, path).refused(
            f"this fl-lightning reads config format {CONFIG_FORMAT}; upgrade it"
        )
    if "base" in document:
        raise InputError(f"{path} is a sweep, not a config; start it with `fl-lightning sweep`")
    in_file = [*entries_of(document, path), *entries_of(former or {}, path)]
    built, given = _build(in_file, later)
    if not is_new:
        return built
    if began_earlier or (is_resolved and is_earlier(document)):
        built, given = _build(in_file, later, entries_of(former_defaults(built.to_dict()), path))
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
        if not (entry.file in shipped or is_listed_default or value in ("auto", ("auto",))):
            yield key


def config_from(document: Mapping[str, Any]) -> Config:
    """The inverse of `Config.to_dict`."""
    return _build([], [entry for entry in entries_of(document, None) if entry.key != "format"])[0]


def _last(entries: list[Entry], key: str) -> Entry | None:
    return next((entry for entry in reversed(entries) if match_name(entry.key, [key])), None)


def _part_name(entries: list[Entry], table: str, default: str) -> str:
    """Return one of the table's own choices, or what a user's part is called within its module."""
    entry, choices = _last(entries, name_key(table)), PARTS.get(table, METHODS)
    if entry is None:
        return default
    if table in OWN_TABLES and (entry.is_object or is_reference(entry.value)):
        return ":" + short_name(label_of(entry.value) if entry.is_object else entry.value)
    if name := match_name(entry.value, choices):
        return name
    own = ", or file.py:object or module:object" if table in OWN_TABLES else ""
    raise entry.refused(f"must be one of {', '.join(choices)}{own}")


class _Parts(NamedTuple):
    """What a job is made of, by table."""

    names: dict[str, str]
    objects: dict[str, Any]
    """The user's own parts."""
    tables: dict[str, type[Section]]
    row: Method


def _parts(entries: list[Entry]) -> _Parts:
    """Import the user's own parts, and find the settings that each table then has."""
    names = {"method": _part_name(entries, "method", DEFAULT_METHOD)}
    objects, tables, row = {}, dict(TABLES), METHODS.get(names["method"])
    for table, choices in PARTS.items():
        if any(entry.key.startswith(f"{table}.") for entry in entries):
            names[table] = _part_name(entries, table, next(iter(choices)))
            if names[table] in choices:
                tables[table] = table_class(table, names[table])
    for table in OWN_TABLES:
        entry = _last(entries, name_key(table))
        if entry and (entry.is_object or is_reference(entry.value)):
            if not (entry.is_object or is_possible_path(entry.value)):
                raise entry.refused("must have the form module:object or file.py:object")
            try:
                names[table], objects[table] = resolve(entry.value, entry.folder)
                row = own_row(objects[table]) if table == "method" else row
                if table in PARTS:
                    require_codec(objects[table])
                    tables[table] = table_class(table, names[table], objects[table])
            except ValueError as error:
                raise entry.refused(str(error)) from error.__cause__
    assert row
    return _Parts(names, objects, tables | {"method": row.settings}, row)


def _still_meant(in_file: list[Entry], overrides: list[Entry]) -> list[Entry]:
    """Leave out the file's presets, and its settings for a part that an override has replaced."""
    dropped = ["presets."]
    for table in ("method", *PARTS):
        files = _part_name(in_file, table, next(iter(PARTS.get(table, [DEFAULT_METHOD]))))
        if _part_name(overrides, table, files) != files:
            dropped.append(f"{table}.")
    of_any_codec = [
        f"{way}.{key}" for way in ("uplink", "downlink") for key in CodecSettings.model_fields
    ]
    return [
        entry
        for entry in in_file
        if not entry.key.startswith(tuple(dropped)) or match_name(entry.key, of_any_codec)
    ]


def _preset(entries: list[Entry], method: str) -> Iterator[Entry]:
    for entry in entries:
        if entry.key.startswith("presets."):
            owner, _, key = entry.key.removeprefix("presets.").partition(".")
            if not (key and match_name(owner, METHODS)):
                raise entry.refused(f"a preset is a table named for one of {', '.join(METHODS)}")
            if match_name(owner, [method]):
                yield Entry(f"method.{key}", entry.value, entry.file)


def _build(
    in_file: list[Entry], overrides: list[Entry], lowest: Iterable[Entry] = ()
) -> tuple[Config, dict[str, Entry]]:
    """Return the config, and for each setting that was given the entry that decided it."""
    kept = _still_meant(in_file, overrides)
    names, objects, tables, row = _parts([*in_file, *overrides])
    method = names["method"]
    known = ["seed", *(f"{name}.{key}" for name, cls in tables.items() for key in cls.model_fields)]

    # A codec's instance that is passed in overrides the file. One that the file names gives
    # defaults.
    defaults = list(lowest)
    for table, own in objects.items():
        if table in PARTS or own is row.codec:
            layer = kept if names[table].startswith(GIVEN) else defaults
            layer += entries_of(instance_settings(own), None, f"{table}.")
    given: dict[str, Entry] = {}
    layers = (defaults, kept)
    plain = (entry for entry in overrides if not entry.key.startswith("presets."))
    for entry in chain(_preset(in_file, method), *layers, _preset(overrides, method), plain):
        key = match_name(entry.key, known)
        if key is None:
            raise InputError(
                f"unknown setting {entry.key}{entry.place}; {_hint(entry.key, known, names)}"
            )
        given[key] = entry
    values = {key: entry.value for key, entry in given.items()}
    values |= {name_key(table): name for table, name in names.items()}
    root = given.get("data.root", Entry("data.root", "data"))
    values["data.root"] = _absolute(root)
    if (weights := given.get("model.weights")) and weights.value != "":
        values["model.weights"] = str(_absolute(weights))
    if (checkpoint := given.get("model.checkpoint")) and checkpoint.value:
        folder = _absolute(checkpoint)
        values["model.checkpoint"] = str(folder) if os.path.isdir(folder) else checkpoint.value  # noqa: PTH112

    def validated(cls: type[S], prefix: str, **tables: Section) -> S:
        own = {key: values[prefix + key] for key in cls.model_fields if prefix + key in values}
        try:
            return cls(**own, **tables)
        except ValidationError as error:
            key, problem = first_problem(cls, error)
            if not key:
                raise InputError(f"[{prefix.rstrip('.')}]: {problem}") from None
            raise ConflictError(f"{prefix}{key}", problem) from None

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


def _hint(key: str, known: list[str], names: Mapping[str, str]) -> str:
    table, _, name = key.lower().rpartition(".")
    if key in PARTS:
        return f"{key} is a table, so did you mean {name_key(key)}?"
    if table in PARTS:
        own = ", ".join(k.partition(".")[2] for k in known if k.startswith(f"{table}."))
        return f"with {name_key(table)} = {short_name(names[table])}, [{table}] takes {own}"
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
    return f"a config has seed and the tables {', '.join([*TABLES, *PARTS])}"


def read_new_config(source: str | os.PathLike[str], overrides: Mapping[str, Any]) -> Config:
    """Read and review the config of a run that is about to start on one of our engines."""
    config = read_config(source, overrides, is_new=True)
    review_new_runs([config])
    return config


def review_new_runs(configs: Sequence[Config]) -> None:
    """Refuse an engine that is not installed, and warn of what the user may not expect."""
    for config in configs:
        config.engine.require_installed()
        config.model.require_installed()
        config.privacy.require_installed()
    if not has_ray() and any("engine.name" not in config.chosen for config in configs):
        log.warning("Ray is not installed, so the engine is local: a run's clients take turns")
    warn_of_no_effect(configs, ON_OUR_ENGINES)
