"""Semantic Latent Directions (Xu et al., 2024).

Each of 50 learned queries reads the encoded past, and gives coefficients along orthonormal
directions. Their sum is a code, from which the decoder makes one future. Nothing is random.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.protocol import Protocol
from motionboard.models.blocks.motion import WindowDct
from motionboard.models.blocks.spacetime import (
    HalvingLayer,
    build_spacetime_layers,
    share_joint_mix,
)
from motionboard.models.network import SteerableNetwork
from motionboard.models.settings import Hyperparameters
from motionboard.models.training.gsps_losses import GspsLosses
from motionboard.models.training.recording_data import RecordingDataset
from motionboard.models.training.stages import TrainingPlan

CODE_WIDTH = 256


@dataclass(frozen=True)
class Sizes:
    frequencies: int = 20
    wide: int = 128
    narrow: int = 64
    projection: tuple[int, int, int] = (512, 768, 1024)


class ScaledLinear(nn.Module):
    """StyleGAN's layer, whose standard normal weights are scaled as they are used."""

    def __init__(self, inputs: int, outputs: int, *, activated: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs).normal_())
        self.bias = nn.Parameter(torch.zeros(outputs))
        self._activated = activated

    def forward(self, values: Tensor) -> Tensor:
        result = functional.linear(values / math.sqrt(values.shape[-1]), self.weight, self.bias)
        return functional.leaky_relu(result, 0.2) * math.sqrt(2) if self._activated else result


class Directions(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(CODE_WIDTH, count).normal_())

    def forward(self, coefficients: Tensor) -> Tensor:
        return functional.linear(coefficients, torch.linalg.qr(self.weight).Q)


class SLD(SteerableNetwork):
    size_tensors: ClassVar[Mapping[str, str]] = {"directions": "down_fc.2.bias"}
    sizes = Sizes()
    latent: ClassVar[type[nn.Module]] = Directions
    losses: ClassVar[type[GspsLosses]] = GspsLosses

    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol) -> None:
        super().__init__(hyperparameters, protocol)
        wide, narrow = self.sizes.wide, self.sizes.narrow
        directions = int(hyperparameters["directions"])
        self.dct = WindowDct(protocol.observed + protocol.future, self.sizes.frequencies)
        self.anchor_input = nn.ParameterDict()
        for index in range(protocol.samples):
            query = torch.empty(1, wide).uniform_(-(wide**-0.5), wide**-0.5)
            self.anchor_input[f"anchor_{index}"] = nn.Parameter(query)
        self.st_gcnns_encoder_past_motion = encoder = self.build_encoder()

        widths = 2 * wide, *self.sizes.projection
        self.st_gcnns_compress = nn.Sequential(
            *(
                HalvingLayer(
                    (widths[depth], widths[depth + 1]),
                    (self.sizes.frequencies // 2**depth, protocol.joints // 2**depth),
                    hyperparameters["dropout"],
                )
                for depth in range(3)
            )
        )
        self.down_fc = nn.Sequential(
            ScaledLinear(widths[-1], widths[-1], activated=True),
            ScaledLinear(widths[-1], widths[-1] // 2, activated=True),
            ScaledLinear(widths[-1] // 2, directions, activated=False),
        )
        self.direction = self.latent(directions)

        decoder_widths = CODE_WIDTH + wide, wide, narrow, wide, 3
        self.st_gcnns_decoder = self._build_layers(decoder_widths, masked=(0, 2))
        for layer, source in (0, 2), (1, 3), (2, 2):
            share_joint_mix(self.st_gcnns_decoder[layer], encoder[source])

    def build_encoder(self) -> nn.Sequential:
        wide = self.sizes.wide
        return self._build_layers((3, wide, self.sizes.narrow, wide, wide), masked=(1, 2))

    def _build_layers(self, widths: tuple[int, ...], masked: tuple[int, ...]) -> nn.Sequential:
        frequencies, dropout = self.sizes.frequencies, self.hyperparameters["dropout"]
        return build_spacetime_layers(
            list(pairwise(widths)), masked, frequencies, self.protocol, dropout
        )

    def encode(self, observed: Tensor) -> Tensor:
        encoding: Tensor = self.st_gcnns_encoder_past_motion(self.dct(observed))
        return encoding

    def compute_coefficients(self, encoding: Tensor) -> Tensor:
        queries = torch.cat(list(self.anchor_input.values()))
        grid = self.st_gcnns_compress[1:](self.st_gcnns_compress[0](encoding, queries[None]))
        coefficients: Tensor = self.down_fc(grid.mean(dim=(0, 1)))
        return coefficients.view(-1, len(queries), coefficients.shape[-1])

    def decode(self, observed: Tensor, encoding: Tensor, codes: Tensor) -> Tensor:
        """Decode `codes`, (windows, samples, 256), to motion over observed and future frames."""
        residuals = self.st_gcnns_decoder[1:](self.st_gcnns_decoder[0](encoding, codes))
        by_sample = residuals.unflatten(2, codes.shape[:2])
        return self.dct.inverse(by_sample + self.dct(observed)[:, :, :, None])

    def decode_futures(self, observed: Tensor, encoding: Tensor, coefficients: Tensor) -> Tensor:
        full_windows = self.decode(observed, encoding, self.direction(coefficients))
        return full_windows[:, :, self.protocol.observed :]

    def sample_full_windows(self, observed: Tensor) -> Tensor:
        encoding = self.encode(observed)
        return self.decode(observed, encoding, self.direction(self.compute_coefficients(encoding)))

    def build_training_plan(self, benchmark: Benchmark, device: torch.device) -> TrainingPlan:
        return self.build_module_training_plan(self, RecordingDataset(benchmark, device))

    def build_module_training_plan(
        self, module: nn.Module, dataset: RecordingDataset
    ) -> TrainingPlan:
        """Plan to train the pose prior, and then `module` on the GSPS losses."""
        losses = self.losses(self.hyperparameters, self.protocol, dataset.poses)
        group = self.build_parameter_group(module)
        return losses.build_training_plan(dataset, self.sample_full_windows, group)


class SmallLosses(GspsLosses):
    # At the published scale the repulsion is constant: the samples either collapse or diverge.
    diversity_scale_m = 2


class SmallSLD(SLD):
    losses = SmallLosses
    sizes = Sizes(frequencies=10, wide=32, narrow=16, projection=(48, 64, 128))
