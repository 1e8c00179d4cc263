"""Heading, mirroring and bone lengths of any skeleton, for (..., frames, joints, 3) with z up."""

import torch
from torch import Tensor, nn

from motionboard.evaluator.skeleton import Skeleton
from motionboard.models.blocks.bones import Bones

_MIN_WIDTH_M = 1e-6


class Body(nn.Module):
    """`across` and `mirror` are saved with the weights: they depend on joint names and layout."""

    across: Tensor
    mirror: Tensor
    is_rigid: Tensor

    def __init__(self, skeleton: Skeleton) -> None:
        super().__init__()
        self.root, self.bones = skeleton.root, Bones(skeleton, with_root=True)
        rightward = torch.tensor([float(joint.layout_2d[0]) for joint in skeleton.joints])
        self.register_buffer("across", rightward - rightward.mean())
        identity, mirrored = torch.eye(len(rightward)), skeleton.mirror_indices
        flip = torch.tensor([-1.0 if mirrored else 1.0, 1, 1]).diag()
        permutation = identity[mirrored] if mirrored else identity
        self.register_buffer("mirror", torch.kron(permutation, flip))
        # Further trees of a skeleton are linked to the root, and those links are not bones.
        bones = set(map(frozenset, skeleton.bones))
        is_rigid = [frozenset(link) in bones for link in enumerate(skeleton.parents_from_root)]
        self.register_buffer("is_rigid", torch.tensor(is_rigid), persistent=False)

    def select_root(self, motion: Tensor) -> Tensor:
        return motion[..., self.root : self.root + 1, :]

    def compute_heading(self, pose: Tensor) -> Tensor:
        """Return (..., 3, 3) rotations that map row vectors to the person's local axes."""
        left_to_right = self.across @ (pose - self.select_root(pose))[..., :2]
        width = left_to_right.norm(dim=-1, keepdim=True).clamp(min=_MIN_WIDTH_M)
        return build_yaw_rotation(*(left_to_right / width).unbind(-1))

    def mirror_motion(self, motion: Tensor) -> Tensor:
        """Reflect `motion` and swap left and right joints. Without such pairs it is unchanged."""
        return (motion.flatten(-2) @ self.mirror).view(motion.shape)

    def apply_bone_lengths(self, motion: Tensor, lengths: Tensor) -> Tensor:
        current_lengths, directions = self.bones(motion)
        lengths = torch.where(self.is_rigid, lengths, current_lengths)
        return self.select_root(motion) + self.bones.build_pose(lengths, directions)


def build_yaw_rotation(cos: Tensor, sin: Tensor) -> Tensor:
    """Return matrices that rotate row vectors about the z axis by the negated angles."""
    zero = torch.zeros_like(cos)
    rows = torch.stack([cos, -sin, zero, sin, cos, zero, zero, zero, zero + 1], dim=-1)
    return torch.unflatten(rows, -1, (3, 3))


def rotate_motion(motion: Tensor, heading: Tensor) -> Tensor:
    return (motion.flatten(-3, -2) @ heading).view(motion.shape)
