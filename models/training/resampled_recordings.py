"""Samples motion from a stochastic benchmark's training recordings, at any start and speed."""

import numpy as np
import torch
from torch import Tensor

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.stochastic.training_recordings import load_training_recordings
from motionboard.models.blocks.augmentation import sample_times

# Added to each recording's number of windows, so that one of a single window is still sampled.
_EXTRA_WEIGHT = 30


class ResampledRecordings:
    """Keeps the poses, with their root, on the device. Sampling has static shapes."""

    def __init__(self, benchmark: Benchmark, device: torch.device) -> None:
        protocol = benchmark.protocol
        self._window = protocol.observed + protocol.future
        recordings = [recording.poses for recording in load_training_recordings(benchmark)]
        recordings = [poses for poses in recordings if len(poses) >= self._window]
        poses = protocol.to_full_skeleton(np.concatenate(recordings)[None])[0, 0]
        lengths = np.array([len(poses) for poses in recordings])
        weights = lengths - self._window + 1 + _EXTRA_WEIGHT
        self._poses = torch.as_tensor(poses, device=device)
        self._ranges = torch.as_tensor(
            np.stack([lengths.cumsum() - lengths, lengths - 1], axis=1), device=device
        )
        self._cumulative_probabilities = torch.as_tensor(
            weights.cumsum()[:-1] / weights.sum(), dtype=torch.float32, device=device
        )

    def sample_motion(self, count: int, frames: Tensor, *, reversible: bool) -> Tensor:
        """Return the `frames` of `count` random windows, as (windows, 1, frames, joints, 3)."""
        uniform = torch.rand(count, device=frames.device)
        indices = torch.bucketize(uniform, self._cumulative_probabilities)
        offsets, last = self._ranges.index_select(0, indices).split(1, dim=1)
        times = sample_times(last, frames, self._window, reversible=reversible).clamp(min=0)
        earlier = times.long().minimum(last - 1)
        rows = (offsets + earlier).flatten()
        before, after = (self._poses.index_select(0, rows + step) for step in (0, 1))
        poses = before.lerp(after, (times - earlier).view(-1, 1, 1))
        return torch.unflatten(poses, 0, (count, 1, -1))
