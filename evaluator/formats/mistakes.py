"""Detects predictions that are in the wrong format, from the observed frames alone.

A mistake is reported only if undoing it makes the first predicted frames continue the inputs. A
poor prediction does not continue them in any format, so it is scored. Units and axes are checked
in `coordinate_checks`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.coordinate_checks import check_conventions
from motionboard.evaluator.geometry import centre_poses, compute_rms_length, subsample_evenly
from motionboard.evaluator.protocol import Floats, Protocol
from motionboard.evaluator.results import Batch
from motionboard.evaluator.scenes import Scene

_MAX_BODIES = 256
_MAX_WINDOWS = 1024
_MIN_BODIES_FOR_REGRESSION = 10
_MIN_STEP_M = 0.001
_MAX_FIT_ERROR_M = 0.1
_FAR_M = 0.3
_MAX_RELATIVE_STEP_ERROR = 0.7


def check_format(scene: Scene, predicted: Floats) -> None:
    """Raise `Refusal` if `predicted` has a known format mistake.

    `predicted` is shaped like `scene.observed` and in its order. Its first two frames are read.
    """
    check_motion_format(scene.name, scene.protocol, scene.observed, predicted)


def check_pose_format(scene: Scene, poses: Floats, expected: Floats) -> None:
    """Raise `Refusal` if `poses`, (..., joints, 3), are the `expected` ones in another format."""
    expected, poses = (_sample_bodies(array[..., None, :, :])[:, 0] for array in (expected, poses))
    _check_poses(scene.name, scene.protocol, expected, poses)


def check_batch_formats(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Yield a model's `batches` unchanged, then check each scene's format, units and axes."""
    first_frames: dict[Scene, dict[int, Floats]] = defaultdict(dict)
    for batch in batches:
        scene, indices, predicted = batch
        # This copies the frames, so the batches are not kept in memory.
        frames = scene.protocol.average_samples(predicted[:, :, :2])
        first_frames[scene].update(zip(indices.tolist(), frames, strict=True))
        yield batch
    for scene, by_index in first_frames.items():
        # The check reads only a sample, and all windows of a large scene do not fit in memory.
        indices = subsample_evenly(np.array(list(by_index)), _MAX_WINDOWS)
        observed, frames = scene.observed[indices], np.stack([by_index[i] for i in indices])
        # The model worked in the coordinates of the centred windows.
        origin = scene.protocol.compute_centre(observed)
        check_motion_format(scene.name, scene.protocol, observed - origin, frames - origin)
        if np.median(compute_rms_length(frames[..., 0, :, :] - observed[..., -1, :, :])) > _FAR_M:
            check_conventions(scene, frames.reshape(len(frames), -1, *frames.shape[-3:]))


def _sample_bodies(motion: Floats) -> Floats:
    """Return at most `_MAX_BODIES` persons as float64 (bodies, frames, joints, 3)."""
    return subsample_evenly(motion.reshape(-1, *motion.shape[-3:]), _MAX_BODIES).astype(np.float64)


def check_motion_format(name: str, protocol: Protocol, observed: Floats, predicted: Floats) -> None:
    """Apply `check_format` to any `observed` windows, which the message calls `name`."""
    observed = _sample_bodies(observed[..., [0, 1, -2, -1], :, :])
    predicted = _sample_bodies(predicted[..., :2, :, :])
    last, first = observed[:, -1], predicted[:, 0]
    velocity = last - observed[:, -2]
    _check_poses(name, protocol, last + velocity / 2, first)
    moving = compute_rms_length(velocity) > _MIN_STEP_M
    if moving.sum() < 2:
        return

    def compute_relative_error(offsets: Floats) -> float:
        """Return the median size of `offsets`, in units of the last observed step."""
        return float(
            np.median(compute_rms_length(offsets[moving]) / compute_rms_length(velocity[moving]))
        )

    if compute_relative_error(first - velocity) < _MAX_RELATIVE_STEP_ERROR:
        raise Refusal.from_mismatch(
            f"The predictions for {name} are displacements: their first frame is about the "
            "last observed step",
            expected="positions, like the inputs",
            fix="Add the last observed pose, after numpy.cumsum if they are frame-to-frame steps",
        )
    if predicted.shape[1] < 2 or compute_relative_error(first - last) > 0.1:
        return
    # Standing still and replaying the input also start at the last pose, but with another step.
    step = predicted[:, 1] - first
    replay_error = compute_relative_error(step - (observed[:, 1] - observed[:, 0]))
    if compute_relative_error(step - velocity) < min(_MAX_RELATIVE_STEP_ERROR, replay_error):
        raise Refusal.from_mismatch(
            f"The predictions for {name} are one frame late: they repeat the last observed "
            "frame before the first future frame",
            expected="the first future frame at index 0",
            fix="Drop the repeated frame, and predict one more at the end",
        )


