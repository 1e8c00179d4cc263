"""The stochastic Tandem: its blocks encode the past, and each of 50 learned queries decodes it.

Nothing is random at inference. Predictions are equivariant to rotation about the z axis.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.protocol import Protocol
from motionboard.models.baselines.tandem_base import Design, TandemBase
from motionboard.models.baselines.tandem_examples import Examples, ExampleSampler
from motionboard.models.blocks.augmentation import jitter_heading
from motionboard.models.blocks.body import rotate_motion
from motionboard.models.blocks.sample_losses import compute_pair_distances, sum_weighted_losses
from motionboard.models.settings import Hyperparameters
from motionboard.models.training.recording_data import RandomBatchSampler
from motionboard.models.training.stages import StaticStep, StepOutput, TrainingPlan

_DESIGN = Design(block_count=2, output_frequencies=10, posture_noise_radians=0.05)
_JOINT_FEATURES, _DECODER_WIDTH, _DECODER_LAYERS = 16, 128, 2
# A sample's share of a future's gradient falls by a factor of e for each temperature of error.
_FIRST_TEMPERATURE_M, _LAST_TEMPERATURE_M = 0.05, 0.005
_ANNEALED_FRACTION = 0.7
_FINAL_POSE_WEIGHT = 0.5


class StochasticTandem(TandemBase):
    cpu_batch_bodies = 200

    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol) -> None:
        super().__init__(hyperparameters, protocol, _DESIGN)
        joints, width = len(protocol.skeleton.joints), _DECODER_WIDTH
        self.norm = nn.LayerNorm(_DESIGN.width)
        self.summary = nn.Sequential(
            nn.Linear(_DESIGN.width, _JOINT_FEATURES),
            nn.Flatten(-2),
            nn.Dropout(hyperparameters["dropout"]),
            nn.Linear(joints * _JOINT_FEATURES, width),
        )
        self.queries = nn.Parameter(torch.randn(protocol.samples, width))
        self.query_gains = nn.Parameter(torch.ones(protocol.samples, width))
        self.decoder = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 2 * width),
                nn.GELU(),
                nn.Linear(2 * width, width),
            )
            for _ in range(_DECODER_LAYERS)
        )
        self.output_norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, self.output_transform.shape[1] * joints * 3)
        # Not zero: equal samples would get equal gradients.
        nn.init.normal_(self.output.weight, std=0.005)
        nn.init.zeros_(self.output.bias)

    def forward(self, observed: Tensor) -> Tensor:
        root = self.body.root
        zeros = torch.zeros_like(observed[:, :, :1])
        full = torch.cat([observed[:, :, :root], zeros, observed[:, :, root:]], dim=2)
        futures = self._predict(full[:, None, -self.history :], slice(None))
        return torch.cat([futures[..., :root, :], futures[..., root + 1 :, :]], dim=-2)

    def _predict(self, history: Tensor, frames: Tensor | slice) -> Tensor:
        """Map (windows, 1, frames, joints, 3) to each sample's future `frames`, with the root."""
        body = self.body
        heading = body.compute_heading(history[:, :, -1])
        if self.training:
            heading = jitter_heading(heading)
        local = rotate_motion(history, heading)
        tokens = self.build_tokens(history, local)
        for block in self.blocks:
            tokens = block(tokens)
        codes = self.summary(self.norm(tokens)) * self.query_gains + self.queries
        for layer in self.decoder:
            codes = codes + layer(codes)
        coefficients = self.output(self.output_norm(codes))
        by_frequency = torch.unflatten(coefficients, -1, (self.output_transform.shape[1], -1))
        displacements = torch.unflatten(self.output_transform[frames] @ by_frequency, -1, (-1, 3))
        pose = local[:, :, -1:]
        velocity = (pose - local[:, :, -2:-1]) * self.protocol.rate
        futures = pose + self.velocity_gain[frames] * velocity + displacements
        futures = body.bones.build_pose(body.bones(pose)[0], body.bones(futures)[1])
        return rotate_motion(futures, heading.mT)

    def _compute_loss(self, inputs: tuple[Examples, Tensor]) -> StepOutput:
        examples, temperature = inputs
        samples = self._predict(examples.history, examples.frames)
        # (windows, frames, futures, samples). The first future is the window's own.
        distances = torch.cdist(
            examples.futures.flatten(-2).transpose(1, 2), samples.flatten(-2).transpose(1, 2)
        )

        def select_best(errors: Tensor) -> Tensor:
            return (errors * (-errors.detach() / temperature).softmax(dim=-1)).sum(dim=-1)

        mean_errors = select_best(distances[:, :-1].mean(dim=1))
        errors = mean_errors + _FINAL_POSE_WEIGHT * select_best(distances[:, -1])
        diversity = compute_pair_distances(samples[:, :, :-1]).mean(dim=1)
        diversity_errors = (diversity - examples.diversity).abs() * (examples.diversity > 0)
        terms = {
            "reconstruction": errors[:, 0].mean(),
            "multimodal": (errors[:, 1:] * examples.neighbour_weights).sum(dim=1).mean(),
            "diversity": diversity_errors.mean() / (len(examples.frames) - 1) ** 0.5,
        }
        loss = sum_weighted_losses(terms, self.hyperparameters)
        return StepOutput(loss, error_m=mean_errors[:, 0].mean())

    def build_training_plan(self, benchmark: Benchmark, device: torch.device) -> TrainingPlan:
        batches = RandomBatchSampler.from_hyperparameters(self.hyperparameters)
        sampler = ExampleSampler(benchmark, self.body, self.history, device)
        annealed_steps = _ANNEALED_FRACTION * len(batches) * self.hyperparameters["epochs"]

        def prepare_inputs(_batch: int, step: int) -> tuple[Examples, Tensor]:
            remaining = max(0, 1 - step / annealed_steps)
            temperature = _LAST_TEMPERATURE_M + remaining * (
                _FIRST_TEMPERATURE_M - _LAST_TEMPERATURE_M
            )
            examples = sampler.sample(batches.batch_size, self.design.posture_noise_radians)
            return examples, torch.full((), temperature, device=device)

        stage = self.build_stage(batches, StaticStep(prepare_inputs, self._compute_loss))
        # ADE on the few validation windows of HumanEva-I would select an epoch by chance.
        return TrainingPlan([replace(stage, keeps_last_epoch=True)])
