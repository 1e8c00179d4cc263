"""Finds the order of a prediction's windows from their first frames."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from motionboard.evaluator.errors import Refusal, format_list
from motionboard.evaluator.geometry import (
    NearestMatch,
    centre_points,
    centre_poses,
    compute_centroids,
    compute_replay_distance,
    compute_rms_length,
    find_nearest,
    select_key_frames,
    subsample_evenly,
)
from motionboard.evaluator.protocol import Flags, Floats, Indices
from motionboard.evaluator.scenes import Scene

TOLERANCE_M = 0.005
_MOTIONLESS_M = 1e-4
_MAX_COMPARED_INPUTS = 512


@dataclass(frozen=True)
class WindowMatch:
    scene: Scene
    input_indices: Indices
    """The index of the nearest input for each of the file's windows."""
    shift: Floats
    """The translation of each person onto that input, with shape (windows, persons, 3)."""
    matched: Flags

    def build_error(self) -> Refusal:
        return Refusal.from_mismatch(
            f"The observed frames given for {self.scene.name} are not this benchmark's: windows "
            f"{format_list(np.flatnonzero(~self.matched))} match no input of their own",
            expected="each test input once, to within 5 mm, in any order and at any position",
            fix="Predict from this benchmark's inputs and copy them unchanged. If the model "
            "reconstructs its observed frames, cut those off and send only the future",
        )


def match_observed_frames(scene: Scene, observed: Floats) -> WindowMatch:
    """Match the windows of `observed` one to one with the inputs of `scene`."""
    queries, inputs = _compute_signatures(observed), _compute_signatures(scene.observed_by_person)
    order = np.arange(len(scene))
    matched = compute_rms_length(queries - inputs) <= TOLERANCE_M
    if not matched.all():
        order, matched = _assign_inputs(queries, inputs)
    shift = np.zeros((len(scene), scene.persons, 3), np.float32)
    rows = np.flatnonzero(matched)
    if len(rows):
        offsets = (scene.observed_by_person[order[rows]] - observed[rows]).reshape(
            len(rows) * scene.persons, -1, 3
        )
        shifts = compute_centroids(offsets)
        shift[rows] = shifts.reshape(len(rows), -1, 3)
        with np.errstate(over="ignore", invalid="ignore"):
            offsets -= shifts[:, None]
            matched[rows] = compute_rms_length(offsets.reshape(len(rows), -1, 3)) <= TOLERANCE_M
    return WindowMatch(scene, order, shift, matched)


def compute_input_similarity(scene: Scene, frames: Floats) -> float:
    """Return the fraction of inputs that the leading frames of some window approximate.

    The distance must be well below the input's own motion, which excludes a static pose.
    """
    inputs = centre_poses(select_key_frames(scene.observed_by_person))
    motion = compute_rms_length(inputs - inputs.mean(axis=2, keepdims=True))
    moving = motion > _MOTIONLESS_M
    if not moving.any():
        return 0
    queries = centre_poses(select_key_frames(frames[:, :, : scene.protocol.observed]))
    inputs, motion = (subsample_evenly(a[moving], _MAX_COMPARED_INPUTS) for a in (inputs, motion))
    distance = find_nearest(inputs, queries).distance
    return float((distance < np.minimum(motion / 2, 10 * TOLERANCE_M)).mean())


def _compute_signatures(observed: Floats) -> Floats:
    key_frames = select_key_frames(observed)
    return centre_points(key_frames.reshape(-1, *key_frames.shape[2:])).reshape(key_frames.shape)


def _assign_inputs(queries: Floats, inputs: Floats) -> tuple[Indices, Flags]:
    """Assign each input to its nearest query. The rest are retried, as inputs can be identical."""
    order = np.zeros(len(queries), np.intp)
    matched = np.zeros(len(queries), bool)
    # Exact copies need no search, which takes time in proportion to the square of the windows.
    indices_by_hash: defaultdict[int, list[int]] = defaultdict(list)
    for index in reversed(range(len(inputs))):
        indices_by_hash[hash(inputs[index].tobytes())].append(index)
    for row, query in enumerate(queries):
        if indices := indices_by_hash.get(hash(query.tobytes())):
            order[row], matched[row] = indices.pop(), True
    pending = np.flatnonzero(~matched)
    unassigned = np.setdiff1d(np.arange(len(inputs)), order[matched])
    while len(pending):
        match = find_nearest(queries[pending], inputs[unassigned])
        ranked = np.argsort(match.distance, kind="stable")
        ranked = ranked[match.distance[ranked] <= 2 * TOLERANCE_M]
        assigned, nearest = np.unique(match.indices[ranked], return_index=True)
        order[pending[ranked[nearest]]] = unassigned[assigned]
        matched[pending[ranked[nearest]]] = True
        pending, unassigned = pending[np.delete(ranked, nearest)], np.delete(unassigned, assigned)
    return order, matched


