"""The next-frame statistic: the share of the next input's first pose that a prediction contains.

Where windows abut, no input shows an answer, but the next input begins one frame after it. That
frame's innovation is the part that no linear filter of the window's true frames gives. Even an
exact prediction contains none of it, and an interpolation towards that frame contains its share.
Poses are relative to their centroids, so the windows need not join in position.
"""

import numpy as np

from motionboard.evaluator.protocol import Floats, Indices
from motionboard.evaluator.scenes import Scene

NO_WINDOW = -1
MIN_WINDOWS = 20
MAX_PREDICTED_FRAMES = 16
_MAX_TRUE_FRAMES = 32
_MAX_COORDINATE_M = 100
_SPATIAL_RIDGE = 0.05
_TEMPORAL_RIDGE = 0.01
# Smaller residuals are float32 rounding, which an exact extrapolation can reproduce.
_ROUNDING_M = 1e-4


def find_next_windows(scene: Scene) -> Indices:
    """Return the index of the window that follows each one, or `NO_WINDOW` unless they abut."""
    _, recordings = np.unique(scene.recordings, return_inverse=True)
    starts, length = np.array(scene.starts), scene.protocol.observed + scene.protocol.future
    order = np.lexsort((starts, recordings))
    is_abutting = (np.diff(recordings[order]) == 0) & (np.diff(starts[order]) == length)
    next_indices = np.full(len(scene), NO_WINDOW)
    next_indices[order[:-1][is_abutting]] = order[1:][is_abutting]
    return next_indices


def estimate_share(
    scene: Scene, indices: Indices, next_indices: Indices, predicted: Floats
) -> tuple[Floats, Floats]:
    """Return the share of the innovation and its z-score, in the last frame and in a linear ramp.

    `predicted` is (windows, persons, frames, coordinates): the last frames of the predictions for
    the windows of `scene` at `indices`, which those at `next_indices` follow.
    """
    parts = scene.observed_by_person[indices], scene.future_by_person[indices]
    truth = _centre_poses(np.concatenate(parts, axis=2)[:, :, -_MAX_TRUE_FRAMES:])
    next_poses = scene.observed_by_person[next_indices][:, :, :1]
    bounded = np.fmin(np.fmax(predicted, -_MAX_COORDINATE_M), _MAX_COORDINATE_M)
    bounded = bounded.reshape(*bounded.shape[:3], -1, 3)
    targets = _centre_poses(np.concatenate([next_poses, bounded], axis=2))
    gram = _add_ridge((truth @ truth.mT).sum(axis=(0, 1)), 1e-9)
    residuals = targets - np.linalg.solve(gram, (truth @ targets.mT).sum(axis=(0, 1))).T @ truth
    innovations, residuals = residuals[:, :, 0], residuals[:, :, 1:]
    # This filter passes the ramp unchanged, and as little as possible of the model's own motion.
    ramp = np.linspace(0, 1, scene.protocol.future + 1)[-residuals.shape[2] :]
    covariance = _add_ridge((residuals @ residuals.mT).sum(axis=(0, 1)), _TEMPORAL_RIDGE)
    ramp_filter = np.linalg.solve(covariance, ramp)
    candidates = residuals[:, :, -1], (ramp_filter / (ramp_filter @ ramp)) @ residuals
    shares, z_scores = np.array([_fit_slope(each, innovations) for each in candidates]).T
    return shares, z_scores


def _centre_poses(motion: Floats) -> Floats:
    """Subtract each pose's centroid and each frame's mean pose, and flatten the joints."""
    poses = motion - motion.mean(axis=3, keepdims=True, dtype=np.float64)
    centred: Floats = (poses - poses.mean(axis=(0, 1))).reshape(*poses.shape[:3], -1)
    return centred


def _add_ridge(gram: Floats, ridge: float) -> Floats:
    regularized: Floats = gram + (ridge * gram.diagonal().mean() + 1e-12) * np.eye(len(gram))
    return regularized


def _fit_slope(found: Floats, expected: Floats) -> tuple[float, float]:
    """Regress `found` on `expected`, both (windows, persons, coordinates): slope and z-score.

    Both are whitened by the covariance of `found`. The standard error is clustered by window.
    """
    directions = found / np.sqrt(np.vecdot(found, found) + _ROUNDING_M**2)[..., None]
    directions = directions.reshape(-1, found.shape[-1])
    covariance = _add_ridge(directions.T @ directions, _SPATIAL_RIDGE)
    whitening = np.linalg.inv(np.linalg.cholesky(covariance / covariance.diagonal().mean())).T
    is_usable = np.vecdot(expected, expected) > _ROUNDING_M**2
    found, expected = found @ whitening, expected @ whitening
    energy = np.vecdot(expected, expected)
    weights = is_usable / (energy + np.vecdot(found, found) + _ROUNDING_M**2)
    products, energies = ((a * weights).sum(axis=1) for a in (np.vecdot(found, expected), energy))
    slope = products.sum() / max(energies.sum(), 1e-12)
    return slope, products.sum() / max(np.linalg.norm(products - slope * energies), 1e-12)
