"""Stochastic training data: windows sampled from whole recordings, and their neighbours."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.registry import find_compatible_protocol
from motionboard.evaluator.stochastic import NEIGHBOUR_DISTANCE
from motionboard.evaluator.stochastic.training_recordings import load_training_recordings
from motionboard.models.blocks.bones import Bones
from motionboard.models.blocks.dataset_constants import DATASET_CONSTANTS
from motionboard.models.settings import Hyperparameters
from motionboard.models.training.stages import StaticStep, StepOutput

_MAX_NEIGHBOURS = 10
# How many nearby windows are examined to find `_MAX_NEIGHBOURS` different futures, and to find one.
_EXAMPLE_CANDIDATES, _SPLICE_CANDIDATES = 24, 4


@dataclass(frozen=True)
class RandomBatchSampler:
    """Epochs of `windows` windows, sampled with replacement."""

    windows: int
    batch_size: int

    @classmethod
    def from_hyperparameters(
        cls, hyperparameters: Hyperparameters, prefix: str = ""
    ) -> RandomBatchSampler:
        """Read the window count and batch size of the stage whose names start with `prefix`."""
        windows = int(hyperparameters[f"{prefix}windows_per_epoch"])
        return cls(windows, int(hyperparameters[f"{prefix}batch_size"]))

    def __len__(self) -> int:
        return max(1, self.windows // self.batch_size)

    def list_batches(self, seed: int, epoch: int) -> range:
        """Return only indices, since a step samples its own windows from a `RecordingDataset`."""
        return range(len(self))


class Examples(NamedTuple):
    observed: Tensor
    future: Tensor
    other_futures: Tensor
    """(windows, neighbours, frames, joints, 3): futures of windows with a similar last pose."""
    is_other: Tensor
    """(windows, neighbours): False where `other_futures` is padding."""


class RecordingDataset:
    """Samples a subject, then one of its recordings, then a start frame, each uniformly.

    The recordings stay on the device. Sampling has static shapes, never reads a value on the host,
    and draws from the default generator of torch, which the trainer seeds at every step.
    """

    def __init__(self, benchmark: Benchmark, device: torch.device) -> None:
        protocol = find_compatible_protocol(benchmark.protocol) or benchmark.protocol
        self._protocol, self._device = protocol, device
        self._constants = DATASET_CONSTANTS[protocol.key]
        self._window = protocol.observed + protocol.future
        recordings = load_training_recordings(benchmark)
        recordings = [recording for recording in recordings if len(recording.poses) >= self._window]
        self.poses = torch.from_numpy(np.concatenate([recording.poses for recording in recordings]))
        """All training poses, (frames, joints, 3), on the CPU."""
        lengths = np.array([len(recording.poses) for recording in recordings])
        offsets = lengths.cumsum() - lengths
        _, subjects, counts = np.unique(
            [recording.subject for recording in recordings], return_inverse=True, return_counts=True
        )
        probabilities = 1 / (len(counts) * counts[subjects])
        stride = self._constants.neighbour_stride
        spaced_starts = np.concatenate(
            [
                first + np.arange(0, max(1, int(length) - self._window), stride)
                for first, length in zip(offsets, lengths, strict=True)
            ]
        )

        bones = Bones(protocol.skeleton)
        bone_lengths, directions = bones(self.poses)
        pose_subjects = np.repeat(subjects, lengths)
        bone_means = [bone_lengths[pose_subjects == i].mean(dim=0) for i in range(len(counts))]
        last_directions = directions[spaced_starts + protocol.observed - 1]
        squared_norms = [
            bones.build_pose(mean, last_directions).square().sum(dim=(1, 2)) for mean in bone_means
        ]

        to_device = partial(torch.as_tensor, device=device)
        self.spaced_starts = to_device(spaced_starts)
        """The start indices of the windows that are candidate neighbours."""
        self._recordings = to_device(np.stack([subjects, offsets, lengths], axis=1))
        self._cumulative_probabilities = to_device(probabilities.cumsum()[:-1])
        self._poses, self._bone_lengths = to_device(self.poses), to_device(bone_lengths)
        # With joints on the last axis, retargeting is one product with a (bones, joints) matrix.
        self._directions = to_device(directions.mT.contiguous())
        self._bones_to_joints = to_device(bones.to_joints[::3, ::3].contiguous())
        self._subject_bone_lengths = to_device(torch.stack(bone_means))
        self._candidate_directions = to_device(last_directions.flatten(1))
        self._candidate_squared_norms = to_device(torch.stack(squared_norms))

    def get_windows(self, starts: Tensor) -> Tensor:
        """Return (windows, observed and future frames, joints, 3)."""
        return _gather_frames(self._poses, starts, self._window)

    def sample_windows(self, count: int) -> Tensor:
        return self.get_windows(self._sample_starts(count, self._window)[1])

    def build_window_step(
        self, count: int, compute_loss: Callable[[Tensor], StepOutput]
    ) -> StaticStep[int, Tensor]:
        """Return a step that samples `count` windows and passes them to `compute_loss`."""
        return StaticStep(lambda *_: self.sample_windows(count), compute_loss)

    def sample_poses(self, count: int) -> Tensor:
        return self._poses.index_select(0, self._sample_starts(count, 1)[1])

    def sample_examples(self, count: int) -> Examples:
        return self._sample_examples(count, _MAX_NEIGHBOURS, _EXAMPLE_CANDIDATES)

    def sample_spliced_windows(self, count: int, fraction: float) -> Tensor:
        """Sample windows, and give about `fraction` of them a neighbour's future if one exists."""
        observed, future, others, is_other = self._sample_examples(count, 1, _SPLICE_CANDIDATES)
        is_spliced = is_other & (torch.rand(count, 1, device=self._device) < fraction)
        return torch.cat([observed, others[:, 0].where(is_spliced[..., None, None], future)], dim=1)

    def _sample_starts(self, count: int, frames: int) -> tuple[Tensor, Tensor]:
        """Return each sample's subject index and start index in `poses`."""
        uniform = torch.rand(2, count, dtype=torch.float64, device=self._device)
        indices = torch.bucketize(uniform[0], self._cumulative_probabilities)
        subjects, offsets, lengths = self._recordings.index_select(0, indices).unbind(dim=1)
        return subjects, offsets + (uniform[1] * (lengths - frames + 1)).long()

    def _sample_examples(self, count: int, neighbour_count: int, candidate_count: int) -> Examples:
        """Give each window the first different futures among `candidate_count` random nearby ones.

        The futures are retargeted to the bone lengths of the window's first pose.
        """
        protocol = self._protocol
        subjects, starts = self._sample_starts(count, self._window)
        observed, future = self.get_windows(starts).split([protocol.observed, protocol.future], 1)
        indices, is_nearby = self._sample_candidates(subjects, observed[:, -1], candidate_count)
        future_starts = self.spaced_starts[indices] + protocol.observed
        directions = _gather_frames(self._directions, future_starts, protocol.future)
        retargeting = self._bone_lengths[starts, :, None] * self._bones_to_joints
        differences = (directions.flatten(1, 3) @ retargeting).view(directions.shape)
        differences -= future.mT.contiguous()[:, None]
        distances = differences.flatten(3).norm(dim=3).mean(dim=2)
        is_valid = is_nearby & (distances >= self._constants.min_future_distance_m)
        order = (~is_valid).byte().argsort(dim=1, stable=True)[:, :neighbour_count]
        rows = torch.arange(count, device=self._device)[:, None]
        others = future[:, None] + differences[rows, order].mT
        return Examples(observed, future, others, is_valid[rows, order])

    def _sample_candidates(
        self, subjects: Tensor, last_poses: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """Sample up to `count` candidates near each of `last_poses`, without replacement.

        Return their indices in `spaced_starts`, and a mask that is False for padding. A candidate's
        last pose is compared after retargeting it to the mean bone lengths of the subject.
        """
        # Retargeting is linear, so its transpose is applied to `last_poses` instead.
        queries = self._subject_bone_lengths[subjects, :, None] * self._bones_to_joints @ last_poses
        squared_distances = self._candidate_squared_norms.index_select(0, subjects).addmm(
            queries.flatten(1), self._candidate_directions.T, alpha=-2
        )
        squared_distances += last_poses.square().sum(dim=(1, 2))[:, None]
        is_distant = squared_distances >= NEIGHBOUR_DISTANCE**2
        priorities = torch.rand_like(squared_distances).masked_fill_(is_distant, -1)
        priorities, indices = priorities.topk(min(count, len(self.spaced_starts)))
        return indices, priorities >= 0


def _gather_frames(values: Tensor, starts: Tensor, frame_count: int) -> Tensor:
    """Return `frame_count` consecutive rows of `values` from each of `starts`."""
    indices = starts[..., None] + torch.arange(frame_count, device=starts.device)
    return values.index_select(0, indices.flatten()).view(*indices.shape, *values.shape[1:])
