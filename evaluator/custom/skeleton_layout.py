"""Computes a 2D front view of any skeleton, for the chart of joint errors."""

import numpy as np

from motionboard.evaluator.protocol import Floats
from motionboard.evaluator.skeleton import Skeleton

_MIN_CORNER, _MAX_CORNER = (-1.05, 0.1), (1.05, 1.68)
# Each joint is drawn as a disc about this wide.
_MIN_SPACING = 0.16
_WIDTH_SCALE = 1.3
_ITERATION_COUNT = 100


def compute_skeleton_layout(skeleton: Skeleton, poses: Floats) -> list[list[float]]:
    """Return each joint's `Joint.layout_2d`, from `poses` of shape (poses, joints, 3) with z up."""
    poses = poses - poses[:, skeleton.root, None]
    right = np.einsum("pjc,pc->j", poses[..., :2], _compute_lateral_axis(poses)) / len(poses)
    if right @ [joint.side for joint in skeleton.joints] < 0:
        right = -right
    up = poses[..., 2].mean(axis=0)
    points = np.stack([_WIDTH_SCALE * (right - right.mean()), up - up.min()], axis=1)
    points *= (_MAX_CORNER[1] - _MIN_CORNER[1]) / max(np.ptp(points, axis=0).max(), 1e-6)
    layout: list[list[float]] = (
        _separate_points(points + np.array([0, _MIN_CORNER[1]])).round(2).tolist()
    )
    return layout


def _compute_lateral_axis(poses: Floats) -> Floats:
    """Return each pose's unit vector between the widest, steadiest joints, such as shoulders."""
    spans = poses[:, :, None, :2] - poses[:, None, :, :2]
    widths = np.linalg.norm(spans, axis=-1)
    steadiness = widths.mean(axis=0) - 5 * widths.std(axis=0)
    np.fill_diagonal(steadiness, -np.inf)
    first, second = np.unravel_index(steadiness.argmax(), steadiness.shape)
    axis: Floats = spans[:, first, second] / widths[:, first, second, None].clip(1e-6)
    return axis


def _separate_points(points: Floats) -> Floats:
    # The noise gives coincident joints a direction in which to separate.
    points = points + np.random.default_rng(0).normal(0, 1e-3, points.shape)
    for _ in range(_ITERATION_COUNT):
        offsets = points[:, None] - points
        distances = np.linalg.norm(offsets, axis=-1, keepdims=True).clip(1e-9)
        repulsion = offsets / distances * (_MIN_SPACING - distances).clip(0) / 4
        points = (points + repulsion.sum(axis=1)).clip(_MIN_CORNER, _MAX_CORNER)
    return points
