"""Each plot of a report, as PNG and PDF."""

import csv
import io
import logging
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullLocator

from fl_lightning.reports.comparison import Comparison
from fl_lightning.reports.groups import Group, gathered, unbeaten
from fl_lightning.reports.measures import Point, curve
from fl_lightning.reports.panels import Panel, Style, framed, panels, shortened
from fl_lightning.reports.runs import Run
from fl_lightning.runs.layout import as_csv

log = logging.getLogger(__name__)

_LOOK: Any = {
    "text.parse_math": False,  # a $ in a label is a dollar
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}
ByRound = Callable[[Run], Sequence[Any]]
_BYTES = "Bytes, both ways"
CAPTIONS = {
    "frontier": "Final {noun} against all bytes sent. A line joins the points that are unbeaten: "
    "among one method's rates or, if it is grey, among all.",
    "bytes": "{title} against the bytes sent so far. Bands are one standard deviation over seeds.",
    "rounds": "{title} by round.",
    "time": "{title} against the simulated time on the links.",
    "loss-by-tokens": "Test loss against the tokens trained on, for the runs that count them.",
    "loss-by-bytes": "Test loss against the bytes sent so far.",
    "bits": "The mean width of an uploaded value: the quantizer's own, or else as measured.",
    "uplink-rate": "The bits a value that the rate controller chose for the uplink.",
    "downlink-rate": "The bits a value that the rate controller chose for the downlink.",
    "classes": "Each client's examples by class, for the first seed.",
}


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    png: bytes
    pdf: bytes


def plots(comparison: Comparison) -> list[Plot]:
    score = comparison.score
    logging.getLogger("fontTools").setLevel(logging.ERROR)
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_LOOK)
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return [
            Plot(
                name,
                CAPTIONS[name].format(noun=score.noun, title=score.title),
                _saved(figure, "png"),
                _saved(figure, "pdf"),
            )
            for name, figure in _figures(comparison)
        ]


def _saved(figure: Figure, kind: str) -> bytes:
    timeless = {"CreationDate": None} if kind == "pdf" else {"Software": None}
    figure.savefig(file := io.BytesIO(), format=kind, dpi=130, metadata=timeless)
    return file.getvalue()


def _figures(comparison: Comparison) -> Iterator[tuple[str, Figure]]:
    if not (frame := panels(comparison)):
        return
    quality = f"Test {comparison.score.noun}{' (%)' if comparison.score.is_share else ''}"
    by_curve = panels(comparison, comparison.curves)
    yield "frontier", framed(by_curve, partial(_frontier, comparison), _BYTES, quality)
    for name, field, label in (
        ("bytes", "bytes", _BYTES),
        ("rounds", "round", "Round"),
        ("time", "seconds", "Simulated seconds"),
    ):
        yield name, framed(frame, partial(_curves, field), label, quality)
    for name, columns, label, unit in (
        ("loss-by-tokens", ["train_tokens"], "Tokens", ""),
        ("loss-by-bytes", ["uplink_bytes", "downlink_bytes"], _BYTES, "B"),
    ):
        losses = partial(language_losses, columns)
        if known := _having(frame, losses):
            yield name, framed(known, partial(_losses, losses, unit), label, "Test loss")
    by_round: dict[str, tuple[str, ByRound]] = {"bits": ("Bits a value, uplink", uplink_widths)}
    for way in ("uplink", "downlink"):
        by_round[f"{way}-rate"] = f"Bits a value, {way}", partial(_column, f"{way}_rate")
    for name, (label, of) in by_round.items():
        if known := _having(frame, of):
            yield name, framed(known, partial(_bits, of), "Round", label)
    if figure := class_figure(comparison.groups):
        yield "classes", figure


def _having(frame: Sequence[Panel], of: ByRound) -> list[Panel]:
    """Return the panels with only those groups whose runs all have such figures."""
    kept = (
        Panel(panel.title, [s for s in panel.series if all(any(of(run)) for run in s[0].runs)])
        for panel in frame
    )
    return [panel for panel in kept if panel.series]


