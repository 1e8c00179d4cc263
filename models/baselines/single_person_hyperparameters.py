"""The hyperparameters of HisRep, siMLPe and LearnTrajDep, from their released code."""

from motionboard.evaluator.single_person.protocols import (
    AMASS,
    H36M_8,
    H36M_256,
    H36M_ALL,
    THREE_DPW,
)
from motionboard.models.settings import Hyperparameters, HyperparametersByProtocol

_H36M_PROTOCOLS, _SMPL_PROTOCOLS = (H36M_256, H36M_8), (AMASS, THREE_DPW)

_HISREP: Hyperparameters = {
    "epochs": 50,
    "epoch_fraction": 1,
    "batch_size": 32,
    "learning_rate": 5e-4,
    "dropout": 0.3,
    "gradient_clip": 10_000,
}
# An epoch is 1,000 steps.
_SIMLPE: Hyperparameters = {
    "epochs": 40,
    "windows_per_epoch": 256_000,
    "batch_size": 256,
    "learning_rate": 3e-4,
    "weight_decay": 1e-4,
}

HISREP: HyperparametersByProtocol = dict.fromkeys(_H36M_PROTOCOLS, _HISREP) | dict.fromkeys(
    _SMPL_PROTOCOLS, _HISREP | {"batch_size": 128}
)
SIMLPE: HyperparametersByProtocol = dict.fromkeys(_H36M_PROTOCOLS, _SIMLPE) | dict.fromkeys(
    _SMPL_PROTOCOLS, _SIMLPE | {"epochs": 115}
)
# It was released without a recipe for AMASS, so that of Human3.6M is used.
LEARNTRAJDEP: HyperparametersByProtocol = dict.fromkeys(
    (*_H36M_PROTOCOLS, H36M_ALL, *_SMPL_PROTOCOLS),
    _HISREP | {"batch_size": 16, "dropout": 0.5, "gradient_clip": 1},
)
