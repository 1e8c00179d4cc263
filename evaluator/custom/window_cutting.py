"""Converts a custom dataset's motion to the axes and the origin of its protocol's windows."""

from collections.abc import Callable

import numpy as np

from motionboard.evaluator.geometry import compute_centroids
from motionboard.evaluator.protocol import Floats, Indices, Protocol


def to_input_axes(protocol: Protocol, motion: Floats) -> Floats:
    """Return `motion`, (..., persons, frames, joints, 3), with the axes and joints of an input."""
    if protocol.family.is_root_relative:
        root = protocol.skeleton.root
        motion = np.delete(motion - motion[..., root, None, :], root, axis=-2).astype("<f4")
    return motion if protocol.family.has_persons_axis else motion[..., 0, :, :, :]


def cut_windows(
    protocol: Protocol,
    gather_frames: Callable[[Indices, Indices], Floats],
    starts: Indices,
    frames: Indices,
) -> Floats:
    """Return `gather_frames(starts, frames)`, centred on the floor by the observed frames."""
    windows = gather_frames(starts, frames)
    if protocol.family.is_root_relative:
        return windows
    observed = gather_frames(starts, np.arange(protocol.observed))
    if not protocol.family.has_persons_axis:
        # A root that is fixed at the origin stays there, as single-person models expect.
        observed = observed[:, :, protocol.skeleton.root]
    centres = compute_centroids(observed) * (1, 1, 0)
    return np.asarray(windows - np.expand_dims(centres, tuple(range(1, windows.ndim - 1))), "<f4")
