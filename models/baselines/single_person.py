"""The base class of the deterministic models for Human3.6M, AMASS and 3DPW."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import ClassVar

import torch
from torch import Tensor

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.protocol import Protocol
from motionboard.evaluator.single_person.protocols import AMASS
from motionboard.models.network import Network
from motionboard.models.settings import Hyperparameters
from motionboard.models.training.stages import Stage, StaticStep, StepOutput, TrainingPlan
from motionboard.models.training.window_data import (
    Batch,
    FixedLengthBatchSampler,
    ShuffledBatchSampler,
    load_windows,
)


class SinglePersonNetwork(Network):
    """Maps (windows, frames, joints, 3) to the future, in metres with z up.

    A subclass works on trajectories, (windows, coordinates, frames), as its authors' code does:
    with y up, in `units_per_metre`, and without the first joints of SMPL, which never move.
    """

    cpu_batch_bodies = 16
    units_per_metre: ClassVar[float] = 1000
    step: int
    """The number of frames that one pass predicts, and that training compares."""

    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol) -> None:
        super().__init__(hyperparameters, protocol)
        self.is_smpl = protocol.skeleton is AMASS.skeleton
        self.fixed_joint_count = protocol.skeleton.joint_weights.count(0)
        self.coordinate_count = 3 * (protocol.joints - self.fixed_joint_count)

    def predict_once(self, history: Tensor) -> Tensor:
        """Return trajectories that end with the `step` frames after `history`."""
        raise NotImplementedError

    def compute_learning_rate_factor(self, epoch: int, epochs: int) -> float:
        """Return the factor of the learning rate in the zero-based `epoch` of `epochs`."""
        raise NotImplementedError

    def iter_predictions(self, history: Tensor) -> Iterator[Tensor]:
        """Yield `predict_once` of `history`, which each prediction then extends."""
        while True:
            yield (predicted := self.predict_once(history))
            history = torch.cat([history, predicted[..., -self.step :]], dim=-1)

    def forward(self, observed: Tensor) -> Tensor:
        frames, predictions = self.protocol.future, self.iter_predictions(self.encode(observed))
        steps = [p[..., -self.step :] for p in islice(predictions, math.ceil(frames / self.step))]
        trajectories = torch.cat(steps, dim=-1)[..., :frames] / self.units_per_metre
        x, y, z = torch.unflatten(trajectories.mT, -1, (-1, 3)).unbind(-1)
        fixed = observed[:, -1:, : self.fixed_joint_count].expand(-1, frames, -1, -1)
        return torch.cat([fixed, torch.stack([x, -z, y], dim=-1)], dim=2)

    def encode(self, motion: Tensor) -> Tensor:
        """Convert the protocol's `motion` to trajectories."""
        x, y, z = (self.units_per_metre * motion[:, :, self.fixed_joint_count :]).unbind(-1)
        return torch.stack([x, z, -y], dim=-1).flatten(-2).mT

    def augment(self, trajectories: Tensor) -> Tensor:
        return trajectories

    def compute_loss(self, trajectories: Tensor) -> Tensor:
        """Return the loss of one pass. The last `step` frames of `trajectories` are the future."""
        predicted = next(self.iter_predictions(trajectories[..., : -self.step]))
        return compute_joint_distance(predicted - trajectories[..., -predicted.shape[-1] :])

    def count_epoch_steps(self, batch_count: int) -> int:
        """Return the steps of an epoch, given the `batch_count` of the whole training split."""
        return math.ceil(self.hyperparameters["epoch_fraction"] * batch_count)

    def build_training_plan(self, benchmark: Benchmark, device: torch.device) -> TrainingPlan:
        def prepare_inputs(batch: Batch, _step: int) -> Tensor:
            return batch.get_windows()[:, 0, : self.protocol.observed + self.step]

        def compute_loss(windows: Tensor) -> StepOutput:
            loss = self.compute_loss(self.augment(self.encode(windows)))
            return StepOutput(loss, error_m=loss.detach() / self.units_per_metre)

        epochs, batch_size = (int(self.hyperparameters[key]) for key in ("epochs", "batch_size"))
        batches = ShuffledBatchSampler(load_windows(benchmark, device), batch_size)
        stage = Stage(
            "network",
            epochs,
            FixedLengthBatchSampler(batches, self.count_epoch_steps(len(batches))),
            StaticStep(prepare_inputs, compute_loss),
            [self.build_parameter_group(self)],
            self.compute_learning_rate_factor,
        )
        return TrainingPlan([stage])


def compute_joint_distance(offsets: Tensor) -> Tensor:
    """Return the mean length of the joints' `offsets`, (windows, coordinates, frames)."""
    distance: Tensor = torch.unflatten(offsets.mT, -1, (-1, 3)).contiguous().norm(dim=-1).mean()
    return distance