def _check_poses(name: str, protocol: Protocol, expected: Floats, poses: Floats) -> None:
    """Compare `poses` with the `expected` ones, both (bodies, joints, 3) in metres."""
    expected_postures, postures = centre_poses(expected), centre_poses(poses)
    posture_error = float(np.median(compute_rms_length(postures - expected_postures)))
    # A model that ignores its input can do no better than the mean posture.
    mean_error = float(
        np.median(compute_rms_length(expected_postures - expected_postures.mean(axis=0)))
    )
    if posture_error < min(_MAX_FIT_ERROR_M, mean_error / 2):
        if not protocol.family.is_root_relative:
            _check_root(name, protocol, expected, poses)
    elif posture_error > _MAX_FIT_ERROR_M and _is_standardised(expected, poses):
        raise Refusal.from_mismatch(
            f"The predictions for {name} are standardised: they are the inputs' coordinates "
            "rescaled to a mean of about 0 and a standard deviation of about 1",
            expected="metres, like the inputs",
            fix="Multiply by the standard deviation, and add the mean",
        )
    if order := _find_joint_order(expected_postures, postures):
        mirror_indices = _get_mirror_indices(protocol)
        is_mirrored = mirror_indices and all(
            index in (j, mirror_indices[j]) for j, index in enumerate(order)
        )
        cause = "left and right joints swapped" if is_mirrored else "their joints in another order"
        raise Refusal.from_mismatch(
            f"The predictions for {name} have {cause}",
            expected="the inputs' order of joints",
            fix=f"Use p[..., {order}, :], where p is the prediction",
        )


def _check_root(name: str, protocol: Protocol, expected: Floats, poses: Floats) -> None:
    root = protocol.skeleton.root
    # The root may have been subtracted in x, y and z, or only in x and y.
    for axes in slice(3), slice(2):
        expected_distance, distance = (
            np.median(np.linalg.norm(array[:, root, axes], axis=-1)) for array in (expected, poses)
        )
        if expected_distance > max(_MAX_FIT_ERROR_M, 8 * distance):
            raise Refusal.from_mismatch(
                f"The predictions for {name} are relative to the root: each person's "
                f"{protocol.skeleton.root_title} (joint {root}) starts at the origin",
                expected="positions in the inputs' coordinates",
                fix="Add the root's position back to every joint",
            )


def _has_unit_statistics(poses: Floats) -> bool:
    """Return whether `poses` have mean 0 and standard deviation 1, by axis or overall."""
    axis_means, axis_deviations = poses.mean(axis=(0, 1)), poses.std(axis=(0, 1))
    # The bounds are wide because the statistics usually come from the training split.
    by_axis = (np.abs(axis_means) < 0.6) & (axis_deviations > 0.45) & (axis_deviations < 2.5)
    return bool(by_axis.all() or (abs(poses.mean()) < 0.05 and abs(poses.std() - 1) < 0.15))


def _is_standardised(expected: Floats, poses: Floats) -> bool:
    """Return whether each coordinate of `poses` is that of `expected`, as a z-score."""
    if len(poses) < _MIN_BODIES_FOR_REGRESSION:
        return False
    # Inputs that already have these statistics, as random probe windows do, are no evidence.
    if _has_unit_statistics(expected) or not _has_unit_statistics(poses):
        return False
    x, y = expected - expected.mean(axis=0), poses - poses.mean(axis=0)
    norms = np.sqrt((x * x).sum(axis=0) * (y * y).sum(axis=0))
    correlations = (x * y).sum(axis=0) / np.maximum(norms, np.finfo(float).tiny)
    return bool(np.quantile(correlations, 0.25) > 0.9)


def _find_joint_order(expected: Floats, poses: Floats) -> list[int] | None:
    """Return the joint indices that turn `poses` into `expected`, unless they already fit."""
    x, y = np.asarray(expected, np.float64), np.asarray(poses, np.float64)
    # No order can be a clear improvement if every joint is already this near.
    if np.linalg.norm(x - y, axis=-1).mean(axis=0).max() <= _MAX_FIT_ERROR_M / 2:
        return None
    squares = np.vecdot(x, x)[:, :, None] + np.vecdot(y, y)[:, None] - 2 * x @ y.mT
    costs = np.sqrt(squares.clip(min=0)).mean(axis=0)
    own_costs = costs.diagonal()
    if (own_costs <= 3 * costs.min(axis=1)).all():
        return None
    # Assign each joint once, greedily, since a skeleton may have two joints at one position.
    order, remaining = np.arange(len(costs)), costs - 1e-6 * np.eye(len(costs))
    for _ in costs:
        joint, index = np.unravel_index(remaining.argmin(), costs.shape)
        order[joint] = index
        remaining[joint] = remaining[:, index] = np.inf
    moved = np.flatnonzero(order != np.arange(len(order)))
    if not len(moved):
        return None
    before, after = own_costs[moved].mean(), costs[moved, order[moved]].mean()
    is_clear = before > _MAX_FIT_ERROR_M / 2 and after < min(before / 3, _MAX_FIT_ERROR_M)
    return order.tolist() if is_clear else None


def _get_mirror_indices(protocol: Protocol) -> list[int] | None:
    """Return each joint's mirror index in the protocol's arrays, which may omit the root."""
    mirror_indices, root = protocol.skeleton.mirror_indices, protocol.skeleton.root
    if mirror_indices and protocol.family.is_root_relative:
        return [
            mirror - (mirror > root) for joint, mirror in enumerate(mirror_indices) if joint != root
        ]
    return mirror_indices
