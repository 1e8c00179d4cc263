"""Detects predicted displacements that were added to the first true future frame.

A step's innovation is the part that cannot be extrapolated from earlier frames. An honest model's
first step contains little of it, or much if the model is very good; either way its second step
contains about as much of the next innovation. An anchored prediction contains all of the first
innovation and none of the second.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from motionboard.evaluator.errors import format_list
from motionboard.evaluator.geometry import compute_rms_length
from motionboard.evaluator.leaks.screen import LeakRefusal
from motionboard.evaluator.protocol import Floats
from motionboard.evaluator.scenes import Scene

_SAMPLE_PERSONS = 160
_MIN_PERSONS = 12
_MAX_OBSERVED_FRAMES = 25
_STANDARD_ERRORS = 7
# Below this an innovation is float32 rounding, which any model may reproduce.
_ROUNDING_M = 1e-5


@dataclass(frozen=True)
class _Truth:
    """The true motion of a sample of a scene's persons, each as a row of coordinates."""

    last: Floats
    first_step: Floats
    baseline_error: Floats
    """The error of constant velocity at the first future frame."""
    basis: Floats
    """Orthonormal columns that span the observed motion, then each of two future steps."""
    innovations: Floats
    """The innovations of two steps, with shape (2, persons, coordinates)."""
    weights: Floats
    """Weights of shape (2, persons) that limit the influence of abrupt motion."""


class _Slope(NamedTuple):
    """A least-squares regression slope."""

    value: float
    errors: Floats
    """Each person's contribution to its error. Persons are independent; coordinates are not."""


def check_anchoring(predictions: dict[Scene, Floats]) -> None:
    """Test each scene, then all together, which detects a noisy model's leak more reliably."""
    anchored, evidence = [], {}
    for scene, predicted in predictions.items():
        truth = prepare_truth(scene)
        steps = np.diff(_sample_persons(predicted, 2), axis=0, prepend=truth.last[None])
        evidence[scene.name] = _compute_evidence(truth, steps)
        if _is_exactly_anchored(truth, steps) or _is_anchored(evidence[scene.name]):
            anchored.append(scene.name)
    if not anchored and _is_anchored(np.concatenate(list(evidence.values()), axis=-1)):
        anchored = list(evidence)
    if anchored:
        raise LeakRefusal.from_mismatch(
            f"The predictions for {format_list(anchored)} are anchored on the first true future "
            "frame: they know that frame and nothing after it, which is a leak of the ground truth",
            expected="displacements added to the last observed frame",
            fix="The released eval_tbiformer.py and its forks start from output_[:, :1]; "
            "start from input_[:, -1:] instead",
        )


def _is_exactly_anchored(truth: _Truth, steps: Floats) -> bool:
    """Return whether the first predicted frame minus one predicted step is the true frame."""
    is_informative = truth.baseline_error > 10 * _ROUNDING_M
    is_exact = (
        compute_rms_length(steps[0] - steps[1] - truth.first_step) < truth.baseline_error / 10
    )
    return bool((is_exact & is_informative).sum() > max(2, is_informative.sum() / 2))


def _compute_evidence(truth: _Truth, steps: Floats) -> Floats:
    """Return regression terms of shape (4 slopes, numerator and denominator, persons)."""
    residuals = steps.copy()
    for index, step in enumerate(residuals.reshape(2, -1)):
        basis = truth.basis[:, : index - 2]
        step -= basis @ (step @ basis)
    pairs = [
        (residuals[0], truth.innovations[0], truth.weights[0]),
        (residuals[1], truth.innovations[1], truth.weights[1]),
        (truth.innovations[0], residuals[0], truth.weights[0]),
        (steps[0] - steps[1], truth.first_step, truth.weights[0]),
    ]
    terms = np.array([[(y * x).sum(-1) * w, (x * x).sum(-1) * w] for y, x, w in pairs])
    return terms[..., truth.weights.min(axis=0) > 0]


def _is_anchored(evidence: Floats) -> bool:
    if evidence.shape[-1] < _MIN_PERSONS or not evidence[:, 1].any(axis=-1).all():
        return False
    first, second, purity, jump = map(_fit_slope, evidence)
    standard_error = np.linalg.norm(first.errors - second.errors)
    if purity.value * first.value > 0.99 and abs(first.value - 1) < 0.01:
        # The first frame is the true one. It is a leak unless the second is as accurate.
        return bool(1 - second.value > max(0.25, 3 * float(standard_error)))
    has_only_first = first.value > 0.75 and (
        max(0.4, _STANDARD_ERRORS * standard_error) < first.value - second.value < 1.6
    )
    # A large bias can contain an innovation by coincidence. A leak also
    # starts one true step ahead of itself, or has hardly anything else in its first step.
    return bool(has_only_first and (jump.value > 0.5 or purity.value > 0.75))


def _fit_slope(terms: Floats) -> _Slope:
    covariance, energy = terms / terms[1].sum()
    return _Slope(float(covariance.sum()), covariance - covariance.sum() * energy)


def _sample_persons(motion: Floats, frames: int) -> Floats:
    """Return the first `frames` frames as float64 (frames, sampled persons, coordinates)."""
    window_count, person_count = motion.shape[:2]
    step = -(-window_count * person_count // _SAMPLE_PERSONS)
    rows, columns = np.divmod(np.arange(0, window_count * person_count, step), person_count)
    persons = motion[rows, columns, :frames].reshape(len(rows), frames, -1)
    return np.ascontiguousarray(persons.swapaxes(0, 1), dtype=np.float64)


@cache
def prepare_truth(scene: Scene) -> _Truth:
    parts = (scene.observed_by_person, scene.protocol.observed), (scene.future_by_person, 2)
    frames = np.concatenate([_sample_persons(*part) for part in parts])
    # A basis cannot have more columns than the sample has coordinates.
    frames = frames[-min(_MAX_OBSERVED_FRAMES + 2, frames[0].size - 1) :]
    steps = np.diff(frames, axis=0)
    last, first_step = frames[-3].copy(), steps[-2].copy()
    regressors = np.stack([last, np.broadcast_to(last.mean(axis=0), last.shape), *steps])
    basis, triangle = np.linalg.qr(regressors.reshape(len(regressors), -1).T)
    innovations = (basis * triangle.diagonal())[:, -2:].T.reshape(steps[-2:].shape)
    energy = (innovations**2).mean(axis=-1)
    clipped = np.maximum(energy, np.median(energy, axis=1, keepdims=True))
    weights = (energy > _ROUNDING_M**2) / np.maximum(clipped, _ROUNDING_M**2)
    baseline_error = compute_rms_length(first_step - steps[-3])
    return _Truth(last, first_step, baseline_error, np.asfortranarray(basis), innovations, weights)
