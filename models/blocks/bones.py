"""Conversion between poses, (..., joints, 3), and bones. Each joint ends one bone."""

import torch
from torch import Tensor, nn

from motionboard.evaluator.skeleton import Skeleton

_MIN_LENGTH_M = 1e-8


class Bones(nn.Module):
    to_bones: Tensor
    to_joints: Tensor

    def __init__(self, skeleton: Skeleton, *, with_root: bool = False) -> None:
        """Poses are root-relative and omit the root, or `with_root` give it a zero-length bone."""
        super().__init__()
        identity = torch.eye(len(skeleton.joints))
        minus_parent = identity - identity[skeleton.parents_from_root]
        chains = (minus_parent + identity[skeleton.root].diag()).inverse().round()
        indices = [joint for joint in range(len(identity)) if with_root or joint != skeleton.root]
        for name, matrix in ("to_bones", minus_parent), ("to_joints", chains):
            # One matrix product is faster than indexing, especially in the backward pass.
            by_coordinate = torch.kron(matrix[indices][:, indices].T.contiguous(), torch.eye(3))
            self.register_buffer(name, by_coordinate, persistent=False)

    def forward(self, poses: Tensor) -> tuple[Tensor, Tensor]:
        """Return bone lengths, (..., joints), and unit directions, (..., joints, 3)."""
        vectors = (poses.flatten(-2) @ self.to_bones).view(poses.shape)
        lengths = vectors.norm(dim=-1)
        return lengths, vectors / lengths.clamp(min=_MIN_LENGTH_M)[..., None]

    def build_pose(self, lengths: Tensor, directions: Tensor) -> Tensor:
        """Return joint positions relative to the root."""
        vectors = lengths[..., None] * directions
        return (vectors.flatten(-2) @ self.to_joints).view(vectors.shape)


def compute_limb_loss(lengths: Tensor, true_lengths: Tensor) -> Tensor:
    """Return the mean over poses of the squared length error summed over bones."""
    return (lengths - true_lengths).square().sum(dim=-1).mean()
