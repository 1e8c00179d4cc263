"""Diverse sampling from an auxiliary space (Dang et al., 2022).

A conditional VAE of graph networks is trained first. A sampler then gives each window 40 bases.
Random Gumbel-softmax weights blend them into points, and each point gives the distribution of one
sample's code.
"""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

import torch
from torch import Tensor, nn

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.protocol import Protocol
from motionboard.models.blocks import sample_losses
from motionboard.models.blocks.bones import Bones, compute_limb_loss
from motionboard.models.blocks.dataset_constants import DATASET_CONSTANTS
from motionboard.models.blocks.gaussians import Gaussian
from motionboard.models.blocks.graph import Graph, GraphDecoder, GraphEncoder
from motionboard.models.blocks.layers import BatchNorm
from motionboard.models.blocks.motion import WindowDct
from motionboard.models.network import SamplingNetwork
from motionboard.models.settings import Hyperparameters
from motionboard.models.training.gsps_losses import ValidAngles
from motionboard.models.training.recording_data import (
    RandomBatchSampler,
    RecordingDataset,
)
from motionboard.models.training.schedules import compute_linear_decay
from motionboard.models.training.stages import (
    ParameterGroup,
    Stage,
    StaticStep,
    StepOutput,
    TrainingPlan,
)

_TEMPERATURE = 0.85
# The fraction of the sampler's epochs before its learning rate decays.
_SAMPLER_CONSTANT_FRACTION = Fraction(100, 1500)


@dataclass(frozen=True)
class Sizes:
    frequencies: int = 10
    width: int = 256
    blocks: int = 4
    code: int = 64
    bases: int = 40
    point: int = 128
    head: int = 64


def convert_to_gumbel(normal: Tensor) -> Tensor:
    """Map standard normal values to the standard Gumbel values at the same quantiles."""
    log_quantile: Tensor = torch.special.log_ndtr(normal)
    return -(-log_quantile).log()


def _build_dense_layers(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs), BatchNorm(outputs), nn.Tanh()]


class Autoencoder(nn.Module):
    """A conditional VAE on graphs of shape (windows, joints, 3 x frequencies)."""

    def __init__(self, sizes: Sizes, graph: Graph) -> None:
        super().__init__()
        features = 3 * sizes.frequencies
        self.encoder = GraphEncoder(2 * features, graph)
        self.mean = nn.Linear(graph.nodes * graph.width, sizes.code)
        self.log_variance = nn.Linear(graph.nodes * graph.width, sizes.code)
        self.decoder = GraphDecoder(features + sizes.code, features, graph)

    def encode(self, past: Tensor, full_window: Tensor) -> Gaussian:
        hidden = self.encoder(torch.cat([past, full_window], dim=2)).flatten(1)
        return Gaussian.from_log_variance(self.mean(hidden), self.log_variance(hidden))

    def decode(self, past: Tensor, codes: Tensor) -> Tensor:
        """Decode `codes`, (windows, samples, code), to one graph each."""
        residuals: Tensor = self.decoder(past, codes)
        return past[:, None] + residuals.view(*codes.shape[:2], *past.shape[1:])


