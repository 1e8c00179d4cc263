"""The stochastic Tandem's training examples: augmented windows, and the futures of similar ones."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.stochastic import NEIGHBOUR_DISTANCE
from motionboard.models.blocks import augmentation
from motionboard.models.blocks.body import Body, rotate_motion
from motionboard.models.training.resampled_recordings import ResampledRecordings

# A loss on these few frames estimates the loss on all, at a fraction of the cost.
_RANDOM_FRAMES = 7
_CANDIDATES, _MAX_NEIGHBOURS = 256, 8
_NEIGHBOUR_HEADING_RADIANS = 0.4


class Examples(NamedTuple):
    history: Tensor
    """(windows, 1, frames, joints, 3), with the root."""
    frames: Tensor
    """Indices into the future: one from each of its equal parts, and then the last."""
    futures: Tensor
    """(windows, 1 + neighbours, frames, joints, 3): each window's own, and then its neighbours'."""
    neighbour_weights: Tensor
    """(windows, neighbours): each one's share of the window's futures, or 0 for padding."""
    diversity: Tensor
    """The APD of the true futures over the random frames, or 0 for a window with no neighbour."""


class ExampleSampler:
    def __init__(
        self, benchmark: Benchmark, body: Body, history: int, device: torch.device
    ) -> None:
        self._recordings = ResampledRecordings(benchmark, device)
        self._protocol, self._body = benchmark.protocol, body
        self._history_frames = torch.arange(-history, 0, device=device) + self._protocol.observed

    def sample(self, count: int, posture_noise: float) -> Examples:
        body, history = self._body, len(self._history_frames)
        frames = self._sample_future_frames()
        window_frames = torch.cat([self._history_frames, self._protocol.observed + frames])
        windows = self._recordings.sample_motion(count, window_frames, reversible=True)
        # The first frame of `ends` and of `candidates` is the last observed one.
        ends = windows[:, :, history - 1 :]
        candidates = self._recordings.sample_motion(
            _CANDIDATES, window_frames[history - 1 :], reversible=False
        )
        diversity = _compute_diversity(ends, *_sample_neighbours(ends, candidates))

        # Turning and mirroring the candidates gives more neighbours than the metric's own search.
        candidates = augmentation.mirror_at_random(candidates, body)
        headings = body.compute_heading(candidates[:, :, 0])
        headings = augmentation.jitter_heading(headings, _NEIGHBOUR_HEADING_RADIANS)
        windows = rotate_motion(windows, body.compute_heading(ends[:, :, 0]))
        neighbours, is_neighbour = _sample_neighbours(
            windows[:, :, history - 1 :], rotate_motion(candidates, headings)
        )

        varied = augmentation.vary_bones(windows, body, posture_noise)
        varied = augmentation.vary_amplitude(varied)
        neighbours = neighbours + (varied - windows)[:, :, history - 1 : history]
        motion = torch.cat([varied, neighbours.flatten(1, 2)[:, None]], dim=2)
        motion = augmentation.mirror_at_random(motion, body)
        futures = motion[:, 0, history:].unflatten(1, (-1, len(frames)))
        weights = is_neighbour / (is_neighbour.sum(dim=1, keepdim=True) + 1)
        return Examples(motion[:, :, :history], frames, futures, weights, diversity)

    def _sample_future_frames(self) -> Tensor:
        device, future = self._history_frames.device, self._protocol.future
        parts = torch.arange(_RANDOM_FRAMES, device=device) + torch.rand((), device=device)
        frames = (parts * (future / _RANDOM_FRAMES)).long().clamp(max=future - 1)
        return pad(frames, (0, 1), value=future - 1)


def _sample_neighbours(ends: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Return the futures of random `candidates` near each of `ends`, and a mask of padding."""
    distances = torch.cdist(ends[:, 0, 0].flatten(1), candidates[:, 0, 0].flatten(1))
    priorities = torch.rand_like(distances).masked_fill_(distances >= NEIGHBOUR_DISTANCE, -1)
    priorities, indices = priorities.topk(_MAX_NEIGHBOURS)
    return candidates[:, 0, 1:][indices], priorities >= 0


def _compute_diversity(ends: Tensor, neighbours: Tensor, is_neighbour: Tensor) -> Tensor:
    futures = torch.cat([ends[:, :, 1:], neighbours], dim=1)[:, :, :-1].flatten(2)
    mask = pad(is_neighbour.float(), (1, 0), value=1)
    counts = mask.sum(dim=1)
    distances = torch.cdist(futures, futures, compute_mode="donot_use_mm_for_euclid_dist")
    total = (distances * mask[:, None] * mask[:, :, None]).sum(dim=(1, 2))
    return total / (counts * (counts - 1)).clamp(min=1)
