"""A report's folder, which replaces an earlier report and never anything else.

Tables are written as CSV, Markdown, LaTeX and HTML. In each, a user's text stays text.
"""

import base64
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2

import fl_lightning
from fl_lightning.errors import InputError
from fl_lightning.reports.comparison import Comparison, Figure
from fl_lightning.reports.plots import CAPTIONS, Plot, plots
from fl_lightning.reports.tables import Column, Table, run_table, tables
from fl_lightning.runs.layout import as_csv, replacing
from fl_lightning.settings.fields import as_text

_GENERATOR = b'<meta name="generator" content="fl-lightning report">'
_TITLES = {
    "table": "Results",
    "curves": "Methods at several rates",
    "all-measures": "All measures",
    "by-client": "Each client or site",
}
_FILES = (
    "index.html",
    "runs.csv",
    *(f"{name}.{kind}" for name in _TITLES for kind in ("csv", "md", "tex")),
    *(f"{name}.{kind}" for name in CAPTIONS for kind in ("png", "pdf")),
)


def write_report(title: str, comparison: Comparison, out: Path) -> Path:
    """Return the page."""
    _require_ours(out)
    laid_out, runs, drawn = tables(comparison), run_table(comparison), plots(comparison)
    # The page goes first: it marks the folder as a report's.
    files: dict[str, str | bytes] = {
        "index.html": to_page(title, comparison, laid_out, runs, drawn)
    }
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
        if _GENERATOR in file.read(1000):
            return
    if taken := [name for name in _FILES if os.path.lexists(out / name)]:
        raise InputError(
            f"{out / taken[0]} is not a report's, and would be lost; give another --out"
        )


_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # the \\ before them would take these as its own
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "†": r"$\dagger$",
}


def _lines(columns: Sequence[Column]) -> Iterator[tuple[str, ...]]:
    return zip(*(column.texts for column in columns), strict=True)


def _headings(columns: Sequence[Column]) -> list[list[tuple[str, int]]]:
    """Return each level of the heading as (text, columns spanned)."""
    depth = max(len(column.heading) for column in columns)
    paths = [("",) * (depth - len(column.heading)) + column.heading for column in columns]
    upper = [
        [(path[-1], len(list(span))) for path, span in groupby(p[:level] for p in paths)]
        for level in range(1, depth)
    ]
    return [*upper, [(path[-1], 1) for path in paths]]


def to_csv(table: Table) -> bytes:
    """Figures are unrounded, and each is followed by its deviation and its count of seeds."""
    columns: list[list[Any]] = []
    for column in table.all_columns:
        figures = [cell for cell in column.cells if isinstance(cell, Figure)]
        if not figures:
            columns.append([column.title, *column.texts])
            continue
        unit = f" ({column.unit})" if column.unit else ""
        columns.append([column.title + unit, *(figure.mean for figure in figures)])
        if any(figure.seeds for figure in figures):
            columns.append([f"{column.title} sd", *(figure.deviation for figure in figures)])
            columns.append([f"{column.title} n", *(figure.seeds for figure in figures)])
        if any(papers := [figure.published for figure in figures]):
            columns.append([f"{column.title} published", *(p and p.value for p in papers)])
    content = as_csv(zip(*columns, strict=True))
    # Excel reads UTF-8 only after a byte order mark.
    return content if content.isascii() else b"\xef\xbb\xbf" + content


def to_markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>&|~$#]", r"\\\g<0>", " ".join(text.split()))

    columns = table.all_columns
    head, *body = (
        f"| {' | '.join(map(escaped, line))} |"
        for line in ([column.title for column in columns], *_lines(columns))
    )
    rule = "".join("|---" if column.unit is None else "|--:" for column in columns) + "|"
    notes = escaped(" ".join([table.caption, *table.notes]))
    return "\n".join([head, rule, *body, "", notes, ""])


def _tex(text: str) -> str:
    def escaped(char: str) -> str:
        letter = unicodedata.name(char, "").removeprefix("GREEK SMALL LETTER ").lower()
        if char in "αβγδεζηθικλμνξπρστυφχψω":
            return f"$\\{letter.replace('lamda', 'lambda')}$"
        return _LATEX.get(char, char)

    return "".join(map(escaped, " ".join(text.split())))


def to_latex(table: Table) -> str:
    def spanning(text: str, span: int) -> str:
        return rf"\multicolumn{{{span}}}{{c}}{{{_tex(text)}}}" if span > 1 else _tex(text)

    columns = table.all_columns
    alignment = "".join("l" if column.unit is None else "r" for column in columns)
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs}.",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_tex(' '.join([table.caption, *table.notes]))}}}",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            *(" & ".join(spanning(*c) for c in level) + r" \\" for level in _headings(columns)),
            r"\midrule",
            *(" & ".join(map(_tex, line)) + r" \\" for line in _lines(columns)),
            r"\bottomrule",
            r"\end{tabular}",
            "\\end{table}\n",
        ]
    )


def to_page(
    title: str,
    comparison: Comparison,
    tables: Mapping[str, Table],
    runs: Table,
    plots: Sequence[Plot],
) -> str:
    groups = comparison.groups
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("fl_lightning", "reports"), autoescape=True, trim_blocks=True
    )
    return templates.get_template("page.html").render(
        title=title,
        version=fl_lightning.__version__,
        counted=sum(len(group.runs) for group in groups),
        left_out=len(comparison.left_out),
        tables=tables,
        titles=_TITLES,
        runs=runs,
        plots=plots,
        shared={
            key: as_text(value)
            for key, value in groups[0].settings.items()
            if all(group.settings.get(key) == value for group in groups)
        },
        headings=_headings,
        lines=_lines,
        base64=base64.b64encode,
    )
