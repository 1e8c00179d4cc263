"""Export as GitHub Flavored Markdown."""

import re

from motionboard.evaluator.benchmark import format_scene_title
from motionboard.evaluator.protocol import Column
from motionboard.reporting.cells import ColumnValues, format_value
from motionboard.reporting.exports.table import ExportTable

_RANK_FORMATS = "%s", "**%s**", "<ins>%s</ins>"


def format_markdown(table: ExportTable) -> str:
    # A comparison has no ranks, and local entries have no owner or source either.
    omitted = {0, 2, 3} if table.sources == {"local"} else {0} if table.is_comparison else set()
    texts = map(_format_column, table.get_column_values(table.view.scene, table.columns))
    rows = [
        ["Rank", "Method", "Owner", "Source", *map(_format_heading, table.columns)],
        ["--:", ":--", ":--", ":--", *["--:"] * len(table.columns)],
    ]
    for row, *cells in zip(table.export_rows, *texts, strict=True):
        label, owner = _escape_markdown(row.label), _escape_markdown(row.owner)
        rows.append([row.rank, label, owner, row.source, *cells])
    if true_values := table.get_true_values(table.view.scene):
        true_texts = (column.metric.format_value(value) for column, value in true_values.items())
        rows.append(["", "True motion", "", "", *true_texts])
    if omitted:
        rows = [[text for index, text in enumerate(row) if index not in omitted] for row in rows]
    parts = [_escape_markdown(table.caption), _format_table(rows)]
    if table.is_comparison:
        parts += [_escape_markdown(table.difference_note), _format_differences(table)]
    seed_note = "sd is the standard deviation over seeds." if table.has_seeds else ""
    notes = " ".join(filter(None, [table.interval_note, seed_note, table.published_note]))
    return "\n\n".join([*parts, _escape_markdown(notes)]) + "\n"


def _format_differences(table: ExportTable) -> str:
    rows = [["Scene", "Entry", "Minus", "Difference", "p"], [":--", ":--", ":--", "--:", "--:"]]
    for scene in table.scenes:
        for difference in table.list_differences(scene):
            entries = difference.entry, difference.baseline
            names = (_escape_markdown(table.labels[entry]) for entry in entries)
            text = f"**{difference.text}**" if difference.is_significant else difference.text
            p_text = _escape_markdown(difference.p_text)
            rows.append([format_scene_title(scene), *names, text, p_text])
    return _format_table(rows)


def _format_heading(column: Column) -> str:
    horizon = f" {column.horizon_ms} ms" if column.horizon_ms else " mean"
    suffix = horizon if column.metric.horizons_ms else ""
    return f"{column.metric.title}{suffix} ({column.metric.unit})"


def _format_column(values: ColumnValues) -> list[str]:
    metric = values.column.metric
    return [
        _RANK_FORMATS[rank] % format_value(metric, value)
        + ("" if margin is None else f" ± {metric.format_value(margin)}")
        + ("" if spread is None else f" (sd {metric.format_value(spread)})")
        for value, rank, margin, spread in zip(*values[1:], strict=True)
    ]


def _format_table(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_{}\[\]<>|&~$!#])", r"\\\1", text)
