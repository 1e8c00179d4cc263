"""The training plan that a network gives the trainer: its stages, losses and parameter groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn, optim

from motionboard.models.training.ema import ExponentialMovingAverage
from motionboard.models.training.schedules import Schedule, compute_constant_factor


class BatchSampler[Batch](Protocol):
    def __len__(self) -> int:
        """Return the number of steps in one epoch."""

    def list_batches(self, seed: int, epoch: int) -> Sequence[Batch]: ...


class StepOutput(NamedTuple):
    loss: Tensor
    auxiliary_loss: Tensor | None = None
    """Minimised together with `loss`, but not reported."""
    error_m: Tensor | None = None
    """The prediction error. Its value on the first batch is the reference for divergence."""


@dataclass(frozen=True)
class StaticStep[Batch, Inputs]:
    """A `Stage.compute_loss` in two parts, of which the second can be captured as a CUDA graph."""

    prepare_inputs: Callable[[Batch, int], Inputs]
    """Takes a batch and the step, and returns the inputs of `compute_loss`.

    It is not captured, and should not make the host wait for the device. The inputs
    are a device tensor, or nested tuples of device tensors and hashable constants. Every
    combination of shapes and constants gets its own graph, so a number that changes from step to
    step must be a tensor.
    """
    compute_loss: Callable[[Inputs], StepOutput]
    """Must run the same device operations on every call. It may draw noise on the device, and
    must not read a tensor's value, create a tensor from host data or use a data-dependent shape.
    """

    def __call__(self, batch: Batch, step: int) -> StepOutput:
        return self.compute_loss(self.prepare_inputs(batch, step))


class ParameterGroup(NamedTuple):
    module: nn.Module
    learning_rate: float
    weight_decay: float = 0
    gradient_clip: float | None = None
    amsgrad: bool = False
    schedule: Schedule | None = None
    """Overrides the schedule of the stage."""


def build_adam(groups: Sequence[ParameterGroup]) -> optim.Optimizer:
    specs = [
        {
            "params": group.module.parameters(),
            "weight_decay": group.weight_decay,
            "amsgrad": group.amsgrad,
        }
        for group in groups
    ]
    return optim.Adam(specs, fused=True)


@dataclass(frozen=True)
class Stage[Batch]:
    title: str
    epochs: int
    batches: BatchSampler[Batch]
    compute_loss: Callable[[Batch, int], StepOutput]
    """Takes a batch and the step within this stage. Only a `StaticStep` is captured."""
    parameter_groups: Sequence[ParameterGroup]
    """All other modules are frozen and in eval mode."""
    schedule: Schedule = compute_constant_factor
    finish: Callable[[], None] = lambda: None
    """Runs once after the last epoch, so it must store its result in a module."""
    averaging: ExponentialMovingAverage | None = None
    """If set, the averaged weights are validated, saved and passed to the next stage."""
    steps_per_validated_window: float = 0
    """The cost of validating one window, in training steps. If set, validation is limited."""
    keeps_last_epoch: bool = False
    """Whether the last epoch's weights are saved, instead of those with the best validation."""
    build_optimizer: Callable[[Sequence[ParameterGroup]], optim.Optimizer] = build_adam
    """Must create one optimizer parameter group for each of `parameter_groups`."""

    def compute_learning_rate(self, group: ParameterGroup, epoch: int) -> float:
        return group.learning_rate * (group.schedule or self.schedule)(epoch, self.epochs)


class TrainingPlan(NamedTuple):
    stages: Sequence[Stage[Any]]
    """Only the last stage is validated, and its best epoch is saved."""
    auxiliary_modules: Sequence[nn.Module] = ()
    """Modules that only training needs. They are saved in the resume file, not with the weights."""
