"""Generating Smooth Pose Sequences (Mao et al., 2021).

One graph network generates the future of the legs from noise. A second generates the upper body
from that output and separate noise.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.protocol import Protocol
from motionboard.models.blocks.dataset_constants import DATASET_CONSTANTS
from motionboard.models.blocks.graph import Graph, GraphDecoder
from motionboard.models.blocks.motion import WindowDct
from motionboard.models.blocks.sample_losses import compute_diversity_loss
from motionboard.models.network import SamplingNetwork
from motionboard.models.settings import Hyperparameters
from motionboard.models.training.gsps_losses import GspsLosses
from motionboard.models.training.recording_data import RecordingDataset
from motionboard.models.training.stages import TrainingPlan


@dataclass(frozen=True)
class Sizes:
    width: int = 256
    blocks: int = 4
    noise: int = 64


def _build_leg_mask(protocol: Protocol) -> Tensor:
    names = [joint.name for joint in protocol.skeleton.joints[1:]]
    return torch.tensor([name.endswith(("hip", "knee", "ankle")) for name in names])


class Losses(GspsLosses):
    """Losses on `branches` futures of the legs, each with `branches` futures of the upper body."""

    excludes_best_sample = False
    diversity_ramp = 0
    prior_stride = 3
    leg_indices: Tensor
    upper_indices: Tensor

    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol, poses: Tensor) -> None:
        super().__init__(hyperparameters, protocol, poses)
        is_leg = _build_leg_mask(protocol).repeat_interleave(3)
        for name, mask in ("leg_indices", is_leg), ("upper_indices", ~is_leg):
            self.register_buffer(name, mask.nonzero()[:, 0], persistent=False)

    def compute_history_loss(self, histories: Tensor, observed: Tensor) -> Tensor:
        return super().compute_history_loss(histories, observed) / self.protocol.observed

    def compute_diversity_loss(self, futures: Tensor) -> Tensor:
        tree = torch.unflatten(futures, 1, (int(self.hyperparameters["branches"]), -1))
        coordinates = tree.flatten(-2)
        leg_motion = coordinates[:, :, 0].index_select(-1, self.leg_indices)
        upper_motion = coordinates.index_select(-1, self.upper_indices)
        leg_scale, upper_scale = DATASET_CONSTANTS[self.protocol.key].gsps_diversity_scales
        legs = compute_diversity_loss(leg_motion.flatten(2), leg_scale)
        upper_bodies = compute_diversity_loss(upper_motion.flatten(3), upper_scale)
        return upper_bodies + self.hyperparameters["leg_diversity_ratio"] * legs


class GSPS(SamplingNetwork):
    sizes = Sizes()
    is_leg: Tensor

    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol) -> None:
        super().__init__(hyperparameters, protocol)
        sizes, frequencies = self.sizes, DATASET_CONSTANTS[protocol.key].gsps_frequencies
        self.noise_shape = (protocol.samples, 2, sizes.noise)
        self.dct = WindowDct(protocol.observed + protocol.future, frequencies)
        graph = Graph(protocol.joints, sizes.width, sizes.blocks, biased_blocks=False)
        # As released, each network also has unused outputs for its noise features.
        features = 3 * frequencies + sizes.noise
        self.gcns = nn.ModuleList(GraphDecoder(features, features, graph) for _ in range(2))
        self.register_buffer("is_leg", _build_leg_mask(protocol)[:, None], persistent=False)

    def sample_full_windows(
        self, observed: Tensor, leg_noise: Tensor, upper_noise: Tensor
    ) -> Tensor:
        """Return motion over the observed and future frames.

        `leg_noise` is (windows, legs, noise), and `upper_noise` (windows, legs, branches, noise).
        """
        nodes = self.dct.to_nodes(observed)
        noises = leg_noise, upper_noise.flatten(0, 1)
        for network, noise, mask in zip(
            self.gcns, noises, (self.is_leg, ~self.is_leg), strict=True
        ):
            residuals = network(nodes, noise)[..., : nodes.shape[-1]]
            nodes = nodes.repeat_interleave(noise.shape[1], dim=0) + mask * residuals
        return self.dct.from_nodes(nodes.unflatten(0, (len(observed), -1)))

    def sample(self, observed: Tensor, noise: Tensor) -> Tensor:
        full_windows = self.sample_full_windows(observed, noise[:, :, 0], noise[:, :, 1:])
        return full_windows[:, :, self.protocol.observed :]

    def build_training_plan(self, benchmark: Benchmark, device: torch.device) -> TrainingPlan:
        dataset, branches = (
            RecordingDataset(benchmark, device),
            int(self.hyperparameters["branches"]),
        )

        def sample_tree(observed: Tensor) -> Tensor:
            legs = torch.randn(len(observed), branches, self.sizes.noise, device=device)
            upper = torch.randn(len(observed), branches, branches, self.sizes.noise, device=device)
            return self.sample_full_windows(observed, legs, upper)

        losses = Losses(self.hyperparameters, self.protocol, dataset.poses)
        return losses.build_training_plan(dataset, sample_tree, self.build_parameter_group(self))


class SmallGSPS(GSPS):
    sizes = Sizes(width=64, blocks=2, noise=16)
