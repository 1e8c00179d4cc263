"""Scores stochastic predictions a few windows at a time, so that no file need fit in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator import results
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import Refusal, format_list
from motionboard.evaluator.formats.array_names import find_order_by_ids
from motionboard.evaluator.formats.coordinate_checks import check_conventions, check_leading_frame
from motionboard.evaluator.formats.mistakes import check_format, check_pose_format
from motionboard.evaluator.formats.npy import StoredArray
from motionboard.evaluator.geometry import compute_rms_length, select_key_frames
from motionboard.evaluator.leaks.screen import get_reference
from motionboard.evaluator.protocol import OVERALL, Floats, Indices, ProgressCallback, Protocol
from motionboard.evaluator.results import Batch, Result, score_partitions
from motionboard.evaluator.scenes import Scene
from motionboard.evaluator.stochastic import metrics, window_matching
from motionboard.evaluator.stochastic.accumulator import (
    CHUNK_WINDOWS,
    MetricAccumulator,
    load_scoring_data,
    run_in_parallel,
)
from motionboard.evaluator.stochastic.layout import MotionArray, read_layout
from motionboard.evaluator.stochastic.neighbours import get_references_path

_CONTINUITY_THRESHOLD_M = 0.1


def check_headers(benchmark: Benchmark, arrays: Sequence[StoredArray]) -> None:
    read_layout(benchmark.scenes[OVERALL], arrays)


def warm_caches(benchmark: Benchmark) -> None:
    load_scoring_data(benchmark.scenes[OVERALL])
    get_reference(benchmark.scenes[OVERALL])


def score_arrays(
    benchmark: Benchmark, arrays: Sequence[StoredArray], progress: ProgressCallback
) -> Result:
    scene = benchmark.scenes[OVERALL]
    layout, accumulator = read_layout(scene, arrays), MetricAccumulator(benchmark)
    motion = layout.predicted.detect_root_convention(scene)
    notes, identity = _list_notes(scene, motion, layout.ignored), np.arange(len(scene))
    order = None
    if layout.observed:
        observed = layout.observed.detect_root_convention(scene).extract_poses(
            layout.observed.array.load()
        )
        order = window_matching.find_order_by_observed(scene, observed[:, 0])
        if not np.array_equal(order, identity):
            notes.append(results.REORDERED_BY_OBSERVED)
    elif layout.ids and (order := find_order_by_ids(scene, layout.ids)) is not None:
        notes += [] if np.array_equal(order, identity) else [results.REORDERED_BY_IDS]

    # The order can be verified only after a full pass, so assume first that it is correct.
    expected = _compute_expected_starts(scene, motion)
    starts = np.empty(expected.shape)
    first_frames = np.empty(scene.future[:, :2].shape)

    def score_in_order(indices: Indices) -> None:
        run_in_parallel(
            _iter_tasks(scene, motion, accumulator, indices, starts, first_frames, progress)
        )
        check_format(scene, first_frames)

    score_in_order(identity if order is None else order)
    if order is not None:
        if window_matching.suggests_another_order(scene, starts, expected):
            notes.append(results.STATED_ORDER_KEPT)
    elif (inferred_order := window_matching.find_order(scene, starts, expected)) is not None:
        score_in_order(inferred_order)
        notes.append(results.REORDERED_BY_FIRST_FRAME)
    if motion.frames == scene.protocol.future + 1:
        check_leading_frame(scene, starts, motion.frames)
    accumulator.check_leaks()
    distances = compute_rms_length(starts - expected)

    def build_result(partition: Benchmark) -> Result:
        distance_notes = _describe_start_distance(distances[partition.partition_rows[scene]])
        return accumulator.build_result(partition, [f"{note}." for note in notes + distance_notes])

    return score_partitions(benchmark, build_result)


def score_batches(benchmark: Benchmark, batches: Iterable[Batch], *, screened: bool) -> Result:
    accumulator = MetricAccumulator(benchmark)
    run_in_parallel(
        partial(accumulator.add, indices[start:][:CHUNK_WINDOWS], predicted[start:][:CHUNK_WINDOWS])
        for _, indices, predicted in batches
        for start in range(0, len(indices), CHUNK_WINDOWS)
    )
    if screened:
        accumulator.check_leaks()
    return score_partitions(benchmark, lambda partition: accumulator.build_result(partition, []))


def compute_joint_errors_mm(predicted: Floats, future: Floats, protocol: Protocol) -> Floats:
    """Return the errors of each window's best sample, (windows, joints), including the root."""
    offsets = predicted - future[:, None].astype(np.float64)
    best = _find_best_samples(predicted, future)
    errors: Floats = 1000 * np.linalg.norm(offsets[np.arange(len(best)), best], axis=-1).mean(
        axis=1
    )
    return np.insert(errors, protocol.skeleton.root, 0, axis=1)


def compute_validation_errors_mm(predicted: Floats, future: Floats, protocol: Protocol) -> Floats:
    futures = metrics.Futures.from_motion(future)
    windows = (
        metrics.SampledWindow(samples, futures, index, np.arange(0))
        for index, samples in enumerate(predicted.reshape(*predicted.shape[:3], -1))
    )
    return np.array([1000 * metrics.compute_ade(window) for window in windows])


