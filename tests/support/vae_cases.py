"""Seeded inputs on which DLow and DivSamp are compared with their released code."""

import numpy as np
import torch

from motionboard.models.training.gsps_losses import ValidAngles
from tests.support.checkpoints import build_seeded_motion


def build_windows(protocol):
    """Return six windows, since batch norm over fewer magnifies rounding errors."""
    return build_seeded_motion(protocol, "windows", 6)


def build_observed(protocol):
    return build_windows(protocol)[:2, : protocol.observed]


def build_noise(network):
    return torch.from_numpy(np.random.RandomState(0).randn(2, *network.noise_shape).astype("f4"))


def build_valid_angles(protocol):
    return ValidAngles(protocol, build_seeded_motion(protocol, "take"))


def sample_values(samples):
    """Return about 24 evenly spaced values of `samples`."""
    return samples.flatten()[:: samples.numel() // 24 + 7].tolist()


def compute_seeded_loss(compute_outcome, *arguments):
    torch.manual_seed(0)
    return compute_outcome(*arguments).loss
