"""The hyperparameters of DLow, from the 50-sample configurations in its released code."""

from motionboard.evaluator.stochastic.presets import H36M, HUMANEVA
from motionboard.models.settings import Hyperparameters, HyperparametersByProtocol

_H36M: Hyperparameters = {
    "epochs": 500,
    "batch_size": 32,
    "learning_rate": 1e-4,
    "windows_per_epoch": 1000,
    "reconstruction_weight": 2,
    "kl_weight": 1,
    "diversity_weight": 25,
    "diversity_scale": 100,
    "autoencoder_epochs": 500,
    "autoencoder_batch_size": 64,
    "autoencoder_learning_rate": 1e-3,
    "autoencoder_windows_per_epoch": 5000,
    "autoencoder_kl_weight": 0.1,
    "jump_weight": 1000,
}
_HUMANEVA = _H36M | {
    "diversity_weight": 50,
    "diversity_scale": 20,
    "autoencoder_windows_per_epoch": 1000,
    "autoencoder_kl_weight": 0.01,
}

PUBLISHED: HyperparametersByProtocol = {H36M: _H36M, HUMANEVA: _HUMANEVA}
_SMALL: Hyperparameters = {
    "epochs": 5,
    "batch_size": 4,
    "learning_rate": 3e-3,
    "windows_per_epoch": 300,
    "autoencoder_epochs": 30,
    "autoencoder_batch_size": 32,
    "autoencoder_learning_rate": 5e-3,
    "autoencoder_windows_per_epoch": 3200,
    "autoencoder_kl_weight": 0.1,
    "jump_weight": 30,
}
SMALL = {protocol: values | _SMALL for protocol, values in PUBLISHED.items()}
