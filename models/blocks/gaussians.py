"""The diagonal normal distribution of a variational autoencoder's latent codes."""

from typing import NamedTuple

import torch
from torch import Tensor


class Gaussian(NamedTuple):
    mean: Tensor
    scale: Tensor
    """The standard deviation, of either sign."""

    @classmethod
    def from_log_variance(cls, mean: Tensor, log_variance: Tensor) -> Gaussian:
        return cls(mean, (log_variance / 2).exp())

    def transform_noise(self, noise: Tensor) -> Tensor:
        return self.mean + self.scale * noise

    def sample(self) -> Tensor:
        return self.transform_noise(torch.randn_like(self.mean))

    def compute_kl_divergence(self) -> Tensor:
        """Return the KL divergence from N(0, I), summed over a code and averaged over codes."""
        # A scale that comes directly from a layer is occasionally exactly zero in float32.
        variance = self.scale.square().clamp(min=torch.finfo(self.scale.dtype).tiny)
        return (self.mean.square() + variance - variance.log() - 1).sum(dim=-1).mean() / 2
