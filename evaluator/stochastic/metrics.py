"""The stochastic metrics, as pure array functions. A pose is a row of coordinates, in metres.

ADE, FDE, their multimodal forms and APD are DLow's; APDE and CMD are BeLFusion's.
"""

import math
from functools import cache, cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from motionboard.evaluator.metric_registry import MetricRegistry
from motionboard.evaluator.protocol import Floats, Indices, Metric

# Small enough that the distances stay in the CPU cache.
_CHUNK_NEIGHBOURS = 128
_CHUNK_PAIRS = 16
_SEGMENT_COUNT = 12
# With more remaining samples for each neighbour, one product with all samples is faster.
_MAX_MEAN_CANDIDATES = 4
# A float32 product gives a distance d to about 2e-6 / d, and at worst to 2e-3.
_MIN_ACCURATE_DISTANCE_M = 0.05
_MAX_ROUNDING_ERROR_M = 2e-3
_FLOAT32_MAX_DISTANCE_M = 100


class Futures(NamedTuple):
    """The true futures of all windows. Each row of coordinates p is stored as (p, |p|², 1)."""

    poses: Floats
    """(windows, frames, coordinates + 2)."""
    segments: Floats
    """(windows, segments, coordinates + 2): the result of `_sum_segments`."""

    @classmethod
    def from_motion(cls, motion: Floats) -> Self:
        """`motion` is (windows, frames, joints, 3) or (windows, frames, coordinates)."""
        poses = _append_squared_norms(motion.reshape(*motion.shape[:2], -1))
        return cls(poses, _append_squared_norms(_sum_segments(poses[..., :-2])))


class SampledWindow:
    """One window's samples, (samples, frames, coordinates), and the futures to compare them with.

    `index` selects the window's own future in `futures`, and `neighbours` the others. Raise
    `FloatingPointError` for NaN or infinity.
    """

    def __init__(
        self,
        samples: Floats,
        futures: Futures,
        index: int,
        neighbours: Indices,
        true_diversity: float = math.nan,
    ) -> None:
        distances = _compute_distances(samples, futures.poses[index, :, :-2])
        if not distances.max() < _FLOAT32_MAX_DISTANCE_M:
            samples = samples.astype(np.float64)
            distances = _compute_distances(samples, futures.poses[index, :, :-2])
            if not np.isfinite(distances).all():
                raise FloatingPointError
        self.samples, self.futures, self.neighbours = samples, futures, neighbours
        self.true_diversity = true_diversity
        self.distances = distances
        """The distances from the window's own future, with shape (samples, frames)."""

    @cached_property
    def diversity(self) -> float:
        return compute_diversity(self.samples)


WINDOW_METRICS = MetricRegistry[SampledWindow, float](per_window=True)
_build_metric = partial(Metric, unit="m", number_format=".3f")


@WINDOW_METRICS.register(
    _build_metric("ade", "ADE", "Mean pose distance from the true future, of the best sample")
)
def compute_ade(window: SampledWindow) -> float:
    return float(window.distances.mean(axis=1, dtype=np.float64).min())


@WINDOW_METRICS.register(
    _build_metric("fde", "FDE", "Pose distance at the last frame, of the best sample there")
)
def compute_fde(window: SampledWindow) -> float:
    return float(window.distances[:, -1].min())


@WINDOW_METRICS.register(
    _build_metric(
        "mmade", "MMADE", "ADE against the futures of all windows that end in a similar pose"
    )
)
def compute_mmade(window: SampledWindow) -> float:
    samples, neighbours, total = window.samples, window.neighbours, compute_ade(window)
    if not len(neighbours):
        return total
    if (best := _search_with_bounds(samples, window.futures, neighbours)) is None:
        factors = _build_factors(samples)
        chunks = np.split(neighbours, range(_CHUNK_NEIGHBOURS, len(neighbours), _CHUNK_NEIGHBOURS))
        best = np.concatenate(
            [_search_all_samples(samples, factors, window.futures.poses[rows]) for rows in chunks]
        )
    return (total + float(best.sum(dtype=np.float64))) / (len(neighbours) + 1)


