"""Caches each board's public results in memory, and refreshes only the changed entries."""

import threading
from dataclasses import dataclass

import numpy as np

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.protocol import Indices
from motionboard.reporting.levels import LEVELS, Level
from motionboard.store.boards.service import find_board, list_benchmarks, load_board_benchmark
from motionboard.store.leaderboard.entries import load_entries
from motionboard.store.leaderboard.entry_index import EntryIndex
from motionboard.store.leaderboard.final_ranking import compute_final_ids
from motionboard.store.site import Site
from motionboard.store.tables import Board, Submission


@dataclass(frozen=True, eq=False)
class Standings:
    entry_index: EntryIndex
    revision: int
    required_level: Level = "predictions"
    final_ids: Indices | None = None
    """On the private partition, only these submissions and the reference entries are ranked."""

    def get_history_rows(self, scene: str, min_level: Level) -> Indices:
        """Return the rows of the public results in `scene` from `min_level` up, oldest first."""
        attributes = self.entry_index.attributes
        mask = attributes["public"] & self.entry_index.get_scene_mask(scene)
        mask &= self.entry_index.get_level_mask(
            max(min_level, self.required_level, key=LEVELS.index)
        )
        if self.final_ids is not None:
            mask &= attributes["reference"] | np.isin(attributes["id"], self.final_ids)
        rows = np.flatnonzero(mask)
        ids = attributes["id"][rows]
        by_age = np.argsort(ids, kind="stable")
        return rows[by_age]

    def get_latest_rows(self, scene: str, min_level: Level) -> Indices:
        """Return the index row of the latest public result of each participant and method.

        The level filter applies first, so a later result of a lower level hides no earlier one.
        """
        rows = self.get_history_rows(scene, min_level)[::-1]
        _, newest = np.unique(self.entry_index.attributes["identity"][rows], return_index=True)
        return rows[np.sort(newest)][::-1]


class StandingsCache:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._cached: dict[tuple[int, bool], Standings] = {}
        self._refresh_lock = threading.RLock()

    def get_standings(self, benchmark: Benchmark, board: Board) -> Standings:
        """Return the standings at `board.revision` or at a later revision."""
        standings = self._cached.get(key := (board.id, benchmark.is_private))
        if standings and standings.revision >= board.revision:
            return standings
        with self._refresh_lock:
            standings = self._cached.get(key) or Standings(EntryIndex(benchmark), -1)
            if standings.revision < board.revision:
                standings = self._cached[key] = self._refresh_standings(standings, board)
            return standings

    def preload_standings(self) -> None:
        """Load every board that is not archived, so that no request has to read all its scores."""
        for benchmark in list_benchmarks(self._site):
            if (board := find_board(self._site, benchmark)) and not board.archived:
                for partition in benchmark.partitions:
                    self.get_standings(partition, board)

    def _refresh_standings(self, standings: Standings, board: Board) -> Standings:
        changed = Submission.board_id == board.id, Submission.revision > standings.revision
        benchmark, final_ids = standings.entry_index.benchmark, None
        entry_index = standings.entry_index.with_entries(
            load_entries(self._site, benchmark, *changed)
        )
        if benchmark.is_private:
            final_ids = compute_final_ids(
                self.get_standings(load_board_benchmark(self._site, board), board).entry_index,
                board,
            )
        return Standings(entry_index, board.revision, board.min_level, final_ids)
