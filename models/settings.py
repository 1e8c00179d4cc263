"""The hyperparameters that a training run can override, and their valid ranges."""

import math
from dataclasses import dataclass

from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.protocol import Protocol

Hyperparameters = dict[str, float]
"""A model's hyperparameter values by name."""
HyperparametersByProtocol = dict[Protocol, Hyperparameters]


@dataclass(frozen=True)
class Setting:
    title: str
    minimum: float
    maximum: float
    is_integer: bool = False

    def parse_value(self, name: str, raw_value: object) -> float:
        try:
            value = float(raw_value) if isinstance(raw_value, int | float | str) else math.nan
        except ValueError, OverflowError:
            value = math.nan
        if not self.minimum <= value <= self.maximum or (
            self.is_integer and not value.is_integer()
        ):
            kind = "a whole number" if self.is_integer else "a number"
            bounds = f"from {self.minimum:.10g} to {self.maximum:.10g}"
            raise MotionboardError(
                f"{name} must be {kind} {bounds}, not {raw_value!r:.40}.", field_name=name
            )
        return int(value) if self.is_integer else value


SEED = Setting("Seed", 0, 2**31 - 1, is_integer=True)
SETTINGS = {
    "epochs": Setting("Epochs", 1, 10_000, is_integer=True),
    "batch_size": Setting("Batch size", 1, 1024, is_integer=True),
    "learning_rate": Setting("Learning rate", 1e-8, 1e6),
    "weight_decay": Setting("Weight decay", 0, 1),
    "dropout": Setting("Dropout", 0, 0.9),
    "mixed_precision": Setting("Mixed precision, 1 or 0", 0, 1, is_integer=True),
    "gradient_clip": Setting("Gradient clip", 1e-6, 1e9),
    "pose_loss_weight": Setting("Pose loss weight", 0, 1000),
    "liveliness_weight": Setting("Liveliness weight", 0, 1000),
    "adversarial_weight": Setting("Adversarial weight", 0, 1000),
    "discriminator_learning_rate": Setting("Discriminator's learning rate", 1e-8, 1e6),
    "windows_per_epoch": Setting("Windows in an epoch", 1, 1_000_000, is_integer=True),
    "epoch_fraction": Setting("Fraction of the training windows in an epoch", 1e-6, 1),
    "directions": Setting("Directions", 1, 256, is_integer=True),
    "prior_epochs": Setting("Pose prior's epochs", 1, 10_000, is_integer=True),
    "autoencoder_epochs": Setting("Autoencoder's epochs", 1, 10_000, is_integer=True),
    "autoencoder_batch_size": Setting("Autoencoder's batch size", 1, 1024, is_integer=True),
    "autoencoder_learning_rate": Setting("Autoencoder's learning rate", 1e-8, 1e6),
    "autoencoder_windows_per_epoch": Setting(
        "Autoencoder's windows in an epoch", 1, 1_000_000, is_integer=True
    ),
    "autoencoder_kl_weight": Setting("Autoencoder's KL weight", 0, 10_000),
    "behaviour_epochs": Setting("Behaviour space's epochs", 1, 10_000, is_integer=True),
    "behaviour_learning_rate": Setting("Behaviour space's learning rate", 1e-8, 1e6),
    "refinement_epochs": Setting("Epochs of refining the decoder", 1, 10_000, is_integer=True),
    "training_samples": Setting("Samples of which the best is trained", 1, 256, is_integer=True),
    "condition_dropout": Setting("Share of windows trained without their past", 0, 1),
    "kl_weight": Setting("KL weight", 0, 10_000),
    "jump_weight": Setting("Jump weight", 0, 10_000),
    "diversity_scale": Setting("Diversity's scale, in square metres", 1e-3, 1e6),
    "diversity_margin": Setting("Diversity's margin, in metres", 0, 1000),
    "neighbour_share": Setting("Share of futures taken from neighbours", 0, 1),
    "reconstruction_weight": Setting("Reconstruction weight", 0, 10_000),
    "multimodal_weight": Setting("Multimodal weight", 0, 10_000),
    "history_weight": Setting("History weight", 0, 10_000),
    "diversity_weight": Setting("Diversity weight", 0, 10_000),
    "leg_diversity_ratio": Setting("Legs' diversity weight over the upper body's", 0, 100),
    "branches": Setting("Training samples of each body part", 2, 32, is_integer=True),
    "prior_weight": Setting("Pose prior weight", 0, 10_000),
    "limb_weight": Setting("Limb weight", 0, 10_000),
    "angle_weight": Setting("Angle weight", 0, 10_000),
}
