"""Ranks a board's entries, using only what the protocol says about its metrics."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from motionboard.evaluator.protocol import Flags, Floats, Indices
from motionboard.evaluator.stats.intervals import find_ties_with_leader
from motionboard.reporting import cells
from motionboard.reporting.views import View
from motionboard.store.leaderboard.cache import Standings
from motionboard.store.leaderboard.entries import Entry


@dataclass(frozen=True)
class Row:
    rank: int
    entry: Entry
    value: float
    margin: float | None
    tied_with_leader: bool | None
    """True means no significant difference from the leader, and None that no test is possible."""


class Ranking:
    """Ranks the finite results of one view of a board. `get_ranking` caches instances."""

    def __init__(self, standings: Standings, view: View) -> None:
        self.view, self._entry_index = view, standings.entry_index
        self.benchmark = benchmark = standings.entry_index.benchmark
        rows = standings.get_latest_rows(view.scene, view.min_level)
        values = self._entry_index.get_values(view.scene, view.column)[rows]
        sort_keys = cells.compute_sort_keys(benchmark, view.scene, view.column, values)
        order = np.argsort(sort_keys, kind="stable")[: np.isfinite(sort_keys).sum()]
        # Every array here is in order of rank, and the older of two equals comes first.
        self._index_rows: Indices = rows[order]
        self.values: Floats = values[order]
        self._ranks = np.searchsorted(sort_keys[order], sort_keys[order]) + 1

    def __len__(self) -> int:
        return len(self.values)

    def list_top_entries(self, limit: int | None = None) -> list[Entry]:
        return self._entry_index.get_entries(self._index_rows[:limit])

    def list_references(self) -> list[Entry]:
        is_reference = self._entry_index.attributes["reference"][self._index_rows]
        return self._entry_index.get_entries(self._index_rows[is_reference])

    def find_row(self, submission_id: int) -> Row | None:
        return next(iter(self._build_rows(np.flatnonzero(self._ids == submission_id))), None)

    def list_rows(self, page: slice) -> list[Row]:
        return self._build_rows(self._order[page])

    def build_cells(self, page: slice) -> list[list[cells.Cell]]:
        """Return the cells of the rows in `page`, with ranks among all ranked entries."""
        scene, columns = self.view.scene, self.view.columns
        entries = self._entry_index.get_entries(self._index_rows[self._order[page]])
        sort_keys = self._entry_index.get_sort_keys(scene, columns)[self._index_rows]
        return cells.build_cells(self.benchmark, entries, scene, columns, all_sort_keys=sort_keys)

    def _build_rows(self, indices: Indices) -> list[Row]:
        entries, column = self._entry_index.get_entries(self._index_rows[indices]), self.view.column
        margins = cells.compute_margins(self.benchmark, entries, self.view.scene, [column])[column]
        tested, tied = self._leader_comparison
        ties = [bool(tied[index]) if tested[index] else None for index in indices]
        ranks, values = self._ranks[indices].tolist(), self.values[indices].tolist()
        return list(map(Row, ranks, entries, values, margins, ties, strict=True))

    @property
    def _ids(self) -> Indices:
        ids: Indices = self._entry_index.attributes["id"][self._index_rows]
        return ids

    @cached_property
    def _order(self) -> Indices:
        order: Indices = np.arange(len(self))
        if self.view.sort == "method":
            names = np.array([entry.method.casefold() for entry in self.list_top_entries()], object)
            order = np.argsort(names, kind="stable")
        elif self.view.sort == "submitted":
            order = np.argsort(-self._ids)
        return order[::-1] if self.view.reverse else order

    @cached_property
    def _leader_comparison(self) -> tuple[Flags, Flags]:
        """These masks mark the testable entries, and those that are tied with the leader."""
        scene, column = self.view.scene, self.view.column
        tied = np.zeros(len(self), bool)
        if not len(self) or self.benchmark.explain_missing_interval(scene, column):
            return tied, tied
        [leader] = self.list_top_entries(1)
        p = self._entry_index.compute_p_values(leader, scene, column)[self._index_rows]
        tested = np.isfinite(p)
        if not tested[0]:
            return tied, tied
        tied[tested] = find_ties_with_leader(p[tested], 0)
        # Entries that share the first rank may still differ steadily in their last bits.
        return tested, tied | (self._ranks == 1)


@lru_cache(maxsize=64)
def get_ranking(standings: Standings, view: View) -> Ranking:
    """Return a cached ranking, since the board, home page, badges and entry pages share it."""
    return Ranking(standings, view)
