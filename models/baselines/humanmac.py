"""HumanMAC (Chen et al., 2023).

A transformer learns to denoise the lowest frequencies of whole windows. To predict, it completes
a window: after each DDIM step, the observed frames are replaced by the noised observation.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.protocol import Protocol
from motionboard.models.blocks.augmentation import apply_random_rotation_and_flip
from motionboard.models.blocks.dataset_constants import DATASET_CONSTANTS
from motionboard.models.blocks.diffusion import (
    NoiseSchedule,
    StepEmbedding,
    compute_cosine_alpha_bar,
)
from motionboard.models.blocks.layers import Dropout, apply_linear, zero_parameters
from motionboard.models.blocks.motion import WindowDct
from motionboard.models.network import SamplingNetwork
from motionboard.models.settings import Hyperparameters
from motionboard.models.training.ema import ExponentialMovingAverage
from motionboard.models.training.recording_data import (
    RandomBatchSampler,
    RecordingDataset,
)
from motionboard.models.training.schedules import (
    Schedule,
    build_multistep_schedule,
    compute_linear_decay,
)
from motionboard.models.training.stages import Stage, StepOutput, TrainingPlan

NOISE_STEPS = 1000


class Sizes(NamedTuple):
    frequencies: int
    layers: int
    width: int = 512
    heads: int = 8
    ddim_steps: int = 100
    condition_probability: float = 1
    """The probability of conditioning a sample on the observation, which completion always uses."""
    schedule: Schedule = build_multistep_schedule((75, 150, 225, 275, 350, 450), 0.9)
    averaging: ExponentialMovingAverage = ExponentialMovingAverage(0.995, first_step=2000)


class Conditions(NamedTuple):
    """Condition vectors. Many samples share one, so each is projected only once."""

    values: Tensor
    row_indices: Tensor
    """For each sample, its row of `values`."""


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        is_wide = self.in_features >= 256 and not self.training
        return (apply_linear if is_wide else functional.linear)(input, self.weight, self.bias)


class Styling(nn.Module):
    """The last layer of a branch, which the condition scales and shifts."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(width, 2 * width))
        self.norm = nn.LayerNorm(width)
        self.out_layers = nn.Sequential(
            nn.SiLU(inplace=True), Dropout(dropout), zero_parameters(Linear(width, width))
        )

    def forward(self, branch: Tensor, conditions: Conditions) -> Tensor:
        styles = self.emb_layers(conditions.values)[conditions.row_indices, None]
        scale, shift = styles.chunk(2, dim=2)
        styled: Tensor = self.out_layers(torch.addcmul(shift, self.norm(branch), 1 + scale))
        return styled


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value = (Linear(width, width, bias=False) for _ in range(3))
        self.proj_out = Styling(width, dropout)
        self._heads, self._dropout = heads, dropout

    def forward(self, tokens: Tensor, conditions: Conditions) -> Tensor:
        normed = self.norm(tokens)
        query, key, value = (
            layer(normed).unflatten(2, (self._heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        dropout = self._dropout if self.training else 0
        mixed = functional.scaled_dot_product_attention(query, key, value, dropout_p=dropout)
        residual: Tensor = self.proj_out(mixed.transpose(1, 2).flatten(2), conditions)
        return tokens + residual


class FeedForward(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.linear1 = Linear(width, 2 * width)
        self.linear2 = zero_parameters(Linear(2 * width, width))
        self.dropout, self.proj_out = Dropout(dropout), Styling(width, dropout)

    def forward(self, tokens: Tensor, conditions: Conditions) -> Tensor:
        inner = self.dropout(functional.gelu(self.linear1(tokens)))
        residual: Tensor = self.proj_out(self.linear2(inner), conditions)
        return tokens + residual


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.sa_block, self.ffn = Attention(width, heads, dropout), FeedForward(width, dropout)

    def forward(self, tokens: Tensor, conditions: Conditions) -> Tensor:
        result: Tensor = self.ffn(self.sa_block(tokens, conditions), conditions)
        return result


class HumanMAC(SamplingNetwork):
    """Tensor names match the authors' checkpoints. A token is one frequency of all coordinates."""

    step_indices: Tensor

    @staticmethod
    def get_sizes(protocol: Protocol) -> Sizes:
        constants = DATASET_CONSTANTS[protocol.key]
        return Sizes(
            constants.humanmac_frequencies,
            constants.humanmac_layers,
            condition_probability=constants.humanmac_condition_probability,
        )

    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol) -> None:
        super().__init__(hyperparameters, protocol)
        self.sizes = sizes = self.get_sizes(protocol)
        width, coordinates = sizes.width, 3 * protocol.joints
        self.dct = WindowDct(protocol.observed + protocol.future, sizes.frequencies)
        self.schedule = NoiseSchedule(compute_cosine_alpha_bar, NOISE_STEPS)
        self.steps = [*reversed(range(1, NOISE_STEPS, NOISE_STEPS // sizes.ddim_steps)), 0]
        self.register_buffer("step_indices", torch.tensor(self.steps), persistent=False)
        # For each sample: whether it is conditioned, its start, and each step's observation noise.
        self.noise_shape = protocol.samples, 1 + len(self.steps) * sizes.frequencies * coordinates

        self.sequence_embedding = nn.Parameter(torch.empty(sizes.frequencies, width).normal_())
        self.joint_embed = nn.Linear(coordinates, width)
        self.cond_embed = nn.Linear(sizes.frequencies * coordinates, width)
        self.time_embed = StepEmbedding(width, width)
        self.temporal_decoder_blocks = nn.ModuleList(
            Layer(width, sizes.heads, hyperparameters["dropout"]) for _ in range(sizes.layers)
        )
        self.out = zero_parameters(nn.Linear(width, coordinates))

    def compute_tokens(self, motion: Tensor) -> Tensor:
        """Return (windows, frequencies, coordinates), padding `motion` with its last pose."""
        grid: Tensor = self.dct(motion)
        return grid.permute(2, 0, 1, 3).flatten(2)

    def estimate_noise(self, noisy: Tensor, conditions: Conditions) -> Tensor:
        tokens, skips = self.joint_embed(noisy) + self.sequence_embedding, []
        for depth, layer in enumerate(self.temporal_decoder_blocks):
            if depth < self.sizes.layers // 2:
                skips.append(tokens)
                tokens = layer(tokens, conditions)
            else:
                tokens = layer(tokens, conditions) + skips.pop()
        estimate: Tensor = self.out(tokens)
        return estimate

    def sample(self, observed: Tensor, noise: Tensor) -> Tensor:
        past, (windows, samples) = self.compute_tokens(observed), noise.shape[:2]
        is_conditioned = torch.special.ndtr(noise[:, :, 0]) <= self.sizes.condition_probability
        # Row 0 is the zero embedding of unconditioned samples.
        embedded = functional.pad(self.cond_embed(past.flatten(1)), (0, 0, 1, 0))
        window_numbers = torch.arange(1, windows + 1, device=noise.device)
        row_indices = (is_conditioned * window_numbers[:, None]).flatten()
        times = self.time_embed(self.step_indices)
        observed_basis, future_basis = self.dct.matrix.tensor_split([self.protocol.observed], dim=1)
        # One matrix applies the inverse DCT, masks the future frames, and applies the DCT.
        projection = observed_basis @ observed_basis.T

        step_noise = noise[:, :, 1:].view(windows, samples, -1, *past.shape[1:])
        noisy = step_noise[:, :, 0]
        for index, (step, target) in enumerate(pairwise(self.steps)):
            conditions = Conditions(times[index] + embedded, row_indices)
            estimate = self.estimate_noise(noisy.flatten(0, 1), conditions).view(noisy.shape)
            noisy = self.schedule.step_from_noise(noisy, estimate, step, target)
            known = self.schedule.add_noise(past[:, None], step_noise[:, :, index + 1], target)
            noisy = noisy + projection @ (known - noisy)
        return torch.unflatten(future_basis.T @ noisy, 3, (-1, 3))

    def compute_loss(
        self, windows: Tensor, steps: Tensor, noise: Tensor, is_conditioned: Tensor
    ) -> Tensor:
        """Return the denoising loss. `is_conditioned` has one flag per window."""
        past = self.compute_tokens(windows[:, : self.protocol.observed])
        values = self.time_embed(steps) + is_conditioned[:, None] * self.cond_embed(past.flatten(1))
        conditions = Conditions(values, torch.arange(len(windows), device=windows.device))
        noisy = self.schedule.add_noise(self.compute_tokens(windows), noise, steps[:, None, None])
        return functional.mse_loss(self.estimate_noise(noisy, conditions), noise)

    def build_training_plan(self, benchmark: Benchmark, device: torch.device) -> TrainingPlan:
        hyperparameters, sizes, protocol = self.hyperparameters, self.sizes, self.protocol
        dataset, batch_size = (
            RecordingDataset(benchmark, device),
            int(hyperparameters["batch_size"]),
        )
        shape = sizes.frequencies, 3 * protocol.joints
        # An untrained network removes no noise, and sampling then magnifies it.
        noise_rms_m = math.sqrt(math.prod(shape) / (protocol.observed + protocol.future))
        untrained_error_m = noise_rms_m / self.schedule.signal_scale[self.steps[0]]

        def compute_step(windows: Tensor) -> StepOutput:
            windows = apply_random_rotation_and_flip(windows, rotation_probability=0.5)
            steps = torch.randint(1, NOISE_STEPS, (batch_size,), device=device)
            uniform = torch.rand(batch_size, device=device)
            is_conditioned = uniform >= hyperparameters["condition_dropout"]
            noise = torch.randn(batch_size, *shape, device=device)
            loss = self.compute_loss(windows, steps, noise, is_conditioned)
            return StepOutput(loss, error_m=untrained_error_m)

        stage = Stage(
            "network",
            int(hyperparameters["epochs"]),
            RandomBatchSampler.from_hyperparameters(hyperparameters),
            dataset.build_window_step(batch_size, compute_step),
            [self.build_parameter_group(self)],
            sizes.schedule,
            averaging=sizes.averaging,
            # A training step costs three forward passes.
            steps_per_validated_window=protocol.samples * sizes.ddim_steps / (3 * batch_size),
        )
        return TrainingPlan([stage])


class SmallHumanMAC(HumanMAC):
    @staticmethod
    def get_sizes(protocol: Protocol) -> Sizes:
        return Sizes(
            frequencies=10,
            layers=2,
            width=128,
            heads=4,
            ddim_steps=10,
            schedule=compute_linear_decay,
            averaging=ExponentialMovingAverage(0.99, first_step=200),
        )
