"""The clients' class distribution, from a run's clients.csv."""

import csv
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fl_lightning.reports.groups import Group, gathered
from fl_lightning.reports.panels import shortened
from fl_lightning.reports.runs import Run

MOST_SPLITS = 4
MOST_NAMES = 20


def class_figure(groups: Sequence[Group]) -> Figure | None:
    found = []
    for title, alike in gathered((group for group in groups if group.runs), _title).items():
        counts = next(filter(None, (_read(group.runs[0]) for group in alike)), None)
        found += [(title, *counts)] if counts else []
    if not (found := found[:MOST_SPLITS]):
        return None
    figure = Figure(figsize=(4.4 * len(found), 3.4), layout="constrained")
    for index, (title, names, examples) in enumerate(found):
        axes = figure.add_subplot(1, len(found), index + 1)
        image = axes.imshow(
            examples.T, cmap="Blues", aspect="auto", vmin=0, interpolation="nearest"
        )
        axes.set(title=shortened(title), xlabel="Client", ylabel="Class")
        axes.grid(False)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if len(names) <= MOST_NAMES:
            axes.set_yticks(range(len(names)), [shortened(name, 16) for name in names])
        figure.colorbar(image, label="Examples")
    return figure


def _title(group: Group) -> str:
    name, clients = group.value("data.name"), group.value("data.clients")
    return f"{name}, {clients} clients, {group.title(['data.partition', 'data.alpha'])}"


def _read(run: Run) -> tuple[list[str], np.ndarray] | None:
    with suppress(OSError, ValueError, IndexError, csv.Error):
        with (run.path / "clients.csv").open(encoding="utf-8-sig", newline="") as file:
            head, *lines = csv.reader(file)
        return [name.removeprefix("'") for name in head[3:]], np.array(lines, dtype=int)[:, 3:]
    return None
