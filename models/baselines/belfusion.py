"""BeLFusion (Barquero et al., 2023).

A behaviour is a latent code that describes motion independently of pose. A U-Net denoises such
codes, conditioned on the encoded past, and a GRU decodes each one from the last observed poses.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.protocol import Protocol
from motionboard.models.baselines.belfusion_layers import (
    CONTEXT_FRAMES,
    BehaviourDecoder,
    BehaviourEncoder,
    Denoiser,
    MinMaxScaler,
    PastAutoencoder,
    SequenceDecoder,
    Sizes,
)
from motionboard.models.blocks.augmentation import apply_random_rotation_and_flip
from motionboard.models.blocks.diffusion import NoiseSchedule, compute_sqrt_alpha_bar
from motionboard.models.blocks.gaussians import Gaussian
from motionboard.models.blocks.sample_losses import compute_squared_errors
from motionboard.models.network import SamplingNetwork
from motionboard.models.settings import Hyperparameters
from motionboard.models.training.recording_data import (
    RandomBatchSampler,
    RecordingDataset,
)
from motionboard.models.training.schedules import compute_constant_factor, compute_linear_decay
from motionboard.models.training.stages import ParameterGroup, Stage, StepOutput, TrainingPlan

STEPS = 10
_POSES_PER_RANGE_WINDOW = 10
_RANGE_BATCH = 512


class BeLFusion(SamplingNetwork):
    sizes = Sizes()

    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol) -> None:
        super().__init__(hyperparameters, protocol)
        sizes, coordinates = self.sizes, 3 * protocol.joints
        self.noise_shape = protocol.samples, sizes.code
        self.schedule = NoiseSchedule(compute_sqrt_alpha_bar, STEPS)
        self.past_autoencoder = PastAutoencoder(sizes, coordinates)
        self.encoder = BehaviourEncoder(sizes.code, coordinates)
        self.decoder = BehaviourDecoder(sizes, coordinates, protocol.future)
        self.past_range, self.code_range = MinMaxScaler(sizes.summary), MinMaxScaler(sizes.code)
        self.denoiser = Denoiser(sizes)

    def sample(self, observed: Tensor, noise: Tensor) -> Tensor:
        histories, noisy = self._encode_history(observed), noise
        for step in reversed(range(STEPS)):
            steps = torch.full((len(observed),), step, device=observed.device)
            clean = self.denoiser(noisy, steps, histories).clamp(-1, 1)
            if step:
                noisy = self.schedule.step_from_clean(noisy, clean, step, step - 1)
        return self._decode_futures(observed, clean)

    def _encode_history(self, observed: Tensor) -> Tensor:
        histories: Tensor = self.past_range(self.past_autoencoder.summary(observed))
        return histories

    def _decode_futures(self, observed: Tensor, scaled_codes: Tensor) -> Tensor:
        futures: Tensor = self.decoder(observed, self.code_range.inverse(scaled_codes))
        return futures

    def _encode_behaviour(self, windows: Tensor) -> Gaussian:
        posterior: Gaussian = self.encoder(windows[:, self.protocol.observed - CONTEXT_FRAMES :])
        return posterior

    def _compute_reconstruction_error(self, windows: Tensor, codes: Tensor) -> Tensor:
        observed, future = windows.tensor_split([self.protocol.observed], dim=1)
        return compute_squared_errors(self.decoder(observed, codes[:, None])[:, 0], future).mean()

    def build_adversary(self) -> SequenceDecoder:
        """Build the decoder that tries to reconstruct the poses from a behaviour code alone."""
        frames = CONTEXT_FRAMES + self.protocol.future
        return SequenceDecoder(self.sizes.code, self.sizes.state, 3 * self.protocol.joints, frames)

    def compute_behaviour_loss(self, windows: Tensor, adversary: SequenceDecoder) -> StepOutput:
        posterior = self._encode_behaviour(windows)
        weight = self.hyperparameters["adversarial_weight"]
        codes = posterior.sample()
        # As released, the KL divergence uses the scale as the variance.
        divergence = Gaussian(posterior.mean, posterior.scale.sqrt()).compute_kl_divergence()
        loss = self._compute_reconstruction_error(windows, codes)
        loss = loss + self.hyperparameters["kl_weight"] * divergence
        if not weight:
            return StepOutput(loss)
        # Gradient reversal: the encoder is trained against the adversary.
        reversed_codes = codes.detach() - weight * (codes - codes.detach())
        motion = windows[:, self.protocol.observed - CONTEXT_FRAMES :]
        adversary_loss = compute_squared_errors(adversary(reversed_codes), motion).mean()
        return StepOutput(loss, adversary_loss)

    def compute_refinement_loss(self, windows: Tensor) -> StepOutput:
        with torch.no_grad():
            codes = self._encode_behaviour(windows).sample()
        return StepOutput(self._compute_reconstruction_error(windows, codes))

    def compute_denoising_loss(self, windows: Tensor, steps: Tensor, noise: Tensor) -> StepOutput:
        """Penalize only the sample with the best code and the sample with the best motion.

        All samples are evaluated without gradients, and those two are then recomputed.
        """
        observed = windows[:, : self.protocol.observed]

        def compute_errors(noisy: Tensor) -> Tensor:
            codes = self.denoiser(noisy, steps, histories)
            motion_error = (self._decode_futures(observed, codes) - decoded).flatten(2).norm(dim=2)
            return torch.stack([(codes - clean).abs().sum(dim=2), motion_error], dim=2)

        with torch.no_grad():
            histories = self._encode_history(observed)
            clean = self.code_range(self._encode_behaviour(windows).sample())[:, None]
            decoded = self._decode_futures(observed, clean)
            noisy = self.schedule.add_noise(clean, noise, steps[:, None, None])
            best = noisy.take_along_dim(compute_errors(noisy).argmin(dim=1)[:, :, None], dim=1)
        code_error, motion_error = compute_errors(best).diagonal(dim1=1, dim2=2).mean(dim=0)
        return StepOutput(code_error + self.hyperparameters["reconstruction_weight"] * motion_error)

    def build_training_plan(self, benchmark: Benchmark, device: torch.device) -> TrainingPlan:
        hyperparameters, sizes, protocol = self.hyperparameters, self.sizes, self.protocol
        dataset, adversary = RecordingDataset(benchmark, device), self.build_adversary()
        batch_sampler = RandomBatchSampler.from_hyperparameters(hyperparameters)
        sample_count = int(hyperparameters["training_samples"])
        window_count = int(hyperparameters["autoencoder_windows_per_epoch"])
        pretraining_sampler = RandomBatchSampler(window_count, batch_sampler.batch_size)

        def bind_windows(
            loss_function: Callable[[Tensor], StepOutput],
        ) -> Callable[[int, int], StepOutput]:
            return dataset.build_window_step(
                batch_sampler.batch_size,
                lambda windows: loss_function(apply_random_rotation_and_flip(windows)),
            )

        def compute_past_loss(windows: Tensor) -> StepOutput:
            motion = windows[:, : protocol.observed + 1]
            return StepOutput(self.past_autoencoder.compute_loss(motion))

        def compute_denoiser_loss(windows: Tensor) -> StepOutput:
            steps = torch.randint(STEPS, (len(windows),), device=device)
            noise = torch.randn(len(windows), sample_count, sizes.code, device=device)
            return self.compute_denoising_loss(windows, steps, noise)

        def fit_ranges() -> None:
            histories, codes = [], []
            batches = len(dataset.poses) // _POSES_PER_RANGE_WINDOW // _RANGE_BATCH + 1
            for _ in range(batches):
                windows = dataset.sample_windows(_RANGE_BATCH)
                windows = apply_random_rotation_and_flip(windows)
                histories.append(self.past_autoencoder.summary(windows[:, : protocol.observed]))
                codes.append(self._encode_behaviour(windows).sample())
            self.past_range.fit(torch.cat(histories))
            self.code_range.fit(torch.cat(codes))

        def build_group(module: nn.Module, prefix: str, factor: float = 1) -> ParameterGroup:
            learning_rate = factor * hyperparameters[f"{prefix}learning_rate"]
            return ParameterGroup(module, learning_rate, amsgrad=True)

        epochs = int(hyperparameters["behaviour_epochs"])
        # The two samples that are recomputed with gradients cost six forward passes.
        passes_per_step = batch_sampler.batch_size * (sample_count + 6)
        adversary_group = build_group(adversary, "discriminator_")
        stages = [
            Stage(
                "autoencoder of the past",
                int(hyperparameters["autoencoder_epochs"]),
                pretraining_sampler,
                bind_windows(compute_past_loss),
                [build_group(self.past_autoencoder, "autoencoder_")],
            ),
            Stage(
                "behaviour space",
                epochs,
                pretraining_sampler,
                bind_windows(lambda windows: self.compute_behaviour_loss(windows, adversary)),
                [
                    build_group(nn.ModuleList([self.encoder, self.decoder]), "behaviour_"),
                    adversary_group._replace(schedule=compute_constant_factor),
                ],
                sizes.behaviour_schedule,
            ),
            Stage(
                "decoder's refinement",
                int(hyperparameters["refinement_epochs"]),
                pretraining_sampler,
                bind_windows(self.compute_refinement_loss),
                # The learning rate continues from its final value in the previous stage.
                [build_group(self.decoder, "behaviour_", sizes.behaviour_schedule(epochs, epochs))],
                sizes.refinement_schedule,
                finish=fit_ranges,
            ),
            Stage(
                "denoiser",
                int(hyperparameters["epochs"]),
                batch_sampler,
                bind_windows(compute_denoiser_loss),
                [build_group(self.denoiser, "")],
                sizes.schedule,
                averaging=sizes.averaging,
                steps_per_validated_window=protocol.samples * STEPS / passes_per_step,
            ),
        ]
        return TrainingPlan(stages, [adversary])


class SmallBeLFusion(BeLFusion):
    sizes = Sizes(
        summary=32,
        summary_hidden=(64,),
        image=(4, 4),
        state=64,
        widths=(16, 32),
        groups=4,
        behaviour_schedule=compute_linear_decay,
        refinement_schedule=compute_linear_decay,
        schedule=compute_linear_decay,
        averaging=None,
    )
