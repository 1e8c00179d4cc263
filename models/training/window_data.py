"""A benchmark's training windows, centred and kept on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, count, groupby, islice
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from motionboard.evaluator.benchmark import Benchmark, Split
from motionboard.evaluator.protocol import Protocol
from motionboard.evaluator.split_file import SplitScene, read_split_file

_CENTRING_BLOCK_WINDOWS = 1024


class PackedWindowTensor:
    """Stands for a tensor of centred windows, and stores the frames that they share once."""

    def __init__(self, scenes: Sequence[SplitScene], device: torch.device) -> None:
        parts = [scene.packed for scene in scenes if scene.packed]
        first_frames = accumulate((len(part.frames) for part in parts[:-1]), initial=0)
        offsets = [part.offsets + first for part, first in zip(parts, first_frames, strict=True)]
        frames = np.concatenate([part.frames for part in parts])
        poses = torch.from_numpy(frames.reshape(len(frames), -1, *frames.shape[-2:])).to(device)
        self._windows = poses.unfold(0, parts[0].length, 1).movedim(-1, 2)
        self._offsets = torch.from_numpy(np.concatenate(offsets, dtype=np.int64)).to(device)
        self._centres, self.device = None, device
        if scenes[0].protocol.family.has_persons_axis:
            centres = [
                scene.protocol.compute_centre(scene.observed[row : row + _CENTRING_BLOCK_WINDOWS])
                for scene in scenes
                for row in range(0, len(scene), _CENTRING_BLOCK_WINDOWS)
            ]
            self._centres = torch.from_numpy(np.concatenate(centres)).to(device)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, rows: Tensor) -> Tensor:
        windows = self._windows[self._offsets[rows]].contiguous()
        return windows if self._centres is None else windows - self._centres[rows]


type Windows = Tensor | PackedWindowTensor
"""(windows, persons, observed and future frames, joints, 3), also for a single person."""


def load_windows(benchmark: Benchmark, device: torch.device) -> list[Windows]:
    """Return the training windows of each number of persons, in increasing order of it."""
    scenes = sorted(read_scenes(benchmark, "train"), key=attrgetter("persons"))
    groups = [list(group) for _, group in groupby(scenes, attrgetter("persons"))]
    return [(PackedWindowTensor if g[0].packed else _stack_windows)(g, device) for g in groups]


def read_scenes(benchmark: Benchmark, split: Split) -> list[SplitScene]:
    benchmark.check_trainable()
    scenes = read_split_file(benchmark.get_download_path(split), benchmark.protocol)
    return [scenes[name] for name in benchmark.scenes if name in scenes]


def _stack_windows(scenes: Sequence[SplitScene], device: torch.device) -> Tensor:
    parts = []
    for scene in scenes:
        windows = np.concatenate([scene.observed, scene.future], axis=-3)
        windows -= scene.protocol.compute_centre(scene.observed)
        parts.append(torch.from_numpy(scene.protocol.to_full_skeleton(windows)).to(device))
    return torch.cat(parts)


def split_windows(windows: Tensor, protocol: Protocol) -> tuple[Tensor, Tensor]:
    return windows[:, :, : protocol.observed], windows[:, :, protocol.observed :]


@dataclass(frozen=True)
class Batch:
    group: Windows
    rows: Tensor

    def get_windows(self) -> Tensor:
        return self.group[self.rows]


class ShuffledBatchSampler:
    """Shuffled batches that each come from one of `groups`. Incomplete batches are dropped."""

    def __init__(self, groups: Sequence[Windows], batch_size: int) -> None:
        self._groups, self._batch_size = groups, batch_size

    def __len__(self) -> int:
        return sum(max(1, len(group) // self._batch_size) for group in self._groups)

    def list_batches(self, seed: int, epoch: int) -> list[Batch]:
        generator = np.random.default_rng([seed, epoch])
        batches = []
        for group in self._groups:
            order = torch.from_numpy(generator.permutation(len(group))).to(group.device)
            full_batches = order.split(self._batch_size)[: max(1, len(group) // self._batch_size)]
            batches += [Batch(group, rows) for rows in full_batches]
        return [batches[index] for index in generator.permutation(len(batches))]


@dataclass(frozen=True)
class FixedLengthBatchSampler:
    """Epochs of `steps` steps, which cycle through `batches` regardless of the dataset's size."""

    batches: ShuffledBatchSampler
    steps: int

    def __len__(self) -> int:
        return self.steps

    def list_batches(self, seed: int, epoch: int) -> list[Batch]:
        first, offset = divmod(epoch * self.steps, len(self.batches))
        cycles = (self.batches.list_batches(seed, index) for index in count(first))
        return list(islice(chain.from_iterable(cycles), offset, offset + self.steps))
