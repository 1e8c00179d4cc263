"""The MLP and PCA latent spaces of SLD's supplement. Neither has released code."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from motionboard.evaluator.benchmark import Benchmark
from motionboard.models.baselines.sld import CODE_WIDTH, SLD, ScaledLinear
from motionboard.models.blocks.sample_losses import compute_squared_errors
from motionboard.models.training.recording_data import (
    RandomBatchSampler,
    RecordingDataset,
)
from motionboard.models.training.schedules import compute_linear_decay
from motionboard.models.training.stages import Stage, StepOutput, TrainingPlan

_BATCH_WINDOWS = 256


class _Mlp(nn.Sequential):
    def __init__(self, coefficients: int) -> None:
        super().__init__(
            ScaledLinear(coefficients, CODE_WIDTH, activated=True),
            ScaledLinear(CODE_WIDTH, CODE_WIDTH, activated=False),
        )


class MlpSLD(SLD):
    latent = _Mlp


class PrincipalAxes(nn.Module):
    """Principal axes, each scaled by the standard deviation of the codes along it."""

    mean: Tensor
    axes: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(CODE_WIDTH))
        self.register_buffer("axes", torch.zeros(CODE_WIDTH, count))

    def fit(self, codes: Tensor) -> None:
        variances, vectors = torch.linalg.eigh(codes.double().T.cov(correction=0))
        sorted_axes = (vectors * variances.clamp(min=0).sqrt()).flip(1)
        self.mean.copy_(codes.mean(dim=0))
        self.axes.copy_(sorted_axes[:, : self.axes.shape[1]])

    def forward(self, coefficients: Tensor) -> Tensor:
        return functional.linear(coefficients, self.axes, self.mean)


class _WindowEncoder(nn.Module):
    """Encodes a whole window, including its future, as a code."""

    def __init__(self, network: SLD) -> None:
        super().__init__()
        self.dct, self.layers = network.dct, network.build_encoder()
        self.code = nn.Linear(network.protocol.joints * network.sizes.wide, CODE_WIDTH)

    def forward(self, windows: Tensor) -> Tensor:
        by_joint = self.layers(self.dct(windows)).mean(dim=0)
        codes: Tensor = self.code(by_joint.transpose(0, 1).flatten(1))
        return codes


class PcaSLD(SLD):
    """Trains an autoencoder, and then the coefficients along the principal axes of its codes."""

    latent = PrincipalAxes
    direction: PrincipalAxes

    def build_training_plan(self, benchmark: Benchmark, device: torch.device) -> TrainingPlan:
        dataset, encoder = RecordingDataset(benchmark, device), _WindowEncoder(self)
        autoencoder = [encoder, self.st_gcnns_encoder_past_motion, self.st_gcnns_decoder]
        first = Stage(
            "autoencoder",
            int(self.hyperparameters["autoencoder_epochs"]),
            RandomBatchSampler.from_hyperparameters(self.hyperparameters),
            dataset.build_window_step(
                int(self.hyperparameters["batch_size"]),
                partial(self._compute_reconstruction_loss, encoder),
            ),
            [self.build_parameter_group(nn.ModuleList(autoencoder))],
            schedule=compute_linear_decay,
            finish=partial(self._fit_axes, encoder, dataset),
        )
        projection = nn.ModuleList([self.anchor_input, self.st_gcnns_compress, self.down_fc])
        stages, auxiliary_modules = self.build_module_training_plan(projection, dataset)
        return TrainingPlan([first, *stages], [encoder, *auxiliary_modules])

    def _compute_reconstruction_loss(self, encoder: nn.Module, windows: Tensor) -> StepOutput:
        observed = windows[:, : self.protocol.observed]
        decoded = self.decode(observed, self.encode(observed), encoder(windows)[:, None])
        return StepOutput(compute_squared_errors(decoded[:, 0], windows).mean())

    def _fit_axes(self, encoder: nn.Module, dataset: RecordingDataset) -> None:
        starts = dataset.spaced_starts
        codes = [
            encoder(dataset.get_windows(starts[first : first + _BATCH_WINDOWS]))
            for first in range(0, len(starts), _BATCH_WINDOWS)
        ]
        self.direction.fit(torch.cat(codes))
