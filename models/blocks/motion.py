"""Input and output transforms of the networks. Motion is (..., frames, joints, 3), in metres."""

import math

import torch
from torch import Tensor, nn

from motionboard.evaluator import multi_person as mp


def multiply_in_float32(left: Tensor, right: Tensor) -> Tensor:
    """Multiply matrices in float32. Mixed precision would round positions by millimetres."""
    with torch.autocast(left.device.type, enabled=False):
        return left.float() @ right.float()


class Dct(nn.Module):
    """The type II discrete cosine transform of the last axis, as in `scipy.fft.dct`.

    With `frequencies`, it keeps only that many of the lowest.
    """

    matrix: Tensor
    inverse_matrix: Tensor

    def __init__(self, length: int, *, orthonormal: bool, frequencies: int | None = None) -> None:
        super().__init__()
        index = torch.arange(length, dtype=torch.float64, device="cpu")
        matrix = 2 * torch.cos(math.pi * torch.outer(index + 0.5, index[:frequencies]) / length)
        if orthonormal:
            matrix /= matrix.norm(dim=0)
        inverse = (matrix / matrix.square().sum(dim=0)).T
        self.register_buffer("matrix", matrix.float(), persistent=False)
        self.register_buffer("inverse_matrix", inverse.float().contiguous(), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return multiply_in_float32(values, self.matrix)

    def inverse(self, coefficients: Tensor) -> Tensor:
        return multiply_in_float32(coefficients, self.inverse_matrix)


class WindowDct(nn.Module):
    """The DCT along time of one person's window, truncated to the lowest `frequencies`."""

    matrix: Tensor

    def __init__(self, frames: int, frequencies: int) -> None:
        super().__init__()
        lowest = Dct(frames, orthonormal=True).inverse_matrix[:frequencies]
        self.register_buffer("matrix", lowest, persistent=False)

    def forward(self, motion: Tensor) -> Tensor:
        """Map (windows, frames, joints, 3) to (frequencies, joints, windows, 3).

        A shorter input is padded with its last pose.
        """
        padding = motion[:, -1:].expand(-1, self.matrix.shape[1] - motion.shape[1], -1, -1)
        return torch.einsum("ft,wtjc->fjwc", self.matrix, torch.cat([motion, padding], dim=1))

    def inverse(self, grid: Tensor) -> Tensor:
        """Map (frequencies, joints, windows, samples, 3) to (windows, samples, frames, ...)."""
        frames = self.matrix.T @ grid.permute(2, 3, 0, 1, 4).flatten(3)
        return torch.unflatten(frames, 3, (-1, 3))

    def to_nodes(self, motion: Tensor) -> Tensor:
        """Return the DCT as graph nodes of shape (windows, joints, 3 x frequencies)."""
        return self.forward(motion).permute(2, 1, 3, 0).flatten(2)

    def from_nodes(self, nodes: Tensor) -> Tensor:
        """Map (..., joints, 3 x frequencies) to (..., frames, joints, 3)."""
        by_coordinate = nodes.reshape(*nodes.shape[:-2], -1, len(self.matrix))
        return torch.unflatten(self.matrix.T @ by_coordinate.mT, -1, (-1, 3))


def build_subsequence_encoder(
    width: int, coordinates: int = mp.COORDINATES, span: int = 5
) -> nn.Sequential:
    """Build an encoder of (batch, coordinates, frames) with one vector per `span` frames."""
    return nn.Sequential(
        nn.Conv1d(coordinates, width, span // 2 + 1, bias=False),
        nn.ReLU(),
        nn.Conv1d(width, width, span - span // 2, bias=False),
        nn.ReLU(),
    )


def repeat_last_frame(trajectories: Tensor, count: int) -> Tensor:
    """Extend `trajectories`, (batch, coordinates, frames), by `count` copies of the last frame."""
    return torch.cat([trajectories, trajectories[..., -1:].expand(-1, -1, count)], dim=-1)


def compute_displacements(motion: Tensor) -> Tensor:
    """Return the differences between consecutive frames, as (..., frames - 1, 54)."""
    return (motion[..., 1:, :, :] - motion[..., :-1, :, :]).flatten(-2)


def integrate_displacements(observed: Tensor, steps: Tensor) -> Tensor:
    """Accumulate the displacements `steps`, (..., frames, 54), from the last observed pose."""
    return observed[..., -1:, :, :] + torch.unflatten(steps.cumsum(dim=-2), -1, (mp.JOINTS, 3))


def compute_displacement_errors(observed: Tensor, predicted: Tensor, future: Tensor) -> Tensor:
    """Return predicted minus true displacements, as (..., frames, 54)."""
    start = torch.zeros_like(observed[..., -1:, :, :])
    return compute_displacements(torch.cat([start, predicted - future], dim=-3))


def compute_pose_distance(predicted: Tensor, future: Tensor) -> Tensor:
    """Return the mean L2 norm of the error over the 54 coordinates of a pose."""
    distance: Tensor = (predicted - future).flatten(-2).norm(dim=-1).mean()
    return distance


def subtract_pelvis(motion: Tensor) -> Tensor:
    return motion - motion[..., mp.PELVIS : mp.PELVIS + 1, :]


def compute_pairwise_distances(points: Tensor) -> Tensor:
    """Map (..., n, 3) to (..., n, n). `torch.cdist` loses precision between nearby points."""
    return (points.unsqueeze(-2) - points.unsqueeze(-3)).square().sum(dim=-1).sqrt()


def compute_mean_roots(observed: Tensor, span: int) -> Tensor:
    """Return the pelvis's moving average over `span` frames from frame 1, as (..., spans, 3)."""
    return observed[..., 1:, mp.PELVIS, :].unfold(-2, span, 1).mean(dim=-1)
