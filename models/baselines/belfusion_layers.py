"""The subnetworks of BeLFusion, and their sizes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from motionboard.models.blocks.diffusion import StepEmbedding
from motionboard.models.blocks.gaussians import Gaussian
from motionboard.models.blocks.recurrent import GruEncoder, Mlp, unroll_gru
from motionboard.models.blocks.unet import UNet
from motionboard.models.training.ema import ExponentialMovingAverage
from motionboard.models.training.schedules import Schedule, build_step_schedule

CONTEXT_FRAMES = 3
"""The number of observed frames from which a behaviour is decoded."""


class Sizes(NamedTuple):
    summary: int = 64
    summary_hidden: tuple[int, ...] = (300, 200)
    image: tuple[int, int] = (16, 8)
    """The shape in which the U-Net reads a behaviour code."""
    state: int = 128
    widths: tuple[int, ...] = (32, 64, 128, 256)
    groups: int = 32
    behaviour_schedule: Schedule = build_step_schedule(50, 0.9)
    refinement_schedule: Schedule = build_step_schedule(25, 0.9)
    schedule: Schedule = build_step_schedule(100, 0.9)
    averaging: ExponentialMovingAverage | None = ExponentialMovingAverage(
        0.999, first_step=1000, step_interval=10
    )

    @property
    def code(self) -> int:
        return self.image[0] * self.image[1]


class PastAutoencoder(nn.Module):
    """An autoencoder of the observed frames. Only `summary`, its encoder, is used in inference."""

    def __init__(self, sizes: Sizes, coordinates: int) -> None:
        super().__init__()
        width, hidden = sizes.summary, sizes.summary_hidden
        self.summary, self.first_state = GruEncoder(coordinates, width), Mlp(width, *hidden, width)
        self.cell = nn.GRUCell(width + coordinates, width)
        self.readout, self.step = Mlp(width, *hidden), nn.Linear(hidden[-1], coordinates)

    def compute_loss(self, motion: Tensor) -> Tensor:
        """Return the error of reconstructing the frames after the first from displacements."""
        summary, poses = self.summary(motion[:, 1:]), motion.flatten(2)
        # As released, the first pose is the input in place of a previous displacement.
        state, steps = self.first_state(summary), [poses[:, 0]]
        for _ in range(poses.shape[1] - 1):
            state = self.cell(torch.cat([summary, steps[-1]], dim=1), state)
            steps.append(self.step(self.readout(state)))
        return functional.mse_loss(torch.stack(steps, dim=1).cumsum(dim=1), poses)


class NormedLinear(nn.Module):
    """A linear layer with weight normalization, followed by a learned scale and shift."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.lengths = nn.Parameter(self.linear.weight.detach().norm(dim=1))
        self.scale, self.shift = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, values: Tensor) -> Tensor:
        weight = self.lengths[:, None] * functional.normalize(self.linear.weight, dim=1)
        return self.scale * functional.linear(values, weight, self.linear.bias) + self.shift


class BehaviourEncoder(nn.Module):
    def __init__(self, code: int, coordinates: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(coordinates, code, batch_first=True)
        self.mean, self.log_scale = NormedLinear(code), NormedLinear(code)

    def forward(self, motion: Tensor) -> Gaussian:
        state = self.lstm(motion.flatten(2))[0][:, -1]
        return Gaussian(self.mean(state), self.log_scale(state).exp())


class SequenceDecoder(nn.Module):
    """Decodes (..., inputs) to (..., frames, joints, 3)."""

    def __init__(self, inputs: int, state: int, coordinates: int, frames: int) -> None:
        super().__init__()
        self.cell, self.pose = nn.GRUCell(inputs, state), nn.Linear(state, coordinates)
        self._frames = frames

    def forward(self, values: Tensor) -> Tensor:
        poses: Tensor = self.pose(unroll_gru(self.cell, values.flatten(0, -2), self._frames))
        return poses.view(*values.shape[:-1], self._frames, -1, 3)


class BehaviourDecoder(nn.Module):
    def __init__(self, sizes: Sizes, coordinates: int, frames: int) -> None:
        super().__init__()
        self.context = nn.Linear(CONTEXT_FRAMES * coordinates, sizes.state)
        self.player = SequenceDecoder(sizes.code + sizes.state, sizes.state, coordinates, frames)

    def forward(self, observed: Tensor, codes: Tensor) -> Tensor:
        """Decode `codes`, (windows, samples, code), to futures."""
        context = self.context(observed[:, -CONTEXT_FRAMES:].flatten(1))[:, None]
        offsets: Tensor = self.player(torch.cat([codes, context.expand(-1, codes.shape[1], -1)], 2))
        return observed[:, None, -1:] + offsets


class MinMaxScaler(nn.Module):
    """Scales each feature's training range to [-1, 1]. `least` and `most` are tensor names."""

    least: Tensor
    most: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("least", -torch.ones(width))
        self.register_buffer("most", torch.ones(width))

    def fit(self, values: Tensor) -> None:
        self.least = values.amin(dim=0)
        # A saturated unit may be constant, which would make the range zero.
        self.most = torch.maximum(values.amax(dim=0), self.least + 1e-4)

    def forward(self, values: Tensor) -> Tensor:
        return 2 * (values - self.least) / (self.most - self.least) - 1

    def inverse(self, scaled: Tensor) -> Tensor:
        return self.least + (scaled + 1) / 2 * (self.most - self.least)


class Denoiser(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        first, self._image = sizes.widths[0], sizes.image
        self.step = StepEmbedding(first, 4 * first)
        self.unet = UNet(sizes.widths, sizes.groups, 4 * first + sizes.summary)

    def forward(self, noisy: Tensor, steps: Tensor, histories: Tensor) -> Tensor:
        """Estimate clean codes, (windows, samples, code), from each window's step and history."""
        conditions = torch.cat([self.step(steps), histories], dim=1)
        # Transpose the images, since a CPU convolves long rows faster than short ones.
        images: Tensor = self.unet(torch.unflatten(noisy, 2, self._image).mT, conditions)
        return images.mT.flatten(2)
