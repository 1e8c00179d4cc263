"""The hyperparameters of DivSamp, from the configurations in its released code."""

from motionboard.evaluator.stochastic.presets import H36M, HUMANEVA
from motionboard.models.settings import Hyperparameters, HyperparametersByProtocol

_H36M: Hyperparameters = {
    "epochs": 1500,
    "batch_size": 16,
    "learning_rate": 1e-3,
    "windows_per_epoch": 5000,
    "reconstruction_weight": 40,
    "kl_weight": 0.5,
    "diversity_weight": 20,
    "diversity_margin": 25,
    "autoencoder_epochs": 2000,
    "autoencoder_batch_size": 64,
    "autoencoder_learning_rate": 1e-3,
    "autoencoder_windows_per_epoch": 5000,
    "autoencoder_kl_weight": 0.5,
    "jump_weight": 1000,
    # Configured as 100, which the released code adds to the term in place of multiplying it.
    "history_weight": 1,
    "limb_weight": 1000,
    "angle_weight": 100,
    "neighbour_share": 0.2,
}
_HUMANEVA = _H36M | {
    "windows_per_epoch": 2000,
    "reconstruction_weight": 25,
    "kl_weight": 0.1,
    "diversity_weight": 100,
    "diversity_margin": 20,
    "autoencoder_batch_size": 32,
    "autoencoder_windows_per_epoch": 2000,
    "autoencoder_kl_weight": 0.05,
    "neighbour_share": 0.6667,
}

PUBLISHED: HyperparametersByProtocol = {H36M: _H36M, HUMANEVA: _HUMANEVA}
_SMALL: Hyperparameters = {
    "epochs": 8,
    "batch_size": 8,
    "learning_rate": 3e-3,
    "windows_per_epoch": 1000,
    "diversity_weight": 10,
    "autoencoder_epochs": 100,
    "autoencoder_batch_size": 32,
    "autoencoder_learning_rate": 5e-3,
    "autoencoder_windows_per_epoch": 3200,
    "jump_weight": 100,
    "limb_weight": 100,
    "angle_weight": 10,
    "neighbour_share": 0.2,
}
SMALL = {protocol: values | _SMALL for protocol, values in PUBLISHED.items()}
