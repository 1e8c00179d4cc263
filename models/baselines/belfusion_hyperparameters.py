"""BeLFusion's released hyperparameters for Human3.6M, and our adaptation to HumanEva-I."""

from motionboard.evaluator.stochastic.presets import H36M, HUMANEVA
from motionboard.models.settings import Hyperparameters, HyperparametersByProtocol

_H36M: Hyperparameters = {
    "epochs": 217,
    "batch_size": 64,
    "learning_rate": 5e-4,
    "windows_per_epoch": 10_000,
    "training_samples": 50,
    "reconstruction_weight": 5,
    "autoencoder_epochs": 500,
    "autoencoder_learning_rate": 1e-3,
    "autoencoder_windows_per_epoch": 5000,
    "behaviour_epochs": 500,
    "refinement_epochs": 500,
    "behaviour_learning_rate": 5e-3,
    "discriminator_learning_rate": 5e-4,
    "adversarial_weight": 1.05,
    "kl_weight": 1e-4,
}
# Epochs are 0.4 times as long, as in GSPS, STARS and SLD. A future has 0.525 times as many values,
# so `kl_weight` is scaled by that factor, and `reconstruction_weight` by its inverse square root.
_HUMANEVA = _H36M | {
    "windows_per_epoch": 4000,
    "autoencoder_windows_per_epoch": 2000,
    "kl_weight": 5e-5,
    "reconstruction_weight": 7,
}
_SMALL: Hyperparameters = {
    # Longer training of the denoiser improves ADE a little, and lowers APD a lot.
    "epochs": 1,
    "batch_size": 16,
    "learning_rate": 3e-3,
    "windows_per_epoch": 3200,
    "training_samples": 30,
    "autoencoder_epochs": 5,
    "autoencoder_learning_rate": 3e-3,
    "autoencoder_windows_per_epoch": 4800,
    "behaviour_epochs": 12,
    "refinement_epochs": 2,
    "behaviour_learning_rate": 0.01,
    "discriminator_learning_rate": 3e-3,
    # A narrow encoder cannot separate motion from heading, so an adversary makes it drop both.
    "adversarial_weight": 0,
    "kl_weight": 0.01,
}

PUBLISHED: HyperparametersByProtocol = {H36M: _H36M, HUMANEVA: _HUMANEVA}
SMALL = {protocol: values | _SMALL for protocol, values in PUBLISHED.items()}