CONTINUITY_THRESHOLD_M = 0.1
"""A first frame within this distance of the end of an input clearly continues it."""

_CERTAIN_MATCH_M = 0.03
_CLOSE_MATCH_M = 0.06
_MAX_MATCH_M = 0.3
_SAMPLE_PERSONS = 48
_SAMPLE_WINDOWS = 128
_PROBED_WINDOWS = 4
# Inputs that end closer in time than this cannot be told apart by a predicted frame.
_MIN_DISTINCT_GAP_MS = 200


class UnresolvedOrderError(Refusal):
    """The windows are not in the order of the inputs, and cannot be identified."""


def compute_start_distances(scene: Scene, poses: Floats) -> Floats:
    """Return the distance of `poses`, (windows, persons, joints, 3), from each input's end."""
    return compute_rms_length(poses - compute_expected_start(scene))


def is_start_displaced(scene: Scene, first: Floats, rows: Indices | slice) -> bool:
    """Return whether `rows` are displaced by more than one step plus a typical model error."""
    step = np.linalg.norm(
        compute_centroids(scene.observed_by_person[:, :, -1] - scene.observed_by_person[:, :, -2]),
        axis=-1,
    )
    excess = (
        np.linalg.norm(compute_centroids(first - compute_expected_start(scene)), axis=-1) - step
    )
    return bool(
        np.median(excess[rows]) > _CERTAIN_MATCH_M
        or np.median(compute_start_distances(scene, first)[rows]) > _MAX_MATCH_M
    )


def find_order(scene: Scene, first: Floats) -> Indices | None:
    """Return the index of the input that each window continues, or None to keep the order.

    A poor prediction continues no input, which is no evidence of another order.
    """
    gap_ms = scene.min_start_gap * scene.protocol.frame_ms
    if scene.protocol.family.has_single_array and gap_ms < _MIN_DISTINCT_GAP_MS:
        return _find_dense_order(scene, first)
    # Centred, so that a shifted window is still recognised.
    queries, inputs = centre_points(first), centre_points(compute_expected_start(scene))
    own_distances = compute_rms_length(queries - inputs)
    is_uncertain = own_distances > _CERTAIN_MATCH_M
    if not is_uncertain.any():
        return None
    nearest_distances = find_nearest(queries[is_uncertain], inputs).distance
    if (own_distances[is_uncertain] > 2 * nearest_distances).any():
        match = find_nearest(queries, inputs)
        # An input begins where the one before it ends, so repeating it is not a wrong order.
        own_distances = compute_replay_distance(
            first, scene.observed_by_person, centre_points
        ).clip(max=own_distances)
        own_distances[
            compute_replay_distance(first, scene.observed_by_person, centre_poses)
            < match.distance / 4
        ] = 0
        if (own_distances <= match.distance).all():
            return None
        match_counts = np.bincount(match.indices, minlength=len(scene))
        is_ambiguous = (match_counts[match.indices] > 1) | (
            match.second_distance < 1.05 * match.distance + 1e-4
        )
        if not is_ambiguous.any():
            return match.indices
        is_mismatched = _find_mismatches(own_distances, match)
        is_shuffled = is_mismatched.any() or np.median(own_distances) > 2 * np.median(
            match.distance
        )
        if (is_shuffled and _has_distinct_matches(match)) or (
            match.distance[is_mismatched] < _CLOSE_MATCH_M
        ).any():
            raise _build_order_error(
                scene,
                f"windows {format_list(np.flatnonzero(is_ambiguous))} do not each continue "
                "exactly one input",
            )
    return None


def _find_dense_order(scene: Scene, first: Floats) -> Indices | None:
    """Like `find_order`, for windows that repeat or nearly do.

    No first frame identifies one of those, so only whole recordings can be put in order.
    """
    if not len(mismatched := _find_dense_mismatches(scene, first)):
        return None
    order = _order_recordings(scene, first)
    if not len(_find_dense_mismatches(scene, first[np.argsort(order)])):
        return order
    raise _build_order_error(
        scene,
        f"windows such as {format_list(mismatched[:4])} continue other inputs, and those overlap "
        "too closely to tell which",
    )


def _find_dense_mismatches(scene: Scene, first: Floats) -> Indices:
    """Return windows that closely continue another input, if most that are far from theirs do."""
    queries, inputs = centre_points(first), centre_points(compute_expected_start(scene))
    own_distances = compute_rms_length(queries - inputs)
    if len(rows := np.flatnonzero(own_distances > _CLOSE_MATCH_M)) < 2:
        return rows[:0]
    rows = subsample_evenly(rows, _SAMPLE_WINDOWS)
    match = find_nearest(queries[rows], inputs)
    # An input that is repeated or averaged resembles the end of an earlier input.
    observed = scene.observed_by_person[rows]
    replay_distances = compute_replay_distance(first[rows], observed, centre_points)
    limits = np.minimum(np.minimum(own_distances[rows], replay_distances) / 2, _CERTAIN_MATCH_M)
    is_mismatched: Flags = match.distance < limits
    is_shuffled = is_mismatched.mean() > 0.5 and _has_distinct_matches(match)
    return rows[is_mismatched & is_shuffled]