def _line(axes: Axes, x: np.ndarray, y: np.ndarray, style: Style) -> None:
    """`y` has a row for each seed."""
    mean, every = y.mean(0), max(1, len(x) // 6)
    marked = slice((len(x) - 1) % every, None, every)
    axes.plot(x, mean, **style, gid=style["label"], linewidth=1.3, markersize=4, markevery=marked)
    if len(y) > 1 and "zorder" not in style:
        spread = y.std(0, ddof=1)
        axes.fill_between(x, mean - spread, mean + spread, color=style["color"], alpha=0.1, lw=0)


def _by_seed(group: Group, of: ByRound) -> np.ndarray:
    """Return a row for each seed, as far as all of them go."""
    return np.array(list(zip(*map(of, group.runs), strict=False)), dtype=float).swapaxes(0, 1)


def _curves(field: str, axes: Axes, panel: Panel) -> None:
    ends = []
    for group, style in panel.series:
        points = _by_seed(group, curve)
        x = points[:, :, Point._fields.index(field)].mean(0)
        _line(axes, x, points[:, :, Point._fields.index("score")], style)
        ends.append(x[-1])
    if field == "bytes":
        _log_x(axes, EngFormatter("B"))
    elif field == "round":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    elif max(ends) > 10 * min(ends):
        _log_x(axes, "{:g}".format)


def language_losses(costs: Sequence[str], run: Run) -> list[tuple[float, float]]:
    """Return a language model's test losses, each after the sum of these columns so far."""
    spent: list[Any] = [[row.get(column) for column in costs] for row in run.rows]
    if _task_of(run) != "language-model" or any(None in each for each in spent):
        return []
    totals = zip(accumulate(map(sum, spent)), _column("loss", run), strict=True)
    return [(total, loss) for total, loss in totals if loss]


def _losses(of: ByRound, unit: str, axes: Axes, panel: Panel) -> None:
    for group, style in panel.series:
        points = _by_seed(group, of)
        _line(axes, points[:, :, 0].mean(0), points[:, :, 1], style)
    _log_x(axes, EngFormatter(unit))


def _task_of(run: Run) -> str:
    return str(run.summary.get("task", {}).get("name", "classification"))


def _frontier(comparison: Comparison, axes: Axes, panel: Panel) -> None:
    points, styles, sign = {}, dict(panel.series), comparison.score.sign
    for group, style in panel.series:
        spent, score = (comparison.figure(group, name) for name in ("bytes", comparison.score.name))
        x, y, spread = spent.mean or 0, score.mean or 0, score.deviation or 0
        axes.plot([x, x], [y - spread, y + spread], color=style["color"], linewidth=1)
        axes.plot(x, y, **style, gid=style["label"], markersize=7, linewidth=0)
        points[group] = x, sign * y

    def best_of(groups: Iterable[Group]) -> tuple[list[float], list[float]]:
        best = unbeaten([points[group] for group in groups])
        return [x for x, _ in best], [sign * y for _, y in best]

    curves = [own for c in comparison.curves if (own := [g for g in c.groups if g in points])]
    for groups in curves:
        line = {key: styles[groups[0]][key] for key in ("color", "linestyle")}
        axes.plot(*best_of(groups), **line, linewidth=1.3)
    if not curves:
        axes.step(*best_of(points), where="post", color="#999999", linewidth=1, zorder=1)
    axes.margins(0.08)
    _log_x(axes, EngFormatter("B"))


def _bits(of: ByRound, axes: Axes, panel: Panel) -> None:
    for group, style in panel.series:
        widths = _by_seed(group, of)
        _line(axes, np.arange(1, widths.shape[1] + 1), widths, style)
    axes.set_yscale("log", base=2)
    low, high = axes.get_ylim()
    if high < 4 * low:  # the ticks are at powers of two
        axes.set_ylim(2 ** math.floor(math.log2(low)), 2 ** math.ceil(math.log2(high)))
    axes.yaxis.set_major_formatter("{x:.3g}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def _column(name: str, run: Run) -> list[float | None]:
    return [row.get(name) or None for row in run.rows]


def uplink_widths(run: Run) -> list[float | None]:
    """Return each round's bits a value: the quantizer's own, or else as measured."""
    if run.is_split:
        return []
    sent = [row["uplink_bytes"] or 0 for row in run.rows]
    each_byte = run.summary["uplink_bits_per_parameter"] * len(sent) / max(1, sum(sent))
    return [row.get("bits") or n * each_byte or None for row, n in zip(run.rows, sent, strict=True)]


def _log_x(axes: Axes, write: Callable[[float], str]) -> None:
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    if high < 4 * low:
        axes.set_xlim(low / 2, high * 2)
    steps = (1, 2, 5) if high < 40 * low else (1, 3) if high < 400 * low else (1,)
    axes.xaxis.set_major_locator(LogLocator(subs=steps))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: write(value)))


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
    if _task_of(run) != "classification":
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
