"""Which group each group is compared with."""

import re
from collections.abc import Sequence

from fl_lightning.errors import InputError
from fl_lightning.reports.groups import Group, key_named
from fl_lightning.settings.fields import match_name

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
