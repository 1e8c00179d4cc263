"""Detects predictions in other units or axes.

A file is refused only if reverting one such change makes it fit the inputs, so an inaccurate
prediction is still scored.
"""

from itertools import permutations, product

import numpy as np

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.geometry import (
    centre_poses,
    compute_rms_length,
    find_nearest,
    subsample_evenly,
)
from motionboard.evaluator.protocol import Floats
from motionboard.evaluator.scenes import Scene

_UNITS_PER_METRE = {
    "metres": 1.0,
    "millimetres": 1000.0,
    "centimetres": 100.0,
    "the raw files' units of 2 cm": 50.0,
    "kilometres, as after dividing by 1000 twice": 0.001,
}
_MATCH_THRESHOLD_M = 0.2
_SAME_POSE_M = 0.005
_SAMPLE_WINDOWS = 16


def check_conventions(scene: Scene, frames: Floats) -> None:
    """Raise `Refusal` if the first frames of `frames` are in other units or axes than the inputs.

    `frames` has shape (windows, persons, frames, joints, 3), with the windows in any order.
    """
    windows = subsample_evenly(frames, _SAMPLE_WINDOWS).astype(np.float64)
    first_poses = windows[:, :, 0]
    # The first frame follows the last observed one, or is the first observed one.
    boundary_poses = np.concatenate([scene.observed[..., frame, :, :] for frame in (-1, 0)])
    inputs = centre_poses(boundary_poses.reshape(-1, *first_poses.shape[1:]))

    def compute_fit_error(candidate: Floats) -> float:
        return float(np.median(find_nearest(centre_poses(candidate), inputs).distance))

    scale = _compute_body_size(first_poses) / _compute_body_size(inputs)
    if scale == 0:
        return
    unit = min(_UNITS_PER_METRE, key=lambda name: abs(np.log(scale / _UNITS_PER_METRE[name])))
    candidates = _list_axis_permutations(first_poses / _UNITS_PER_METRE[unit])
    reshaped = _list_reshape_corrections(windows)
    candidates |= reshaped
    fit_errors = {correction: compute_fit_error(poses) for correction, poses in candidates.items()}
    correction = min(fit_errors, key=fit_errors.__getitem__)
    if fit_errors[correction] >= min(_MATCH_THRESHOLD_M, compute_fit_error(first_poses) / 2):
        return
    if unit != "metres" and correction not in reshaped:
        raise Refusal.from_mismatch(
            f"{scene.name} seems to be in {unit}: its people are {scale:.4g} times the "
            "size of those in the inputs",
            expected="metres",
            fix=f"Divide by {_UNITS_PER_METRE[unit]:g}"
            + (f", then use {correction}" if correction else ""),
        )
    is_mirrored = "-1" in correction.partition("*")[2]
    caveat = ", unless it is the left and right joints that are exchanged" if is_mirrored else ""
    raise Refusal.from_mismatch(
        f"{scene.name} has swapped or mirrored axes: it fits the inputs only after {correction}",
        expected="frames, then joints, then x, y, z with z up, as in the inputs",
        fix=f"Save {correction}, where p is the array{caveat}",
    )


def check_leading_frame(scene: Scene, poses: Floats, frame_count: int) -> None:
    """Raise `Refusal` unless `poses`, the first of `frame_count` frames, are the last observed."""
    last = scene.observed[..., -1, :, :].astype(np.float64)
    distances = compute_rms_length(poses.reshape(last.shape) - last)
    steps = compute_rms_length(last - scene.observed[..., -2, :, :])
    if distances.max() > _SAME_POSE_M or np.median(distances) > np.median(steps) / 2 + 1e-6:
        raise Refusal.from_mismatch(
            f"{scene.name} has {frame_count} frames, and the first is not the last observed one",
            expected=f"{frame_count - 1} future frames",
            fix=f"Keep exactly the first {frame_count - 1} future frames",
        )


def _compute_body_size(poses: Floats) -> float:
    return float(np.median(compute_rms_length(centre_poses(poses.reshape(-1, poses.shape[-2], 3)))))


def _list_axis_permutations(poses: Floats) -> dict[str, Floats]:
    """Return `poses` under every order and sign of x, y and z, keyed by the NumPy expression."""
    candidates = {"": poses}
    for order, signs in product(permutations(range(3)), product((1, -1), repeat=3)):
        swap = "" if order == (0, 1, 2) else f"[..., {list(order)}]"
        mirror = "" if min(signs) > 0 else f" * {list(signs)}"
        if swap or mirror:
            candidates[f"p{swap}{mirror}"] = poses[..., order] * signs
    return candidates


def _list_reshape_corrections(windows: Floats) -> dict[str, Floats]:
    """Return the first frames after reverting each `reshape` that should have been a transpose."""
    candidates, pose_shape = {}, windows[:, :, 0].shape
    for order in list(permutations(range(3)))[1:]:
        stored_shape = tuple(windows.shape[2 + axis] for axis in order)
        axes = (0, *(1 + order.index(axis) for axis in range(3)))
        first = windows.reshape(-1, *stored_shape).transpose(axes)[:, 0]
        candidates[f"p.reshape{(-1, *stored_shape)}.transpose{axes}"] = first.reshape(pose_shape)
    if pose_shape[1] == 3:
        persons_last = windows[:, :, 0].swapaxes(1, 3)
        candidates["p.swapaxes(1, 4)"] = persons_last
    return candidates
