"""The loss weights are from section 2.2 of SLD's supplement; the rest is from its released code."""

from motionboard.evaluator.stochastic.presets import H36M, HUMANEVA
from motionboard.models.settings import Hyperparameters, HyperparametersByProtocol

_H36M: Hyperparameters = {
    "epochs": 500,
    "batch_size": 16,
    "learning_rate": 1e-3,
    "dropout": 0.1,
    "gradient_clip": 100,
    "windows_per_epoch": 5000,
    "directions": 30,
    "prior_epochs": 25,
    "reconstruction_weight": 2,
    "multimodal_weight": 1,
    "history_weight": 50,
    "diversity_weight": 64,
    "prior_weight": 0.01,
    "limb_weight": 500,
    "angle_weight": 100,
}
_HUMANEVA = _H36M | {
    "windows_per_epoch": 2000,
    "reconstruction_weight": 8,
    "multimodal_weight": 4,
    "history_weight": 10,
    "diversity_weight": 16,
    "prior_weight": 0.002,
    "limb_weight": 50,
    "angle_weight": 10,
}


def _override_defaults(**overrides: float) -> HyperparametersByProtocol:
    return {H36M: _H36M | overrides, HUMANEVA: _HUMANEVA | overrides}


PUBLISHED = _override_defaults()
SMALL = _override_defaults(
    epochs=6,
    batch_size=2,
    learning_rate=0.01,
    # In a short run, dropout's noise selects the best sample, and the queries stay identical.
    dropout=0,
    windows_per_epoch=400,
    prior_epochs=5,
    diversity_weight=32,
)
PCA = _override_defaults(autoencoder_epochs=500)
