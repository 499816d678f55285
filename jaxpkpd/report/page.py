"""One self-contained HTML page. All text is escaped, and the page allows no script."""

import functools
import re
from collections.abc import Sequence
from html import escape
from typing import Any, NamedTuple

import pandas as pd

from .charts import Chart
from .svg import CHART_STYLE, to_svg
from .tables import summary_tables

MOST_TABLE_ROWS = 600
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2933; max-width: 1240px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em; margin-bottom: 0 } h2 { font-size: 1.2em; margin: 1.8em 0 .2em }
p { margin: .3em 0 .7em; max-width: 62em } pre { background: #f5f7fa; padding: .8em; overflow-x: auto }
table { display: block; overflow-x: auto; border-collapse: collapse; margin: .6em 0 }
th, td { padding: .15em .7em; text-align: right; font-variant-numeric: tabular-nums; border-bottom: 1px solid #e4e7eb }
th { background: #f5f7fa }
.warnings { background: #fff8e6; border-left: 4px solid #e8a200; padding: .6em 1em .6em 2em; overflow-wrap: anywhere }
summary { cursor: pointer; color: #1c64b4 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(280px, 1fr)); gap: 6px }
"""


class Section(NamedTuple):
    title: str
    text: str
    charts: Sequence[Chart] = ()
    folded: pd.DataFrame | None = None  # a table that opens on a click
    code: str = ""
    tables: Sequence[pd.DataFrame] = ()


def _table(frame: pd.DataFrame) -> str:
    more = len(frame) - MOST_TABLE_ROWS
    shown = frame.head(MOST_TABLE_ROWS).to_html(index=False, border=0, float_format="{:.4g}".format, na_rep="–")
    return shown + (f"<p>{more:,} more rows are not shown.</p>" if more > 0 else "")


def _with_short_statuses(tables: Sequence[pd.DataFrame], warnings: Sequence[str]) -> list[pd.DataFrame]:
    """A status that a warning spells out keeps only its first words, so that the advice is not on every row."""

    def shortened(status: str) -> str:
        return re.split("[:;] ", status)[0] if any(status in warning for warning in warnings) else status

    return [it.assign(status=it["status"].map(functools.cache(shortened))) if "status" in it else it for it in tables]


def overview(heading: str, warnings: Sequence[str], tables: Sequence[pd.DataFrame]) -> str:
    items = "".join(f"<li>{escape(warning)}</li>" for warning in warnings)
    listing = f'<ul class="warnings">{items}</ul>' if warnings else "<p>No check raised a warning.</p>"
    return f"<p>{escape(heading)}</p>{listing}{''.join(map(_table, _with_short_statuses(tables, warnings)))}"


def as_text(heading: str, tables: Sequence[pd.DataFrame], warnings: Sequence[str]) -> str:
    """The overview, for a terminal."""
    tables = _with_short_statuses(tables, warnings)
    shown = (it.to_string(index=False, float_format="{:.4g}".format, max_rows=60) for it in tables)
    return "\n".join([heading, *shown, *(f"! {warning}" for warning in warnings)])


class Summarised:
    """Shows a result that has a `heading()`, `warnings` and a `to_frame()` of estimates."""

    def __repr__(self: Any) -> str:
        return as_text(self.heading(), summary_tables(self.to_frame()), self.warnings)

    def _repr_html_(self: Any) -> str:
        return overview(self.heading(), self.warnings, summary_tables(self.to_frame()))


def _section(section: Section) -> str:
    parts = [f"<h2>{escape(section.title)}</h2><p>{escape(section.text)}</p>"]
    parts += map(_table, section.tables)
    if section.charts:
        parts.append(f'<div class="charts">{"".join(map(to_svg, section.charts))}</div>')
    if section.folded is not None:
        parts.append(f"<details><summary>Show the table</summary>{_table(section.folded)}</details>")
    return "\n".join([*parts, f"<pre>{escape(section.code)}</pre>" if section.code else ""])


def page(title: str, opening: str, sections: Sequence[Section]) -> str:
    """`opening` is HTML, from `overview`."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width">\n'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"<title>{escape(title)}</title><style>{_STYLE}{CHART_STYLE}</style></head>\n"
        f"<body><h1>{escape(title)}</h1>\n{opening}\n{''.join(map(_section, sections))}</body></html>\n"
    )
