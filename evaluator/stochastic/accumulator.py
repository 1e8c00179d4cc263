"""Computes the metrics of windows on several threads as they arrive, and stores only those."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

import numpy as np

from motionboard.evaluator.allocator import raise_mmap_threshold
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.cpu_limits import get_scoring_thread_count
from motionboard.evaluator.leaks.screen import LeakScreen
from motionboard.evaluator.protocol import OVERALL, Column, Floats, Indices, Values
from motionboard.evaluator.results import Result
from motionboard.evaluator.scenes import Scene
from motionboard.evaluator.stochastic import metrics
from motionboard.evaluator.stochastic.neighbours import References, load_references

CHUNK_WINDOWS = 8


class MetricAccumulator:
    def __init__(self, benchmark: Benchmark) -> None:
        self._scene = scene = benchmark.scenes[OVERALL]
        self._references, self._futures = load_scoring_data(scene)
        self._metrics = [metric for metric in scene.protocol.metrics if metric.per_window]
        self._errors = {metric.name: np.empty(len(scene)) for metric in self._metrics}
        self._speeds = np.empty((len(scene), scene.protocol.future - 1))
        self._partitions = benchmark.partitions
        self._viewer_predictions: dict[Benchmark, Floats] = {}
        self._leak_screen = LeakScreen(benchmark) if benchmark.split == "test" else None

    def add(self, indices: Indices, predicted: Floats) -> None:
        """Score `predicted`, (windows, samples, frames, joints, 3). This is thread-safe."""
        distances = []
        for index, samples in zip(indices.tolist(), predicted, strict=True):
            neighbours = np.flatnonzero(self._references.neighbours[index])
            rows = samples.reshape(*samples.shape[:2], -1)
            true_diversity = self._references.diversity[index]
            window = metrics.SampledWindow(
                rows, self._futures, index, neighbours[neighbours != index], true_diversity
            )
            for name, value in metrics.WINDOW_METRICS.compute(self._metrics, window).items():
                self._errors[name][index] = value
            self._speeds[index] = metrics.compute_joint_speeds(window.samples)
            distances.append(window.distances)
        if self._leak_screen:
            self._leak_screen.add(self._scene, indices, predicted, np.stack(distances))
        for partition in self._partitions:
            self._store_viewer_windows(partition, indices, predicted)

    def check_leaks(self) -> None:
        """Raise `LeakRefusal` if the predictions for the test split contain its ground truth."""
        if self._leak_screen:
            self._leak_screen.check()

    def build_result(self, partition: Benchmark, notes: list[str]) -> Result:
        values: Values = {}
        for name, group in partition.groups.items():
            group_errors = {metric: rows[group.windows] for metric, rows in self._errors.items()}
            values[name] = {
                f"{metric}@mean": float(np.nanmean(rows))
                for metric, rows in group_errors.items()
                if np.isfinite(rows).any()
            } | {Column(metrics.CMD).key: self._compute_cmd(partition, group.windows)}
        window_errors = {
            f"{OVERALL}.{metric}": partition.scatter_to_input_order(
                self._scene, rows[partition.partition_rows[self._scene], None]
            )
            for metric, rows in self._errors.items()
        }
        viewer_predictions = {self._scene: self._viewer_predictions[partition]}
        return Result(partition, values, window_errors, notes, viewer_predictions)

    def _store_viewer_windows(
        self, partition: Benchmark, indices: Indices, predicted: Floats
    ) -> None:
        viewer_indices = partition.viewer_windows[self._scene]
        buffer = np.empty((len(viewer_indices), *predicted.shape[1:]), predicted.dtype)
        stored = self._viewer_predictions.setdefault(partition, buffer)
        for index, row in np.argwhere(viewer_indices[:, None] == indices):
            stored[index] = predicted[row]

    def _compute_cmd(self, partition: Benchmark, windows: Indices) -> float:
        total = 0.0
        for action, group in partition.disjoint_groups.items():
            if len(rows := np.intersect1d(windows, group.windows)):
                true_speed = self._references.speeds[action + partition.suffix]
                total += len(rows) * metrics.compute_cumulative_motion_distance(
                    self._speeds[rows], true_speed
                )
        return total / len(windows)


@lru_cache(maxsize=4)
def load_scoring_data(scene: Scene) -> tuple[References, metrics.Futures]:
    return load_references(scene.file), metrics.Futures.from_motion(scene.future)


def run_in_parallel(tasks: Iterable[Callable[[], None]]) -> None:
    """Run `tasks` on a thread pool. Only a few are queued, since each holds its windows."""
    threads = get_scoring_thread_count()
    raise_mmap_threshold()
    pending: deque[Future[None]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for task in tasks:
            pending.append(pool.submit(task))
            if len(pending) > 2 * threads:
                pending.popleft().result()
        for future in pending:
            future.result()
