"""index.html: one file with no script, which asks for nothing else."""

import base64
from collections.abc import Mapping, Sequence
from html import escape

import fl_lightning
from fl_lightning.reports.comparison import Comparison
from fl_lightning.reports.formats import to_html
from fl_lightning.reports.plots import Plot
from fl_lightning.reports.tables import Table
from fl_lightning.settings.fields import as_text

GENERATOR = '<meta name="generator" content="fl-lightning report">'
HEADINGS = {
    "table": "Results",
    "curves": "Methods at several rates",
    "all-measures": "All measures",
}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f1f1f; background: #fff;
  max-width: 78rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; margin-bottom: 0; }
h2 { font-size: 1.15rem; margin-top: 2.2rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; border-block: 2px solid #1f1f1f; font-size: 14px; }
thead { border-bottom: 1px solid #1f1f1f; }
th, td { padding: 0.25rem 0.6rem; text-align: left; white-space: nowrap; }
tbody tr:nth-child(even) { background: #f4f5f7; }
.figure { text-align: right; font-variant-numeric: tabular-nums; }
.span { text-align: center; }
.span:not(:empty) { border-bottom: 1px solid #bbb; border-inline: 0.6rem solid #fff; }
.note, figcaption { color: #555; font-size: 14px; margin: 0.4rem 0; }
figure { margin: 1.8rem 0; }
img { max-width: 100%; }
summary { cursor: pointer; margin: 0.8rem 0; font-weight: 600; }
"""


def page(
    title: str,
    comparison: Comparison,
    tables: Mapping[str, Table],
    runs: Table,
    plots: Sequence[Plot],
) -> str:
    groups, left_out = comparison.groups, comparison.left_out
    shared = (
        f"<li><code>{escape(f'{key} = {as_text(value)}')}</code></li>"
        for key, value in groups[0].settings.items()
        if all(group.settings.get(key) == value for group in groups)
    )
    counted = sum(len(group.runs) for group in groups)
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            GENERATOR,
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<link rel="icon" href="data:,"><title>{escape(title)}</title><style>{_STYLE}</style>',
            f"<h1>{escape(title)}</h1>",
            f'<p class="note">Runs counted: {counted} of {counted + len(left_out)}. '
            f"Made by fl-lightning {fl_lightning.__version__}.</p>",
            *(
                f"<h2>{HEADINGS[name]}</h2>\n{to_html(table)}\n"
                f'<p class="note">{_links(name, "csv", "md", "tex")}</p>'
                for name, table in tables.items()
            ),
            *(["<h2>Plots</h2>", *map(_figure, plots)] if plots else []),
            "<h2>Runs</h2>",
            "<details><summary>Settings that all share</summary><ul>",
            *shared,
            "</ul></details>",
            f"<details{' open' * bool(left_out)}><summary>Each run</summary>{to_html(runs)}",
            f'<p class="note">{_links("runs", "csv")}</p></details>\n</html>\n',
        ]
    )


def _links(name: str, *kinds: str) -> str:
    return " · ".join(f'<a href="{name}.{kind}">{name}.{kind}</a>' for kind in kinds)


def _figure(plot: Plot) -> str:
    source, caption = base64.b64encode(plot.png).decode(), escape(plot.caption)
    return (
        f'<figure><img alt="{caption}" src="data:image/png;base64,{source}">'
        f"<figcaption>{caption} {_links(plot.name, 'pdf', 'png')}</figcaption></figure>"
    )
