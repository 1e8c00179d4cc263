"""Predictors that need no training, and so no torch."""

import numpy as np

from motionboard.evaluator import multi_person as mp
from motionboard.evaluator.protocol import Floats, Protocol

PARAMETER_FREE_BASELINES = {"zero-velocity": 0.0, "constant-velocity": 1.0}
"""The baselines that every board starts with, and the damping factor of each."""


def predict_parameter_free(name: str, protocol: Protocol, observed: Floats) -> Floats:
    """Return the prediction of the baseline `name`. A sample axis has length one."""
    damping = PARAMETER_FREE_BASELINES[name]
    future = extrapolate_motion(
        observed, root_damping=damping, limb_damping=damping, frames=protocol.future, root=0
    )
    return future.reshape(len(future), -1, *future.shape[-3:])


def predict_sample(protocol: Protocol, observed: Floats) -> Floats:
    """Return the sample submission's predictions, with the axes of an upload."""
    return protocol.to_output_axes(predict_parameter_free("constant-velocity", protocol, observed))


def extrapolate_motion(
    observed: Floats,
    *,
    root_damping: float = 1.0,
    limb_damping: float = 1.0,
    frames: int = mp.FUTURE_FRAMES,
    root: int = mp.PELVIS,
) -> Floats:
    """Repeat the last step of `observed`, (..., frames, joints, 3), damping it at each frame.

    `root_damping` applies to the root joint and `limb_damping` to the motion relative to it. Both
    at 1 give constant velocity, and both at 0 zero velocity.
    """
    last = observed[..., -1:, :, :].astype(np.float64)
    step = last - observed[..., -2:-1, :, :]
    root_step = step[..., [root], :]
    counts = np.arange(1, frames + 1)
    root_factors, limb_factors = (
        np.cumsum(factor**counts)[:, None, None] for factor in (root_damping, limb_damping)
    )
    future: Floats = last + root_step * root_factors + (step - root_step) * limb_factors
    return future.astype(np.float32)
