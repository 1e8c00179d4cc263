"""Limb stretch, jitter and angle error, as SkeletonDiffusion (Curreli et al., 2025) defines them.

The root joint takes no part, because stochastic predictions omit it.
"""

from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from motionboard.evaluator.metric_registry import MetricRegistry
from motionboard.evaluator.protocol import Floats, Metric
from motionboard.evaluator.skeleton import Skeleton

Limb = frozenset[int]
"""The indices of two joints."""

# Joints that are closer in the true motion coincide, and a share of their distance is undefined.
_MIN_LIMB_LENGTH_M = 1e-3
_MIN_LENGTH_PRODUCT_M2 = 1e-7


def _list_path_pairs(*paths: tuple[int, ...]) -> list[tuple[Limb, Limb]]:
    return [pair for path in paths for pair in pairwise(map(Limb, pairwise(path)))]


# The keys are the `parents_from_root` of Human3.6M's 17 joints and of SMPL's first 22.
_PUBLISHED_PAIRS: dict[tuple[int, ...], list[tuple[Limb, Limb]]] = {
    (0, 0, 1, 2, 0, 4, 5, 0, 7, 8, 9, 8, 11, 12, 8, 14, 15): _list_path_pairs(
        (1, 2, 3), (1, 4, 7, 8, 9, 10), (1, 7, 8, 11, 12, 13), (7, 8, 14, 15, 16)
    ),
    (0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19): [
        *_list_path_pairs((1, 2, 3, 6, 9, 12, 15), (1, 2, 5, 8, 11), (1, 4, 7, 10)),
        *_list_path_pairs((6, 9, 14, 17, 19, 21), (6, 9, 13, 16, 18, 20)),
        (Limb((1, 2)), Limb((3, 6))),
    ],
}


def list_limbs(skeleton: Skeleton) -> list[Limb]:
    """Return a ring through the root's children, and then the bones that avoid the root."""
    root, parents = skeleton.root, skeleton.parents_from_root
    children = [joint for joint, parent in enumerate(parents) if parent == root != joint]
    links = [*pairwise(children + children[:1]), *enumerate(parents)]
    limbs = (Limb(link) for link in links if root not in link)
    return [limb for limb in dict.fromkeys(limbs) if len(limb) == 2]


def list_limb_pairs(skeleton: Skeleton) -> list[tuple[Limb, Limb]]:
    """Return the pairs of limbs whose angle is scored.

    They are the published ones, if `skeleton` has any. Otherwise each bone is paired with the
    bone before it or, at a child of the root, with the first limb of the ring that has that joint.
    """
    parents, limbs = skeleton.parents_from_root, list_limbs(skeleton)
    if published := _PUBLISHED_PAIRS.get(tuple(parents)):
        return published
    bones = [Limb(link) for link in enumerate(parents)]
    ring = [limb for limb in limbs if limb not in bones]
    preceding = {joint: limb for limb in reversed(ring) for joint in limb}
    preceding |= {joint: bone for joint, bone in enumerate(bones) if bone in limbs}
    return [(preceding[p], bones[joint]) for joint, p in enumerate(parents) if p in preceding]


class LimbMotion:
    """The limbs of `positions`, which are (3, joints, frames, samples, windows) in metres."""

    def __init__(self, skeleton: Skeleton, positions: Floats) -> None:
        self._skeleton, self._limbs = skeleton, list_limbs(skeleton)
        starts, ends = np.transpose([sorted(limb) for limb in self._limbs])
        self._vectors = positions[:, ends] - positions[:, starts]
        self.lengths: Floats = np.sqrt(np.einsum("c...,c...->...", self._vectors, self._vectors))
        """The shape is (limbs, frames, samples, windows)."""

    def compute_angles(self) -> Floats:
        """Return radians with shape (pairs of limbs, frames, samples, windows)."""
        pairs = [list(map(self._limbs.index, pair)) for pair in list_limb_pairs(self._skeleton)]
        cosines = [
            np.einsum("c...,c...->...", self._vectors[:, first], self._vectors[:, second])
            / (self.lengths[first] * self.lengths[second]).clip(_MIN_LENGTH_PRODUCT_M2)
            for first, second in pairs
        ]
        return np.asarray(np.arccos(np.clip(cosines, -1, 1)))


class LimbErrors:
    """Predicted limbs beside the true ones, which have one sample."""

    def __init__(self, predicted: LimbMotion, true: LimbMotion) -> None:
        self.predicted, self.true = predicted, true
        self._true_lengths = true.lengths.mean(axis=1)

    @cached_property
    def stretch(self) -> Floats:
        return self.predicted.lengths - self._true_lengths[:, None]

    @cached_property
    def jitter(self) -> Floats:
        return np.abs(np.diff(self.predicted.lengths, axis=1))

    def average_percentages(self, metres: Floats) -> Floats:
        """Average (limbs, samples, windows) as percentages of the true lengths, to (windows,)."""
        has_length = self._true_lengths >= _MIN_LIMB_LENGTH_M
        shares = has_length * metres / self._true_lengths.clip(_MIN_LIMB_LENGTH_M)
        means = shares.sum(axis=0, dtype=np.float64) / has_length.sum(axis=0).clip(1)
        return np.asarray(100 * means.mean(axis=0))


LIMB_METRICS = MetricRegistry[LimbErrors, Floats]()
"""Each function returns an array of shape (windows,)."""
_build_metric = partial(
    Metric,
    unit="%",
    better="nearer the true motion's",
    number_format=".2f",
    is_rankable=False,
    since_version=2,
)


@LIMB_METRICS.register(
    _build_metric(
        "limb_stretch",
        "Limb stretch",
        "Distance of a limb's mean length from its true one, as a share of that",
    ),
    requires=list_limbs,
)
def _compute_mean_stretch(errors: LimbErrors) -> Floats:
    return errors.average_percentages(np.abs(errors.stretch.mean(axis=1)))


@LIMB_METRICS.register(
    _build_metric(
        "limb_stretch_rmse",
        "Stretch RMSE",
        "Root mean square over frames of the error in a limb's length, as a share of that length",
    ),
    requires=list_limbs,
)
def _compute_rms_stretch(errors: LimbErrors) -> Floats:
    return errors.average_percentages(np.sqrt(np.square(errors.stretch).mean(axis=1)))


@LIMB_METRICS.register(
    _build_metric(
        "limb_jitter",
        "Limb jitter",
        "Mean change in a limb's length from one frame to the next, as a share of its true length",
    ),
    requires=list_limbs,
)
def _compute_mean_jitter(errors: LimbErrors) -> Floats:
    return errors.average_percentages(errors.jitter.mean(axis=1))


@LIMB_METRICS.register(
    _build_metric("limb_jitter_rmse", "Jitter RMSE", "Root mean square of limb jitter over frames"),
    requires=list_limbs,
)
def _compute_rms_jitter(errors: LimbErrors) -> Floats:
    return errors.average_percentages(np.sqrt(np.square(errors.jitter).mean(axis=1)))


@LIMB_METRICS.register(
    _build_metric(
        "angle_error",
        "Angle error",
        "Mean error of the angles between consecutive limbs, of the best sample",
        unit="°",
    ),
    requires=list_limb_pairs,
)
def _compute_angle_error(errors: LimbErrors) -> Floats:
    radians = np.abs(errors.predicted.compute_angles() - errors.true.compute_angles())
    return np.asarray(np.degrees(radians.mean(axis=(0, 1), dtype=np.float64).min(axis=0)))
