"""Formats scores as text and HTML. It reads only their JSON, so it also serves a remote site."""

from collections.abc import Iterator, Mapping
from html import escape
from typing import Any, NamedTuple

from motionboard.evaluator.protocol import OVERALL

Report = Mapping[str, Any]
"""The JSON of a submission, or that of `Result.build_report`."""

_DETAIL_LABELS = {"margin": "± 95%", "spread": "SD over seeds", "true_motion": "true motion"}


class _Row(NamedTuple):
    label: str
    cells: list[str]
    is_detail: bool = False


def format_text(report: Report, *, all_metrics: bool = False) -> str:
    """Return the ranking figure and its metric's table or, with `all_metrics`, every table."""
    blocks = ["\n".join(_list_headlines(report))]
    for table in _build_tables(report, all_metrics):
        rows = [["  " * row.is_detail + row.label, *row.cells] for row in table]
        first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = (
            "  ".join(
                [label.ljust(first_width), *map(str.rjust, cells, widths, strict=True)]
            ).rstrip()
            for label, *cells in rows
        )
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def format_html(report: Report) -> str:
    """Return the default of `format_text`, the notes and the source as escaped HTML."""
    footer = [*list_notes(report), format_source(report)]
    parts = [f"<p><strong>{escape(line)}</strong></p>" for line in _list_headlines(report)]
    for header, *rows in _build_tables(report, all_metrics=False):
        headings = "".join(f"<th>{escape(text)}</th>" for text in (header.label, *header.cells))
        parts.append(f"<table><thead><tr>{headings}</tr></thead><tbody>")
        for row in rows:
            style = ' style="font-style: italic; opacity: 0.7"' if row.is_detail else ""
            cells = "".join(f"<td>{escape(cell)}</td>" for cell in row.cells)
            parts.append(f'<tr{style}><th scope="row">{escape(row.label)}</th>{cells}</tr>')
        parts.append("</tbody></table>")
    return "\n".join([*parts, *(f"<p>{escape(line)}</p>" for line in footer)])


def list_notes(report: Report) -> list[str]:
    notes = (note for _, partition in _list_partitions(report) for note in partition["notes"])
    return [f"Note: {note}" for note in dict.fromkeys(notes)]


def format_source(report: Report) -> str:
    return f"Scored on {report['benchmark']} ({report['data_label']})."


def list_omitted_metrics(report: Report) -> list[str]:
    """Return the names of the metrics that only `all_metrics` shows."""
    omitted = list(_group_by_table(report).values())[1:]
    return list(dict.fromkeys(score["metric"] for scores in omitted for _, score in scores))


def _list_partitions(report: Report) -> Iterator[tuple[str, Report]]:
    """Yield the report of each partition, after the suffix of its labels."""
    yield "", report
    if private := report.get("private"):
        yield " (private)", private


def _list_headlines(report: Report) -> Iterator[str]:
    for suffix, partition in _list_partitions(report):
        if not (score := partition.get("ranking_score")):
            scenes = dict.fromkeys(item["scene"] for item in partition["scores"])
            yield f"No overall score{suffix}. Scored scenes: {', '.join(scenes)}."
            continue
        value, unit = score["value"], score["unit"]
        line = f"{score['title']}{suffix}: {_format_number(value, unit)}"
        if (margin := score.get("margin")) is None:
            line = f"{line} {unit}".rstrip() + " (too few recordings for an interval)"
        else:
            line = f"{line} ± {_format_number(margin, unit)} {unit}".rstrip() + " (95% interval)"
        if (spread := score.get("spread")) is not None:
            line += f", SD over seeds {_format_number(spread, unit)}"
        yield line


def _group_by_table(report: Report) -> dict[str, list[tuple[str, Report]]]:
    """Map each table's title to its scores and their row labels, the ranking metric's first."""
    scores = [
        (score["scene"] + suffix, score)
        for suffix, partition in _list_partitions(report)
        for score in partition["scores"]
    ]
    tables: dict[str, list[tuple[str, Report]]] = {}
    for label, score in scores:
        # Metrics with no horizons share one table.
        title = _format_metric(score) if score["horizon_ms"] else "scene"
        tables.setdefault(title, []).append((label, score))
    ranking_metric = (report.get("ranking_score") or {}).get("metric")
    first = [
        t for t, items in tables.items() if any(s["metric"] == ranking_metric for _, s in items)
    ]
    return {title: tables[title] for title in (*first, *tables)}


def _build_tables(report: Report, all_metrics: bool) -> Iterator[list[_Row]]:
    """Yield each table as its rows, the header first."""
    for title, scores in list(_group_by_table(report).items())[: None if all_metrics else 1]:
        headings = list(dict.fromkeys(_format_heading(score) for _, score in scores))
        by_label: dict[str, list[Report]] = {}
        for label, score in scores:
            by_label.setdefault(label, []).append(score)
        rows = [_Row(title, headings)]
        for label, items in by_label.items():
            details = _DETAIL_LABELS if all_metrics or items[0]["scene"] == OVERALL else {}
            for field, row_label in {"value": label, **details}.items():
                if cells := {
                    _format_heading(item): _format_number(item[field], item["unit"])
                    for item in items
                    if item.get(field) is not None
                }:
                    ordered = [cells.get(heading, "") for heading in headings]
                    rows.append(_Row(row_label, ordered, is_detail=field != "value"))
        yield rows


def _format_metric(score: Report) -> str:
    return f"{score['metric']} ({score['unit']})" if score["unit"] else str(score["metric"])


def _format_heading(score: Report) -> str:
    return f"{score['horizon_ms']} ms" if score["horizon_ms"] else _format_metric(score)


def _format_number(value: float, unit: str) -> str:
    # A diverged model's error can have forty digits.
    if abs(value) >= 1e6 or (unit not in ("m", "cm", "mm") and 0 < abs(value) < 0.1):
        return f"{value:.3g}"
    return f"{value:.1f}" if unit in ("cm", "mm") or abs(value) >= 100 else f"{value:.3f}"
