"""Exports a leaderboard or comparison as CSV, Markdown or LaTeX, escaping user-supplied text."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from motionboard.reporting.exports.csv_export import format_csv
from motionboard.reporting.exports.latex import format_latex
from motionboard.reporting.exports.markdown import format_markdown
from motionboard.reporting.exports.table import ExportTable

Format = Literal["csv", "markdown", "latex"]


class Writer(NamedTuple):
    title: str
    format_table: Callable[[ExportTable], str]
    media_type: str
    suffix: str


WRITERS: dict[Format, Writer] = {
    "csv": Writer("CSV", format_csv, "text/csv", "csv"),
    "markdown": Writer("Markdown", format_markdown, "text/markdown", "md"),
    "latex": Writer("LaTeX", format_latex, "text/x-tex", "tex"),
}
