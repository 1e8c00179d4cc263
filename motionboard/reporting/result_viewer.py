"""Selects the windows of local results that a self-contained report holds."""

from collections.abc import Mapping, Sequence

import numpy as np

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.protocol import Column, Floats, Indices
from motionboard.evaluator.results import Result
from motionboard.evaluator.scenes import Group, Scene
from motionboard.reporting.entries import BaseEntry
from motionboard.reporting.viewer import MAX_WINDOW_DIFFERENCES, BaseWindowViewer

# A coordinate takes about two bytes in the report.
_MAX_PREDICTED_COORDINATES = 4_000_000


class ResultViewer(BaseWindowViewer[BaseEntry]):
    """Shows each group's windows of most interest, within a limit on their total size."""

    def __init__(
        self, benchmark: Benchmark, results: Mapping[BaseEntry, Result], column: Column
    ) -> None:
        super().__init__(benchmark, list(results), column)
        self._results = list(results.values())

    def _get_visible_indices(self, group: Group) -> Indices:
        """Return at least the first entry's median window.

        As far as the limit allows, add the window where the entries differ most, the first entry's
        best and worst, and then the next largest differences.
        """
        stored = self._get_stored_indices(group)
        errors = self._get_errors(group.scene)[:, stored]
        by_error = np.argsort(errors[0])
        largest = np.argsort(-np.ptp(errors, axis=0))[:MAX_WINDOW_DIFFERENCES]
        by_priority = dict.fromkeys(
            [by_error[len(stored) // 2], largest[0], by_error[0], by_error[-1], *largest]
        )
        window_size = sum(predicted.size for predicted in self._read_predictions(group.scene, 0))
        count = max(1, _MAX_PREDICTED_COORDINATES // (window_size * len(self._shared_groups)))
        return np.sort(stored[list(by_priority)[:count]])

    def _read_predictions(self, scene: Scene, row: int) -> list[Floats]:
        # Each result may have its own `Benchmark` object, for example from a site and from `home`.
        return [r.predictions[r.benchmark.scenes[scene.name]][row] for r in self._results]

    @property
    def _window_errors(self) -> Sequence[Mapping[str, Floats]]:
        return [result.window_errors for result in self._results]
