"""Tandem, Motionboard's own deterministic model. Each joint of each person is a token.

Each person is predicted alone and in a local frame, so predictions are equivariant to horizontal
translation and rotation about the z axis. Poses that are given in the pelvis's frame stay in it.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.protocol import Protocol
from motionboard.models.baselines.tandem_base import Design, TandemBase
from motionboard.models.baselines.tandem_interaction import Interaction
from motionboard.models.blocks import augmentation
from motionboard.models.blocks.body import rotate_motion
from motionboard.models.settings import Hyperparameters
from motionboard.models.training.stages import StaticStep, StepOutput, TrainingPlan
from motionboard.models.training.window_data import (
    Batch,
    FixedLengthBatchSampler,
    ShuffledBatchSampler,
    load_windows,
)

_MULTI_PERSON_DESIGN = Design()
# One person's network is limited by overfitting, and not by its size.
_SINGLE_PERSON_DESIGN = Design(
    width=64,
    history_s=2,
    recent_frequencies=11,
    output_frequencies=25,
    member_count=2,
    posture_noise_radians=0.12,
    input_noise=0.15,
    velocity_weight=5,
)


class Tandem(TandemBase):
    cpu_batch_bodies = 24

    joint_weights: Tensor

    def __init__(
        self, hyperparameters: Hyperparameters, protocol: Protocol, design: Design | None = None
    ) -> None:
        has_persons, skeleton = protocol.family.has_persons_axis, protocol.skeleton
        design = design or (_MULTI_PERSON_DESIGN if has_persons else _SINGLE_PERSON_DESIGN)
        super().__init__(hyperparameters, protocol, design)
        joints = len(skeleton.joints)
        weights = torch.tensor(skeleton.joint_weights or [1 / joints] * joints, dtype=torch.float32)
        self.register_buffer("joint_weights", weights, persistent=False)
        self.interaction: Interaction | None = None
        self.norm = nn.LayerNorm(design.width)
        self.output = nn.Linear(design.width, 3 * self.output_transform.shape[1])
        for parameter in self.output.parameters():
            nn.init.zeros_(parameter)
        self.other_members = nn.ModuleList(
            type(self)(hyperparameters, protocol, replace(design, member_count=1))
            for _ in range(design.member_count - 1)
        )

    def add_optional_layers(self, tensor_names: Iterable[str]) -> None:
        if any(name.startswith("interaction.") for name in tensor_names):
            self.interaction = Interaction(len(self.identities), self.design.width)

    def _list_members(self) -> list[Tandem]:
        return [module for module in self.modules() if isinstance(module, Tandem)]

    def forward(self, observed: Tensor) -> Tensor:
        if self.protocol.family.has_persons_axis:
            return self._predict_scene(observed)
        return self._predict_scene(observed[:, None])[:, 0]

    def _predict_scene(self, observed: Tensor) -> Tensor:
        """Average the members' predictions for the scene and for its mirror image."""
        body, history = self.body, observed[:, :, -self.history :]
        inputs = torch.cat([history, body.mirror_motion(history)])
        both = torch.stack([member._predict(inputs) for member in self._list_members()]).mean(dim=0)
        original, reflected = torch.unflatten(both, 0, (2, -1))
        return self._restore_bone_lengths((original + body.mirror_motion(reflected)) / 2, history)

    def _restore_bone_lengths(self, future: Tensor, history: Tensor) -> Tensor:
        return self.body.apply_bone_lengths(future, self.body.bones(history[:, :, -1:])[0])

    def _predict(self, history: Tensor) -> Tensor:
        body, pose = self.body, history[:, :, -1]
        root, heading = self._compute_local_frame(pose)
        velocity = (pose - history[:, :, -2]) * self.protocol.rate
        tokens = self.build_tokens(history, rotate_motion(history - root[:, :, None], heading))
        for index, block in enumerate(self.blocks):
            if self.interaction and index == 1:
                tokens = self.interaction(tokens, pose, velocity, root, heading)
            tokens = block(tokens)
        coefficients = torch.unflatten(self.output(self.norm(tokens)), -1, (-1, 3))
        root_motion = self.root_relative_mask[..., None] * coefficients[:, :, body.root, None]
        coefficients = rotate_motion(coefficients + root_motion, heading.mT)
        displacements = torch.einsum("tf,wpjfc->wptjc", self.output_transform, coefficients)
        return pose[:, :, None] + self.velocity_gain * velocity[:, :, None] + displacements

    def _compute_local_frame(self, pose: Tensor) -> tuple[Tensor, Tensor]:
        """Return each person's origin, (..., 1, 3), and the rotation to its axes, (..., 3, 3)."""
        root = self.body.select_root(pose)
        if self.protocol.skeleton.has_fixed_pelvis:
            return torch.zeros_like(root), torch.eye(3, device=pose.device)
        heading = self.body.compute_heading(pose)
        return root, augmentation.jitter_heading(heading) if self.training else heading

    def compute_loss(self, predicted: Tensor, future: Tensor) -> Tensor:
        """Return the mean joint distance, weighted towards the early frames as the horizons are."""
        frame_weights = torch.arange(1, future.shape[2] + 1, device=future.device) ** -0.5

        def compute_mean_length(errors: Tensor) -> Tensor:
            lengths: Tensor = errors.norm(dim=-1) @ self.joint_weights
            return (lengths @ frame_weights).mean() / frame_weights.sum()

        loss = compute_mean_length(errors := predicted - future)
        if weight := self.design.velocity_weight:
            loss = loss + weight * compute_mean_length(pad(errors, (0, 0, 0, 0, 1, 0)).diff(dim=2))
        if weight := self.hyperparameters["liveliness_weight"]:
            # Distance alone is minimised by freezing the limbs when the future is uncertain.
            predicted_speed, true_speed = map(self._compute_limb_displacements, (predicted, future))
            loss = loss + weight * (predicted_speed - true_speed).abs().mean()
        return loss

    def _compute_limb_displacements(self, motion: Tensor) -> Tensor:
        lengths: Tensor = (motion - self.body.select_root(motion)).diff(dim=2).norm(dim=-1)
        return lengths.mean(dim=-1)

    def _compute_member_loss(self, scenes: Tensor) -> tuple[Tensor, Tensor]:
        """Return this member's loss and mean joint error on its own augmentation of `scenes`."""
        has_fixed_pelvis = self.protocol.skeleton.has_fixed_pelvis
        windows = augmentation.augment_scenes(
            scenes,
            self.history + self.protocol.step,
            self.body,
            self.design.posture_noise_radians,
            has_fixed_pelvis=has_fixed_pelvis,
        )
        history, future = windows[:, :, : self.history], windows[:, :, self.history :]
        predicted = self._predict(history)
        if self.protocol.family.has_persons_axis:
            # On one person, validation showed no gain from training through this step.
            predicted = self._restore_bone_lengths(predicted, history)
        error_m = (predicted.detach() - future).norm(dim=-1).mean()
        return self.compute_loss(predicted, future), error_m

    def build_training_plan(self, benchmark: Benchmark, device: torch.device) -> TrainingPlan:
        def prepare_inputs(batch: Batch, _step: int) -> Tensor:
            return batch.get_windows()

        def compute_loss(scenes: Tensor) -> StepOutput:
            outputs = [torch.stack(m._compute_member_loss(scenes)) for m in self._list_members()]
            loss, error_m = torch.stack(outputs).mean(dim=0)
            return StepOutput(loss, error_m=error_m)

        hyperparameters, batch_size = self.hyperparameters, int(self.hyperparameters["batch_size"])
        batches = ShuffledBatchSampler(load_windows(benchmark, device), batch_size)
        steps = math.ceil(hyperparameters["windows_per_epoch"] / batch_size)
        step = StaticStep(prepare_inputs, compute_loss)
        return TrainingPlan([self.build_stage(FixedLengthBatchSampler(batches, steps), step)])
