"""The hyperparameters of GSPS, from its released configurations and training script."""

from motionboard.evaluator.stochastic.presets import H36M, HUMANEVA
from motionboard.models.settings import Hyperparameters, HyperparametersByProtocol

_H36M: Hyperparameters = {
    "epochs": 500,
    "batch_size": 16,
    "learning_rate": 1e-3,
    "gradient_clip": 100,
    "windows_per_epoch": 5000,
    "branches": 10,
    "prior_epochs": 25,
    "reconstruction_weight": 2,
    "multimodal_weight": 1,
    "history_weight": 100,
    "diversity_weight": 25,
    "leg_diversity_ratio": 8 / 25,
    "prior_weight": 0.01,
    "limb_weight": 500,
    "angle_weight": 100,
}
_HUMANEVA = _H36M | {
    "windows_per_epoch": 2000,
    "diversity_weight": 10,
    "leg_diversity_ratio": 5 / 10,
}
_SMALL: Hyperparameters = {
    "epochs": 10,
    "batch_size": 8,
    "learning_rate": 0.003,
    "windows_per_epoch": 2000,
    "branches": 5,
    "prior_epochs": 5,
}

PUBLISHED: HyperparametersByProtocol = {H36M: _H36M, HUMANEVA: _HUMANEVA}
SMALL = {protocol: values | _SMALL for protocol, values in PUBLISHED.items()}
