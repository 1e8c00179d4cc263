"""The base classes of the trainable baselines."""

from collections.abc import Iterable, Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.protocol import Protocol
from motionboard.models.settings import Hyperparameters
from motionboard.models.training.stages import (
    ParameterGroup,
    Stage,
    StaticStep,
    StepOutput,
    TrainingPlan,
)
from motionboard.models.training.window_data import (
    Batch,
    ShuffledBatchSampler,
    load_windows,
    split_windows,
)


class Network(nn.Module):
    size_tensors: ClassVar[Mapping[str, str]] = {}
    """For each hyperparameter that changes shapes, a tensor whose first axis has that length."""
    cpu_batch_bodies: ClassVar[int] = 12
    """Persons or samples per CPU batch: few enough that a layer's output stays in the cache."""

    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol) -> None:
        super().__init__()
        self.hyperparameters, self.protocol = hyperparameters, protocol

    def forward(self, observed: Tensor) -> Tensor:
        """Predict the future in metres, with a shape from `protocol.list_output_shapes`."""
        raise NotImplementedError

    def build_training_plan(self, benchmark: Benchmark, device: torch.device) -> TrainingPlan:
        """Return the training stages, which may read only the training split."""
        raise NotImplementedError

    def describe_mismatch(self, weights: Mapping[str, Tensor]) -> str | None:
        """Describe the skeleton, rate or length of `weights` if it differs from this network's."""
        return None

    def add_optional_layers(self, tensor_names: Iterable[str]) -> None:
        """Add the layers that a weights file with `tensor_names` has, and a new network lacks."""

    def build_parameter_group(self, module: nn.Module) -> ParameterGroup:
        values = self.hyperparameters
        return ParameterGroup(
            module,
            values["learning_rate"],
            values.get("weight_decay", 0),
            values.get("gradient_clip"),
        )


class SteerableNetwork(Network):
    """A network that decodes each sample from coefficients along latent directions."""

    def encode(self, observed: Tensor) -> Tensor:
        raise NotImplementedError

    def compute_coefficients(self, encoding: Tensor) -> Tensor:
        """Return coefficients of shape (windows, samples, directions)."""
        raise NotImplementedError

    def decode_futures(self, observed: Tensor, encoding: Tensor, coefficients: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, observed: Tensor) -> Tensor:
        encoding = self.encode(observed)
        return self.decode_futures(observed, encoding, self.compute_coefficients(encoding))

    def steer(self, observed: Tensor, sample: int, offsets: Tensor) -> Tensor:
        """Decode one sample, moved by `offsets` standard deviations along each direction."""
        encoding = self.encode(observed)
        coefficients = self.compute_coefficients(encoding)
        moved = coefficients[:, sample] + offsets * coefficients.std(dim=1, correction=0)
        return self.decode_futures(observed, encoding, moved[:, None])[:, 0]


class SamplingNetwork(Network):
    """A network whose noise is an input, so that a window's futures depend only on its seed."""

    noise_shape: tuple[int, ...]
    """The shape of the standard normal noise for all samples of one window."""

    def sample(self, observed: Tensor, noise: Tensor) -> Tensor:
        """Return (windows, samples, frames, joints, 3), using no randomness but `noise`."""
        raise NotImplementedError

    def forward(self, observed: Tensor, noise: Tensor | None = None) -> Tensor:
        if noise is None:
            noise = torch.randn(len(observed), *self.noise_shape, device=observed.device)
        return self.sample(observed, noise)


class Critic(nn.Module):
    """An auxiliary module that is trained with a network and not saved in its weights file."""

    learning_rate: float

    def is_active(self, step: int) -> bool:
        """Return whether the critic contributes to the loss of `step`."""
        raise NotImplementedError

    def forward(self, predicted: Tensor, future: Tensor) -> Tensor:
        """Return a loss term whose gradients train both the network and the critic."""
        raise NotImplementedError


class MultiPersonNetwork(Network):
    """A single-stage network whose input and output are (windows, persons, 25, 18, 3)."""

    def compute_loss(self, observed: Tensor, predicted: Tensor, future: Tensor) -> Tensor:
        raise NotImplementedError

    def build_critic(self) -> Critic | None:
        return None

    def build_training_plan(self, benchmark: Benchmark, device: torch.device) -> TrainingPlan:
        critic = self.build_critic()

        def prepare_inputs(batch: Batch, step: int) -> tuple[Tensor, bool]:
            return batch.get_windows(), critic is not None and critic.is_active(step)

        def compute_loss(inputs: tuple[Tensor, bool]) -> StepOutput:
            windows, is_critic_active = inputs
            observed, future = split_windows(windows, self.protocol)
            predicted = self(observed)
            return StepOutput(
                self.compute_loss(observed, predicted, future),
                critic(predicted, future) if critic and is_critic_active else None,
                (predicted.detach() - future).norm(dim=-1).mean(),
            )

        epochs, batch_size = (int(self.hyperparameters[key]) for key in ("epochs", "batch_size"))
        batches = ShuffledBatchSampler(load_windows(benchmark, device), batch_size)
        groups = [self.build_parameter_group(self)]
        if critic:
            groups.append(ParameterGroup(critic, critic.learning_rate))
        stage = Stage("network", epochs, batches, StaticStep(prepare_inputs, compute_loss), groups)
        return TrainingPlan([stage], [critic] if critic else [])
