"""The JSON forms of an entry and of a comparison, for REST and the command line."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, TypedDict

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.inference_cost import Cost
from motionboard.evaluator.results import Score, build_score_list
from motionboard.reporting.cells import build_column_values
from motionboard.reporting.entries import BaseEntry
from motionboard.reporting.exports.table import ExportTable
from motionboard.reporting.levels import Level
from motionboard.reporting.schema import describe_fields_by_docstrings


# A TypedDict, because validating thousands of scores with Pydantic would take most of the time.
class ScoredEntry(TypedDict):
    method: str
    submission_id: int
    owner: str
    level: Level
    verified: bool
    reproduced: bool
    reference: bool
    cost: Cost | None
    paper_url: str
    code_url: str
    submitted_at: datetime | None
    """Null only in a local comparison"""
    scores: list[Score]
    """On a leaderboard, for one scene only"""


class PairedDifference(TypedDict):
    scene: str
    submission_id: int
    baseline_id: int
    value: float
    """The submission's score minus the baseline's"""
    margin: float | None
    """Half the width of its 95% interval"""
    p: float | None
    """Corrected for all pairs, like `margin`"""
    why_no_interval: str | None


class PairedComparison(TypedDict):
    benchmark: str
    data_label: str
    data_hash: str
    metric: str
    horizon_ms: int | None
    entries: list[ScoredEntry]
    differences: list[PairedDifference]


describe_fields_by_docstrings(ScoredEntry, PairedDifference)


def build_paired_comparison(table: ExportTable) -> PairedComparison:
    benchmark, column = table.benchmark, table.view.column
    return PairedComparison(
        benchmark=benchmark.name,
        data_label=benchmark.label,
        data_hash=benchmark.data_hash,
        metric=column.metric.name,
        horizon_ms=column.horizon_ms,
        entries=build_scored_entries(benchmark, table.entries, table.scenes),
        differences=[
            PairedDifference(
                scene=scene,
                submission_id=difference.entry.submission_id,
                baseline_id=difference.baseline.submission_id,
                value=difference.value,
                margin=difference.margin,
                p=difference.p,
                why_no_interval=benchmark.explain_missing_interval(scene, column),
            )
            for scene in table.scenes
            for difference in table.list_differences(scene)
        ],
    )


def build_scored_entries(
    benchmark: Benchmark, entries: Sequence[BaseEntry], scenes: Sequence[str]
) -> list[ScoredEntry]:
    scores: list[list[Any]] = [[] for _ in entries]
    columns = benchmark.protocol.columns
    for scene in scenes:
        # The fields that all entries share are built once, and copied for each entry.
        templates = build_score_list(benchmark, {scene: {column.key: 0 for column in columns}})
        column_values = build_column_values(benchmark, entries, scene, columns)
        for template, values in zip(templates, column_values, strict=True):
            for entry_scores, value, margin, spread in zip(
                scores, values.values, values.margins, values.spreads, strict=True
            ):
                if value is not None:
                    entry_scores.append(score := template.copy())
                    score["value"] = value
                    if margin is not None:
                        score["margin"] = margin
                    if spread is not None:
                        score["spread"] = spread
    return list(map(_build_scored_entry, entries, scores, strict=True))


def _build_scored_entry(entry: BaseEntry, scores: list[Any]) -> ScoredEntry:
    return ScoredEntry(
        method=entry.method,
        submission_id=entry.submission_id,
        owner=entry.owner,
        level=entry.level,
        verified=entry.verified,
        reproduced=entry.reproduced,
        reference=entry.reference,
        cost=entry.cost,
        paper_url=entry.paper_url,
        code_url=entry.code_url,
        submitted_at=entry.submitted_at,
        scores=scores,
    )
