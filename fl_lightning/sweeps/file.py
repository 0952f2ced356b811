"""Reading a sweep file."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from fl_lightning.errors import InputError
from fl_lightning.settings.config import Config
from fl_lightning.settings.entries import Entry, entries_of
from fl_lightning.settings.fields import match_name, shortened
from fl_lightning.settings.files import find_config, find_sweep, read_toml, shipped_sweeps

SWEEP_FORMAT = 1
_TABLES = ("set", "grid", "cases", "report", "published")
_CASE_KEYS = (*Config.model_fields, "presets", "base", "alone")


@dataclass(frozen=True)
class Case:
    """Settings that move together."""

    label: str
    entries: tuple[Entry, ...]
    base: Path | None
    alone: bool
    """Whether it stays out of the product with the other axes' cases."""


@dataclass(frozen=True)
class Sweep:
    path: Path
    name: str
    base: Path
    common: tuple[Entry, ...]
    cases: Mapping[str, tuple[Case, ...]]
    """By axis."""
    grid: Mapping[str, list[Any]]
    report: Mapping[str, Any]
    published: Mapping[str, Any]


def read_sweep(source: str | os.PathLike[str]) -> Sweep:
    path = find_sweep(source)
    document = read_toml(path)
    if (version := document.pop("format", SWEEP_FORMAT)) != SWEEP_FORMAT:
        raise Entry("format", version, path).refused(
            f"this fl-lightning reads sweep format {SWEEP_FORMAT}; upgrade it"
        )
    if "base" not in document:
        raise InputError(f'{path} is not a sweep: it needs a config to start from, base = "digits"')
    base, tables = _base(document.pop("base"), path), {}
    for key, value in document.items():
        if (name := match_name(key, _TABLES)) is None:
            raise InputError(
                f"unknown key {shortened(key)} in {path}; a sweep has base and the tables "
                f"{', '.join(_TABLES)}, and settings for all its runs go under [set]"
            )
        tables[name] = _table(key, value, path)
    shipped = {file: name for name, file in shipped_sweeps().items()}
    return Sweep(
        path,
        shipped.get(path, path.stem),
        base,
        tuple(entries_of(tables.get("set", {}), path)),
        _axes(tables.get("cases", {}), path),
        _grid(tables.get("grid", {}), path),
        # sweep.json keeps it, and JSON has no dates.
        json.loads(json.dumps(tables.get("report", {}), default=str)),
        tables.get("published", {}),
    )


def _table(key: str, value: Any, path: Path) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Entry(key, value, path).refused(f"must be a table, such as [{key}]")
    return value


def _base(value: Any, path: Path) -> Path:
    if not isinstance(value, str):
        raise Entry("base", value, path).refused("must be a config's path or name, in quotes")
    beside = path.parent / value
    try:
        # digits.toml may be the sweep itself, and mean the shipped config by "digits".
        return find_config(beside if os.path.isfile(beside) else value)  # noqa: PTH113
    except InputError as error:
        raise Entry("base", value, path).refused(str(error)) from None


def _grid(table: Mapping[str, Any], path: Path) -> dict[str, list[Any]]:
    grid: dict[str, list[Any]] = {}
    for entry in entries_of(table, path):
        if not (isinstance(entry.value, list) and entry.value):
            raise entry.refused("[grid] takes a list of values; a single one goes under [set]")
        if match_name(entry.key, grid):
            raise entry.refused("[grid] has this key twice")
        grid[entry.key] = entry.value
    return grid


def _axes(table: Mapping[str, Any], path: Path) -> dict[str, tuple[Case, ...]]:
    tables = {name: _table(f"cases.{name}", value, path) for name, value in table.items()}
    heads = [key.partition(".")[0] for cases in tables.values() for key in cases]
    if tables and all(match_name(head, _CASE_KEYS) for head in heads):  # [cases.LABEL]
        tables = {"case": tables}
    if empty := [axis for axis, cases in tables.items() if not cases]:
        raise InputError(f"[cases.{empty[0]}] in {path} has no case")
    find_base = cache(partial(_base, path=path))  # many cases may name the same one
    return {
        axis: tuple(
            _case(axis, label, settings, path, find_base) for label, settings in cases.items()
        )
        for axis, cases in tables.items()
    }


def _case(
    axis: str, label: str, settings: Any, path: Path, find_base: Callable[[str], Path]
) -> Case:
    if not (isinstance(settings, dict) and label.strip()):
        raise Entry(f"cases.{axis}.{label}", settings, path).refused(
            'a case is a label and a table of settings, such as Skewed = { "data.alpha" = 0.1 }'
        )
    base = settings.pop("base", None)
    if base is not None:
        base = find_base(base) if isinstance(base, str) else _base(base, path)
    if not isinstance(alone := settings.pop("alone", False), bool):
        raise Entry("alone", alone, path).refused("must be true or false")
    return Case(label, tuple(entries_of(settings, path)), base, alone)
