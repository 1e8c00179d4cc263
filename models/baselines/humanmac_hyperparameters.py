"""The hyperparameters of HumanMAC, from its released configurations."""

from motionboard.evaluator.stochastic.presets import H36M, HUMANEVA
from motionboard.models.settings import Hyperparameters, HyperparametersByProtocol

_H36M: Hyperparameters = {
    "epochs": 1001,
    "batch_size": 64,
    "learning_rate": 3e-4,
    "dropout": 0.2,
    "windows_per_epoch": 50_000,
    "condition_dropout": 0.2,
}
_SMALL: Hyperparameters = {
    "epochs": 8,
    "batch_size": 32,
    "learning_rate": 3e-3,
    "dropout": 0,
    "windows_per_epoch": 32_000,
    "condition_dropout": 0,
}

PUBLISHED: HyperparametersByProtocol = {
    H36M: _H36M,
    HUMANEVA: _H36M | {"epochs": 501, "condition_dropout": 0},
}
SMALL: HyperparametersByProtocol = {H36M: _SMALL, HUMANEVA: _SMALL}
