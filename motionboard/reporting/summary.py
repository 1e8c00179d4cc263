"""Summarizes a comparison in two tables, as text for a terminal and as HTML for a notebook."""

from html import escape

from motionboard.evaluator.benchmark import format_scene_title
from motionboard.reporting.cells import build_cells
from motionboard.reporting.differences import list_shared_scenes
from motionboard.reporting.exports.table import ExportTable

Rows = list[list[str]]
"""The texts of a table, with the header first."""


def format_summary_text(table: ExportTable) -> str:
    blocks = []
    for block in _build_blocks(table):
        if isinstance(block, str):
            blocks.append(block)
            continue
        widths = [max(map(len, column)) for column in zip(*block, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in block)
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def format_summary_html(table: ExportTable) -> str:
    def format_row(tag: str, row: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in row) + "</tr>"

    return "\n".join(
        f"<p>{escape(block)}</p>"
        if isinstance(block, str)
        else f"<table><thead>{format_row('th', block[0])}</thead>"
        f"<tbody>{''.join(format_row('td', row) for row in block[1:])}</tbody></table>"
        for block in _build_blocks(table)
    )


def _build_blocks(table: ExportTable) -> list[str | Rows]:
    """Return the paragraphs and tables of the summary, in order."""
    benchmark, column = table.benchmark, table.view.column
    format_value = column.metric.format_value
    scenes = [s for s in list_shared_scenes(benchmark, table.entries) if s in table.scenes]
    scores = [["Entry", format_scene_title(scenes[0])]]
    cells = build_cells(benchmark, table.entries, scenes[0], [column])
    for label, [cell] in zip(table.labels.values(), cells, strict=True):
        margin = "" if cell.margin is None else f" ± {format_value(cell.margin)}"
        spread = "" if cell.spread is None else f", SD over seeds {format_value(cell.spread)}"
        scores.append([label, cell.text + margin + spread])
    differences = [["Scene", "Entry", "Minus", "Difference", "p", "Significant"]]
    differences += [
        [
            format_scene_title(scene),
            table.labels[difference.entry],
            table.labels[difference.baseline],
            difference.text,
            difference.p_text,
            {True: "yes", False: "no", None: "–"}[difference.is_significant],
        ]
        for scene in scenes
        for difference in table.list_differences(scene)
    ]
    title = f"{column.title} ({column.metric.unit}) on {benchmark.name} ({benchmark.label})"
    return [title, scores, table.difference_note, differences, table.interval_note]
