"""Diversifying Latent Flows (Yuan and Kitani, 2020).

A recurrent conditional VAE is trained first. A sampler then learns 50 affine maps, which send one
noise vector to 50 codes whose futures lie apart.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.protocol import Protocol
from motionboard.models.blocks import sample_losses
from motionboard.models.blocks.gaussians import Gaussian
from motionboard.models.blocks.recurrent import GruEncoder, Mlp, step_gru
from motionboard.models.network import SamplingNetwork
from motionboard.models.settings import Hyperparameters
from motionboard.models.training.recording_data import (
    RandomBatchSampler,
    RecordingDataset,
)
from motionboard.models.training.schedules import compute_linear_decay
from motionboard.models.training.stages import ParameterGroup, Stage, StepOutput, TrainingPlan


@dataclass(frozen=True)
class Sizes:
    code: int = 128
    state: int = 128
    hidden: tuple[int, int] = (300, 200)
    sampler_hidden: tuple[int, int] = (1024, 512)


class Autoencoder(nn.Module):
    def __init__(self, sizes: Sizes, protocol: Protocol) -> None:
        super().__init__()
        coordinates, state, hidden = 3 * protocol.joints, sizes.state, sizes.hidden
        self._frames = protocol.future
        self.past, self.future = GruEncoder(coordinates, state), GruEncoder(coordinates, state)
        self.posterior = Mlp(2 * state, *hidden)
        self.mean = nn.Linear(hidden[-1], sizes.code)
        self.log_variance = nn.Linear(hidden[-1], sizes.code)
        self.first_state = Mlp(state, *hidden, state)
        self.cell = nn.GRUCell(state + sizes.code + coordinates, state)
        self.readout, self.pose = Mlp(state, *hidden), nn.Linear(hidden[-1], coordinates)

    def encode(self, past: Tensor, future: Tensor) -> Gaussian:
        hidden = self.posterior(torch.cat([past, self.future(future)], dim=1))
        return Gaussian.from_log_variance(self.mean(hidden), self.log_variance(hidden))

    def decode(self, observed: Tensor, past: Tensor, codes: Tensor) -> Tensor:
        """Decode `codes`, (windows, samples, code), to futures, one pose at a time.

        The cell's input is the past, the code and the previous pose. Only the pose changes, so the
        projection of the other two is computed once.
        """
        cell, width, samples = self.cell, past.shape[1], codes.shape[1]
        inputs = [width, codes.shape[2], self.pose.out_features]
        past_weight, code_weight, pose_weight = cell.weight_ih.split(inputs, dim=1)
        projected_past = functional.linear(past, past_weight, cell.bias_ih)
        constant = (projected_past[:, None] + functional.linear(codes, code_weight)).flatten(0, 1)
        state = self.first_state(past).repeat_interleave(samples, dim=0)
        pose = observed[:, -1].flatten(1).repeat_interleave(samples, dim=0)
        poses = []
        for _ in range(self._frames):
            state = step_gru(cell, constant.addmm(pose, pose_weight.T), state)
            pose = self.pose(self.readout(state))
            poses.append(pose)
        return torch.stack(poses, dim=1).view(-1, samples, self._frames, *observed.shape[2:])


class Sampler(nn.Module):
    def __init__(self, sizes: Sizes, protocol: Protocol) -> None:
        super().__init__()
        self._shape = protocol.samples, sizes.code
        self.past = GruEncoder(3 * protocol.joints, sizes.state)
        self.hidden = Mlp(sizes.state, *sizes.sampler_hidden)
        self.scales = nn.Linear(sizes.sampler_hidden[-1], protocol.samples * sizes.code)
        self.shifts = nn.Linear(sizes.sampler_hidden[-1], protocol.samples * sizes.code)

    def forward(self, observed: Tensor) -> Gaussian:
        hidden, shape = self.hidden(self.past(observed)), (-1, *self._shape)
        return Gaussian(self.shifts(hidden).view(shape), self.scales(hidden).view(shape))


class DLow(SamplingNetwork):
    sizes = Sizes()

    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol) -> None:
        super().__init__(hyperparameters, protocol)
        self.noise_shape = 1, self.sizes.code
        self.autoencoder = Autoencoder(self.sizes, protocol)
        self.sampler = Sampler(self.sizes, protocol)

    def sample(self, observed: Tensor, noise: Tensor) -> Tensor:
        return self._decode_futures(observed, self.sampler(observed).transform_noise(noise))

    def _decode_futures(self, observed: Tensor, codes: Tensor) -> Tensor:
        return self.autoencoder.decode(observed, self.autoencoder.past(observed), codes)

    def compute_autoencoder_loss(self, observed: Tensor, future: Tensor) -> StepOutput:
        past = self.autoencoder.past(observed)
        posterior = self.autoencoder.encode(past, future)
        reconstructed = self.autoencoder.decode(observed, past, posterior.sample()[:, None])[:, 0]
        terms = {
            "jump": sample_losses.compute_jump_loss(observed, reconstructed),
            "autoencoder_kl": posterior.compute_kl_divergence(),
        }
        error = sample_losses.compute_squared_errors(reconstructed, future).mean()
        return StepOutput(error + sample_losses.sum_weighted_losses(terms, self.hyperparameters))

    def compute_sampler_loss(self, observed: Tensor, future: Tensor) -> StepOutput:
        flows = self.sampler(observed)
        noise = torch.randn(len(observed), *self.noise_shape, device=observed.device)
        samples = self._decode_futures(observed, flows.transform_noise(noise))
        distances = sample_losses.compute_pair_distances(samples)
        scale = self.hyperparameters["diversity_scale"]
        terms = {
            "kl": flows.compute_kl_divergence(),
            "diversity": (-distances.square() / scale).exp().mean(),
            "reconstruction": sample_losses.compute_best_sample_error(samples, future),
        }
        loss = sample_losses.sum_weighted_losses(terms, self.hyperparameters)
        return StepOutput(loss, error_m=sample_losses.compute_final_distance(samples, future))

    def build_training_plan(self, benchmark: Benchmark, device: torch.device) -> TrainingPlan:
        hyperparameters, dataset = self.hyperparameters, RecordingDataset(benchmark, device)

        def build_stage(
            name: str, prefix: str, loss_function: Callable[[Tensor, Tensor], StepOutput]
        ) -> Stage[int]:
            batches = RandomBatchSampler.from_hyperparameters(hyperparameters, prefix)

            def compute_loss(windows: Tensor) -> StepOutput:
                return loss_function(*windows.tensor_split([self.protocol.observed], dim=1))

            compute_step = dataset.build_window_step(batches.batch_size, compute_loss)
            epochs, rate = (hyperparameters[prefix + key] for key in ("epochs", "learning_rate"))
            groups = [ParameterGroup(self.get_submodule(name), rate)]
            return Stage(name, int(epochs), batches, compute_step, groups, compute_linear_decay)

        autoencoder = build_stage("autoencoder", "autoencoder_", self.compute_autoencoder_loss)
        return TrainingPlan([autoencoder, build_stage("sampler", "", self.compute_sampler_loss)])


class SmallDLow(DLow):
    sizes = Sizes(code=16, state=96, hidden=(96, 96), sampler_hidden=(128, 64))
