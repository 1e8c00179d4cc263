"""Seeded inputs on which SLD is compared with its released code."""

import torch

from motionboard.models.registry import MODELS
from motionboard.models.training.gsps_losses import GspsLosses
from motionboard.models.training.recording_data import Examples
from tests.support.checkpoints import build_seeded_motion, build_seeded_state_dict

EPOCHS_DONE = 0.04


def build_examples(protocol):
    """Return two windows, with three neighbours and one. Each first neighbour is a near copy."""
    lengths = [protocol.observed, protocol.future]
    observed, future = build_seeded_motion(protocol, "windows", 2).split(lengths, dim=1)
    others = build_seeded_motion(protocol, "others", 2, 10)[:, :, protocol.observed :]
    others[:, 0] = future + 0.01
    return Examples(observed, future, others, torch.arange(10) < torch.tensor([[3], [1]]))


def build_samples(protocol):
    return build_seeded_motion(protocol, "samples", 2, protocol.samples)


def build_training_poses(protocol):
    return build_seeded_motion(protocol, "take")


def build_loss(protocol, **changes):
    hyperparameters = MODELS["sld"].merge_hyperparameters(changes, protocol)
    losses = GspsLosses(hyperparameters, protocol, build_training_poses(protocol))
    losses.prior.load_state_dict(build_seeded_state_dict(losses.prior))
    return losses
