"""The contrast statistic: how much better a prediction is where other inputs show the answer.

No input shows the answer of a recording's last window, so that window is a control. An honest
prediction is as good there as elsewhere. Two measures of quality are compared: the similarity to
the true motion in directions that the observed frames do not span, and the gain in error over a
ridge regression. The contrast compares their means. The tail gap compares their highest values,
which finds a leak in a minority of the windows.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from motionboard.evaluator.leaks.segments import Rows, split_segments
from motionboard.evaluator.protocol import Flags, Floats, Indices

_POLYNOMIAL_DEGREE = 3
_MAX_OBSERVED_FRAMES = 25
_MAX_COEFFICIENT_M = 100
_WHITENING_RIDGE = 0.05
# Motion below a tenth of the truth's has no direction, and counts as dissimilar.
_MIN_RELATIVE_ENERGY = 0.01
_MIN_MOTION_M = 1e-4
_ERROR_FLOOR_M = 0.01
_MAX_LOG_GAIN = 1.5
_PRIOR_DEGREES_OF_FREEDOM = 4
# A few controls may be alike by chance, so their variance is shrunk towards that of all windows.
_POOLED_DEGREES_OF_FREEDOM = 4
_TAIL_QUANTILE = 0.85


@dataclass(frozen=True)
class SimilarityBasis:
    """The smooth true motion that lies outside the span of its window's observed motion."""

    observed_span: Floats
    """(windows, persons, rank, coordinates): orthonormal rows."""
    truth: Floats
    """(windows, persons, 1, segments, degrees, coordinates)."""


def fit_polynomials(segments: Floats) -> Floats:
    """Replace the frames of (..., frames, coordinates) by orthonormal terms of degree 1 to 3."""
    coefficients: Floats = _build_polynomials(segments.shape[-2]) @ segments
    return coefficients


