"""A moving average of a network's weights, which predicts better than its latest ones."""

from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class ExponentialMovingAverage:
    decay: float
    first_step: int
    """Before this step, the average equals the latest weights."""
    step_interval: int = 1

    def compute_weight(self, step: int) -> float:
        """Return the weight of the latest parameters at `step`, or 0 if it skips the update."""
        if step < self.first_step:
            return 1
        return 0 if step % self.step_interval else 1 - self.decay


@torch.no_grad()
def update_average(average: nn.Module, latest: nn.Module, weight: float) -> None:
    for mean, value in zip(average.parameters(), latest.parameters(), strict=True):
        mean.lerp_(value, weight)
    for buffer, statistic in zip(average.buffers(), latest.buffers(), strict=True):
        buffer.copy_(statistic)
