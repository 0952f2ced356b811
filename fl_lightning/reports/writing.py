"""A report's folder. It replaces an earlier report, and never anything else."""

import os
from contextlib import suppress
from pathlib import Path

from fl_lightning.errors import InputError
from fl_lightning.reports.comparison import Comparison
from fl_lightning.reports.formats import to_csv, to_latex, to_markdown
from fl_lightning.reports.page import GENERATOR, HEADINGS, page
from fl_lightning.reports.plots import CAPTIONS, plots
from fl_lightning.reports.tables import run_table, tables
from fl_lightning.runs.files import replacing

_FILES = (
    "index.html",
    "runs.csv",
    *(f"{name}.{kind}" for name in HEADINGS for kind in ("csv", "md", "tex")),
    *(f"{name}.{kind}" for name in CAPTIONS for kind in ("png", "pdf")),
)


def write_report(title: str, comparison: Comparison, out: Path) -> Path:
    """Return the page."""
    _require_ours(out)
    laid_out, runs, drawn = tables(comparison), run_table(comparison), plots(comparison)
    # The page goes first: it marks the folder as a report's.
    files: dict[str, str | bytes] = {"index.html": page(title, comparison, laid_out, runs, drawn)}
    files["runs.csv"] = to_csv(runs)
    for name, table in laid_out.items():
        files[f"{name}.csv"] = to_csv(table)
        files |= {f"{name}.md": to_markdown(table), f"{name}.tex": to_latex(table)}
    for plot in drawn:
        files |= {f"{plot.name}.png": plot.png, f"{plot.name}.pdf": plot.pdf}
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            with replacing(out / name) as file:
                file.write(
                    content.encode(errors="replace") if isinstance(content, str) else content
                )
        for name in set(_FILES) - set(files):
            (out / name).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write the report to {out}: {error.strerror}") from None
    return out / "index.html"


def _require_ours(out: Path) -> None:
    with suppress(OSError), (out / "index.html").open("rb") as file:
        if GENERATOR.encode() in file.read(1000):
            return
    if taken := [name for name in _FILES if os.path.lexists(out / name)]:
        raise InputError(
            f"{out / taken[0]} is not a report's, and would be lost; give another --out"
        )
