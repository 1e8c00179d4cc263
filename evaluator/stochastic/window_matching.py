"""Finds the order of a file's windows. Published loaders follow their archive's order."""

import numpy as np

from motionboard.evaluator.errors import Refusal, format_list
from motionboard.evaluator.geometry import (
    NearestMatch,
    compute_replay_distance,
    compute_rms_length,
    find_nearest,
    select_key_frames,
)
from motionboard.evaluator.protocol import Flags, Floats, Indices
from motionboard.evaluator.scenes import Scene

_TOLERANCE_M = 0.005
_CONTINUITY_THRESHOLD_M = 0.1


def find_order_by_observed(scene: Scene, observed: Floats) -> Indices:
    """Return the index of the input that each window of `observed` equals."""
    queries = select_key_frames(observed).astype(np.float64)
    inputs = select_key_frames(scene.observed)
    order = find_order(scene, queries, inputs) if np.isfinite(queries).all() else None
    order = np.arange(len(scene)) if order is None else order
    if (is_unmatched := ~(compute_rms_length(queries - inputs[order]) <= _TOLERANCE_M)).any():
        raise Refusal.from_mismatch(
            "The observed frames given are not this benchmark's: windows "
            f"{format_list(np.flatnonzero(is_unmatched))} match no input of their own",
            expected="each test input once, to within 5 mm, in any order",
            fix="Predict from this benchmark's inputs and copy them unchanged",
        )
    return order


def find_order(scene: Scene, queries: Floats, inputs: Floats) -> Indices | None:
    """Return the index of the input that each query approximates, or None to keep the order.

    A poor prediction resembles no input, which is no evidence of another order.
    """
    inputs = inputs.astype(np.float64)
    match = find_nearest(queries, inputs)
    if np.array_equal(match.indices, np.arange(len(scene))):
        return None
    own_distances = compute_rms_length(queries - inputs)
    by_recording = _match_by_recording(scene, queries, inputs)
    is_mismatched = _find_mismatches(own_distances, match)
    # A model whose output is nearly constant matches the same few inputs.
    is_constant = len(np.unique(match.indices[is_mismatched])) <= is_mismatched.sum() / 3
    if queries.ndim == 3:
        # Windows overlap, so a pose from a window's own input is often near another input's end.
        own_distances = compute_replay_distance(queries, scene.observed).clip(max=own_distances)
        is_mismatched = _find_mismatches(own_distances, match)
    if is_mismatched.sum() < 2 or is_constant:
        matched_distances = compute_rms_length(queries - inputs[by_recording])
        return by_recording if _is_significantly_less(matched_distances, own_distances) else None
    for order in match.indices, by_recording:
        is_permutation = len(np.unique(order)) == len(scene)
        if (
            is_permutation
            and _find_mismatches(compute_rms_length(queries - inputs[order]), match).sum() < 2
        ):
            return order
    raise Refusal.from_mismatch(
        f"The windows are in another order, which cannot be resolved: windows "
        f"{format_list(np.flatnonzero(is_mismatched))} continue other inputs than their own",
        expected="one prediction for each input, in the order of the inputs",
        fix="Keep that order and repeat no window, or save the frames that each prediction was "
        "made from under all.observed, or its id under all.ids",
    )


def suggests_another_order(scene: Scene, queries: Floats, inputs: Floats) -> bool:
    """Return whether `find_order` would reorder or refuse the windows."""
    try:
        return find_order(scene, queries, inputs) is not None
    except Refusal:
        return True


def _find_mismatches(own_distances: Floats, match: NearestMatch) -> Flags:
    """Flag the items that are far nearer to another input than to their own."""
    typical = np.maximum(match.distance, np.median(match.distance))
    is_mismatched: Flags = (own_distances > 4 * typical + _TOLERANCE_M) & (
        match.distance < _CONTINUITY_THRESHOLD_M
    )
    return is_mismatched


def _is_significantly_less(distances: Floats, others: Floats) -> bool:
    """Compare over all windows, which is conclusive even where single windows are not."""
    gains = others**2 - distances**2
    is_significant = gains.mean() > 6 * gains.std() / np.sqrt(len(gains))
    return bool(is_significant and gains.mean() > 0.1 * np.mean(others**2))


def _match_by_recording(scene: Scene, queries: Floats, inputs: Floats) -> Indices:
    """Match whole recordings, which distinguishes windows that are individually similar."""
    recordings = [
        np.flatnonzero(np.equal(scene.recordings, name)) for name in scene.recording_names
    ]
    order = np.zeros(0, np.intp)
    while recordings:
        remaining = queries[len(order) :]
        errors = [
            np.mean(compute_rms_length(remaining[: len(rows)] - inputs[rows]) ** 2)
            for rows in recordings
        ]
        order = np.concatenate([order, recordings.pop(int(np.argmin(errors)))])
    return order
