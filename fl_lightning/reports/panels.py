"""The frame that plots share: panels of groups, each group in one style throughout."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import mode
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fl_lightning.reports.comparison import Comparison
from fl_lightning.reports.groups import Curve, Group, gathered

LONGEST = 44
MOST_PANELS = 6
MOST_NAMED = 20
"""A legend longer than this cannot be matched to its lines. Further groups are grey."""
_COLOURS = (
    *("#1f1f1f", "#0072b2", "#e69f00", "#009e73", "#cc79a7"),
    *("#d55e00", "#56b4e9", "#7f3c8d", "#8c6d31", "#c1121f"),
)
_MARKERS = "osD^vP<X>*"

Style = dict[str, Any]


@dataclass(frozen=True)
class Panel:
    title: str
    series: Sequence[tuple[Group, Style]]


def shortened(text: str, most: int = LONGEST) -> str:
    text = " ".join(text.split())
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-most // 2 :]}"


def panels(comparison: Comparison, curves: Sequence[Curve] = ()) -> list[Panel]:
    """A panel for each of --columns, so that a line is a row. A crowd is split by its last keys.

    The groups of each of the `curves` share a name and a style.
    """
    line_of: dict[Group, Group | Curve] = {g: curve for curve in curves for g in curve.groups}
    groups = [group for group in comparison.groups if group.runs]
    keys = [*comparison.rows, *comparison.columns]

    is_long = any(len(line_of.get(group, group).title(keys)) > LONGEST for group in groups)
    usual = {key: mode(g.value(key) for g in groups) for key in keys[1:] if is_long}

    def name_of(group: Group, among: Sequence[str]) -> str:
        """A long name leaves out the settings that it shares with most."""
        own = (k for k in among if k not in group.settings or group.value(k) != usual.get(k))
        return line_of.get(group, group).title(list(own))

    def count(among: Sequence[str]) -> int:
        return len({name_of(group, among) for group in groups})

    split: list[str] = []
    for key in [*comparison.columns, *reversed(comparison.rows[1:])]:
        lines = count([other for other in keys if other not in split])
        is_wanted = (key in comparison.columns and comparison.rows) or lines > len(_COLOURS)
        titles = {group.title([*split, key]) for group in groups}
        split += [key] if is_wanted and len(titles) <= MOST_PANELS else []

    named = [key for key in keys if key not in split]
    for key in reversed(named[1:]):  # a long name loses what it can spare
        fewer = [other for other in named if other != key]
        if count(fewer) == count(named) and any(len(name_of(g, named)) > LONGEST for g in groups):
            named = fewer
    names = {group: name_of(group, named) or group.title() for group in groups}
    labels = {name: shortened(name) for name in names.values()}
    if len(set(labels.values())) < len(labels):
        labels = {name: f"{label} ({i})" for i, (name, label) in enumerate(labels.items(), 1)}
    styles = {name: _style(i, label) for i, (name, label) in enumerate(labels.items())}
    heaps = gathered(groups, lambda group: group.title(split))
    # A case that stands alone, such as a baseline, belongs in every panel.
    everywhere = heaps.pop("", []) if len(heaps) > 1 else []
    return [
        Panel(title, [(group, styles[names[group]]) for group in [*everywhere, *own]])
        for title, own in heaps.items()
    ]


def _style(index: int, label: str) -> Style:
    if index >= MOST_NAMED:
        return {
            "label": "others",
            "color": "#b8b8b8",
            "marker": ".",
            "linestyle": "-",
            "zorder": 1.5,
        }
    turn, place = divmod(index, len(_COLOURS))
    return {
        "label": label,
        "color": _COLOURS[place],
        "marker": _MARKERS[(place + turn) % len(_MARKERS)],
        "linestyle": ("-", "--")[turn],
    }


def framed(
    panels: Sequence[Panel], draw: Callable[[Axes, Panel], None], x_label: str, y_label: str
) -> Figure:
    """Margins are in inches and fixed: Matplotlib's own layout would double the time."""
    across = min(len(panels), 2 if len(panels) == 4 else 3)
    down = math.ceil(len(panels) / across)
    labels = {style["label"] for panel in panels for _, style in panel.series}
    legend = 0.8 + 0.075 * max(map(len, labels))
    width = (6.2 if len(panels) == 1 else 4.3) * across + legend
    height = max(3.4 * down + 0.4, 0.2 * len(labels) + 0.6)
    figure = Figure(figsize=(width, height))
    figure.subplots_adjust(
        0.7 / width, 0.55 / height, 1 - legend / width, 1 - 0.35 / height, 0.15, 0.33
    )
    handles: dict[str, Any] = {}
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(down, across, index + 1)
        draw(axes, panel)
        axes.set(
            title=shortened(panel.title), xlabel=x_label, ylabel="" if index % across else y_label
        )
        handles = handles | {str(line.get_gid()): line for line in axes.lines if line.get_gid()}
    corner = (1 - (legend - 0.1) / width, 1 - 0.3 / height)
    figure.legend(handles.values(), handles, loc="upper left", bbox_to_anchor=corner, frameon=False)
    return figure
