"""A table as CSV, Markdown, LaTeX and HTML. In each, a user's text stays text."""

import html
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from fl_lightning.reports.comparison import Figure
from fl_lightning.reports.tables import Column, Table
from fl_lightning.runs.files import as_csv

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


def _headings(columns: Sequence[Column]) -> Iterator[list[tuple[str, int]]]:
    """Yield each level of the heading as (text, columns spanned)."""
    depth = max(len(column.heading) for column in columns)
    paths = [("",) * (depth - len(column.heading)) + column.heading for column in columns]
    for level in range(1, depth):
        yield [(path[-1], len(list(span))) for path, span in groupby(p[:level] for p in paths)]
    yield [(path[-1], 1) for path in paths]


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


def to_html(table: Table) -> str:
    columns = table.all_columns
    kinds = ["" if column.unit is None else ' class="figure"' for column in columns]
    *upper, lowest = _headings(columns)
    head = [
        "".join(f'<th class="span" colspan="{n}">{html.escape(text)}</th>' for text, n in level)
        for level in upper
    ]

    def line(tag: str, texts: Sequence[str]) -> str:
        cells = zip(kinds, texts, strict=True)
        return "".join(f"<{tag}{kind}>{html.escape(text)}</{tag}>" for kind, text in cells)

    head.append(line("th", [text for text, _ in lowest]))
    return "\n".join(
        [
            '<div class="scroll"><table><thead>',
            *(f"<tr>{cells}</tr>" for cells in head),
            "</thead><tbody>",
            *(f"<tr>{line('td', texts)}</tr>" for texts in _lines(columns)),
            "</tbody></table></div>",
            f'<p class="note">{html.escape(" ".join([table.caption, *table.notes]))}</p>',
        ]
    )