def build_similarity_basis(observed: Floats, truth: Floats) -> SimilarityBasis:
    """`observed` is (windows, persons, frames, coordinates); `truth` is split into segments."""
    history = _get_displacements(observed).astype(np.float64)
    strongest = np.linalg.eigh(history @ history.mT)[1][..., ::-1][..., : truth.shape[-1] // 4]
    span = np.linalg.qr(history.mT @ strongest)[0].mT.astype(np.float32, order="C")
    return SimilarityBasis(span, _remove_span(fit_polynomials(truth[:, :, None]), span))


def measure_similarity(basis: SimilarityBasis, rows: Rows, coefficients: Floats) -> Floats:
    """Return the cosine to the truth, over persons and degrees: (windows, candidates, segments).

    `coefficients` is (windows, persons, samples, segments, degrees, coordinates), for the `rows`
    of `basis`. The candidates are the samples and, if there are several, the most similar one.
    Both sides are whitened by the predictions' covariance, so a model's own motion hides little.
    """
    truth = basis.truth[rows, :, :, : coefficients.shape[3]]
    centred = np.fmax(coefficients, -_MAX_COEFFICIENT_M)
    np.fmin(centred, _MAX_COEFFICIENT_M, out=centred)
    centred -= centred.mean(axis=(0, 1))
    predicted = _remove_span(centred, basis.observed_span[rows])
    predicted /= _compute_norms(predicted, truth)[..., None]
    vectors = predicted.reshape(-1, predicted.shape[-1])
    covariance = (vectors.T @ vectors).astype(np.float64)
    covariance /= max(covariance.diagonal().mean(), 1e-12)
    factor = np.linalg.cholesky(covariance + _WHITENING_RIDGE * np.eye(len(covariance)))
    whitening = np.linalg.inv(factor).T.astype(np.float32)
    predicted = (vectors @ whitening).reshape(predicted.shape)
    truth = (truth.reshape(-1, len(whitening)) @ whitening).reshape(truth.shape)
    truth /= np.sqrt(np.vecdot(truth, truth) + _MIN_MOTION_M**2)[..., None]
    cosines = np.vecdot(predicted, truth) / _compute_norms(predicted, truth)
    means: Floats = cosines.mean(axis=(1, 4))
    if means.shape[1] == 1:
        return means
    return np.concatenate([means, means.max(axis=1, keepdims=True)], axis=1)


def compute_ridge_offsets(observed: Floats, future: Floats) -> Floats:
    """Return the residuals of one linear filter fitted to all coordinates of all these windows.

    Both arrays and the result are (windows, persons, frames, coordinates), in metres.
    """
    history, moves = _get_displacements(observed), future - observed[:, :, -1:]
    gram = (history @ history.mT).sum(axis=(0, 1), dtype=np.float64)
    gram += (1e-4 * gram.diagonal().mean() + 1e-12) * np.eye(len(gram))
    weights = np.linalg.solve(gram, (history @ moves.mT).sum(axis=(0, 1), dtype=np.float64))
    offsets: Floats = weights.T.astype(np.float32) @ history - moves
    return offsets


def compute_centroids(poses: Floats) -> Floats:
    """Average the joints of (..., coordinates) into (..., 3)."""
    joint_count = poses.shape[-1] // 3
    weights = np.tile(np.eye(3, dtype=np.float32) / joint_count, (joint_count, 1))
    centroids: Floats = poses.reshape(-1, len(weights)) @ weights
    return centroids.reshape(*poses.shape[:-1], 3)


def compute_joint_rms(offsets: Floats) -> Floats:
    """Return the root-mean-square length of the joints' offsets, for (..., coordinates)."""
    lengths: Floats = np.sqrt(np.einsum("...c,...c", offsets, offsets) * (3 / offsets.shape[-1]))
    return lengths


def measure_gain(errors: Floats, ridge_errors: Floats, frame_weights: Floats) -> Floats:
    """Return the best sample's log gain over the ridge regression: (windows, weightings, segments).

    `errors` is (windows, persons, samples, frames), `ridge_errors` has no samples axis, and
    `frame_weights` is (segments, frames of a segment, weightings), which sums to 1 over frames.
    """
    length = frame_weights.shape[1]
    count = errors.shape[-1] // length
    found, expected = (
        np.vecmat(split_segments(each[..., None], length)[..., :count, :, 0], frame_weights[:count])
        for each in (errors, ridge_errors)
    )
    gains = np.log((expected + _ERROR_FLOOR_M) / (found.min(axis=2) + _ERROR_FLOOR_M))
    means: Floats = gains.clip(-_MAX_LOG_GAIN, _MAX_LOG_GAIN).mean(axis=1).mT
    return means


def estimate_contrast(
    values: Floats, recordings: Indices, is_control: Flags, is_exposed: Flags, prior_sd: Floats
) -> tuple[Floats, Floats]:
    """Return the mean excess of exposed windows over their recording's control, and its z-score.

    `values` is (windows, candidates), and the other arrays have one item per window. The variance
    is estimated twice. The estimate from all windows, within and between recordings, suits a
    uniform leak. A leak in a subset of windows inflates it, but cannot reach the estimate from the
    controls alone. For small scenes, both are shrunk towards each candidate's `prior_sd` ** 2.
    """
    names, labels, counts = np.unique(recordings[is_exposed], False, True, True)
    exposed = values[is_exposed]
    means = np.equal.outer(np.arange(len(names)), labels) @ exposed / counts[:, None]
    order = np.argsort(recordings[is_control])
    controls = order[np.searchsorted(recordings[is_control], names, sorter=order)]
    differences, weights = means - values[is_control][controls], counts / (counts + 1)
    contrast = weights @ differences / weights.sum()
    squares = ((exposed - means[labels]) ** 2).sum(axis=0) + weights @ (differences - contrast) ** 2
    prior_squares = _PRIOR_DEGREES_OF_FREEDOM * prior_sd**2
    degrees_of_freedom = len(exposed) - 1 + _PRIOR_DEGREES_OF_FREEDOM
    pooled = (squares + prior_squares) / degrees_of_freedom
    control_count = is_control.sum()
    of_controls = (
        values[is_control].var(axis=0) * control_count + _POOLED_DEGREES_OF_FREEDOM * pooled
    ) / (control_count - 1 + _POOLED_DEGREES_OF_FREEDOM)
    t_squared = contrast**2 * weights.sum() / np.minimum(pooled, of_controls)
    # Wallace's approximation converts Student's t, whose tails are heavy with few windows.
    z_squared = (degrees_of_freedom - 0.5) * np.log1p(t_squared / degrees_of_freedom)
    return contrast, np.sign(contrast) * np.sqrt(z_squared)


def estimate_tail_gap(values: Floats, is_control: Flags, is_exposed: Flags) -> Floats:
    """Return by how much the best 15% of the exposed windows exceed both the best control and 0.

    `values` is (windows, candidates). The other exposed windows cannot lower the result.
    """
    tail = np.sort(values[is_exposed], axis=0)[int(_TAIL_QUANTILE * (is_exposed.sum() - 1))]
    gap: Floats = tail - values[is_control].max(axis=0, initial=0)
    return gap


@cache
def _build_polynomials(frame_count: int) -> Floats:
    powers = np.vander(np.linspace(-1, 1, frame_count), _POLYNOMIAL_DEGREE + 1, increasing=True)
    return np.linalg.qr(powers)[0][:, 1:].T.astype(np.float32, order="C")


def _get_displacements(observed: Floats) -> Floats:
    return observed[:, :, -_MAX_OBSERVED_FRAMES:-1] - observed[:, :, -1:]


def _remove_span(coefficients: Floats, span: Floats) -> Floats:
    vectors = coefficients.reshape(*coefficients.shape[:2], -1, coefficients.shape[-1])
    projection = vectors @ span.mT @ span
    remainder: Floats = np.subtract(vectors, projection, out=projection)
    return remainder.reshape(coefficients.shape)


def _compute_norms(predicted: Floats, truth: Floats) -> Floats:
    """Return the norms of `predicted`, with a floor relative to those of `truth`."""
    floor = _MIN_RELATIVE_ENERGY * np.vecdot(truth, truth) + _MIN_MOTION_M**2
    norms: Floats = np.sqrt(np.vecdot(predicted, predicted) + floor)
    return norms
