"""Aligns one scene's arrays with the order and centring of the inputs, or raises a `Refusal`."""

from contextlib import suppress

import numpy as np

from motionboard.evaluator import results
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import Refusal, format_alternatives
from motionboard.evaluator.formats.array_names import find_order_by_ids
from motionboard.evaluator.formats.coordinate_checks import check_conventions, check_leading_frame
from motionboard.evaluator.formats.mistakes import check_format, check_pose_format
from motionboard.evaluator.geometry import compute_rms_length
from motionboard.evaluator.multi_person import window_matching
from motionboard.evaluator.multi_person.layout import SceneArrays
from motionboard.evaluator.protocol import Floats, Indices
from motionboard.evaluator.scenes import Scene

RECENTRED = "The windows were centred differently, and were moved onto the inputs"
CUT_AMBIGUOUS = (
    f"{results.CUT_OBSERVED}. If they are predicted frames that repeat the input, also save the "
    "input as SCENE.observed"
)
_MAX_START_STEPS = 1.2


def align_predictions(benchmark: Benchmark, arrays: SceneArrays) -> tuple[Floats, list[str]]:
    """Return the future frames, (windows, persons, frames, joints, 3), and notes on them.

    `SCENE.observed` and `SCENE.ids` override whatever the predicted frames suggest.
    """
    scene, frames = arrays.predicted.scene, arrays.predicted.load()
    protocol = scene.protocol
    notes: list[str] = []
    observed = arrays.observed.load() if arrays.observed else None
    order = find_order_by_ids(scene, arrays.ids) if arrays.ids and observed is None else None
    if order is not None and not _is_identity(order):
        frames = _reorder_windows(frames, order)
        notes.append(results.REORDERED_BY_IDS)
    if benchmark.split == "validation" and observed is None:
        frames = _undo_dataset_centring(scene, frames, notes)
    is_order_stated = observed is not None or order is not None
    threshold = window_matching.CONTINUITY_THRESHOLD_M
    if not is_order_stated and _compute_median_start_distance(scene, frames, 0) > threshold:
        others = [other for other in benchmark.scenes.values() if other is not scene]
        window_matching.check_scene(scene, others, frames[:, :, 0])

    if frames.shape[2] in protocol.frame_counts:
        has_prefix = observed is None and _begins_with_inputs(arrays, frames)
    else:
        has_prefix = frames.shape[2] - protocol.observed in protocol.frame_counts
    if has_prefix:
        is_ambiguous = frames.shape[2] in protocol.frame_counts
        notes.append(CUT_AMBIGUOUS if is_ambiguous else results.CUT_OBSERVED)
        prefix, frames = np.split(frames, [protocol.observed], axis=2)
        observed, is_order_stated = prefix if observed is None else observed, True
    if observed is not None:
        frames = _align_by_observed(scene, frames, observed, notes)
    frames = np.ascontiguousarray(frames)

    if is_order_stated:
        _check_format(scene, frames)
        if _suggests_another_order(scene, frames):
            notes.append(results.STATED_ORDER_KEPT)
    else:
        frames = _order_by_first_frames(scene, frames, notes)
    if observed is None:
        window_matching.check_persons(scene, frames[:, :, 0])
    if frames.shape[2] not in protocol.frame_counts:
        check_leading_frame(scene, frames[:, :, 0], frames.shape[2])
        frames = np.ascontiguousarray(frames[:, :, 1:])
        notes.append(results.CUT_LAST_OBSERVED)
    return frames, notes


def _undo_dataset_centring(scene: Scene, frames: Floats, notes: list[str]) -> Floats:
    """Translate `frames` onto the inputs if they continue the windows of `load_dataset`."""
    centre = scene.protocol.compute_centre(scene.observed_by_person)
    # Still windows fit both ways, so this is the mean and not the median.
    stored, centred = (
        window_matching.compute_start_distances(scene, first[:, :, 0]).mean()
        for first in (frames, frames[:, :, :1] + centre)
    )
    if centred >= stored / 2 or np.abs(centre).max() <= window_matching.TOLERANCE_M:
        return frames
    notes.append(RECENTRED)
    return frames + centre