def list_reference_files(benchmark: Benchmark) -> list[Path]:
    return [get_references_path(benchmark.scenes[OVERALL].file)]


def find_best_sample(predicted: Floats, future: Floats) -> int:
    return int(_find_best_samples(predicted[None], future[None])[0])


def _find_best_samples(predicted: Floats, future: Floats) -> Indices:
    """Return the index of the sample with the lowest ADE, for each window of `predicted`."""
    offsets = (predicted - future[:, None].astype(np.float64)).reshape(*predicted.shape[:3], -1)
    best: Indices = np.sqrt(np.einsum("...c,...c", offsets, offsets)).mean(axis=2).argmin(axis=1)
    return best


def _iter_tasks(
    scene: Scene,
    motion: MotionArray,
    accumulator: MetricAccumulator,
    order: Indices,
    starts: Floats,
    first_frames: Floats,
    progress: ProgressCallback,
) -> Iterator[Callable[[], None]]:
    """Yield scoring tasks, which also fill `starts` and `first_frames` for the later checks."""
    has_prefix = motion.frames > scene.protocol.future + 1

    def score_block(first: int, stored: NDArray[Any]) -> None:
        poses, indices = motion.extract_poses(stored), order[first:][: len(stored)]
        # The metrics detect NaN and infinity in the frames that they read.
        unchecked = poses if first == 0 else poses[:, :, : -scene.protocol.future]
        if not np.isfinite(unchecked).all():
            raise _build_non_finite_error(motion, poses, first)
        if first == 0:
            _check_conventions(scene, poses[:, :1], indices, has_prefix)
        try:
            accumulator.add(indices, poses[:, :, -scene.protocol.future :])
        except FloatingPointError:
            raise _build_non_finite_error(motion, poses, first) from None
        beginning = (
            select_key_frames(poses[:, :, : scene.protocol.observed])
            if has_prefix
            else poses[:, :, 0]
        )
        starts[indices] = beginning.mean(axis=1, dtype=np.float64)
        future = poses[:, :, -scene.protocol.future :]
        first_frames[indices] = future[:, :, :2].mean(axis=1, dtype=np.float64)

    for number, block in enumerate(motion.array.iter_blocks(CHUNK_WINDOWS)):
        progress(number * CHUNK_WINDOWS, len(scene))
        yield partial(score_block, number * CHUNK_WINDOWS, block)
    progress(len(scene), len(scene))


def _compute_expected_starts(scene: Scene, motion: MotionArray) -> Floats:
    """Return what the windows should start with. A model may reconstruct its observed frames."""
    if motion.frames > scene.protocol.future + 1:
        return select_key_frames(scene.observed)
    # Half a step ahead is equally near to zero and to constant velocity.
    return 1.5 * scene.observed[:, -1] - 0.5 * scene.observed[:, -2]


def _check_conventions(scene: Scene, poses: Floats, indices: Indices, has_prefix: bool) -> None:
    inputs = scene.observed[indices, 0 if has_prefix else -1].astype(np.float64)
    if np.median(compute_rms_length(poses[:, 0, 0] - inputs)) > _CONTINUITY_THRESHOLD_M / 2:
        try:
            check_conventions(scene, poses)
        except Refusal:
            # Swapped left and right joints can also be read as a mirrored axis.
            check_pose_format(scene, poses[:, 0, 0], inputs)
            raise


def _list_notes(scene: Scene, motion: MotionArray, ignored: list[str]) -> list[str]:
    treatment = "dropped" if motion.is_root_relative else "subtracted"
    joint = f"Joint {motion.root} (counted from 0)" if motion.root else "The first joint"
    root = scene.protocol.skeleton.root_title
    applies = {
        results.CUT_OBSERVED: motion.frames > scene.protocol.future + 1,
        results.CUT_LAST_OBSERVED: motion.frames == scene.protocol.future + 1,
        f"{joint} was taken as the {root}, and {treatment}": motion.has_root,
        "With one sample a window, this is scored as a deterministic method": motion.samples == 1,
        f"{results.IGNORED} ({format_list(ignored)})": bool(ignored),
    }
    return [note for note, is_applicable in applies.items() if is_applicable]


def _describe_start_distance(distances: Floats) -> list[str]:
    if (distance := np.median(distances)) <= _CONTINUITY_THRESHOLD_M:
        return []
    return [
        f"The predictions start {distance:.2g} m a joint from their inputs, and were scored as "
        "they are. Check that they are positions, not residuals or standardised values, and that "
        "their joints and windows are in the order of the inputs"
    ]


def _build_non_finite_error(motion: MotionArray, poses: Floats, first: int) -> Refusal:
    index = np.unravel_index(np.isfinite(poses).argmin(), poses.shape)
    window, sample, frame = map(int, index[:3])
    return Refusal.from_mismatch(
        f"{motion.array.name} has {'NaN' if np.isnan(poses[index]) else 'infinity'} at window "
        f"{first + window}, sample {sample}, frame {frame} (counted from 0)",
        expected="finite float32 coordinates everywhere",
        fix="Look for a division by zero or an overflow in the model, as half precision can cause",
    )
