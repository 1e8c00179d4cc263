"""The pose prior of GSPS (Mao et al., 2021): a flow from bone directions to a standard normal."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from motionboard.models.training.recording_data import RandomBatchSampler
from motionboard.models.training.schedules import compute_linear_decay
from motionboard.models.training.stages import ParameterGroup, Stage, StaticStep, StepOutput

_LAYERS = 3
_BATCH_SAMPLER = RandomBatchSampler(windows=200_000, batch_size=4096)


class _InvertibleLinear(nn.Module):
    """A triangular matrix with a positive diagonal, then a product of reflections."""

    def __init__(self, width: int) -> None:
        super().__init__()
        bound = width**-0.5
        self.Q = nn.ParameterDict({"U": functional.normalize(torch.randn(width, width))})
        self.R = nn.Parameter(torch.empty(width, width).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(width).uniform_(-bound, bound))

    def forward(self, values: Tensor) -> Tensor:
        triangular, normals = self.R.triu(1) + self.R.diag().exp().diag(), self.Q["U"]
        # Apply all reflections at once, with the UT transform of Joffrain et al. (2006).
        products = normals @ normals.T
        coupling = products.triu(1) + products.diag().diag() / 2
        solved = torch.linalg.solve_triangular(coupling, normals @ triangular, upper=True)
        return functional.linear(values, triangular - normals.T @ solved, self.bias)


class PosePrior(nn.Module):
    """A normalizing flow on unit bone directions of shape (..., joints, 3)."""

    def __init__(self, joints: int) -> None:
        super().__init__()
        layers = [(_InvertibleLinear(3 * joints), nn.PReLU()) for _ in range(_LAYERS)]
        self.w1 = nn.Sequential(*[layer for pair in layers for layer in pair][:-1])

    def forward(self, directions: Tensor) -> Tensor:
        """Return the loss on predictions. As released, it omits the log-determinant."""
        return self.compute_pose_losses(directions).mean()

    def compute_pose_losses(self, directions: Tensor) -> Tensor:
        """Return the loss of each pose in `directions`, without the last two dimensions."""
        return _compute_standard_normal_nll(self.w1(directions.flatten(-2)))

    def compute_negative_log_likelihood(self, directions: Tensor) -> Tensor:
        values, log_determinant = directions.flatten(-2), directions.new_zeros(())
        for layer in self.w1:
            if isinstance(layer, _InvertibleLinear):
                # The backward pass of `trace` reads its gradient on the host.
                log_determinant = log_determinant + layer.R.diagonal().sum()
            elif isinstance(layer, nn.PReLU):
                negative_count = (values < 0).sum(dim=-1).float().mean()
                log_determinant = log_determinant + negative_count * layer.weight[0].log()
            values = layer(values)
        return _compute_standard_normal_nll(values).mean() - log_determinant

    def build_stage(self, epochs: int, sample_directions: Callable[[int], Tensor]) -> Stage[int]:
        compute_step: StaticStep[int, Tensor] = StaticStep(
            lambda *_: sample_directions(_BATCH_SAMPLER.batch_size),
            lambda directions: StepOutput(self.compute_negative_log_likelihood(directions)),
        )
        group = ParameterGroup(self, learning_rate=0.01, weight_decay=0.001)
        batches = _BATCH_SAMPLER
        return Stage("pose prior", epochs, batches, compute_step, [group], compute_linear_decay)


def _compute_standard_normal_nll(values: Tensor) -> Tensor:
    return values.shape[-1] * (values.square().mean(dim=-1) + math.log(2 * math.pi)) / 2
