"""An entry's scores, in the compact form that boards, comparisons and charts use."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from itertools import repeat
from statistics import fmean, stdev

import numpy as np

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.inference_cost import Cost
from motionboard.evaluator.protocol import OVERALL, Column, Floats, Protocol, Values
from motionboard.reporting.levels import Level, compute_level


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class BaseEntry:
    """A method's scores. The defaults describe local predictions, which no site has stored."""

    submission_id: int
    """In a local comparison, this is the entry's position, counted from 1."""
    method: str
    values: dict[str, Floats]
    """Each covered scene has a value or NaN at each index of `get_column_positions`."""
    recording_means: Floats | None
    by_seed: list[Values] = field(default_factory=list)
    """These are the scores of each seed, if `values` is a mean over several seeds."""
    owner: str = ""
    """The author and the two links are redacted for an anonymous entry."""
    paper_url: str = ""
    code_url: str = ""
    verified: bool = False
    reproduced: bool = False
    cost: Cost | None = None
    submitted_at: datetime | None = None

    @property
    def reference(self) -> bool:
        return False

    @property
    def level(self) -> Level:
        return compute_level(
            verified=self.verified, reproduced=self.reproduced, reference=self.reference
        )

    @property
    def source(self) -> str:
        return "local"

    @property
    def directions(self) -> int:
        return self.cost.get("directions", 0) if self.cost else 0

    def compute_spread(self, scene: str, column: Column) -> float | None:
        """The standard deviation over seeds."""
        if not self.by_seed or column.get_value(self.by_seed[0].get(scene, {})) is None:
            return None
        return stdev(fmean(seed[scene][part.key] for part in column.parts) for seed in self.by_seed)


@cache
def get_column_positions(protocol: Protocol) -> dict[str, int]:
    columns = protocol.columns + protocol.plausibility_columns
    return {column.key: position for position, column in enumerate(columns)}


def build_value_table(protocol: Protocol, entries: Sequence[BaseEntry], scene: str) -> Floats:
    """Return the values in `scene` with shape (entries, columns), and NaN for missing ones."""
    missing = np.full(len(get_column_positions(protocol)), np.nan)
    return np.array([entry.values.get(scene, missing) for entry in entries]).reshape(
        -1, len(missing)
    )


def select_column_values(table: Floats, protocol: Protocol, column: Column) -> Floats:
    """Return one column of `table`, or the mean over horizons if `column` has no horizon."""
    positions = [get_column_positions(protocol)[part.key] for part in column.parts]
    means: Floats = table[:, positions].mean(axis=1)
    return means


def select_recording_means(
    benchmark: Benchmark, entries: Sequence[BaseEntry], scene: str, columns: Sequence[Column]
) -> Floats:
    """Return means of shape (columns, entries, recordings of `scene`), NaN where missing."""
    rows = [benchmark.protocol.get_window_column_slice(column) for column in columns]
    first, last = min(row.start for row in rows), max(row.stop for row in rows)
    recordings = benchmark.clusters[scene].recordings
    missing = np.full((last - first, recordings.stop - recordings.start), np.nan)
    entry_means = [
        missing if entry.recording_means is None else entry.recording_means[first:last, recordings]
        for entry in entries
    ]
    table = np.array(entry_means).reshape(-1, *missing.shape)
    return np.stack([table[:, row.start - first : row.stop - first].mean(axis=1) for row in rows])


def build_scene_rows(
    benchmark: Benchmark, scores: Values, plausibility: Values
) -> dict[str, Floats]:
    keys = get_column_positions(benchmark.protocol)
    rows = {}
    for scene in (*benchmark.board_scenes[1:], OVERALL):
        if scene in scores:
            values = scores[scene] | plausibility.get(scene, {})
            rows[scene] = np.fromiter(map(values.get, keys, repeat(np.nan)), float, len(keys))
    return rows