def _order_recordings(scene: Scene, first: Floats) -> Indices:
    """Return each window's input, assuming that only the order of the recordings differs."""
    recordings = np.array(scene.recordings)
    starts = np.flatnonzero(np.append(True, recordings[1:] != recordings[:-1]))
    sizes = np.diff(starts, append=len(scene))
    probes = np.linspace(0, sizes - 1, _PROBED_WINDOWS, dtype=np.intp, axis=1)
    inputs = compute_expected_start(scene)[starts[:, None] + probes].astype(np.float32)
    order: list[int] = []
    is_used = np.zeros(len(starts), bool)
    for _ in starts:
        distances = compute_rms_length(first.take(len(order) + probes, 0, mode="clip") - inputs)
        unused = np.flatnonzero(~is_used)
        is_used[best := unused[distances[unused].argmin()]] = True
        order += range(starts[best], starts[best] + sizes[best])
    return np.array(order)


def _build_order_error(scene: Scene, cause: str) -> UnresolvedOrderError:
    return UnresolvedOrderError.from_mismatch(
        f"The windows of {scene.name} are in another order, which cannot be resolved: {cause}",
        expected="one prediction for each input, in the order of the inputs",
        fix="Keep that order and repeat no window, or save the frames that each prediction "
        f"was made from under {scene.name}.observed, or its id under {scene.name}.ids",
    )


def check_scene(scene: Scene, others: Sequence[Scene], first: Floats) -> None:
    """Refuse predictions that continue the persons of another scene."""
    queries = subsample_evenly(first.reshape(-1, *first.shape[2:]), _SAMPLE_PERSONS).astype(
        np.float64
    )
    own_distances = find_nearest(
        queries, compute_expected_start(scene).reshape(-1, *first.shape[2:])
    ).distance
    for other in others:
        match = find_nearest(queries, compute_expected_start(other).reshape(-1, *first.shape[2:]))
        is_other_scene = match.distance < np.minimum(_CLOSE_MATCH_M, own_distances / 3)
        if len(np.unique(match.indices[is_other_scene])) > max(2, len(queries) / 4):
            raise Refusal.from_mismatch(
                f"The predictions given for {scene.name} continue the inputs of {other.name}",
                expected="each scene under its own name or, in one array, in the inputs' order",
                fix="Check the arrays' names, and that scenes are not sorted alphabetically",
            )


def check_persons(scene: Scene, first: Floats) -> None:
    """Refuse persons who continue another person. The windows must already be in order."""
    queries = first.reshape(-1, *first.shape[2:]).astype(np.float64)
    inputs = compute_expected_start(scene).reshape(queries.shape)
    own_distances = compute_rms_length(queries - inputs)
    if scene.persons == 1 or own_distances.max() < _MAX_MATCH_M:
        return
    match = find_nearest(queries, inputs)
    is_other_person = (match.indices - np.arange(len(own_distances))) % scene.persons != 0
    is_mismatched = (
        _find_mismatches(own_distances, match) & (match.distance < _CLOSE_MATCH_M) & is_other_person
    )
    if is_mismatched.sum() > 1 and _has_distinct_matches(match):
        raise UnresolvedOrderError.from_mismatch(
            f"The persons of {scene.name} are in another order: {is_mismatched.sum()} of "
            f"{len(own_distances)} continue another person",
            expected="the inputs' order of persons, with each window's persons next to each other",
            fix="Undo any sorting of persons, and fold them with "
            f"p.reshape(-1, frames, {scene.protocol.joints}, 3)",
        )


@cache
def compute_expected_start(scene: Scene) -> Floats:
    """Return the pose half a step after each input, between zero and constant velocity."""
    last, before = (scene.observed_by_person[:, :, frame].astype(np.float64) for frame in (-1, -2))
    return 1.5 * last - 0.5 * before


def _find_mismatches(own_distances: Floats, match: NearestMatch) -> Flags:
    """Flag the items that are far nearer to another input than to their own."""
    typical = np.maximum(match.distance, np.median(match.distance))
    is_mismatched: Flags = (own_distances > np.maximum(4 * typical, CONTINUITY_THRESHOLD_M)) & (
        match.distance < _MAX_MATCH_M
    )
    return is_mismatched


def _has_distinct_matches(match: NearestMatch) -> bool:
    """Return False for a model whose output is nearly the same for every input."""
    return len(np.unique(match.indices)) > len(match.indices) / 2
