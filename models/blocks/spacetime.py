"""The space-time layers of STARS and SLD, on a grid of (frequencies, joints, batch, channels).

With the grid first, each of a layer's mixes is one product of large matrices and needs no copy.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from motionboard.evaluator.protocol import Protocol
from motionboard.models.blocks.dataset_constants import DATASET_CONSTANTS
from motionboard.models.blocks.layers import Dropout, apply_linear

# The default `eps` of `nn.BatchNorm1d`.
_EPSILON = 1e-5


def build_joint_adjacency(protocol: Protocol) -> Tensor:
    """Return a 0/1 matrix that links each joint to itself, its mirror joint and its parent."""
    skeleton, unlinked = protocol.skeleton, DATASET_CONSTANTS[protocol.key].unlinked_joints
    names = [joint.name for joint in skeleton.joints]
    links = torch.eye(len(names))
    for index, joint in enumerate(skeleton.joints[1:], 1):
        links[index, names.index(joint.name.replace("Left", "Right"))] = 1
        links[index, joint.parent] = joint.name not in unlinked
    return links.maximum(links.T)[1:, 1:]


class _Mix(nn.Module):
    """Mixes each joint's frequencies, and then each frequency's joints."""

    links: Tensor

    def __init__(self, frequencies: int, joints: int, links: Tensor | None) -> None:
        super().__init__()
        self.A = _create_matrices(frequencies, joints)
        self.T = _create_matrices(joints, frequencies)
        self.register_buffer("links", torch.ones(()) if links is None else links, persistent=False)

    def forward(self, grid: Tensor) -> Tensor:
        by_joint = _multiply_batched(self.T, grid.flatten(2))
        return _multiply_batched(self.A * self.links, by_joint).view(grid.shape)


def _create_matrices(count: int, size: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(count, size, size).uniform_(-(size**-0.5), size**-0.5))


def _multiply_batched(matrices: Tensor, values: Tensor) -> Tensor:
    return matrices.mT @ values.transpose(0, 1)


class SpaceTimeLayer(nn.Module):
    """Mixes, convolves along frequency, normalises, and adds its input."""

    kernel = (3, 1)

    def __init__(
        self,
        channels: tuple[int, int],
        grid: tuple[int, int],
        dropout: float,
        links: Tensor | None = None,
    ) -> None:
        super().__init__()
        inputs, outputs = channels
        self.gcn = _Mix(*grid, links)
        self.tcn = nn.Sequential(
            nn.Conv2d(inputs, outputs, self.kernel), nn.BatchNorm1d(outputs), Dropout(dropout)
        )
        self.residual = nn.Sequential()
        if inputs != outputs:
            self.residual.extend([nn.Conv2d(inputs, outputs, 1), nn.BatchNorm1d(outputs)])
        self.prelu = nn.PReLU()

    def forward(
        self, grid: Tensor, codes: Tensor | None = None, anchors: Sequence[Tensor] = ()
    ) -> Tensor:
        """Apply the layer, prepending `codes`, (batch or 1, samples, channels), to every cell.

        The batch is then multiplied by the number of samples. Each of `anchors` is a grid whose
        batch is added to that of `grid` in every combination. All operations before the norm are
        linear, so `grid` and each anchor are convolved once, and each code once for all cells.
        """
        weight, bias = _get_convolution_weights(self.tcn)
        code_width = 0 if codes is None else codes.shape[-1]
        result = self._mix_and_convolve(grid, weight[:, code_width:], bias)
        if codes is not None:
            convolved = self._convolve_codes(grid, codes, weight[:, :code_width])
            result = _add_per_sample(result, convolved)
        for anchor in anchors:
            convolved = self._mix_and_convolve(anchor, weight, None)
            result = _add_per_sample(result, convolved[:, :, None])
        summed = self._add_input(_apply_norm(self.tcn, result), grid, codes, anchors)
        activated: Tensor = self.prelu(summed).view(result.shape)
        return activated

    def _mix_and_convolve(self, grid: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        by_tap = weight.movedim(1, -1)
        if (taps := by_tap.shape[:3].numel()) < grid.shape[-1]:
            # Mixing is the same for every channel, so reduce the channels first.
            grid = apply_linear(grid, by_tap.flatten(0, 2))
            weight = torch.eye(taps, device=grid.device).view(taps, *by_tap.shape[:3]).movedim(0, 1)
        return self._convolve(self.gcn(grid), weight, bias)

    def _convolve(self, grid: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.is_grad_enabled():
            image = grid.flatten(1, 2)[None].permute(0, 3, 1, 2)
            image = functional.conv2d(image, weight, bias, padding=(1, 0))
            return image.permute(0, 2, 3, 1).reshape(*grid.shape[:3], -1)
        # Use one image per joint. One wide image needs no copy, but its backward is far slower.
        images = functional.conv2d(grid.permute(1, 3, 0, 2), weight, bias, padding=(1, 0))
        return images.permute(2, 0, 3, 1).contiguous()

    def _convolve_codes(self, grid: Tensor, codes: Tensor, weight: Tensor) -> Tensor:
        """Convolve `codes`. Mixing scales a constant by one gain per cell and kernel tap."""
        identity = torch.eye(weight[0, 0].numel(), device=grid.device).view(-1, 1, *self.kernel)
        gains = self._convolve(self.gcn(grid.new_ones(*grid.shape[:2], 1, 1)), identity, None)
        by_tap = torch.einsum("bsi,oik->kbso", codes, weight.flatten(2))
        return torch.unflatten(gains[:, :, 0] @ by_tap.flatten(1), 2, by_tap.shape[1:])

    def _add_input(
        self, result: Tensor, grid: Tensor, codes: Tensor | None, anchors: Sequence[Tensor]
    ) -> Tensor:
        if not self.residual:
            return result.add_(grid.flatten(0, 2))
        kernel, bias = _get_convolution_weights(self.residual)
        code_width, weight = 0 if codes is None else codes.shape[-1], kernel.flatten(1)
        skip = apply_linear(grid, weight[:, code_width:], bias)
        if codes is not None:
            skip = _add_per_sample(skip, functional.linear(codes, weight[:, :code_width]))
        for anchor in anchors:
            skip = _add_per_sample(skip, apply_linear(anchor, weight)[:, :, None])
        return result.add_(_apply_norm(self.residual, skip))


class HalvingLayer(SpaceTimeLayer):
    """Halves both grid axes. As released, it has residual weights but does not use them."""

    kernel = (2, 2)

    def _convolve(self, grid: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows, columns = grid.shape[0] // 2, grid.shape[1] // 2
        blocks = grid[: 2 * rows, : 2 * columns].reshape(rows, 2, columns, 2, *grid.shape[2:])
        return functional.linear(
            blocks.permute(0, 2, 4, 5, 1, 3).flatten(3), weight.flatten(1), bias
        )

    def _add_input(
        self, result: Tensor, grid: Tensor, codes: Tensor | None, anchors: Sequence[Tensor]
    ) -> Tensor:
        return result


def build_spacetime_layers(
    widths: Sequence[tuple[int, int]],
    masked: Collection[int],
    frequencies: int,
    protocol: Protocol,
    dropout: float,
) -> nn.Sequential:
    """Build a stack of layers. At the depths in `masked`, only adjacent joints are mixed."""
    grid, links = (frequencies, protocol.joints), build_joint_adjacency(protocol)
    return nn.Sequential(
        *(
            SpaceTimeLayer(channels, grid, dropout, links if depth in masked else None)
            for depth, channels in enumerate(widths)
        )
    )


def share_joint_mix(layer: nn.Module, source: nn.Module) -> None:
    layer.get_submodule("gcn").register_parameter("A", source.get_parameter("gcn.A"))


def _get_convolution_weights(branch: nn.Sequential) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of the convolution, with batch norm folded in for evaluation."""
    weight, bias, scale, shift = branch.parameters()
    if branch.training:
        return weight, bias
    mean, variance, _count = branch.buffers()
    gain = scale * (variance + _EPSILON).rsqrt()
    return weight * gain[:, None, None, None], (bias - mean) * gain + shift


def _apply_norm(branch: nn.Sequential, convolved: Tensor) -> Tensor:
    """Apply batch norm and dropout in training, and return (cells x batch, channels)."""
    rows = convolved.flatten(0, 2)
    return branch[1:](rows) if branch.training else rows


def _add_per_sample(grid: Tensor, by_sample: Tensor) -> Tensor:
    return (grid[:, :, :, None] + by_sample).flatten(2, 3)
