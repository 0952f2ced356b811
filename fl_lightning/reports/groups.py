"""Runs that differ only in their seed form a group. Keys tell the groups apart."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from natsort import natsort_keygen, ns

from fl_lightning.errors import InputError
from fl_lightning.plugins.references import OWN_TABLES, name_key
from fl_lightning.reports.runs import FINISHED, Run
from fl_lightning.settings.fields import as_text, match_name
from fl_lightning.settings.pipeline import PARTS

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
_NATURALLY = natsort_keygen(alg=ns.FLOAT)


@dataclass(frozen=True, eq=False)
class Group:
    keys: Mapping[str, str]
    """Labels, and the settings that differ without a label saying so. All groups have the same."""
    settings: Mapping[str, Any]
    runs: tuple[Run, ...]
    """Finished, and one for each seed."""
    left_out: tuple[Run, ...]

    def value(self, key: str) -> str:
        unused = self.settings["data.partition"] if key == "data.alpha" else ""
        return self.keys.get(key) or as_text(self.settings.get(key, unused))

    def title(self, keys: Iterable[str] | None = None) -> str:
        """Such as "fedpaq, bits 4, Skewed"."""
        values = {key: self.value(key) for key in (self.keys if keys is None else keys)}
        parts = (
            f"{_caption(key)} {value}".lstrip() if key in self.settings else value
            for key, value in values.items()
            if value
        )
        return ", ".join(dict.fromkeys(parts))

    @property
    def is_plain(self) -> bool:
        """Whether it has no codec, server optimizer or proximal term added to its method."""
        usual = {"uplink.codec": "float32", "downlink.codec": "float32", "server.optimizer": "sgd"}
        usual_numbers = {"server.lr": 1, "server.momentum": 0, "train.proximal": 0}
        pairs = (*usual.items(), *usual_numbers.items())
        return all(self.settings.get(key, value) == value for key, value in pairs)


def _caption(key: str) -> str:
    """Return the words before a setting's value. Both directions have a codec, and the like."""
    table, _, name = key.rpartition(".")
    if table in PARTS:
        return table if key == name_key(table) else f"{table} {name}"
    return "" if name in ("name", "partition") else name


def gathered(items: Iterable[T], by: Callable[[T], K]) -> dict[K, list[T]]:
    heaps: dict[K, list[T]] = {}
    for item in items:
        heaps.setdefault(by(item), []).append(item)
    return heaps


def group_runs(runs: Sequence[Run]) -> list[Group]:
    runs = [run for run in runs if run.settings]
    axes = list(dict.fromkeys(axis for run in runs for axis in run.labels))
    names = dict.fromkeys(key for run in runs for key in run.settings if key != "seed")
    shown = {name: _scopes_that_differ(name, runs) for name in names}
    if not all(run.labels for run in runs):
        shown["method.name"] = {()}
    keys = list(dict.fromkeys([*axes, *(name for name, scopes in shown.items() if scopes)]))

    def values(run: Run) -> tuple[str, ...]:
        own = {k: _text(run, k) for k in keys if _scope(k, run) in shown.get(k, ())} | dict(
            run.labels
        )
        return tuple(own.get(key, "") for key in keys)

    heaps = gathered(runs, values)
    # A sweep's own order stands. Other runs are sorted by their settings.
    order = sorted(heaps, key=lambda v: () if heaps[v][0].labels else _NATURALLY(v))
    return [_group(dict(zip(keys, each, strict=True)), heaps[each]) for each in order]


def _text(run: Run, name: str) -> str:
    return as_text(run.settings.get(name, ""))


def _scope(name: str, run: Run) -> tuple[str, ...]:
    """Say among which runs a setting is compared: FedPAQ's bits are not FedBiF's."""
    if name == "code":
        return tuple(_text(run, name_key(table)) for table in OWN_TABLES)
    table = name.partition(".")[0]
    is_narrow = (table in ("method", *PARTS) and name != name_key(table)) or name == "data.root"
    return (_text(run, name_key(table)),) if is_narrow else ()


def _scopes_that_differ(name: str, runs: Sequence[Run]) -> set[tuple[str, ...]]:
    def varies(among: Sequence[Run]) -> bool:
        return len({_text(run, name) for run in among}) > 1

    return {
        scope
        for scope, alike in gathered(runs, lambda run: _scope(name, run)).items()
        if any(map(varies, gathered(alike, lambda run: tuple(run.labels.items())).values()))
        or (varies(alike) and not any(map(varies, gathered(alike, lambda r: r.family).values())))
    }


def _group(keys: Mapping[str, str], runs: Sequence[Run]) -> Group:
    counted: dict[int, Run] = {}
    left_out = []
    for run in runs:
        if run.status != FINISHED:
            left_out.append(run)
        elif (first := counted.setdefault(run.seed, run)) is not run:
            left_out.append(replace(run, status=f"repeated: the same run as {first.path}"))
    settings = {key: value for key, value in runs[0].settings.items() if key != "seed"}
    return Group(keys, settings, tuple(counted[seed] for seed in sorted(counted)), tuple(left_out))


def key_named(name: str, groups: Sequence[Group], flag: str) -> str:
    """Return the label or setting that `name` means. `method` may stand for `method.name`."""
    keys = list(groups[0].keys)
    known = list(dict.fromkeys([*keys, *(key for group in groups for key in group.settings)]))
    short = [key for key in keys if match_name(name, [key.rpartition(".")[2]])]
    found = match_name(name, known) or match_name(name_key(name), known)
    if found or len(short) == 1:
        return found or short[0]
    raise InputError(
        f"{flag} {name}: no such label or setting; these runs differ in {', '.join(keys)}"
    )
