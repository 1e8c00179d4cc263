"""The seven losses of GSPS, which STARS and SLD also use, and their training plan."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from motionboard.evaluator.protocol import Protocol
from motionboard.models.blocks import sample_losses
from motionboard.models.blocks.bones import Bones, compute_limb_loss
from motionboard.models.blocks.dataset_constants import DATASET_CONSTANTS
from motionboard.models.settings import Hyperparameters
from motionboard.models.training.pose_prior import PosePrior
from motionboard.models.training.recording_data import (
    Examples,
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

# A cosine range that extends beyond this magnitude is unbounded at that end.
_UNBOUNDED = 0.98


class ValidAngles(nn.Module):
    """Penalizes joint angles outside the ranges that the training `poses` span."""

    lowest: Tensor
    highest: Tensor

    def __init__(self, protocol: Protocol, poses: Tensor) -> None:
        super().__init__()
        self._names = [joint.name for joint in protocol.skeleton.joints[1:]]
        self._compute_cosines = DATASET_CONSTANTS[protocol.key].compute_cosines
        cosines = [values[~values.isnan()] for values in self.compute_cosines(poses)]
        ranges = [values.aminmax() if len(values) else (-1, 1) for values in cosines]
        lowest, highest = torch.tensor(ranges).T
        self.register_buffer("lowest", lowest.where(lowest >= -_UNBOUNDED, -torch.inf))
        self.register_buffer("highest", highest.where(highest <= _UNBOUNDED, torch.inf))

    def compute_cosines(self, poses: Tensor) -> list[Tensor]:
        """Return each angle's cosines in (..., joints, 3). Left and right share one angle.

        A cosine is NaN for a pose to which its range does not apply.
        """
        by_joint = poses.reshape(-1, 3 * len(self._names)).T.contiguous().split(3)
        return self._compute_cosines(dict(zip(self._names, by_joint, strict=True)))

    def forward(self, poses: Tensor) -> Tensor:
        """Sum, over all bounds, the mean squared excess of the values that violate the bound."""
        excesses = [
            excess.relu().nan_to_num(nan=0)
            for values, low, high in zip(
                self.compute_cosines(poses), self.lowest, self.highest, strict=True
            )
            for excess in (low - values, values - high)
        ]
        return torch.stack([e.square().sum() / (e > 0).sum().clamp(min=1) for e in excesses]).sum()


class GspsLosses(nn.Module):
    """The losses of SLD's released code. Subclasses override what differs in other models."""

    excludes_best_sample = True
    """Whether the sample nearest to the true future is excluded from the multimodal loss."""
    diversity_ramp = 0.1
    """The fraction of the epochs over which the diversity weight rises from zero."""
    diversity_scale_m: float = 100
    """The L1 distance between two poses over which their repulsion falls by a factor of e."""
    prior_stride: int | None = None
    """If set, the prior is applied to future frames at this stride, from a random offset."""

    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol, poses: Tensor) -> None:
        super().__init__()
        self.hyperparameters, self.protocol = hyperparameters, protocol
        self.bones = Bones(self.protocol.skeleton)
        self.prior = PosePrior(self.protocol.joints)
        self.angles = ValidAngles(protocol, poses)

    def compute_history_loss(self, histories: Tensor, observed: Tensor) -> Tensor:
        return sample_losses.compute_squared_errors(histories, observed).mean()

    def compute_diversity_loss(self, futures: Tensor) -> Tensor:
        by_frame = futures.flatten(3).transpose(1, 2)
        return sample_losses.compute_diversity_loss(by_frame, self.diversity_scale_m)

    def compute_prior_loss(self, directions: Tensor) -> Tensor:
        """Return the prior's loss on `directions`, (windows, samples, frames, joints, 3)."""
        if not (stride := self.prior_stride):
            loss: Tensor = self.prior(directions)
            return loss
        frame_count, device = directions.shape[2], directions.device
        indices = torch.arange(self.protocol.observed, frame_count, stride, device=device)
        indices = indices + torch.randint(stride, (), device=device)
        # The shape is the same for every offset: an index out of range gets zero weight.
        selected = directions.index_select(2, indices.clamp(max=frame_count - 1))
        weights = indices < frame_count
        frame_losses = self.prior.compute_pose_losses(selected).mean(dim=(0, 1))
        return (frame_losses * weights).sum() / weights.sum()

    def compute_terms(self, samples: Tensor, examples: Examples) -> dict[str, Tensor]:
        """Return the unweighted losses of `samples`, which span observed and future frames."""
        observed, future = examples.observed[:, None], examples.future[:, None]
        histories, futures = samples.split([observed.shape[2], future.shape[2]], dim=2)
        best = sample_losses.find_nearest_samples(futures, future)
        excluded = best if self.excludes_best_sample else None
        others = sample_losses.find_nearest_samples(futures, examples.other_futures, excluded)
        errors = sample_losses.compute_selected_errors(futures, others, examples.other_futures)
        lengths, directions = self.bones(samples)
        return {
            "reconstruction": sample_losses.compute_selected_errors(futures, best, future).mean(),
            "multimodal": (errors * examples.is_other).sum() / examples.is_other.sum().clamp(min=1),
            "history": self.compute_history_loss(histories, observed),
            "diversity": self.compute_diversity_loss(futures),
            "prior": self.compute_prior_loss(directions),
            "limb": compute_limb_loss(lengths, self.bones(observed[:, :, :1])[0]),
            "angle": self.angles(futures),
        }

    def compute_loss(
        self, samples: Tensor, examples: Examples, epoch_fraction: Tensor | float
    ) -> StepOutput:
        terms = self.compute_terms(samples, examples)
        if self.diversity_ramp:
            factor = torch.as_tensor(epoch_fraction / self.diversity_ramp).clamp(max=1)
            terms["diversity"] = terms["diversity"] * factor.float()
        error_m = sample_losses.compute_final_distance(samples, examples.future)
        loss = sample_losses.sum_weighted_losses(terms, self.hyperparameters)
        return StepOutput(loss, error_m=error_m)

    def build_training_plan(
        self,
        dataset: RecordingDataset,
        sample_full_windows: Callable[[Tensor], Tensor],
        group: ParameterGroup,
    ) -> TrainingPlan:
        """Plan to train the pose prior, and then `group` on the output of `sample_full_windows`."""
        epochs, batch_sampler = (
            int(self.hyperparameters["epochs"]),
            RandomBatchSampler.from_hyperparameters(self.hyperparameters),
        )

        def sample_directions(count: int) -> Tensor:
            unit_vectors: Tensor = self.bones(dataset.sample_poses(count))[1]
            return unit_vectors

        def prepare_inputs(_: int, step: int) -> tuple[Examples, Tensor]:
            examples = dataset.sample_examples(batch_sampler.batch_size)
            fraction = step // len(batch_sampler) / epochs
            return examples, examples.observed.new_full((), fraction, dtype=torch.float64)

        def compute_loss(inputs: tuple[Examples, Tensor]) -> StepOutput:
            examples, fraction = inputs
            return self.compute_loss(sample_full_windows(examples.observed), examples, fraction)

        compute_step = StaticStep(prepare_inputs, compute_loss)
        prior = self.prior.build_stage(int(self.hyperparameters["prior_epochs"]), sample_directions)
        last = Stage("network", epochs, batch_sampler, compute_step, [group], compute_linear_decay)
        stages = [prior, last] if self.hyperparameters["prior_weight"] else [last]
        return TrainingPlan(stages, [self])
