"""The detail statistic: the share of the true motion's fine detail that a prediction contains.

A segment of true motion is a (frames, coordinates) matrix. Its strong singular components hold
whatever is smooth or periodic, which a model can predict. Its weak ones are jitter that no model
can predict, so an honest prediction contains none of them, and a blend contains its share.
"""

from dataclasses import dataclass

import numpy as np

from motionboard.evaluator.leaks.segments import Rows
from motionboard.evaluator.protocol import Flags, Floats, Indices

# Weaker components are float32 rounding, which an exact extrapolation can reproduce.
_MIN_SINGULAR_VALUE_M = 3e-5
_MIN_STRONG_COMPONENTS = 2
_MAX_OBSERVED_FRAMES = 30
_MAX_LOOP_RESIDUAL_M = 1e-5
# From this count, one recording is typically under a quarter of a group.
_MIN_RECORDINGS_TO_OMIT_ONE = 5


@dataclass(frozen=True)
class DetailBasis:
    """The weak singular components of each true segment, for (windows, persons, segments)."""

    temporal: Floats
    """(..., frames, components), without the frames that are trimmed to allow for a lag."""
    spatial: Floats
    """(..., coordinates, components)."""
    magnitudes: Floats
    """(..., components): singular values in metres, or 0 where they are only rounding."""


def find_loops(observed: Floats, future: Floats) -> Flags:
    """Return which (windows, persons) only recombine and translate their observed poses.

    A looped animation does, and then even its jitter is predictable. Both arrays are (windows,
    persons, frames, coordinates). With few coordinates any motion does, so none counts as a loop.
    """
    observed = observed[:, :, -_MAX_OBSERVED_FRAMES:]
    frame_count, coordinate_count = observed.shape[2:]
    if frame_count + 3 >= coordinate_count:
        return np.zeros(observed.shape[:2], bool)
    translations = np.tile(np.eye(3), (*observed.shape[:2], 1, coordinate_count // 3))
    spanning = np.concatenate([translations, observed], axis=2)

    def compute_squared_residuals(poses: Floats, vectors: Floats) -> Floats:
        # The last block of the triangular factor is the part of `poses` that `vectors` miss.
        triangle = np.linalg.qr(np.concatenate([vectors, poses], axis=-2).mT, "r")
        squares: Floats = np.square(triangle[..., vectors.shape[-2] :, :]).sum(axis=(-2, -1))
        return squares

    max_squares = _MAX_LOOP_RESIDUAL_M**2 * future.shape[2] * coordinate_count
    # The last frame alone excludes most persons.
    is_loop: Flags = compute_squared_residuals(future[:, :, -1:], spanning) < max_squares
    is_loop[is_loop] = compute_squared_residuals(future[is_loop], spanning[is_loop]) < max_squares
    return is_loop


def build_detail_basis(truth: Floats, is_loop: Flags) -> DetailBasis:
    """Decompose `truth`, of shape (windows, persons, segments, frames, coordinates).

    The persons that `is_loop` marks get no components.
    """
    length = truth.shape[-2]
    max_lag = length // 7
    trimmed = truth[..., max_lag : length - max_lag, :].astype(np.float64)
    trimmed -= trimmed.mean(axis=-2, keepdims=True)
    rank = min(trimmed.shape[-2] - 1, trimmed.shape[-1])
    # Eigenvalues ascend, so the `rank` last are not zero by construction.
    weak = slice(-rank, -max(rank // 2, _MIN_STRONG_COMPONENTS))
    squares, temporal = np.linalg.eigh(trimmed @ trimmed.mT)
    magnitudes, temporal = np.sqrt(squares[..., weak].clip(0)), temporal[..., weak]
    is_usable = (magnitudes > _MIN_SINGULAR_VALUE_M) & ~is_loop[..., None, None]
    scales = is_usable / magnitudes.clip(_MIN_SINGULAR_VALUE_M)
    spatial = trimmed.mT @ temporal * scales[..., None, :]
    return DetailBasis(*(a.astype(np.float32) for a in (temporal, spatial, magnitudes * is_usable)))


def measure_detail(basis: DetailBasis, rows: Rows, predicted: Floats) -> Floats:
    """Return the sums from which `estimate_share` computes the statistic.

    `predicted` is (windows, persons, samples, segments, frames, coordinates), for the `rows` of
    `basis`. The result is (windows, 3 sums, candidates, segments, lags). The candidates are the
    samples and, if there are several, the sample of each window that has the most detail.
    """
    temporal, spatial, magnitudes = (
        array[rows, :, None, : predicted.shape[3]]
        for array in (basis.temporal, basis.spatial, basis.magnitudes)
    )
    shifted = np.lib.stride_tricks.sliding_window_view(predicted @ spatial, temporal.shape[-2], -2)
    found = np.vecdot(shifted, temporal.mT[..., None, :, :]).astype(np.float64)
    found[~np.isfinite(found)] = 0
    expected = magnitudes[..., None, :].astype(np.float64)
    sums = _sum_components(found, expected)
    if predicted.shape[2] > 1:
        # Even components choose the sample and odd ones test it, so the choice adds no bias.
        without_lag = found[..., found.shape[-2] // 2, ::2]
        evidence = _sum_components(without_lag, expected[..., 0, ::2])[0]
        chosen = evidence.sum(axis=3).argmax(axis=2)
        found = np.take_along_axis(found, chosen[:, :, None, None, None, None], axis=2)
        sums = np.concatenate([sums, _sum_components(found[..., 1::2], expected[..., 1::2])], 3)
    totals: Floats = sums.sum(axis=2).swapaxes(0, 1)
    return totals


def estimate_share(sums: Floats) -> tuple[Floats, Floats]:
    """Return the share of the true detail and its z-score, over the windows of `sums`.

    The z-score is a sum of terms over the root of their squares. An honest prediction's terms have
    random signs, so it exceeds z with a probability below exp(-z² / 2), for any number of windows.
    """
    total, squares, weight = sums.sum(axis=0)
    return total / weight.clip(1e-12), total / np.sqrt(squares).clip(1e-12)


def estimate_clustered_share(sums: Floats, recordings: Indices) -> tuple[Floats, Floats]:
    """Return the least share and z-score that remain when any one recording is omitted.

    A recording's windows are not independent: if one has predictable detail, all of them may.
    """
    names = np.unique(recordings)
    if len(names) < _MIN_RECORDINGS_TO_OMIT_ONE:
        return estimate_share(sums)
    remainders = np.tensordot(np.not_equal.outer(names, recordings), sums, 1)
    share, z_score = estimate_share(np.moveaxis(remainders, 0, -1)[None])
    return share.min(axis=-1), z_score.min(axis=-1)


def is_detail_absent(sums: Floats) -> bool:
    """Return whether every candidate clearly has under a fifth of the detail, over all segments."""
    total, squares, weight = sums.sum(axis=(0, 3))
    return bool((total + 3 * np.sqrt(squares) < weight / 5).all())


def _sum_components(found: Floats, expected: Floats) -> Floats:
    """Regress `found` on `expected` along the last axis: (slope, its squared terms, weight).

    The first two are weighted. A segment with more jitter than the truth has a weight below 1.
    """
    energy = np.vecdot(expected, expected)
    scale = 1 / np.maximum(energy, np.vecdot(found, found)).clip(1e-20)
    terms = found * expected
    return np.stack(
        [np.vecdot(found, expected) * scale, np.vecdot(terms, terms) * scale**2, energy * scale]
    )
