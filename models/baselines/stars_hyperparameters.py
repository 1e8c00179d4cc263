"""The hyperparameters of STARS, from its released configurations and training script."""

from motionboard.evaluator.stochastic.presets import H36M, HUMANEVA
from motionboard.models.settings import Hyperparameters, HyperparametersByProtocol

_H36M: Hyperparameters = {
    "epochs": 500,
    "batch_size": 16,
    "learning_rate": 1e-3,
    "dropout": 0.1,
    "gradient_clip": 100,
    "windows_per_epoch": 5000,
    "prior_epochs": 25,
    "reconstruction_weight": 2,
    "multimodal_weight": 1,
    "history_weight": 50,
    "diversity_weight": 160,
    "prior_weight": 0.01,
    "limb_weight": 500,
    "angle_weight": 100,
}
_HUMANEVA = _H36M | {
    "windows_per_epoch": 2000,
    "history_weight": 10,
    "diversity_weight": 32,
    "prior_weight": 0.002,
    "limb_weight": 50,
    "angle_weight": 10,
}
_SMALL: Hyperparameters = {
    "epochs": 6,
    "batch_size": 2,
    "learning_rate": 0.01,
    "dropout": 0,
    "windows_per_epoch": 600,
    "prior_epochs": 5,
}

PUBLISHED: HyperparametersByProtocol = {H36M: _H36M, HUMANEVA: _HUMANEVA}
SMALL = {protocol: values | _SMALL for protocol, values in PUBLISHED.items()}