@WINDOW_METRICS.register(_build_metric("mmfde", "MMFDE", "FDE against those futures"))
def compute_mmfde(window: SampledWindow) -> float:
    last_poses = window.futures.poses[window.neighbours, -1, :-2].astype(np.float64)
    distances = compute_pairwise_distances(window.samples[:, -1].astype(np.float64), last_poses)
    return (compute_fde(window) + float(distances.min(axis=0).sum())) / (len(last_poses) + 1)


@WINDOW_METRICS.register(
    _build_metric(
        "apd",
        "APD",
        "Mean distance between two samples; noise raises it without limit",
        better="nearer the true motion's",
    )
)
def compute_apd(window: SampledWindow) -> float:
    return window.diversity


@WINDOW_METRICS.register(
    _build_metric("apde", "APDE", "Distance of APD from the diversity of those true futures")
)
def compute_apde(window: SampledWindow) -> float:
    """Return NaN for a window without neighbours."""
    return abs(window.diversity - window.true_diversity)


def _append_squared_norms(futures: Floats) -> Floats:
    """Return each pose p of `futures`, (..., coordinates), as the float32 row (p, |p|², 1)."""
    extended = np.ones((*futures.shape[:-1], futures.shape[-1] + 2), np.float32)
    extended[..., :-2] = futures
    extended[..., -2] = _compute_squared_norms(extended[..., :-2])
    return extended


def compute_diversity(samples: Floats) -> float:
    """Return APD, the mean distance between two whole futures of `samples`, (samples, ...)."""
    if len(samples) < 2:
        return 0
    for dtype in samples.dtype, np.dtype(np.float64):
        rows = np.subtract(samples, samples[0], dtype=dtype).reshape(len(samples), -1)
        products = (rows @ rows.T).astype(np.float64)
        sizes = np.add.outer(products.diagonal(), products.diagonal())
        squares = (sizes - 2 * products).clip(0)
        np.fill_diagonal(sizes, 0)
        total = np.sqrt(squares).sum()
        # float32 suffices unless its rounding matters, as between nearly identical samples.
        if np.sqrt(squares + 4e-7 * sizes).sum() <= total * (1 + 2e-6):
            break
    return float(total / (len(samples) * (len(samples) - 1)))


def compute_joint_speeds(samples: Floats) -> Floats:
    """Return the mean joint displacement at each step of (samples, frames, coordinates)."""
    steps = samples[:, 1:] - samples[:, :-1]
    steps *= steps
    # A product adds up x, y and z several times faster than a sum does.
    squares = steps.reshape(-1, 3) @ np.ones(3, steps.dtype)
    lengths = np.sqrt(squares, out=squares).reshape(*steps.shape[:2], -1)
    speeds: Floats = lengths.mean(axis=0).mean(axis=1, dtype=np.float64)
    return speeds


CMD = _build_metric(
    "cmd",
    "CMD",
    "Distance of the joints' speed from the action's true one, early frames weighing most",
)


def compute_cumulative_motion_distance(speeds: Floats, true_speed: float) -> float:
    """Return one action's CMD from the joint `speeds` of its windows, (windows, frames - 1)."""
    return float(np.arange(speeds.shape[1], 0, -1) @ np.abs(speeds.mean(axis=0) - true_speed))


def compute_pairwise_distances(first: Floats, second: Floats) -> Floats:
    """Return the distances between the rows of two matrices, accurate to 1e-7 in float64."""
    squares = _compute_squared_norms(first)[:, None] + _compute_squared_norms(second)
    squares -= 2 * (first @ second.T)
    distances: Floats = np.sqrt(squares.clip(0, out=squares), out=squares)
    return distances


