"""Arrays that have the shape of joint positions and hold joint angles."""

import numpy as np


def make_joint_angles(shape):
    """Return angles in radians, (..., frames, joints, 3), that oscillate about a fixed pose."""
    random = np.random.default_rng(0)
    pose, phase = random.normal(0, 0.2, shape[-2:]), random.uniform(0, 7, shape[-2:])
    frames = np.arange(shape[-3])[:, None, None]
    return np.broadcast_to(pose + 0.4 * np.sin(frames / 15 + phase), shape).copy()
