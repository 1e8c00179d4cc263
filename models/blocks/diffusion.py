"""Noise schedules, and the deterministic sampling steps of DDIM (Song et al., 2021)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

Curve = Callable[[Tensor], Tensor]
"""Maps the fraction of steps to the signal's fraction of the variance, up to a constant factor."""

_MIN_ALPHA = 0.001


def compute_cosine_alpha_bar(fraction: Tensor) -> Tensor:
    """Evaluate the cosine schedule of Nichol and Dhariwal (2021)."""
    return torch.cos((fraction + 0.008) / 1.008 * math.pi / 2).square()


def compute_sqrt_alpha_bar(fraction: Tensor) -> Tensor:
    """Evaluate the square-root schedule of Li et al. (2022)."""
    return 1 - (fraction + 1e-4).sqrt()


class NoiseSchedule(nn.Module):
    """Step 0 has the least noise. `step` is an integer or a tensor that broadcasts."""

    signal_scale: Tensor
    noise_scale: Tensor

    def __init__(self, curve: Curve, steps: int) -> None:
        super().__init__()
        levels = curve(torch.linspace(0, 1, steps + 1, dtype=torch.float64))
        alpha_bar = (levels[1:] / levels[:-1]).clamp(min=_MIN_ALPHA).cumprod(dim=0)
        self.register_buffer("signal_scale", alpha_bar.sqrt().float(), persistent=False)
        self.register_buffer("noise_scale", (1 - alpha_bar).sqrt().float(), persistent=False)

    def add_noise(self, clean: Tensor, noise: Tensor, step: Tensor | int) -> Tensor:
        return self.signal_scale[step] * clean + self.noise_scale[step] * noise

    def step_from_noise(self, noisy: Tensor, noise: Tensor, step: int, target: int) -> Tensor:
        """Take a DDIM step from `step` to `target`, given an estimate of the noise."""
        clean = (noisy - self.noise_scale[step] * noise) / self.signal_scale[step]
        return self.add_noise(clean, noise, target)

    def step_from_clean(self, noisy: Tensor, clean: Tensor, step: int, target: int) -> Tensor:
        """Take a DDIM step from `step` to `target`, given an estimate of the clean values."""
        noise = (noisy - self.signal_scale[step] * clean) / self.noise_scale[step]
        return self.add_noise(clean, noise, target)


class StepEmbedding(nn.Sequential):
    """An MLP on sinusoids that embeds steps, (rows,), as (rows, width)."""

    def __init__(self, sinusoids: int, width: int) -> None:
        super().__init__(nn.Linear(sinusoids, width), nn.SiLU(), nn.Linear(width, width))
        self._frequencies = sinusoids // 2

    def forward(self, input: Tensor) -> Tensor:
        indices = torch.arange(self._frequencies, device=input.device)
        angles = input[:, None] * torch.exp(-math.log(10_000) * indices / self._frequencies)
        values = torch.cat([angles.cos(), angles.sin()], dim=1)
        for layer in self:
            values = layer(values)
        return values