def _begins_with_inputs(arrays: SceneArrays, frames: Floats) -> bool:
    """Return whether `frames`, which has a prediction's length, starts with the observed frames."""
    scene, name = arrays.predicted.scene, arrays.predicted.name
    protocol = scene.protocol
    if not _may_begin_with_inputs(scene, frames):
        return False
    match = window_matching.match_observed_frames(scene, frames[:, :, : protocol.observed])
    is_identified = bool(match.matched.all())
    is_unmoved = is_identified and np.abs(match.shift).max() <= window_matching.TOLERANCE_M
    order = match.input_indices if is_identified else np.arange(len(scene))
    if not is_unmoved and _is_carried_forward(scene, frames, order):
        return False
    remaining_count = frames.shape[2] - protocol.observed
    if remaining_count in protocol.frame_counts:
        if is_identified:
            return True
        with suppress(window_matching.UnresolvedOrderError):
            future = _order_by_first_frames(scene, frames, [])
            last_distance = _compute_median_start_distance(scene, future, protocol.observed - 1)
            if _compute_median_start_distance(scene, future, 0) < min(
                window_matching.CONTINUITY_THRESHOLD_M, last_distance
            ):
                return False
        raise match.build_error()
    if not is_unmoved:
        return False
    if remaining_count:
        raise Refusal.from_mismatch(
            f"{name} has the inputs of {scene.name} in front, and then only {remaining_count} "
            "frames",
            expected=f"{format_alternatives(protocol.frame_counts)} future frames",
            fix=f"Predict all of them. {_describe_replay_fix(scene)}",
        )
    raise Refusal.from_mismatch(
        f"{name} holds the inputs of {scene.name} themselves",
        expected="the frames that follow them",
        fix=f"Upload your model's output, not the downloaded file. {_describe_replay_fix(scene)}",
    )


def _describe_replay_fix(scene: Scene) -> str:
    return f"If the model does repeat its input, also save that under {scene.name}.observed"


def _may_begin_with_inputs(scene: Scene, frames: Floats) -> bool:
    if frames.shape[2] < (observed := scene.protocol.observed):
        return False
    first, last = (
        _compute_median_start_distance(scene, frames, frame) for frame in (0, observed - 1)
    )
    if first < min(window_matching.CONTINUITY_THRESHOLD_M, last / 2):
        return False
    # In periodic motion a valid prediction resembles the input, but it starts within about a step.
    steps = compute_rms_length(
        scene.observed_by_person[:, :, -1] - scene.observed_by_person[:, :, -2]
    )
    if first < _MAX_START_STEPS * np.median(steps):
        return False
    ends_at_last_input = first > 4 * window_matching.TOLERANCE_M and last < min(
        window_matching.CONTINUITY_THRESHOLD_M, first / 3
    )
    return ends_at_last_input or window_matching.compute_input_similarity(scene, frames) > 0.5


def _is_carried_forward(scene: Scene, frames: Floats, order: Indices) -> bool:
    """Return whether persons start, on the floor, where the inputs at `order` end."""
    start, end = (scene.observed_by_person[order, :, frame] for frame in (0, -1))
    root = scene.protocol.skeleton.root

    def compute_distances(poses: Floats) -> Floats:
        """Return the summed distances from `end` of the root and of the mean joint."""
        offsets = (poses.astype(np.float64) - end)[..., :2]
        points = np.stack([offsets[:, :, root], offsets.mean(axis=2)])
        distances: Floats = np.linalg.norm(points, axis=-1).sum(axis=(1, 2))
        return distances

    return bool((compute_distances(frames[:, :, 0]) < compute_distances(start) / 4).any())


def _align_by_observed(scene: Scene, future: Floats, observed: Floats, notes: list[str]) -> Floats:
    match = window_matching.match_observed_frames(scene, observed)
    if not match.matched.all():
        check_pose_format(scene, observed[:, :, -1], scene.observed_by_person[:, :, -1])
        check_conventions(scene, observed)
        if not match.matched.any():
            window_matching.check_persons(scene, observed[:, :, -1])
        raise match.build_error()
    if match.shift.any():
        future = future + match.shift[:, :, None, None]
    if np.abs(match.shift).max() > window_matching.TOLERANCE_M:
        notes.append(RECENTRED)
    if not _is_identity(match.input_indices):
        future = _reorder_windows(future, match.input_indices)
        notes.append(results.REORDERED_BY_OBSERVED)
    return future


def _check_format(scene: Scene, future: Floats) -> None:
    # A frame more than a prediction's length is the last observed one, not a late start.
    check_format(scene, future[:, :, int(future.shape[2] not in scene.protocol.frame_counts) :])
    if _compute_median_start_distance(scene, future, 0) > window_matching.CONTINUITY_THRESHOLD_M:
        check_conventions(scene, future)


def _order_by_first_frames(scene: Scene, future: Floats, notes: list[str]) -> Floats:
    # Before ordering too, since a mistake of format can look like disorder.
    _check_format(scene, future)
    if (order := window_matching.find_order(scene, future[:, :, 0])) is not None:
        future = _reorder_windows(future, order)
        notes.append(results.REORDERED_BY_FIRST_FRAME)
        _check_format(scene, future)
    return future


def _suggests_another_order(scene: Scene, future: Floats) -> bool:
    try:
        return window_matching.find_order(scene, future[:, :, 0]) is not None
    except window_matching.UnresolvedOrderError:
        return True


def _compute_median_start_distance(scene: Scene, frames: Floats, frame: int) -> float:
    return float(np.median(window_matching.compute_start_distances(scene, frames[:, :, frame])))


def _is_identity(order: Indices) -> bool:
    return np.array_equal(order, np.arange(len(order)))


def _reorder_windows(frames: Floats, order: Indices) -> Floats:
    return frames[np.argsort(order)]
