"""From a sweep and overrides to its runs, each with a checked config and a folder name."""

import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fl_lightning.errors import InputError
from fl_lightning.plugins.references import is_reference, short_name
from fl_lightning.runs import migrate
from fl_lightning.runs.folder import fingerprints
from fl_lightning.settings.config import Config
from fl_lightning.settings.entries import Entry, entries_of, flatten
from fl_lightning.settings.fields import as_text, match_name, normalised, shortened
from fl_lightning.settings.files import parse_value
from fl_lightning.settings.reader import read_config
from fl_lightning.sweeps.file import Case, Sweep

MOST_RUNS = 100_000


@dataclass(frozen=True)
class Planned:
    name: str
    """Of its folder. It depends on nothing but the run's own labels and seed."""
    labels: dict[str, str]
    """By axis. The seed is not among them."""
    config: Config
    code: dict[str, str]
    """Fingerprints of the user's code and of model.weights, as they were when the sweep began."""


def plan(sweep: Sweep, overrides: Mapping[str, Any], folder: Path | None = None) -> list[Planned]:
    """Return every run, seed by seed, so that a sweep cut short has a whole table.

    A sweep whose `folder` was begun by an earlier release keeps that release's defaults.
    """
    is_earlier = folder is not None and migrate.began_earlier(folder)
    grid, overrides = _pinned(sweep, overrides)
    seeds = grid.pop(match_name("seed", grid) or "", None)
    return _named_apart(
        [
            _planned(sweep, cases, point, seed, overrides, is_earlier)
            for seed in ([[seed] for seed in seeds] if seeds else [[]])
            for cases in _crossed(sweep.cases)
            for point in itertools.product(*grid.values())
        ]
    )


def shard_of(runs: list[Planned], shard: str) -> list[Planned]:
    """Deal the runs out in turn. 0/N is N/N, so that a job array may count from 0 or from 1."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", shard)
    if not match or not 0 <= int(match[1]) <= int(match[2]) > 0:
        raise InputError(f"--shard {shard}: must be I/N with I at most N, such as 2/8")
    index, count = int(match[1]), int(match[2])
    return runs[(index - 1) % count :: count]


def _pinned(
    sweep: Sweep, overrides: Mapping[str, Any]
) -> tuple[dict[str, list[Entry]], dict[str, Any]]:
    """Let an override of a grid's key replace its values. Return the grid and the others."""
    entries_of(overrides, None)  # refuses what is too large to go on with
    grid: dict[str, tuple[list[Any], Path | None]]
    grid = {key: (values, sweep.path) for key, values in sweep.grid.items()}
    owners = {
        normalised(entry.key): axis
        for axis, cases in sweep.cases.items()
        for case in cases
        for entry in case.entries
    }
    for key in [*grid, *overrides]:
        if (axis := owners.get(normalised(key))) is not None:
            raise InputError(
                f"{key} is set by [cases.{axis}] in {sweep.path}, whose labels would no "
                "longer be true; change it there"
            )
    others = {}
    for key, value in overrides.items():
        if own := match_name(key, grid):
            grid[own] = _several(value, sweep.grid[own]), None
        else:
            others[key] = value
    _require_few_runs(sweep, [values for values, _ in grid.values()])
    axes = {key: [Entry(key, v, file) for v in values] for key, (values, file) in grid.items()}
    for entries in axes.values():
        texts = Counter(as_text(entry.value) for entry in entries)
        if twice := [entry for entry in entries if texts[as_text(entry.value)] > 1]:
            raise twice[0].refused("the grid has this value twice")
    return axes, others


def _require_few_runs(sweep: Sweep, grid: list[list[Any]]) -> None:
    count = math.prod(map(len, [*sweep.cases.values(), *grid]))
    if count > MOST_RUNS:
        shown = f"{count:,}" if count < 10**15 else "too many"
        raise InputError(f"{sweep.path} makes {shown} runs; the limit is {MOST_RUNS:,}")


def _several(value: Any, old: list[Any]) -> list[Any]:
    """Return the values that an override means. Where the old ones are lists, one list is one."""
    of_lists = any(isinstance(each, list) for each in old)
    if isinstance(value, str) and not of_lists:  # a shell user's 3,4
        texts = value.strip("[]").split(",", MOST_RUNS)  # any more are refused all the same
        return [parse_value(each.strip()) for each in texts]
    is_several = value and isinstance(value, list) and isinstance(value[0], list) >= of_lists
    return value if is_several else [value]


def _crossed(axes: Mapping[str, tuple[Case, ...]]) -> Iterator[dict[str, Case]]:
    yield from ({axis: case} for axis, cases in axes.items() for case in cases if case.alone)
    others = {axis: [case for case in cases if not case.alone] for axis, cases in axes.items()}
    for chosen in itertools.product(*others.values()):
        yield dict(zip(others, chosen, strict=True))


def _planned(
    sweep: Sweep,
    cases: Mapping[str, Case],
    point: tuple[Entry, ...],
    seed: list[Entry],
    overrides: Mapping[str, Any],
    is_earlier: bool,
) -> Planned:
    base = next((case.base for case in reversed(list(cases.values())) if case.base), sweep.base)
    entries = [*sweep.common, *(e for case in cases.values() for e in case.entries), *point, *seed]
    labels = {axis: case.label for axis, case in cases.items()}
    try:
        config = read_config(base, overrides, entries, is_new=True, began_earlier=is_earlier)
    except InputError as error:
        where = [*labels.values(), *(f"{e.key}={as_text(e.value)}" for e in point)]
        shown = shortened(", ".join(where), 200)
        raise InputError(f"{error} (run: {shown})" if where else str(error)) from None

    words, known = list(labels.values()), flatten(config.to_dict())
    for entry in point:
        key, text = match_name(entry.key, known) or entry.key, as_text(entry.value)
        labels[key], last = text, key.rpartition(".")[2]
        text = short_name(text) if is_reference(text) else text
        words.append(text if last == "name" else f"{last}-{text}")
    slugs = (re.sub(r"[^\w.]+|_", "-", word.lower()).strip("-.") for word in words)
    stem = "_".join(filter(None, slugs)).encode()[:150].decode(errors="ignore")
    name = f"{stem}_seed-{config.seed}".lstrip("_")
    return Planned(name, labels, config, fingerprints(config))


def _named_apart(runs: list[Planned]) -> list[Planned]:
    uses = Counter(run.name for run in runs)

    def hashed(run: Planned) -> Planned:
        digest = hashlib.sha256(repr(sorted(run.labels.items())).encode()).hexdigest()
        return replace(run, name=f"{run.name}_{digest[:8]}")

    runs = [hashed(run) if uses[run.name] > 1 else run for run in runs]
    if len({run.name for run in runs}) < len(runs):
        raise InputError("two runs have the same labels and seed")
    return runs
