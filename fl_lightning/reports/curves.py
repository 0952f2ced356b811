"""A method that was run at several rates is a curve of its score against its bytes."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fl_lightning.reports.groups import Group, gathered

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
