"""The content of an export, independent of its format."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from motionboard.evaluator.benchmark import Benchmark, format_scene_title
from motionboard.evaluator.errors import InvalidInput
from motionboard.evaluator.protocol import OVERALL, Column
from motionboard.evaluator.published import PublishedRows, find_comparable_rows
from motionboard.evaluator.stats.intervals import count_pairs
from motionboard.reporting.cells import ColumnValues, build_column_values
from motionboard.reporting.differences import Difference, build_labels, compute_differences
from motionboard.reporting.entries import BaseEntry
from motionboard.reporting.views import View


class RankingRow(Protocol):
    """What an export reads from a row of a leaderboard."""

    @property
    def rank(self) -> int: ...

    @property
    def tied_with_leader(self) -> bool | None: ...


@dataclass(frozen=True)
class ExportRow:
    label: str
    owner: str
    source: str
    entry: BaseEntry | None = None
    ranking_row: RankingRow | None = None

    @property
    def rank(self) -> str:
        """The rank as text, with "≈" if the entry is statistically tied with the leader."""
        if not (row := self.ranking_row):
            return ""
        return f"{row.rank}≈" if row.tied_with_leader and row.rank > 1 else str(row.rank)


@dataclass(frozen=True)
class ExportTable:
    benchmark: Benchmark
    view: View
    entries: Sequence[BaseEntry]
    rows: Sequence[RankingRow] | None = None
    """The ranking row of each entry, or None for a comparison."""
    with_published: bool = False

    @property
    def is_comparison(self) -> bool:
        return self.rows is None

    @property
    def file_stem(self) -> str:
        parts = [self.benchmark.name, self.view.scene, self.view.term.name]
        return "-".join([*parts, "comparison"] if self.is_comparison else parts)

    @property
    def has_seeds(self) -> bool:
        return any(entry.by_seed for entry in self.entries)

    @cached_property
    def published_rows(self) -> PublishedRows | None:
        if not self.with_published:
            return None
        published_rows = find_comparable_rows(self.benchmark, self.view.term, self.view.scene)
        if published_rows is None:
            raise InvalidInput(
                "Published results are available only for the official dataset with its "
                "published windows, and only for the terms and scenes that its paper reports."
            )
        return published_rows

    @cached_property
    def columns(self) -> list[Column]:
        """With published rows, only the paper's metrics, so that similar ones are not confused."""
        return [
            column
            for column in self.view.columns
            if not self.published_rows
            or column == self.view.column
            or column.metric.name in self.published_rows.metrics
        ]

    @property
    def scenes(self) -> list[str]:
        """The view's scene or, for the overall view, all of them."""
        if self.view.scene == OVERALL:
            return [*self.benchmark.board_scenes[1:], OVERALL]
        return [self.view.scene]

    @cached_property
    def labels(self) -> dict[BaseEntry, str]:
        if self.is_comparison:
            return build_labels(self.entries)
        return {entry: entry.method for entry in self.entries}

    @cached_property
    def export_rows(self) -> list[ExportRow]:
        rows: Sequence[RankingRow | None] = self.rows or [None] * len(self.entries)
        export_rows = [
            ExportRow(self.labels[entry], entry.owner, entry.source, entry, row)
            for entry, row in zip(self.entries, rows, strict=True)
        ]
        if published_rows := self.published_rows:
            export_rows += [
                ExportRow(method, published_rows.paper_by_method[method].short, "published")
                for method in published_rows.list_methods(self.view.scene)
            ]
        return export_rows

    @cached_property
    def sources(self) -> set[str]:
        return {row.source for row in self.export_rows}

    def get_column_values(
        self, scene: str, columns: Sequence[Column], *, intervals: bool = True
    ) -> list[ColumnValues]:
        """Return the values of each column, with one value per export row."""
        benchmark, entries = self.benchmark, self.entries
        scored = build_column_values(benchmark, entries, scene, columns, intervals=intervals)
        if not (published_rows := self.published_rows):
            return scored
        rows = [
            published_rows.results[m].get(scene, {})
            for m in published_rows.list_methods(self.view.scene)
        ]
        return [v.with_published([v.column.get_value(row) for row in rows]) for v in scored]

    def get_true_values(self, scene: str) -> dict[Column, float | None]:
        """Return the true motion's value for each of `columns`. It is empty if there are none."""
        if not self.benchmark.has_ground_truth_values(scene, self.columns):
            return {}
        return {c: self.benchmark.get_ground_truth_value(scene, c) for c in self.columns}

    def list_differences(self, scene: str) -> list[Difference]:
        if not self.is_comparison:
            return []
        return compute_differences(self.benchmark, self.entries, scene, self.view.column)

    @property
    def caption(self) -> str:
        view = self.view
        by_rank = not self.is_comparison and view.sort == "rank"
        order_text = f", in order of {view.column.title}" if by_rank else ""
        return (
            f"{self.benchmark.name} ({self.benchmark.label}). "
            f"{format_scene_title(view.scene)}, {view.term.title.lower()}{order_text}."
            + self.filter_note
        )

    @property
    def filter_note(self) -> str:
        level = self.view.min_level
        return "" if level == "predictions" else f" Entries below the level {level} are omitted."

    @property
    def interval_note(self) -> str:
        if reason := self.benchmark.explain_missing_interval(self.view.scene, self.view.column):
            return reason
        tie_note = "" if self.is_comparison else " ≈ marks a statistical tie with the first entry."
        notes = self.benchmark.protocol.scene_notes
        scene_text = "".join(f" {notes[scene]}" for scene in self.scenes if scene in notes)
        return f"± gives a 95% interval, clustered by recording.{tie_note}{scene_text}"

    @property
    def difference_note(self) -> str:
        column, pairs = self.view.column, count_pairs(len(self.entries))
        correction = f" Intervals and p are corrected for all {pairs} pairs." if pairs > 1 else ""
        return f"Paired differences in {column.title} ({column.metric.unit}).{correction}"

    @property
    def published_note(self) -> str:
        if not self.published_rows:
            return ""
        return (
            f"Published rows are from {self.published_rows.citation} and were not scored here, "
            f"so no value is marked as the best. {self.published_rows.note}"
        )
