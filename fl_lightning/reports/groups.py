"""Runs that differ only in their seed form a group. Groups have baselines, and lie on curves."""

import math
import re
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


_OF_THE_METHOD = ("method.", "uplink.", "downlink.", "server.", "train.proximal")


def baselines(wanted: str, groups: Sequence[Group]) -> dict[Group, Group]:
    """Pair each group with the baseline that shares its other keys, where there is one."""
    named = _named(wanted, groups)
    others = [group for group in groups if group not in named]
    # A key whose values only the baselines have is what makes them baselines.
    shared = [key for key in groups[0].keys if _values(key, named) & _values(key, others)]
    # Two sweeps each lack the other's labels, and that is nothing in common.
    binding = [key for key in shared if _values(key, named) & _values(key, others) != {""}]
    pairs: dict[Group, Group] = {}
    for group in others:
        fitting = [
            base
            for base in named
            if all(
                base.keys[key] in ("", group.keys[key]) or key.startswith(_OF_THE_METHOD)
                for key in binding
            )
        ]
        exact = [base for base in fitting if all(base.keys[k] == group.keys[k] for k in shared)]
        if len(choices := exact or fitting) > 1:
            first, second = choices[:2]
            key = next(key for key in first.keys if first.keys[key] != second.keys[key])
            raise InputError(
                f"--baseline {wanted} fits both ({first.title()}) and ({second.title()}); "
                f"say which, as in --baseline '{wanted},{key}={first.keys[key]}'"
            )
        pairs |= {group: choices[0]} if choices else {}
    return pairs


def _values(key: str, groups: Sequence[Group]) -> set[str]:
    return {group.keys[key] for group in groups}


def _named(wanted: str, groups: Sequence[Group]) -> list[Group]:
    named = _labelled(wanted, groups)  # a label may itself hold = or a comma
    if not named:
        named = list(groups)
        for part in re.split(r",(?=[^,=]+=)", wanted):
            name, equals, value = (text.strip() for text in part.partition("="))
            if equals:
                key = key_named(name, groups, "--baseline")
                named = [group for group in named if match_name(value, [group.value(key)])]
            else:
                named = _labelled(name, named)
    if not named:
        titles = "; ".join(group.title() for group in groups[:6])
        raise InputError(f"--baseline {wanted}: no such runs among {titles}")
    return named


def _labelled(label: str, groups: Sequence[Group]) -> list[Group]:
    labelled = [group for group in groups if match_name(label, group.keys.values())]
    methods = [group for group in groups if match_name(label, [group.value("method.name")])]
    # FedAvg with a codec or an optimizer is still the method fedavg, but not what is meant by it.
    if set(labelled) <= set(methods) and (plain := [g for g in labelled or methods if g.is_plain]):
        return plain
    return labelled or methods


_TABLES_WITH_RATES = ("method", "uplink", "downlink")
_SCHEDULE = ("train.rounds", "train.local_epochs", "train.local_steps", "train.evaluate_every")
"""Fewer, longer rounds send fewer bytes too."""
_LEAST_SPAN = 1.1
"""Groups whose bytes differ by less are not told apart by a rate."""


@dataclass(frozen=True, eq=False)
class Curve:
    groups: tuple[Group, ...]

    def title(self, keys: Iterable[str] | None = None) -> str:
        """Return what the groups' titles share, or else their method and codecs."""
        keys = None if keys is None else list(keys)
        first, *others = (group.title(keys).split(", ") for group in self.groups)
        shared = ", ".join(part for part in first if all(part in other for other in others))
        return shared or self.groups[0].title(["method.name", "uplink.codec", "downlink.codec"])


def find_curves(groups: Sequence[Group], bytes_of: Callable[[Group], float]) -> list[Curve]:
    """Groups lie on one curve if only numbers in their method, codecs or schedule differ."""

    def is_rate(key: str, value: Any) -> bool:
        numbers = value if isinstance(value, list | tuple) else [value]
        is_numeric = all(type(number) in (int, float) for number in numbers)
        return key in _SCHEDULE or (is_numeric and key.partition(".")[0] in _TABLES_WITH_RATES)

    def rest(group: Group) -> str:
        return repr(sorted((k, v) for k, v in group.settings.items() if not is_rate(k, v)))

    families = gathered((group for group in groups if group.runs), rest).values()
    return [
        Curve(tuple(family))
        for family in families
        if max(map(bytes_of, family)) > _LEAST_SPAN * min(map(bytes_of, family)) > 0
    ]


def unbeaten(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the (bytes, score) points that no other point betters on no more bytes."""
    best: list[tuple[float, float]] = []
    for point in sorted(points, key=lambda point: (point[0], -point[1])):
        best += [point] if not best or point[1] > best[-1][1] else []
    return best


def saving_at(points: Sequence[tuple[float, float]], least: float) -> tuple[str, float]:
    """Return the saving at which a curve's lead over its baseline falls to `least`.

    Each point is a share of the baseline's bytes, and a lead. Between two points the lead is taken
    to be linear in the logarithm of the bytes. If the points all lie on one side, the result is
    a bound, which is marked "over" or "under".
    """
    best = unbeaten(points)
    within = next((index for index, (_, lead) in enumerate(best) if lead >= least), None)
    if within is None:
        return "under", 1 / max(share for share, _ in points)
    if within == 0:
        return "over", 1 / best[0][0]
    (fewer, behind), (more, ahead) = best[within - 1 : within + 1]
    return "", 1 / (more * math.pow(fewer / more, (ahead - least) / (ahead - behind)))