def _search_with_bounds(samples: Floats, futures: Futures, neighbours: Indices) -> Floats | None:
    """Return each neighbour's least ADE, or None if `samples` are too alike to rule most out.

    The distance of two segments' sums is at most the sum of their poses' distances, which bounds
    every ADE from below. Only a sample whose bound is below the best known ADE can be better.
    """
    segments = futures.segments.take(neighbours, axis=0).transpose(1, 2, 0)
    squares = _build_factors(_sum_segments(samples)).transpose(1, 0, 2) @ segments
    bounds = np.sqrt(np.abs(squares, out=squares), out=squares).sum(axis=0)
    max_candidates = _MAX_MEAN_CANDIDATES * len(neighbours)
    if np.count_nonzero(bounds < bounds.min(axis=0) + _MAX_ROUNDING_ERROR_M) > max_candidates:
        return None
    # With the futures' row length, each step below is one pass over contiguous memory.
    padded = np.empty((len(samples), *futures.poses.shape[1:]), samples.dtype)
    padded[..., :-2], padded[..., -2:] = samples, 0
    is_coordinate = (np.arange(padded.shape[2]) < samples.shape[2]).astype(samples.dtype)

    def compute_errors(rows: Indices, columns: Indices) -> Floats:
        """Return the ADE of each sample in `rows` against the neighbour at `columns`."""
        squares = np.empty((len(rows), samples.shape[1]), samples.dtype)
        for start in range(0, len(rows), _CHUNK_PAIRS):
            chunk = slice(start, start + _CHUNK_PAIRS)
            offsets = padded.take(rows[chunk], axis=0)
            offsets -= futures.poses.take(neighbours[columns[chunk]], axis=0)
            offsets *= offsets
            np.dot(offsets.reshape(-1, len(is_coordinate)), is_coordinate, squares[chunk].ravel())
        errors: Floats = np.sqrt(squares).mean(axis=1, dtype=np.float64)
        return errors

    likeliest = bounds.argmin(axis=0), np.arange(len(neighbours))
    best, bounds[likeliest] = compute_errors(*likeliest), np.inf
    rows, columns = np.nonzero(bounds < best + _MAX_ROUNDING_ERROR_M)
    if len(rows) > max_candidates:
        return None
    np.minimum.at(best, columns, compute_errors(rows, columns))
    return best


def _sum_segments(poses: Floats) -> Floats:
    """Sum each segment of (..., frames, coordinates), and divide it by the number of all frames."""
    sums: Floats = _build_segment_weights(poses.shape[-2]) @ poses
    return sums


@cache
def _build_segment_weights(frame_count: int) -> Floats:
    labels = np.arange(frame_count) * _SEGMENT_COUNT // frame_count
    weights: Floats = np.equal.outer(np.unique(labels), labels) / np.float32(frame_count)
    return weights


def _build_factors(poses: Floats) -> Floats:
    """Return each row s as (-2s, 1, |s|²), whose dot product with (p, |p|², 1) is |s - p|²."""
    factors = np.empty((*poses.shape[:-1], poses.shape[-1] + 2), poses.dtype)
    np.multiply(poses, -2, out=factors[..., :-2])
    factors[..., -2], factors[..., -1] = 1, _compute_squared_norms(poses)
    return factors


def _search_all_samples(samples: Floats, factors: Floats, futures: Floats) -> Floats:
    """Return, for each of `futures`, the ADE of the nearest sample."""
    distances = factors.transpose(1, 0, 2) @ futures.transpose(1, 2, 0)
    # A square that rounds to below zero becomes NaN, and counts as too close.
    with np.errstate(invalid="ignore"):
        np.sqrt(distances, out=distances)
    means: Floats = distances.mean(axis=0)
    best_distances = distances[:, means.argmin(axis=0), np.arange(len(futures))]
    for column in np.flatnonzero(~(best_distances.min(axis=0) > _MIN_ACCURATE_DISTANCE_M)):
        is_candidate = ~(
            means[:, column] > np.fmin.reduce(means[:, column]) + 2 * _MAX_ROUNDING_ERROR_M
        )
        means[is_candidate, column] = _compute_distances(
            samples[is_candidate], futures[column, :, :-2]
        ).mean(axis=1)
    best: Floats = means.min(axis=0)
    return best


def _compute_distances(samples: Floats, future: Floats) -> Floats:
    distances: Floats = np.sqrt(_compute_squared_norms(samples - future))
    return distances


def _compute_squared_norms(rows: Floats) -> Floats:
    squares: Floats = np.einsum("...c,...c->...", rows, rows)
    return squares
