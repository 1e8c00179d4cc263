"""Tandem's layers. Tokens are (windows, persons, joints, width)."""

import math

import torch
from torch import Tensor, nn

from motionboard.models.blocks.layers import apply_linear


class _FastLinear(nn.Linear):
    def forward(self, values: Tensor) -> Tensor:
        """Use the rounding of `nn.Linear` in training, so that published runs reproduce."""
        if self.training:
            return super().forward(values)
        return apply_linear(values, self.weight, self.bias)


class Block(nn.Module):
    """Mixes features across joints, directly and through a body summary, then applies an MLP."""

    def __init__(self, joints: int, width: int) -> None:
        super().__init__()
        # Large skeletons get smaller layers, to stay below a million parameters.
        heads, body_width = (4, 128) if joints <= 64 else (1, 96)
        joint_width = min(8, math.ceil(144 / joints))
        self.together_norm, self.alone_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.exchange = nn.Parameter(0.05 * torch.randn(heads, joints, joints))
        self.summary = nn.Sequential(
            nn.Linear(width, joint_width),
            nn.Flatten(-2),
            nn.Linear(joints * joint_width, body_width),
            nn.GELU(),
            nn.Linear(body_width, width),
        )
        self.alone = nn.Sequential(
            _FastLinear(width, 2 * width), nn.GELU(), _FastLinear(2 * width, width)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.together_norm(tokens)
        heads = torch.unflatten(normed, -1, (len(self.exchange), -1))
        exchanged = torch.einsum("hjk,wpkhc->wpjhc", self.exchange, heads).flatten(-2)
        tokens = tokens + exchanged + self.summary(normed)[:, :, None]
        result: Tensor = tokens + self.alone(self.alone_norm(tokens))
        return result
