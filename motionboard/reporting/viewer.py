"""Selects and reads the windows that the motion viewer shows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.protocol import Column, Floats, Indices
from motionboard.evaluator.scenes import Group, Scene
from motionboard.reporting.differences import list_shared_scenes
from motionboard.reporting.entries import BaseEntry

MAX_WINDOW_DIFFERENCES = 8


@dataclass(frozen=True)
class WindowDifference:
    """Describes a window in which the entries' errors differ widely."""

    scene: str
    index: int
    id: str
    best: BaseEntry
    worst: BaseEntry
    errors: list[float] | None


@dataclass(frozen=True)
class Motion:
    """Each array has shape (persons or samples, frames, drawn joints, 3), in metres."""

    observed: Floats
    future: Floats | None
    predictions: list[Floats]
    errors: Sequence[float | None]
    best_samples: Sequence[int | None]


class BaseWindowViewer[EntryType: BaseEntry](ABC):
    """Orders windows by one column. A subclass provides the errors and predictions."""

    _can_see_futures = True

    def __init__(
        self, benchmark: Benchmark, entries: Sequence[EntryType], column: Column | None = None
    ) -> None:
        self._benchmark = benchmark
        self._requested_column = column or benchmark.protocol.ranking
        self.entries = entries
        shared = list_shared_scenes(benchmark, entries)
        self._shared_groups = {
            name: group for name, group in benchmark.disjoint_groups.items() if name in shared
        }

    @cached_property
    def scenes(self) -> dict[str, Group]:
        """The groups that all entries cover and that have a visible window."""
        groups = self._shared_groups.items()
        return {name: group for name, group in groups if len(self._get_visible_indices(group))}

    @cached_property
    def column(self) -> Column:
        """The requested column if it gives every window an error, and otherwise the ranking one."""
        column, ranking = self._requested_column, self._benchmark.protocol.ranking

        def has_errors(group: Group) -> bool:
            key = f"{group.scene.name}.{column.metric.name}"
            if not all(key in errors for errors in self._window_errors):
                return False
            errors = self._read_errors(group.scene, column)[:, self._get_stored_indices(group)]
            return bool(np.isfinite(errors).all())

        if column == ranking or not column.metric.per_window or column.metric.better != "lower":
            return ranking
        return column if all(map(has_errors, self._shared_groups.values())) else ranking

    def sort_by_error(self) -> list[tuple[str, int]]:
        """Return the scene name and index of each visible window, by the first entry's error."""
        windows, errors = [], []
        for name, group in self.scenes.items():
            indices = self._get_visible_indices(group)
            windows += [(name, index) for index in indices.tolist()]
            errors += self._get_errors(group.scene)[0, indices].tolist()
        return [windows[position] for position in np.argsort(errors, kind="stable")]

    def find_largest_differences(self, scene_name: str) -> list[WindowDifference]:
        candidates, selected_group = [], self._benchmark.groups.get(scene_name)
        for name, group in self.scenes.items():
            indices, errors = self._get_visible_indices(group), self._get_errors(group.scene)
            if selected_group:
                indices = indices[
                    np.isin(indices, selected_group.windows) & (selected_group.scene is group.scene)
                ]
            error_ranges = np.ptp(errors[:, indices], axis=0)
            largest = np.argsort(-error_ranges)[:MAX_WINDOW_DIFFERENCES]
            for index in indices[largest].tolist():
                window_errors = errors[:, index]
                best, worst = (
                    self.entries[int(position)]
                    for position in (window_errors.argmin(), window_errors.argmax())
                )
                visible_errors = window_errors.tolist() if self._can_see_futures else None
                difference = WindowDifference(
                    name, index, group.scene.ids[index], best, worst, visible_errors
                )
                candidates.append((np.ptp(window_errors), difference))
        candidates.sort(key=lambda pair: -pair[0])
        return [
            difference
            for error_range, difference in candidates[:MAX_WINDOW_DIFFERENCES]
            if error_range
        ]

    def load_motion(self, scene_name: str, index: int) -> Motion:
        scene, protocol = self.scenes[scene_name].scene, self._benchmark.protocol
        row = int(np.searchsorted(self._benchmark.viewer_windows[scene], index))
        predicted = self._read_predictions(scene, row)
        observed, future = scene.observed[index, None], scene.future[index, None]
        # A validation future that ends early is padded with NaN.
        future = future[..., np.isfinite(future[..., 0, 0]).reshape(-1, future.shape[-3])[0], :, :]
        # The index of the best sample would reveal information about the future.
        scorer = protocol.family.load_scorer()
        return Motion(
            observed=protocol.to_drawn_skeleton(observed)[0],
            future=protocol.to_drawn_skeleton(future)[0] if self._can_see_futures else None,
            predictions=[
                protocol.to_drawn_skeleton(prediction[None])[0] for prediction in predicted
            ],
            errors=[
                float(e) if self._can_see_futures else None
                for e in self._get_errors(scene)[:, index]
            ],
            best_samples=[
                scorer.find_best_sample(prediction, future[0]) if self._can_see_futures else None
                for prediction in predicted
            ],
        )

    def _get_stored_indices(self, group: Group) -> Indices:
        return np.intersect1d(group.windows, self._benchmark.viewer_windows[group.scene])

    def _get_errors(self, scene: Scene) -> Floats:
        return self._read_errors(scene, self.column)

    def _read_errors(self, scene: Scene, column: Column) -> Floats:
        """Return the errors of `column` in `scene`, with shape (entries, windows)."""
        key = f"{scene.name}.{column.metric.name}"
        horizons = [column.metric.list_columns().index(part) for part in column.parts]
        return np.array([errors[key][:, horizons].mean(axis=1) for errors in self._window_errors])

    @abstractmethod
    def _get_visible_indices(self, group: Group) -> Indices:
        """Return the indices of the windows of `group` that are shown."""

    @abstractmethod
    def _read_predictions(self, scene: Scene, row: int) -> list[Floats]:
        """Return each entry's prediction for index `row` of the `viewer_windows` of `scene`."""

    @property
    @abstractmethod
    def _window_errors(self) -> Sequence[Mapping[str, Floats]]:
        """Each entry's `Result.window_errors`."""
