"""Metrics of how natural predicted motion is. They are computed after the scores."""

from functools import partial
from itertools import combinations

import numpy as np

from motionboard.evaluator.limbs import LIMB_METRICS, LimbErrors, LimbMotion
from motionboard.evaluator.metric_registry import MetricRegistry
from motionboard.evaluator.protocol import Column, Floats, Metric, Protocol

_STILL_M_PER_S = 0.02
_COLLISION_DISTANCE_M = 0.15
_TRUNK_REACH_M = 1.0
# Small enough that the intermediates stay in the CPU cache.
_CHUNK_POSES = 2400
# Squares of anything larger would overflow float32.
_MAX_COORDINATE_M = 1e9


class _Motion:
    """The last three observed frames and the future: (3, joints, frames, persons, windows)."""

    def __init__(self, protocol: Protocol, observed: Floats, future: Floats) -> None:
        self.skeleton, self.rate = protocol.skeleton, 1000 / protocol.frame_ms
        joined = np.concatenate([observed, future], axis=2)
        joined = joined.clip(-_MAX_COORDINATE_M, _MAX_COORDINATE_M)
        # In this axis order, every sum runs over long contiguous rows.
        self.positions = np.ascontiguousarray(joined.transpose(4, 3, 2, 1, 0), np.float32)
        self.steps = np.diff(self.positions, axis=2)


PLAUSIBILITY_METRICS = MetricRegistry[_Motion, Floats]()
"""Each function returns an array of shape (frames, windows)."""
_build_metric = partial(Metric, better="nearer the true motion's", is_rankable=False)


@PLAUSIBILITY_METRICS.register(
    _build_metric(
        "bone_stretch",
        "Bone stretch",
        "Change in the bones' lengths since the last observed frame, as a share of their sum",
        "%",
    )
)
def _compute_bone_stretch(motion: _Motion) -> Floats:
    joints, parents = map(list, zip(*motion.skeleton.bones, strict=True))
    bones = _compute_lengths(motion.positions[:, joints, 2:] - motion.positions[:, parents, 2:])
    stretch = np.abs(bones[:, 1:] - bones[:, :1]).sum(axis=0) / bones[:, :1].sum(axis=0).clip(1e-6)
    return _average_persons(100 * stretch)


@PLAUSIBILITY_METRICS.register(
    _build_metric(
        "jitter",
        "Jitter",
        "Mean jerk of the joints, the join with the frames before included",
        "m/s³",
    )
)
def _compute_jitter(motion: _Motion) -> Floats:
    jerk = _compute_lengths(np.diff(motion.steps, 2, axis=2))
    return _average_persons(jerk.mean(axis=0) * motion.rate**3)


@PLAUSIBILITY_METRICS.register(
    _build_metric(
        "foot_sliding",
        "Foot sliding",
        "Horizontal speed of each person's slower foot, which in a walk stands on the floor",
        "cm/s",
    ),
    requires=lambda skeleton: skeleton.feet,
)
def _compute_foot_sliding(motion: _Motion) -> Floats:
    steps = _compute_lengths(motion.steps[:2, motion.skeleton.feet, 2:])
    return _average_persons(100 * motion.rate * steps.min(axis=0))


@PLAUSIBILITY_METRICS.register(
    _build_metric(
        "frozen",
        "Frozen poses",
        "Share of frames in which the joints move at under 2 cm/s around the {root}",
        "%",
    )
)
def _detect_frozen_poses(motion: _Motion) -> Floats:
    steps = motion.steps[:, :, 2:] - motion.steps[:, motion.skeleton.root, None, 2:]
    speeds = _compute_lengths(steps).mean(axis=0) * motion.rate
    return _average_persons(100.0 * (speeds < _STILL_M_PER_S))


@PLAUSIBILITY_METRICS.register(
    _build_metric(
        "collisions",
        "Collisions",
        "Share of windows in which two persons' trunks come within 15 cm",
        "%",
    ),
    requires=lambda skeleton: skeleton.trunk,
)
def _detect_collisions(motion: _Motion) -> Floats:
    trunks = motion.positions[:, motion.skeleton.trunk, 3:]
    collisions, centres = np.zeros_like(trunks[0, 0, :, 0]), trunks.mean(axis=1)
    for pair in combinations(range(trunks.shape[3]), 2):
        distances = _compute_lengths(centres[:, :, pair[0]] - centres[:, :, pair[1]])
        frames, windows = np.nonzero(distances < _TRUNK_REACH_M)
        first, second = (trunks[:, :, frames, person, windows] for person in pair)
        distances = _compute_lengths(first[:, :, None] - second[:, None])
        is_close = (distances < _COLLISION_DISTANCE_M).any(axis=(0, 1))
        collisions[frames[is_close], windows[is_close]] = 100
    return collisions


def compute_plausibility(
    protocol: Protocol, observed: Floats, future: Floats, true_future: Floats | None = None
) -> dict[str, Floats]:
    """Return one value per window, by column key. The arrays have the protocol's shapes.

    The limb metrics compare `future` with `true_future`, which by default is `future` itself.
    """
    observed = protocol.to_full_skeleton(observed[..., -3:, :, :])
    future = protocol.to_full_skeleton(future)
    true = future if true_future is None else protocol.to_full_skeleton(true_future)
    observed = np.broadcast_to(observed, (*future.shape[:2], *observed.shape[2:]))
    windows, persons, frames = future.shape[:3]
    step = max(1, _CHUNK_POSES // (persons * frames))
    limb_metrics = [m for m in protocol.plausibility if m.name in LIMB_METRICS.entries]
    frame_metrics = [m for m in protocol.plausibility if m not in limb_metrics]

    def compute_chunk(rows: slice) -> dict[str, Floats]:
        motion = _Motion(protocol, observed[rows], future[rows])
        chunk = PLAUSIBILITY_METRICS.compute(frame_metrics, motion)
        if limb_metrics:
            errors = LimbErrors(
                LimbMotion(protocol.skeleton, motion.positions[:, :, 3:]),
                LimbMotion(protocol.skeleton, true[rows].T),
            )
            chunk |= LIMB_METRICS.compute(limb_metrics, errors)
        return chunk

    chunks = [compute_chunk(slice(i, i + step)) for i in range(0, windows, step)]
    values = {
        metric.list_columns()[0].key: np.concatenate([chunk[metric.name] for chunk in chunks])
        for metric in limb_metrics
    }
    for metric in frame_metrics:
        by_frame, start = np.concatenate([chunk[metric.name] for chunk in chunks], axis=1), 0
        for ms in metric.horizons_ms:
            if (end := round(ms / protocol.frame_ms)) <= frames:
                segment = by_frame[start:end].astype(np.float64)
                over_time = (
                    segment.max(axis=0) if metric.name == "collisions" else segment.mean(axis=0)
                )
                values[Column(metric, ms).key] = over_time
            start = end
    return values


def _average_persons(values: Floats) -> Floats:
    means: Floats = values.mean(axis=1)
    return means


def _compute_lengths(vectors: Floats) -> Floats:
    lengths: Floats = np.sqrt(np.einsum("c...,c...->...", vectors, vectors))
    return lengths
