"""Builds the cells of a score table, each with its value, interval and rank in its column."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.protocol import Column, Floats, Indices, Metric
from motionboard.evaluator.published import PublishedRows
from motionboard.reporting.entries import (
    BaseEntry,
    build_value_table,
    select_column_values,
    select_recording_means,
)


class Cell(NamedTuple):
    column: Column
    value: float | None
    rank: int = 0
    """The rank is 1 for the best value in the column, 2 for the second best and otherwise 0."""
    margin: float | None = None
    """The margin is half the width of the 95% interval."""
    spread: float | None = None

    @property
    def text(self) -> str:
        return format_value(self.column.metric, self.value)


class ColumnValues(NamedTuple):
    """Holds a column as parallel lists, so that a large export creates no object per cell."""

    column: Column
    values: list[float | None]
    ranks: list[int]
    margins: list[float | None]
    spreads: list[float | None]

    @property
    def cells(self) -> Iterator[Cell]:
        return map(Cell, repeat(self.column), self.values, self.ranks, self.margins, self.spreads)

    def with_published(self, published: Sequence[float | None]) -> ColumnValues:
        """Return a copy with a paper's `published` values appended.

        They are not ranked, so no value is: a best mark could be worse than a published value.
        """
        missing = [None] * len(published)
        return ColumnValues(
            self.column,
            [*self.values, *published],
            [0] * (len(self.values) + len(published)),
            [*self.margins, *missing],
            [*self.spreads, *missing],
        )


def format_value(metric: Metric, value: float | None) -> str:
    """Format `value` for `metric`. An integer from a paper gets no added decimals."""
    return str(value) if isinstance(value, int) else metric.format_value(value)


def build_column_values(
    benchmark: Benchmark,
    entries: Sequence[BaseEntry],
    scene: str,
    columns: Sequence[Column],
    *,
    all_sort_keys: Floats | None = None,
    intervals: bool = True,
) -> list[ColumnValues]:
    """Return each column, ranked among `entries` or `all_sort_keys` of shape (entries, columns)."""
    protocol = benchmark.protocol
    table = build_value_table(protocol, entries, scene)
    margins = compute_margins(benchmark, entries, scene, columns) if intervals else {}
    seeded = [(index, entry) for index, entry in enumerate(entries) if entry.by_seed]
    missing: list[float | None] = [None] * len(entries)
    column_values = []
    for position, column in enumerate(columns):
        values = select_column_values(table, protocol, column)
        sort_keys = compute_sort_keys(benchmark, scene, column, values)
        top_ranks = _compute_top_ranks(
            sort_keys, sort_keys if all_sort_keys is None else all_sort_keys[:, position].copy()
        )
        spreads = missing.copy()
        for index, entry in seeded:
            spreads[index] = entry.compute_spread(scene, column)
        ranks = (top_ranks * column.metric.is_rankable).tolist()
        optional_values = _to_optional_floats(values)
        column_margins = margins.get(column, missing)
        column_values.append(ColumnValues(column, optional_values, ranks, column_margins, spreads))
    return column_values


def build_cells(
    benchmark: Benchmark,
    entries: Sequence[BaseEntry],
    scene: str,
    columns: Sequence[Column],
    *,
    all_sort_keys: Floats | None = None,
) -> list[list[Cell]]:
    """Return one row of cells for each entry."""
    column_values = build_column_values(
        benchmark, entries, scene, columns, all_sort_keys=all_sort_keys
    )
    return list(map(list, zip(*(values.cells for values in column_values), strict=True)))


def build_cell(benchmark: Benchmark, entry: BaseEntry, scene: str, column: Column) -> Cell:
    return build_cells(benchmark, [entry], scene, [column])[0][0]


def build_published_cells(
    rows: PublishedRows, scene: str, columns: Sequence[Column]
) -> dict[str, list[Cell]]:
    """Return the published cells in `scene`, keyed by method name."""
    return {
        method: [Cell(column, column.get_value(rows.results[method][scene])) for column in columns]
        for method in rows.list_methods(scene)
    }


def compute_margins(
    benchmark: Benchmark, entries: Sequence[BaseEntry], scene: str, columns: Sequence[Column]
) -> dict[Column, list[float | None]]:
    """Return the margin of each entry in each column, or None where it has no interval."""
    margins: dict[Column, list[float | None]] = {c: [None] * len(entries) for c in columns}
    if estimable := [
        column for column in columns if not benchmark.explain_missing_interval(scene, column)
    ]:
        means = select_recording_means(benchmark, entries, scene, estimable)
        half_widths = benchmark.clusters[scene].estimate_mean(means).compute_margin()
        margins.update(zip(estimable, map(_to_optional_floats, half_widths), strict=True))
    return margins


def compute_sort_keys(benchmark: Benchmark, scene: str, column: Column, values: Floats) -> Floats:
    """Return keys for which lower is better, rounded to float32 so that machines agree on ties."""
    if column.metric.better != "lower":
        values = np.abs(values - (benchmark.get_ground_truth_value(scene, column) or 0))
    mantissa, exponent = np.frexp(values)
    sort_keys: Floats = np.ldexp(mantissa.astype(np.float32).astype(np.float64), exponent)
    return sort_keys


def _compute_top_ranks(sort_keys: Floats, all_sort_keys: Floats) -> Indices:
    """Return 1 for the lowest of `all_sort_keys`, 2 for the second lowest and otherwise 0."""
    best = np.nanmin(all_sort_keys, initial=np.inf)
    second = np.min(all_sort_keys, initial=np.inf, where=all_sort_keys > best)
    top_ranks: Indices = (sort_keys == best) + 2 * (sort_keys == second)
    return top_ranks


def _to_optional_floats(values: Floats) -> list[float | None]:
    floats: list[float | None] = values.tolist()
    for index in np.flatnonzero(~np.isfinite(values)):
        floats[index] = None
    return floats
