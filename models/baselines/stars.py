"""Spatial-Temporal AnchoR-based Sampling (Xu et al., 2022).

Five learned anchors along frequency and ten along the joints are added to the encoded past, in
every pairing. Noise joins each of those 50 codes, a second set of anchors follows, and each is
decoded to one future.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.protocol import Protocol
from motionboard.models.blocks.dataset_constants import DATASET_CONSTANTS
from motionboard.models.blocks.motion import WindowDct
from motionboard.models.blocks.spacetime import (
    SpaceTimeLayer,
    build_spacetime_layers,
    share_joint_mix,
)
from motionboard.models.network import SamplingNetwork
from motionboard.models.settings import Hyperparameters
from motionboard.models.training.gsps_losses import GspsLosses
from motionboard.models.training.recording_data import RecordingDataset
from motionboard.models.training.stages import TrainingPlan

_FEW_ANCHORS, _MANY_ANCHORS = 5, 10


@dataclass(frozen=True)
class Sizes:
    max_frequencies: int | None = None
    wide: int = 128
    narrow: int = 64


class Losses(GspsLosses):
    prior_stride = 3


class STARS(SamplingNetwork):
    sizes = Sizes()

    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol) -> None:
        super().__init__(hyperparameters, protocol)
        wide, narrow, dropout = self.sizes.wide, self.sizes.narrow, hyperparameters["dropout"]
        frequencies, joints = DATASET_CONSTANTS[protocol.key].stars_frequencies, protocol.joints
        frequencies = min(frequencies, self.sizes.max_frequencies or frequencies)
        grid = frequencies, joints
        # As released, each cell of the grid has independent noise.
        self.noise_shape = (*grid, _FEW_ANCHORS * _MANY_ANCHORS, narrow)
        self.dct = WindowDct(protocol.observed + protocol.future, frequencies)

        encoder = (3, wide), (wide, narrow), (narrow, wide), (wide, narrow)
        decoder = (2 * narrow, wide), (wide, narrow), (narrow, wide), (wide, 3)
        masked = 1, 2, 4, 6
        self.st_gcnns = build_spacetime_layers(
            encoder + decoder, masked, frequencies, protocol, dropout
        )
        for depth in 4, 5, 6:
            share_joint_mix(self.st_gcnns[depth], self.st_gcnns[depth - 2])
        self.e_mu_1, self.e_logvar_1 = (
            SpaceTimeLayer((narrow, narrow // 2), grid, dropout) for _ in range(2)
        )
        self.e_mu_2, self.e_logvar_2 = (nn.Linear(narrow // 2, narrow) for _ in range(2))
        self.T1, self.T2 = (
            _create_anchors(count, wide, frequencies, 1) for count in (_FEW_ANCHORS, _MANY_ANCHORS)
        )
        self.A1, self.A2 = (
            _create_anchors(count, wide, 1, joints) for count in (_MANY_ANCHORS, _FEW_ANCHORS)
        )

    def sample_full_windows(self, observed: Tensor, noise: Tensor | None = None) -> Tensor:
        """Return motion over the observed and future frames."""
        layers, past = self.st_gcnns, self.dct(observed)
        first_anchors = [self._expand_to_grid(self.A1), self._expand_to_grid(self.T1)]
        codes = layers[3](layers[:3](past), anchors=first_anchors)
        hidden = layers[4](torch.cat([codes, self._sample_codes(codes, noise)], dim=-1))

        temporal, spatial = self._expand_to_grid(self.T2), self._expand_to_grid(self.A2)
        second_anchors = (temporal[:, :, :, None] + spatial[:, :, None])[:, :, None]
        by_sample = hidden.unflatten(2, (-1, _MANY_ANCHORS, _FEW_ANCHORS)) + second_anchors
        residuals = layers[5:](by_sample.flatten(2, 4)).unflatten(2, (len(observed), -1))
        return self.dct.inverse(residuals + past[:, :, :, None])

    def _expand_to_grid(self, anchors: Tensor) -> Tensor:
        return anchors[:, 0].permute(2, 3, 0, 1).expand(*self.noise_shape[:2], -1, -1).contiguous()

    def _sample_codes(self, codes: Tensor, noise: Tensor | None) -> Tensor:
        """Sample from the normal distribution that is predicted from each of `codes`."""
        mean = self.e_mu_2(self.e_mu_1(codes).mean(dim=(0, 1)))
        log_variance = self.e_logvar_2(self.e_logvar_1(codes).mean(dim=(0, 1)))
        standard = torch.randn_like(codes) if noise is None else noise.movedim(0, 2).flatten(2, 3)
        return torch.addcmul(mean, standard, (log_variance / 2).exp())

    def sample(self, observed: Tensor, noise: Tensor) -> Tensor:
        return self.sample_full_windows(observed, noise)[:, :, self.protocol.observed :]

    def build_training_plan(self, benchmark: Benchmark, device: torch.device) -> TrainingPlan:
        dataset = RecordingDataset(benchmark, device)
        losses = Losses(self.hyperparameters, self.protocol, dataset.poses)
        group = self.build_parameter_group(self)
        return losses.build_training_plan(dataset, self.sample_full_windows, group)


def _create_anchors(count: int, channels: int, frequencies: int, joints: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(count, 1, channels, frequencies, joints).uniform_(-1, 1))


class SmallSTARS(STARS):
    sizes = Sizes(max_frequencies=10, wide=32, narrow=16)
