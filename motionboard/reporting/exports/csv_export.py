"""CSV export at full precision. A comparison has one row per scene and entry."""

import csv
import io
from collections.abc import Iterator, Mapping

from motionboard.evaluator.stats.intervals import count_pairs
from motionboard.reporting.exports.table import ExportTable

_COST_COLUMNS = ("parameters", "multiply_accumulates", "ms_per_window", "device")


def format_csv(table: ExportTable) -> str:
    keys = [column.key for column in table.columns]
    test_columns = ["like_leader"]
    if table.is_comparison:
        baselines = [f"minus_{entry.submission_id}" for entry in table.entries[:-1]]
        test_columns = ["compared", "pairs_allowed_for"]
        test_columns += [name + suffix for name in baselines for suffix in ("", ".margin", ".p")]
    headings = [
        *("rank", "method", "owner", "submission_id", "verified", "benchmark", "data", "scene"),
        *keys,
        *("reference", *_COST_COLUMNS, "source", *test_columns),
        *(f"{column.key}.margin" for column in table.columns if column.metric.per_window),
        *(f"{key}.spread" for key in keys),
        *(() if table.is_comparison else ("ranked_by", "min_level")),
    ]
    writer = csv.DictWriter(text := io.StringIO(), headings, extrasaction="ignore")
    writer.writeheader()
    for scene in table.scenes if table.is_comparison else [table.view.scene]:
        writer.writerows(_build_rows(table, scene))
    return text.getvalue()


def _build_rows(table: ExportTable, scene: str) -> Iterator[dict[str, object]]:
    shared = {"benchmark": table.benchmark.name, "data": table.benchmark.label, "scene": scene}
    shared |= {"ranked_by": table.view.column.key, "min_level": table.view.min_level}
    differences, pair_count = table.list_differences(scene), count_pairs(len(table.entries))
    scores: dict[str, list[float | None]] = {}
    for column, values, _, margins, spreads in table.get_column_values(scene, table.columns):
        scores |= {column.key: values, f"{column.key}.margin": margins}
        scores[f"{column.key}.spread"] = spreads
    for export_row, *row_scores in zip(table.export_rows, *scores.values(), strict=True):
        row: dict[str, object] = {"method": export_row.label, "owner": export_row.owner}
        row["source"] = export_row.source
        if entry := export_row.entry:
            cost: Mapping[str, object] = entry.cost or {}
            row |= {**cost, "submission_id": entry.submission_id}
            row |= {"verified": entry.verified, "reference": entry.reference}
        if ranked := export_row.ranking_row:
            row |= {"rank": ranked.rank, "like_leader": ranked.tied_with_leader}
        row = {heading: _escape_formula(value) for heading, value in row.items()} | shared
        for difference in (d for d in differences if d.entry is entry):
            name = f"minus_{difference.baseline.submission_id}"
            row[name] = difference.value
            row |= {f"{name}.margin": difference.margin, f"{name}.p": difference.p}
            row |= {"compared": difference.column.key, "pairs_allowed_for": pair_count}
        row.update(zip(scores, row_scores, strict=True))
        yield row
    if true_values := table.get_true_values(scene):
        true_scores = {c.key: value for c, value in true_values.items()}
        yield {"method": "True motion", "source": "truth", **shared, **true_scores}


def _escape_formula(value: object) -> object:
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
