"""The joint angles that GSPS (Mao et al., 2021) constrains, as cosines, for each skeleton."""

from collections.abc import Callable

import torch
from torch import Tensor

Joints = dict[str, Tensor]
"""Positions by joint name, each of shape (3, poses) and relative to the pelvis."""


def _compute_cosine(first: Tensor, second: Tensor) -> Tensor:
    squares = first.square().sum(dim=0) * second.square().sum(dim=0)
    return (first * second).sum(dim=0) * squares.clamp(min=1e-20).rsqrt()


def _compute_normal(first: Tensor, second: Tensor) -> Tensor:
    return torch.cross(first, second, dim=0)


class _Side:
    """The left or right side of the body. Its plane normals mirror those of the other side."""

    def __init__(self, joints: Joints, name: str, chest: Tensor) -> None:
        self.sign = 1 if name == "Left" else -1
        self.hip, self.knee, ankle, self.shoulder, self._elbow, self._wrist = (
            joints[f"{name} {joint}"]
            for joint in ("hip", "knee", "ankle", "shoulder", "elbow", "wrist")
        )
        self.collar = self.shoulder - chest
        self.thigh, self.shin = self.knee - self.hip, ankle - self.knee

    def compute_elbow_bend(self) -> Tensor:
        plane = self.sign * _compute_normal(self._elbow - self.shoulder, self.collar)
        return _compute_cosine(plane, self._wrist - self._elbow)


def _combine_sides(left: _Side, right: _Side) -> Callable[[Callable[[_Side], Tensor]], Tensor]:
    return lambda angle: torch.cat([angle(left), angle(right)])


def compute_h36m_cosines(joints: Joints) -> list[Tensor]:
    spine, neck, nose, head = (joints[name] for name in ("Spine", "Neck", "Nose", "Head"))
    left, right = _Side(joints, "Left", neck), _Side(joints, "Right", neck)
    concat_sides = _combine_sides(left, right)
    back, throat, crown = neck - spine, nose - neck, head - nose
    hip_plane = _compute_normal(neck - right.hip, neck - left.hip)
    shoulder_plane = _compute_normal(left.shoulder, right.shoulder)
    thigh_plane = {
        side: side.sign * _compute_normal(side.hip, side.thigh) for side in (left, right)
    }
    # `lean` has a separate range for each side of the plane on which the spine can lie.
    # NaN marks the poses of the other side, so that shapes do not depend on the data.
    lean = concat_sides(lambda side: _compute_cosine(-thigh_plane[side], spine))
    is_behind = concat_sides(
        lambda side: (
            side.sign * _compute_cosine(side.hip, _compute_normal(thigh_plane[side], spine)) < 0
        )
    )
    return [
        concat_sides(lambda side: _compute_cosine(side.hip, spine)),
        concat_sides(lambda side: _compute_cosine(thigh_plane[side], side.shin)),
        concat_sides(lambda side: _compute_cosine(side.collar, side.hip)),
        concat_sides(lambda side: _compute_cosine(-shoulder_plane, side.knee)),
        concat_sides(lambda side: _compute_cosine(side.collar, -back)),
        lean.where(is_behind, torch.nan),
        lean.masked_fill(is_behind, torch.nan),
        _compute_cosine(left.collar, right.collar),
        _compute_cosine(back, spine),
        _compute_cosine(hip_plane, shoulder_plane),
        _compute_cosine(back, throat),
        _compute_cosine(crown, throat),
        _compute_cosine(_compute_normal(_compute_normal(crown, throat), head - neck), hip_plane),
    ]


def compute_humaneva_cosines(joints: Joints) -> list[Tensor]:
    thorax = joints["Thorax"]
    left, right = _Side(joints, "Left", thorax), _Side(joints, "Right", thorax)
    concat_sides, pelvis_plane = _combine_sides(left, right), _compute_normal(left.hip, right.hip)
    hip_plane = _compute_normal(left.hip - thorax, right.hip - thorax)
    return [
        concat_sides(lambda side: _compute_cosine(side.collar, thorax)),
        concat_sides(lambda side: _compute_cosine(pelvis_plane, side.thigh)),
        concat_sides(
            lambda side: _compute_cosine(
                _compute_normal(left.hip - right.hip, side.thigh), side.shin
            )
        ),
        concat_sides(_Side.compute_elbow_bend),
        _compute_cosine(left.hip, right.hip),
        _compute_cosine(pelvis_plane, thorax),
        _compute_cosine(joints["Head"] - thorax, thorax),
        _compute_cosine(left.collar, right.collar),
        _compute_cosine(hip_plane, _compute_normal(left.shoulder, right.shoulder)),
    ]
