"""A layer that older Tandem weights files hold. It gave no accuracy, so no new network has it."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from motionboard.models.blocks.body import rotate_motion

_MESSAGE_WIDTH = 64
_INTERACTION_RADIUS_M = 1.5
# The weight of a zero message. A message from zero distance has weight 1.
_NULL_MESSAGE_WEIGHT = 0.5


class Interaction(nn.Module):
    """Passes messages between all pairs of persons, with weights that decay with distance."""

    def __init__(self, joints: int, width: int) -> None:
        super().__init__()
        self.norm, self.geometry = nn.LayerNorm(width), nn.Linear(6 * joints + 4, _MESSAGE_WIDTH)
        self.receiver, self.sender = (
            nn.Linear(width, _MESSAGE_WIDTH),
            nn.Linear(width, _MESSAGE_WIDTH),
        )
        self.message, self.output = (
            nn.Linear(_MESSAGE_WIDTH, _MESSAGE_WIDTH),
            nn.Linear(_MESSAGE_WIDTH, width, bias=False),
        )

    def forward(
        self, tokens: Tensor, pose: Tensor, velocity: Tensor, root: Tensor, heading: Tensor
    ) -> Tensor:
        # From here, the axes are windows, receivers and senders.
        offsets = pose[:, None] - root[:, :, None]
        states = torch.cat([offsets, velocity[:, None].expand_as(offsets)], -2)
        relative = rotate_motion(states, heading).flatten(-2)
        facing = heading[:, None, :, :2, 0] @ heading[:, :, :2, :2]
        distance = (root[:, None, :, 0, :2] - root[:, :, None, 0, :2]).norm(dim=-1, keepdim=True)
        geometry = self.geometry(torch.cat([relative, facing, distance, (-distance).exp()], -1))
        bodies = self.norm(tokens.mean(dim=2))
        pair_features = self.receiver(bodies)[:, :, None] + self.sender(bodies)[:, None]
        others = 1 - torch.eye(pose.shape[1], device=pose.device)[..., None]
        weights = others * (-((distance / _INTERACTION_RADIUS_M) ** 2)).exp()
        aggregated = (weights * self.message(gelu(geometry + pair_features))).sum(dim=2)
        residuals: Tensor = self.output(aggregated / (weights.sum(dim=2) + _NULL_MESSAGE_WEIGHT))
        return tokens + residuals[:, :, None]
