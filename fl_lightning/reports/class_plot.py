"""The clients' class distribution, from a run's clients.csv."""

import csv
import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fl_lightning.reports.groups import Group, gathered
from fl_lightning.reports.panels import shortened
from fl_lightning.reports.runs import Run
from fl_lightning.runs.files import as_csv

log = logging.getLogger(__name__)

MOST_SPLITS = 4
MOST_NAMES = 20


def class_figure(groups: Sequence[Group]) -> Figure | None:
    found = []
    for title, alike in gathered((group for group in groups if group.runs), _title).items():
        counts = next(filter(None, (class_counts(group.runs[0]) for group in alike)), None)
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


def class_counts(run: Run) -> tuple[list[str], np.ndarray] | None:
    """Return the classes' names and each client's examples of each, if clients.csv has them all."""
    path = run.path / "clients.csv"
    if run.summary.get("task", {}).get("name", "classification") != "classification":
        return None
    names = list(run.summary.get("task", {}).get("classes", []))
    try:
        # By position, since a class may be called "client" or "name".
        cells = pd.read_csv(
            path,
            sep=None,
            engine="python",
            header=None,
            dtype=str,
            na_filter=False,
            encoding="utf-8-sig",
        )
        headings, lines = cells.iloc[0].tolist(), cells.iloc[1:]
        first = 4 if len(headings) == len(names) + 4 and headings[3] == "name" else 3
        written = as_csv([["client", "group", "examples", *(" ".join(n.split()) for n in names)]])
        if as_csv([[*headings[:3], *headings[first:]]]) != written:
            raise ValueError("its columns are not those that the run wrote")
        table = lines.iloc[:, [0, 2, *range(first, len(headings))]].to_numpy().astype(int)
        table = table[table[:, 0].argsort()]
        if table[:, 0].tolist() != list(range(run.settings["data.clients"])):
            raise ValueError("it does not list each client once")
        if (table[:, 2:].sum(1) != table[:, 1]).any():
            raise ValueError("the classes do not add up to each client's examples")
    except FileNotFoundError:  # Flower's nodes keep their classes to themselves
        return None
    except (OSError, TypeError, ValueError, csv.Error) as error:
        log.warning("%s is not plotted: %s", path, error)
        return None
    return names, table[:, 2:]
