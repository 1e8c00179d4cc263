"""Indexes a board's entries in arrays, of which a change recomputes only the changed rows."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from copy import copy
from functools import lru_cache
from itertools import count
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.protocol import Column, Floats, Indices
from motionboard.reporting.cells import compute_sort_keys
from motionboard.reporting.entries import (
    build_value_table,
    select_column_values,
    select_recording_means,
)
from motionboard.reporting.levels import LEVELS, Level
from motionboard.store.leaderboard.entries import Entry

# At 10,000 entries, most take 80 kB, and none more than a few MB.
_MAX_CACHED_ARRAYS = 64
_FLAGS = "public", "reference", "is_eligible", "final", "anonymous_at_close"
_KEYS = "id", "identity", "participant", "level"
_ATTRIBUTES_DTYPE = np.dtype([*((key, int) for key in _KEYS), *((flag, bool) for flag in _FLAGS)])

_Rows = NDArray[Any]


class EntryIndex:
    """Is immutable, so threads can share it. An entry keeps its row in every later index."""

    def __init__(self, benchmark: Benchmark) -> None:
        self.benchmark = benchmark
        self.entries: list[Entry] = []
        self._row_by_submission_id: dict[int, int] = {}
        self._versions: Indices = np.zeros(0, np.intp)
        # Every later copy of the index shares these.
        self._next_version = count().__next__
        self._identities = defaultdict[Hashable, int](count().__next__)
        self._array_cache = lru_cache(_MAX_CACHED_ARRAYS)(lambda *_: list[tuple[Indices, _Rows]]())

    def with_entries(self, changed: Iterable[Entry]) -> Self:
        """Return a copy with `changed` applied. A new entry must be public or eligible."""
        updated, rows = copy(self), []
        updated.entries = self.entries.copy()
        row_by_id = updated._row_by_submission_id = self._row_by_submission_id.copy()
        for entry in changed:
            if entry.public or entry.is_eligible or entry.submission_id in row_by_id:
                rows.append(row := row_by_id.setdefault(entry.submission_id, len(updated.entries)))
                updated.entries[row : row + 1] = [entry]
        updated._versions = np.resize(self._versions, len(updated.entries))
        updated._versions[rows] = self._next_version()
        return updated

    def get_entries(self, rows: Indices) -> list[Entry]:
        return [self.entries[row] for row in rows.tolist()]

    @property
    def attributes(self) -> NDArray[np.void]:
        """This array has each entry's `_KEYS` and `_FLAGS`. `level` is an index into `LEVELS`."""

        def build_record(entry: Entry) -> tuple[int, ...]:
            flags = (getattr(entry, flag) for flag in _FLAGS)
            identity_index = self._identities[entry.identity]
            level_index = LEVELS.index(entry.level)
            return entry.submission_id, identity_index, entry.participant_key, level_index, *flags

        return self._get_cached_array(
            lambda entries: np.array(list(map(build_record, entries)), _ATTRIBUTES_DTYPE),
            "attributes",
        )

    def get_level_mask(self, min_level: Level) -> NDArray[np.bool]:
        mask: NDArray[np.bool] = self.attributes["level"] >= LEVELS.index(min_level)
        return mask

    def get_scene_mask(self, scene: str) -> NDArray[np.bool]:
        return self._get_cached_array(
            lambda entries: np.array([scene in entry.values for entry in entries], bool),
            "covers",
            scene,
        )

    def get_values(self, scene: str, column: Column) -> Floats:
        protocol = self.benchmark.protocol

        def compute_rows(entries: Sequence[Entry]) -> _Rows:
            return select_column_values(
                build_value_table(protocol, entries, scene), protocol, column
            )

        return self._get_cached_array(compute_rows, "values", scene, column)

    def get_sort_keys(self, scene: str, columns: tuple[Column, ...]) -> Floats:
        """Return the sort keys in `scene`, with shape (entries, columns)."""
        benchmark, protocol = self.benchmark, self.benchmark.protocol

        def compute_rows(entries: Sequence[Entry]) -> _Rows:
            table = build_value_table(protocol, entries, scene)
            sort_keys = [
                compute_sort_keys(
                    benchmark, scene, column, select_column_values(table, protocol, column)
                )
                for column in columns
            ]
            return np.stack(sort_keys, axis=1)

        return self._get_cached_array(compute_rows, "sort_keys", scene, columns)

    def compute_p_values(self, other: Entry, scene: str, column: Column) -> Floats:
        """Return the p-value of each entry's paired test with `other`, or NaN without data."""

        def compute_rows(entries: Sequence[Entry]) -> _Rows:
            [means] = select_recording_means(self.benchmark, [other, *entries], scene, [column])
            p, finite = np.full(len(means), np.nan), np.isfinite(means).all(axis=1)
            if finite[0]:
                paired = self.benchmark.clusters[scene].estimate_mean(means[finite] - means[0])
                p[finite] = paired.compute_p_value()
            return p[1:]

        # An old result gets its recordings' means, and newer metrics, only once it is analysed.
        version_key = other.evaluation_id, other.recording_means is None, other.protocol_version
        return self._get_cached_array(compute_rows, "p", *version_key, scene, column)

    def _get_cached_array(
        self, compute_rows: Callable[[Sequence[Entry]], _Rows], *key: Hashable
    ) -> _Rows:
        """Return the array cached under `key`, after recomputing the rows that have changed."""
        latest = self._array_cache(*key)
        versions, cached = latest[0] if latest else (self._versions[:0], compute_rows([]))
        if versions is self._versions:
            return cached
        shared, is_stale = min(len(versions), len(self.entries)), np.ones(len(self.entries), bool)
        is_stale[:shared] = versions[:shared] != self._versions[:shared]
        array = np.empty((len(self.entries), *cached.shape[1:]), cached.dtype)
        array[:shared] = cached[:shared]
        array[is_stale] = compute_rows(self.get_entries(np.flatnonzero(is_stale)))
        latest[:] = [(self._versions, array)]
        return array
