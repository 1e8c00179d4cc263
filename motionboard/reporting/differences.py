"""Compares a few entries with tests that are paired by recording."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import InvalidInput
from motionboard.evaluator.protocol import Column
from motionboard.evaluator.stats.intervals import count_pairs
from motionboard.reporting.entries import (
    BaseEntry,
    build_value_table,
    select_column_values,
    select_recording_means,
)

MAX_ENTRIES = 6


@dataclass(frozen=True)
class Difference:
    """Holds `entry` minus `baseline`. `margin` and `p` are corrected for all compared pairs."""

    scene: str
    column: Column
    entry: BaseEntry
    baseline: BaseEntry
    value: float
    margin: float | None
    p: float | None

    @property
    def is_significant(self) -> bool | None:
        return None if self.margin is None else abs(self.value) > self.margin

    @property
    def text(self) -> str:
        format_value = self.column.metric.format_value
        margin = "" if self.margin is None else f" ± {format_value(self.margin)}"
        return ("+" if self.value > 0 else "") + format_value(self.value) + margin

    @property
    def p_text(self) -> str:
        return "–" if self.p is None else "< 0.001" if self.p < 0.001 else f"{self.p:.3f}"


def build_labels(entries: Sequence[BaseEntry]) -> dict[BaseEntry, str]:
    """Return each entry's method name, with its submission id if the name is not unique."""
    name_counts = Counter(entry.method.casefold() for entry in entries)
    return {
        entry: entry.method
        + (f" #{entry.submission_id}" if name_counts[entry.method.casefold()] > 1 else "")
        for entry in entries
    }


def list_shared_scenes(benchmark: Benchmark, entries: Sequence[BaseEntry]) -> list[str]:
    """Return the scenes that all `entries` have, with the overall scene first."""
    return [
        scene for scene in benchmark.board_scenes if all(scene in entry.values for entry in entries)
    ]


def require_shared_scenes(benchmark: Benchmark, entries: Sequence[BaseEntry]) -> list[str]:
    """Return `list_shared_scenes`, or raise `InvalidInput` if it is empty."""
    if not (scenes := list_shared_scenes(benchmark, entries)):
        raise InvalidInput("These entries have no scene in common, so they cannot be compared.")
    return scenes


def compute_differences(
    benchmark: Benchmark, entries: Sequence[BaseEntry], scene: str, column: Column
) -> list[Difference]:
    """Return each entry minus each earlier one, where both have a value in `column`."""
    table = build_value_table(benchmark.protocol, entries, scene)
    values = select_column_values(table, benchmark.protocol, column)
    earlier, later = map(list, zip(*combinations(range(len(entries)), 2), strict=True))
    margins = p_values = [math.nan] * len(later)
    if not benchmark.explain_missing_interval(scene, column):
        [means] = select_recording_means(benchmark, entries, scene, [column])
        paired = benchmark.clusters[scene].estimate_mean(means[later] - means[earlier])
        pair_count = count_pairs(len(entries))
        margins = paired.compute_margin(pair_count).tolist()
        p_values = paired.compute_p_value(pair_count).tolist()
    return [
        Difference(
            scene,
            column,
            entries[index],
            entries[baseline_index],
            value,
            *((margin, p) if math.isfinite(margin) else (None, None)),
        )
        for index, baseline_index, margin, p in zip(later, earlier, margins, p_values, strict=True)
        if math.isfinite(value := float(values[index] - values[baseline_index]))
    ]
