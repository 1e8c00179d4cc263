"""siMLPe (Guo et al., 2023): linear layers along the DCT of the history, with no activation."""

import math
from fractions import Fraction

import torch
from torch import Tensor, nn
from torch.nn import functional

from motionboard.evaluator.protocol import Protocol
from motionboard.models.baselines.single_person import SinglePersonNetwork, compute_joint_distance
from motionboard.models.blocks.layers import nest_module
from motionboard.models.blocks.motion import Dct
from motionboard.models.settings import Hyperparameters

_BLOCKS = 48
_INITIAL_GAIN = 1e-8
_FINAL_LEARNING_RATE_FACTOR = 1 / 30


def _build_near_zero_linear(width: int) -> nn.Linear:
    layer = nn.Linear(width, width)
    nn.init.xavier_uniform_(layer.weight, _INITIAL_GAIN)
    nn.init.zeros_(layer.bias)
    return layer


class _FrequencyMixer(nn.Module):
    def __init__(self, frequencies: int) -> None:
        super().__init__()
        self.fc = _build_near_zero_linear(frequencies)

    def forward(self, features: Tensor) -> Tensor:
        # The bias is the same for all coordinates, so the norm would subtract it again.
        return (self.fc.weight @ features.flatten(1)).view_as(features)


class _PoseNorm(nn.Module):
    def __init__(self, coordinates: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(1, coordinates, 1))
        self.beta = nn.Parameter(torch.zeros(1, coordinates, 1))

    def forward(self, features: Tensor) -> Tensor:
        gain, bias = self.alpha.view(-1), self.beta.view(-1)
        return functional.layer_norm(features, gain.shape, gain, bias)


class _Block(nn.Module):
    """Mixes the frequencies of (frequencies, windows, coordinates), and normalizes each pose."""

    def __init__(self, frequencies: int, coordinates: int) -> None:
        super().__init__()
        self.fc0, self.norm0 = _FrequencyMixer(frequencies), _PoseNorm(coordinates)

    def forward(self, features: Tensor) -> Tensor:
        normalized: Tensor = self.norm0(self.fc0(features))
        return normalized.add_(features)


class SiMLPe(SinglePersonNetwork):
    units_per_metre = 1
    cpu_batch_bodies = 32

    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol) -> None:
        super().__init__(hyperparameters, protocol)
        self.step = 25 if self.is_smpl else 10
        frames, width = protocol.observed, self.coordinate_count
        self.dct = Dct(frames, orthonormal=True)
        blocks = nn.Sequential(*(_Block(frames, width) for _ in range(_BLOCKS)))
        self.motion_mlp = nest_module("mlps", blocks)
        self.motion_fc_in = nn.Linear(width, width)
        self.motion_fc_out = _build_near_zero_linear(width)

    def predict_once(self, history: Tensor) -> Tensor:
        spectrum = self.dct(history[..., -self.protocol.observed :]).permute(2, 0, 1).contiguous()
        features = self.motion_fc_out(self.motion_mlp(self.motion_fc_in(spectrum)))
        return history[..., -1:] + self.dct.inverse(features.permute(1, 2, 0))[..., : self.step]

    def augment(self, trajectories: Tensor) -> Tensor:
        """Reverse half of the windows in time."""
        is_reversed = torch.rand_like(trajectories[:, :1, :1]) < 0.5
        return torch.where(is_reversed, trajectories.flip(-1), trajectories)

    def compute_loss(self, trajectories: Tensor) -> Tensor:
        """Return the sum of the errors of the future's positions and velocities."""
        history, future = trajectories.tensor_split([-self.step], dim=-1)
        offsets = self.predict_once(history) - future
        return compute_joint_distance(offsets) + compute_joint_distance(offsets.diff())

    def count_epoch_steps(self, batch_count: int) -> int:
        hyperparameters = self.hyperparameters
        return math.ceil(hyperparameters["windows_per_epoch"] / hyperparameters["batch_size"])

    def compute_learning_rate_factor(self, epoch: int, epochs: int) -> float:
        constant_fraction = Fraction(100, 115) if self.is_smpl else Fraction(30, 40)
        return 1 if epoch < constant_fraction * epochs else _FINAL_LEARNING_RATE_FACTOR
