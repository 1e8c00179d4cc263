"""Distances between poses, shared by the checks on a prediction."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.protocol import Floats, Indices

_DISTANCE_BLOCK_SIZE = 2**21


class NearestMatch(NamedTuple):
    indices: Indices
    distance: Floats
    second_distance: Floats


def rotate_y_up_to_z_up(points: Floats) -> Floats:
    """Return `points`, (..., 3), turned about the x axis: (x, y, z) becomes (x, -z, y)."""
    return np.stack([points[..., 0], -points[..., 2], points[..., 1]], axis=-1)


def centre_points(points: Floats) -> Floats:
    """Return each item of `points`, (items, ..., 3), minus its centroid, in float64."""
    centred = points.reshape(len(points), -1, 3).astype(np.float64)
    centred -= compute_centroids(centred)[:, None]
    return centred.reshape(points.shape)


def centre_poses(poses: Floats) -> Floats:
    """Return each pose of `poses`, (..., joints, 3), minus its own centroid."""
    return centre_points(poses.reshape(-1, *poses.shape[-2:])).reshape(poses.shape)


def compute_centroids(points: Floats) -> Floats:
    """Return the mean point of each item of `points`, (items, ..., 3)."""
    rows = points.reshape(len(points), -1, 3)
    count = rows.shape[1]
    return np.full(count, 1 / count, rows.dtype) @ rows


def compute_rms_length(offsets: Floats) -> Floats:
    """Return the root-mean-square vector length of each item of `offsets`, (items, ..., 3)."""
    rows = offsets.reshape(len(offsets), -1)
    lengths: Floats = np.sqrt(np.einsum("ic,ic->i", rows, rows) * 3 / rows.shape[1])
    return lengths


def find_nearest(queries: Floats, candidates: Floats) -> NearestMatch:
    """Return the nearest candidate to each query, by the RMS length of their difference."""
    rows = queries.reshape(len(queries), -1)
    candidate_rows = candidates.reshape(len(candidates), -1)
    candidate_squares = np.einsum("ic,ic->i", candidate_rows, candidate_rows)
    indices = np.empty(len(rows), np.intp)
    two_closest = np.empty((2, len(rows)))
    step = max(1, _DISTANCE_BLOCK_SIZE // len(candidate_rows))
    for start in range(0, len(rows), step):
        block = slice(start, start + step)
        squares = candidate_squares - 2 * rows[block] @ candidate_rows.T
        indices[block] = squares.argmin(axis=1)
        closest = np.arange(len(squares)), indices[block]
        two_closest[0, block] = squares[closest]
        squares[closest] = np.inf
        two_closest[1, block] = squares.min(axis=1)
    two_closest += np.einsum("ic,ic->i", rows, rows)
    distance, second_distance = np.sqrt(two_closest.clip(0) * 3 / rows.shape[1])
    return NearestMatch(indices, distance, second_distance)


def compute_replay_distance(
    poses: Floats, observed: Floats, normalize: Callable[[Floats], Floats] = np.asarray
) -> Floats:
    """Return each item's distance from the nearest frame of its own input, or from their mean.

    `observed` is (items, ..., frames, joints, 3), and `poses` lacks the frames axis. `normalize`
    is applied to both.
    """
    candidates = [*np.moveaxis(observed, -3, 0), observed.mean(axis=-3)]
    poses = normalize(poses)
    distances: Floats = np.min(
        [compute_rms_length(poses - normalize(candidate)) for candidate in candidates], axis=0
    )
    return distances


def select_key_frames(observed: Floats) -> Floats:
    """Return the first, middle and last frame of `observed`, (..., frames, joints, 3)."""
    return observed[..., [0, observed.shape[-3] // 2, -1], :, :]


def subsample_evenly[T: np.generic](items: NDArray[T], max_count: int) -> NDArray[T]:
    """Return at most `max_count` evenly spaced items."""
    return items[:: -(-len(items) // max_count)]
