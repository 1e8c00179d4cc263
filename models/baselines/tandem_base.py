"""What the deterministic and the stochastic Tandem share: joint tokens, and the motion basis."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import torch
from torch import Tensor, nn

from motionboard.evaluator.protocol import Protocol
from motionboard.models.baselines.tandem_layers import Block
from motionboard.models.blocks.body import Body
from motionboard.models.blocks.motion import Dct
from motionboard.models.network import Network
from motionboard.models.settings import Hyperparameters
from motionboard.models.training.muon import Muon
from motionboard.models.training.schedules import compute_linear_decay
from motionboard.models.training.stages import BatchSampler, ParameterGroup, Stage, StaticStep

_RECENT_S = 0.48
_HISTORY_FREQUENCIES = 12
# The time constant with which the last observed velocity decays if the network outputs zero.
_VELOCITY_DECAY_S = 0.18
# Approximately the mid-height of a standing person.
_MEAN_HEIGHT_M = 0.9
_WEIGHT_DECAY = 0.1


@dataclass(frozen=True)
class Design:
    """The sizes and regularisation for one protocol family."""

    width: int = 128
    block_count: int = 6
    history_s: float = _RECENT_S
    recent_frequencies: int = 7
    output_frequencies: int = 12
    member_count: int = 1
    """The number of independently trained networks whose predictions are averaged."""
    posture_noise_radians: float = 0
    """The deviation of the random turn of each bone in training."""
    input_noise: float = 0
    """The deviation of the training noise in the pose's features."""
    velocity_weight: float = 0
    """The weight of the velocities' error in the loss."""


class TandemBase(Network):
    trained_for: Tensor
    input_transform: Tensor
    noise_gain: Tensor
    output_transform: Tensor
    velocity_gain: Tensor
    root_relative_mask: Tensor
    norm: nn.LayerNorm
    output: nn.Linear

    def __init__(
        self, hyperparameters: Hyperparameters, protocol: Protocol, design: Design
    ) -> None:
        super().__init__(hyperparameters, protocol)
        skeleton, rate, step = protocol.skeleton, protocol.rate, protocol.step
        joints, self.design = len(skeleton.joints), design
        recent, self.history = (
            min(protocol.observed, max(4, round(seconds * rate)))
            for seconds in (_RECENT_S, design.history_s)
        )
        windows = [rate, self.history, step, *skeleton.parents_from_root]
        self.register_buffer("trained_for", torch.tensor(windows, dtype=torch.float32))
        decay = (-(torch.arange(1, step + 1) / rate) / _VELOCITY_DECAY_S).exp()
        is_root_fixed = skeleton.has_fixed_pelvis or protocol.family.is_root_relative
        self._mean_height_m = 0 if is_root_fixed else _MEAN_HEIGHT_M
        is_relative = (torch.arange(joints) != skeleton.root) & (not is_root_fixed)
        transform = _build_input_transform(self.history, recent, design.recent_frequencies, rate)
        # The pose and the longer history identify a recording, and recent motion must stay exact.
        recent_count = len(_build_input_transform(recent, recent, design.recent_frequencies, rate))
        noise_gain = [0] * recent_count + [2] * (len(transform) - recent_count) + [1]
        derived = {
            "input_transform": transform,
            "noise_gain": torch.tensor(noise_gain, dtype=torch.float32).repeat_interleave(3),
            "output_transform": _build_output_transform(step, design.output_frequencies, rate),
            "velocity_gain": decay.cumsum(dim=0)[:, None, None] / rate,
            "root_relative_mask": is_relative.float()[:, None],
        }
        for name, tensor in derived.items():
            self.register_buffer(name, tensor, persistent=False)
        self.body = Body(skeleton)
        self.input = nn.Linear(3 * (len(self.input_transform) + 1), design.width)
        self.identities = nn.Parameter(0.3 * torch.randn(joints, design.width))
        self.blocks = nn.ModuleList(Block(joints, design.width) for _ in range(design.block_count))

    def describe_mismatch(self, weights: Mapping[str, Tensor]) -> str | None:
        stored = weights.get("trained_for", self.trained_for)
        expected = self.trained_for.to(stored.dtype)
        # Compare shapes first, since a small file can declare a tensor of any size.
        if stored.shape != expected.shape or not torch.equal(stored[3:], expected[3:]):
            return f"another skeleton, of {max(0, stored.numel() - 3)} joints"
        if not torch.equal(stored, expected):
            rate, history, step = stored[:3].tolist()
            return f"{rate:g} frames a second, reading {history:g} and predicting {step:g}"
        return None

    def build_tokens(self, history: Tensor, local: Tensor) -> Tensor:
        """Return (windows, persons, joints, width) from the root's and each joint's motion.

        `local` is `history`, (windows, persons, frames, joints, 3), in each person's local frame.
        """
        root_relative = local - self.root_relative_mask * self.body.select_root(local)
        motion = torch.einsum("ft,wptjc->wpjfc", self.input_transform, root_relative).flatten(-2)
        heights = history[:, :, -1, :, 2:] - self._mean_height_m
        pose = torch.cat([local[:, :, -1, :, :2], heights], dim=-1)
        # These factors and those of `input_transform` give each feature a deviation of about 1.
        features = torch.cat([motion, 3 * pose], dim=-1)
        if self.training and (deviation := self.design.input_noise):
            features = features.addcmul(
                torch.randn_like(features), self.noise_gain, value=deviation
            )
        tokens: Tensor = self.input(features) + self.identities
        return tokens

    def build_stage[Batch, Inputs](
        self, batches: BatchSampler[Batch], step: StaticStep[Batch, Inputs]
    ) -> Stage[Batch]:
        outputs = {m.output for m in self.modules() if isinstance(m, TandemBase)}
        hidden = [m for m in self.modules() if isinstance(m, nn.Linear) and m not in outputs]
        return Stage(
            "network",
            int(self.hyperparameters["epochs"]),
            batches,
            step,
            [ParameterGroup(self, self.hyperparameters["learning_rate"], _WEIGHT_DECAY)],
            partial(compute_linear_decay, constant_fraction=Fraction(3, 10)),
            build_optimizer=partial(Muon, layers=hidden),
        )


def _build_input_transform(history: int, recent: int, frequencies: int, rate: float) -> Tensor:
    """Map `history` positions to features of their velocity.

    These are the lowest `frequencies` of the `recent` frames, the last velocity, the last
    accelerations and, if `history` is longer than `recent`, its own lowest frequencies.
    """
    velocities = 0.6 * rate * torch.eye(history).diff(dim=0)

    def build_spectrum(frames: int, count: int) -> Tensor:
        return Dct(frames - 1, orthonormal=True).inverse_matrix[:count] @ velocities[1 - frames :]

    rows = [build_spectrum(recent, frequencies), 2 * velocities[-1:]]
    rows.append(4 * velocities[-3:].diff(dim=0))
    if history > recent:
        rows.append(build_spectrum(history, _HISTORY_FREQUENCIES))
    return torch.cat(rows)


def _build_output_transform(frames: int, frequencies: int, rate: float) -> Tensor:
    """Map the lowest `frequencies` of velocity to the cumulative displacement at each frame."""
    lowest = Dct(frames, orthonormal=True).matrix[:, :frequencies]
    return 0.15 * math.sqrt(frames) / rate * lowest.cumsum(dim=0)
