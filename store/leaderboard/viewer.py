"""Serves single test windows of some entries, as far as the trust rules allow the viewer."""

import io
import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import NotFound, format_list
from motionboard.evaluator.names import find_name, resolve_name
from motionboard.evaluator.protocol import Column, Floats, Indices
from motionboard.evaluator.scenes import Group, Scene
from motionboard.reporting.viewer import BaseWindowViewer, Motion
from motionboard.store.boards.service import get_board
from motionboard.store.challenges.data_access import require_input_access
from motionboard.store.challenges.visibility import can_see_private, is_author
from motionboard.store.errors import Conflict, Forbidden
from motionboard.store.evaluations.analysis import read_predicted_window
from motionboard.store.evaluations.service import load_window_errors
from motionboard.store.leaderboard.entries import Entry
from motionboard.store.site import Site
from motionboard.store.tables import User

# Until the close, a rival gets every tenth window, so that it cannot submit the entry as its own.
_SAMPLE_STRIDE = 10
# A scene with fewer windows shows a rival none, which bounds the share of any scene at a fifth.
_MIN_SAMPLED_WINDOW_COUNT = 5


class WindowViewer(BaseWindowViewer[Entry]):
    """Restricts the values of the windows' errors like the futures."""

    def __init__(
        self,
        site: Site,
        viewer: User | None,
        benchmark: Benchmark,
        entries: Sequence[Entry],
        column: Column | None = None,
    ) -> None:
        self._site = site
        super().__init__(benchmark, entries, column)
        board = get_board(site, benchmark)
        self._can_see_futures = require_input_access(site, viewer, board).futures
        has_rival_entry = not all(
            e.reference or is_author(site, viewer, e.owner_id, e.team_id) for e in entries
        )
        # Whoever saw every public window would know the private ones.
        self.hides_window_indices = benchmark.private is not None and not can_see_private(
            viewer, board
        )
        # A board that serves its answers and has no deadline is not a competition.
        is_competition = board.closes_at is not None or not self._can_see_futures
        self._protects_entry = (
            has_rival_entry and is_competition and not can_see_private(viewer, board)
        )
        self.sampled = any(
            len(self._get_visible_indices(group)) < len(self._get_stored_indices(group))
            for group in self._shared_groups.values()
        )

    def get_window_scene(self, scene_name: str, index: int) -> Scene:
        """Return the scene that stores window `index`, or raise if the viewer may not see it."""
        group = self.scenes.get(find_name(scene_name, self.scenes) or scene_name)
        if not self.scenes and self.sampled:
            raise Forbidden("The motion of another account's entry is shown after the close.")
        if group is None:
            raise NotFound(
                f"The viewer's scenes for these entries are {format_list(self.scenes, 20)}."
            )
        visible = self._get_visible_indices(group)
        choices = format_list(visible, 20)
        existing = visible if self.hides_window_indices else self._get_stored_indices(group)
        if index not in existing.tolist():
            raise NotFound(f"The viewer has no window {index} in {scene_name}, only {choices}.")
        if index not in visible:
            raise Forbidden(
                f"Until the benchmark closes, only every {_SAMPLE_STRIDE}th window of another "
                f"account's entry is shown: {choices} in {scene_name}."
            )
        return group.scene

    def load_motion(self, scene_name: str, index: int) -> Motion:
        self.get_window_scene(scene_name, index)
        if pending := next((entry for entry in self.entries if not entry.analysed), None):
            raise Conflict(f"The motion of submission {pending.submission_id} is not ready.")
        return super().load_motion(resolve_name("scene", scene_name, self.scenes), index)

    def _read_predictions(self, scene: Scene, row: int) -> list[Floats]:
        return [
            read_predicted_window(self._site, self._benchmark, entry.submission_id, scene, row)
            for entry in self.entries
        ]

    def _get_visible_indices(self, group: Group) -> Indices:
        """Return the indices of the windows of `group` that this viewer may see."""
        stored = self._get_stored_indices(group)
        if self._protects_entry and len(group) < _MIN_SAMPLED_WINDOW_COUNT:
            return stored[:0]
        if self.hides_window_indices:
            return stored[::_SAMPLE_STRIDE]
        if self._protects_entry:
            # A stochastic benchmark stores only a sample of its windows to begin with.
            return stored[:: math.ceil(_SAMPLE_STRIDE * len(stored) / len(group))]
        return stored

    @cached_property
    def _window_errors(self) -> Sequence[Mapping[str, Floats]]:
        stored = (load_window_errors(self._site, entry.evaluation_id) for entry in self.entries)
        return [np.load(io.BytesIO(content)) for content in stored]
