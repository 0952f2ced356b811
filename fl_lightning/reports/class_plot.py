"""The clients' class distribution, from a run's clients.csv."""

import logging
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fl_lightning.reports.groups import Group, gathered
from fl_lightning.reports.panels import shortened
from fl_lightning.reports.runs import Run
from fl_lightning.runs.spreadsheets import read_table, whole_number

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
    try:
        headings, lines = read_table(path, "client")
        headings = [heading.removeprefix("'") for heading in headings]
        if "examples" not in headings:
            raise ValueError("it has no column examples")
        classes = _class_columns(headings, run.summary.get("task", {}).get("classes", []))
        columns = [headings.index("client"), headings.index("examples"), *classes]
        table = np.array([[whole_number(line[index]) for index in columns] for line in lines])
        if [row[0] for row in table] != list(range(run.settings["data.clients"])):
            raise ValueError("it does not list each client once")
        if (table[:, 2:].sum(1) != table[:, 1]).any():
            raise ValueError("the classes do not add up to each client's examples")
    except FileNotFoundError:  # Flower's nodes keep their classes to themselves
        return None
    except (OSError, ValueError) as error:
        log.warning("%s is not plotted: %s", path, error)
        return None
    return [headings[index] for index in classes], table[:, 2:]


def _class_columns(headings: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Return the classes' columns in the run's order, or else every column that may be one."""
    own = {headings.index(name) for name in ("client", "group", "examples") if name in headings}
    others = [index for index, name in enumerate(headings) if name and index not in own]
    column_of = {headings[index]: index for index in others}
    names = [" ".join(name.split()) for name in classes]
    if names and len(set(names) & set(column_of)) == len(names):
        return [column_of[name] for name in names]
    return others  # a spreadsheet has rewritten some name, such as 01 to 1
