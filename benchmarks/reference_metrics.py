"""Naive multi-person metrics: the speed baseline of the benchmarks and the oracle of the tests."""

import numpy as np

from motionboard.evaluator.protocol import Floats

_FRAMES = [1, 3, 7, 9, 13, 17, 24]
_PELVIS, _HEAD = 11, 0


def compute_pose_errors(predicted: Floats, future: Floats) -> dict[str, Floats]:
    """Return the errors in mm at each frame of two arrays (..., persons, frames, 18, 3)."""
    offset = predicted - future
    distance = np.linalg.norm(offset, axis=-1) * 1000
    aligned = np.linalg.norm(offset - offset[..., [_PELVIS], :], axis=-1) * 1000
    return {
        "gjpe": distance.mean(axis=(-3, -1)),
        "ajpe": aligned.mean(axis=(-3, -1)),
        "rfde": distance[..., _PELVIS].mean(axis=-2),
        "rfde_head": distance[..., _HEAD].mean(axis=-2),
    }


def compute_pose_errors_by_window(predicted: Floats, future: Floats) -> dict[str, Floats]:
    """Compute the errors in a loop over windows and horizons, as evaluation scripts do."""
    errors = [
        [compute_pose_errors(prediction[:, [frame]], target[:, [frame]]) for frame in _FRAMES]
        for prediction, target in zip(predicted, future, strict=True)
    ]
    return {name: np.array([[e[name][0] for e in row] for row in errors]) for name in errors[0][0]}


def compute_reference_spectra(windows: Floats) -> dict[int, Floats]:
    return {length: _compute_spectrum(windows, length) for length in (25, 5)}


def compute_spectrum_scores(predicted: Floats, reference: dict[int, Floats]) -> dict[str, float]:
    scores = {}
    for length, suffix in (25, ""), (5, "_curve"):
        for end in range(25 + length, 51, length):
            p, g = _compute_spectrum(predicted[:, :, end - length : end], length), reference[length]
            divergence = (g * np.log(g / p) + p * np.log(p / g)) / 2
            scores[f"ps_entropy{suffix}@{end * 40}"] = float(-(p * np.log(p)).sum(axis=0).mean())
            scores[f"ps_kld{suffix}@{end * 40}"] = float(divergence.sum(axis=0).mean())
    return scores


def score_scene(
    predicted: Floats, future: Floats, reference: dict[int, Floats]
) -> dict[str, float]:
    """Return every metric of one scene, vectorised and without validation."""
    errors = compute_pose_errors(predicted[:, :, _FRAMES], future[:, :, _FRAMES])
    return compute_spectrum_scores(predicted, reference) | {
        f"{name}@{(frame + 1) * 40}": float(mean)
        for name, rows in errors.items()
        for frame, mean in zip(_FRAMES, rows.mean(axis=0), strict=True)
    }


def _compute_spectrum(motion: Floats, length: int) -> Floats:
    segments = motion.astype(np.float64).reshape(-1, length, 54)
    power = (np.abs(np.fft.fft(segments, axis=1)) ** 2).sum(axis=0) + 1e-8
    share: Floats = power / power.sum(axis=0)
    return share