class Sampler(nn.Module):
    def __init__(self, sizes: Sizes, graph: Graph) -> None:
        super().__init__()
        self.encoder = GraphEncoder(3 * sizes.frequencies, replace(graph, blocks=graph.blocks // 2))
        self.bases = nn.Sequential(
            *_build_dense_layers(graph.nodes * graph.width, sizes.bases * sizes.point)
        )
        self.mean, self.log_variance = (
            nn.Sequential(
                *_build_dense_layers(sizes.point, sizes.head), nn.Linear(sizes.head, sizes.code)
            )
            for _ in range(2)
        )

    def forward(self, past: Tensor, noise: Tensor) -> Gaussian:
        """Return each code's distribution. `noise` is (windows, samples, bases), from N(0, 1)."""
        windows, samples, count = noise.shape
        bases = self.bases(self.encoder(past).flatten(1)).view(windows, count, -1)
        points = ((convert_to_gumbel(noise) / _TEMPERATURE).softmax(dim=2) @ bases).flatten(0, 1)
        return Gaussian.from_log_variance(
            self.mean(points).view(windows, samples, -1),
            self.log_variance(points).view(windows, samples, -1),
        )


class DivSamp(SamplingNetwork):
    sizes = Sizes()
    # The sampler's 84 MB matrix is read once for each batch.
    cpu_batch_bodies = 400

    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol) -> None:
        super().__init__(hyperparameters, protocol)
        sizes = self.sizes
        graph = Graph(protocol.joints, sizes.width, sizes.blocks)
        self.noise_shape = protocol.samples, sizes.bases + sizes.code
        self.dct = WindowDct(protocol.observed + protocol.future, sizes.frequencies)
        self.bones = Bones(protocol.skeleton)
        self.autoencoder, self.sampler = Autoencoder(sizes, graph), Sampler(sizes, graph)

    def sample(self, observed: Tensor, noise: Tensor) -> Tensor:
        past = self.dct.to_nodes(observed)
        basis_noise, code_noise = noise.tensor_split([self.sizes.bases], dim=2)
        codes = self.sampler(past, basis_noise).transform_noise(code_noise)
        return self._decode_futures(past, codes)

    def _decode_futures(self, past: Tensor, codes: Tensor) -> Tensor:
        full_window = self.dct.from_nodes(self.autoencoder.decode(past, codes))
        return full_window[:, :, self.protocol.observed :]

    def compute_autoencoder_loss(self, windows: Tensor, angles: ValidAngles) -> StepOutput:
        observed, future = windows.tensor_split([self.protocol.observed], dim=1)
        past = self.dct.to_nodes(observed)
        posterior = self.autoencoder.encode(past, self.dct.to_nodes(windows))
        nodes = self.autoencoder.decode(past, posterior.sample()[:, None])
        full_window = self.dct.from_nodes(nodes)[:, 0]
        history, reconstructed = full_window.tensor_split([self.protocol.observed], dim=1)
        terms = {
            "autoencoder_kl": posterior.compute_kl_divergence(),
            "jump": sample_losses.compute_jump_loss(observed, reconstructed),
            "history": sample_losses.compute_squared_errors(history, observed).mean()
            / history.shape[1],
            "limb": compute_limb_loss(self.bones(full_window)[0], self.bones(observed[:, :1])[0]),
            "angle": angles(reconstructed),
        }
        error = sample_losses.compute_squared_errors(reconstructed, future).mean()
        return StepOutput(error + sample_losses.sum_weighted_losses(terms, self.hyperparameters))

    def compute_sampler_loss(self, windows: Tensor) -> StepOutput:
        observed, future = windows.tensor_split([self.protocol.observed], dim=1)
        past, normal = self.dct.to_nodes(observed), partial(torch.randn, device=windows.device)
        codes = self.sampler(past, normal(len(past), self.protocol.samples, self.sizes.bases))
        # As released, a window's samples share their codes' noise in training only.
        noise = normal(len(past), 1, self.sizes.code)
        samples = self._decode_futures(past, codes.transform_noise(noise))
        distances = sample_losses.compute_pair_distances(samples)
        terms = {
            "kl": codes.compute_kl_divergence(),
            "diversity": (self.hyperparameters["diversity_margin"] - distances).relu().mean(),
            "reconstruction": sample_losses.compute_best_sample_error(samples, future),
        }
        loss = sample_losses.sum_weighted_losses(terms, self.hyperparameters)
        return StepOutput(loss, error_m=sample_losses.compute_final_distance(samples, future))

    def build_training_plan(self, benchmark: Benchmark, device: torch.device) -> TrainingPlan:
        hyperparameters, dataset = self.hyperparameters, RecordingDataset(benchmark, device)
        angles = ValidAngles(self.protocol, dataset.poses)
        first_batches = RandomBatchSampler.from_hyperparameters(hyperparameters, "autoencoder_")
        batch_sampler = RandomBatchSampler.from_hyperparameters(hyperparameters)

        def prepare_windows(*_: int) -> Tensor:
            count, fraction = first_batches.batch_size, hyperparameters["neighbour_share"]
            return dataset.sample_spliced_windows(count, fraction)

        constant_fraction = DATASET_CONSTANTS[self.protocol.key].divsamp_constant_fraction
        learning_rate = hyperparameters["autoencoder_learning_rate"]
        autoencoder = Stage(
            "autoencoder",
            int(hyperparameters["autoencoder_epochs"]),
            first_batches,
            StaticStep(prepare_windows, partial(self.compute_autoencoder_loss, angles=angles)),
            [ParameterGroup(self.autoencoder, learning_rate, gradient_clip=100)],
            partial(compute_linear_decay, constant_fraction=constant_fraction),
        )
        batch_size = batch_sampler.batch_size
        sampler = Stage(
            "sampler",
            int(hyperparameters["epochs"]),
            batch_sampler,
            dataset.build_window_step(batch_size, self.compute_sampler_loss),
            [self.build_parameter_group(self.sampler)],
            partial(compute_linear_decay, constant_fraction=_SAMPLER_CONSTANT_FRACTION),
        )
        return TrainingPlan([autoencoder, sampler], [angles])


class SmallDivSamp(DivSamp):
    sizes = Sizes(width=48, blocks=2, code=16, bases=20, point=32, head=32)
