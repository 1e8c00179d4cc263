"""Selects the windows that are screened, and divides their futures into segments."""

import hashlib
from dataclasses import dataclass

import numpy as np

from motionboard.evaluator.protocol import Flags, Floats, Indices, Protocol
from motionboard.evaluator.scenes import Scene

_MIN_SEGMENT_FRAMES = 12
_MAX_SEGMENT_FRAMES = 30

type Rows = Indices | slice


@dataclass(frozen=True)
class ScreenedWindows:
    """The windows of one scene that are screened. Each array has one row per window."""

    indices: Indices
    """Sorted indices in the scene."""
    recordings: Indices
    """The number of each window's recording."""
    is_control: Flags
    """Whether it is the last window of its recording, whose answer no input shows."""
    is_exposed: Flags
    """(windows, segments): whether later inputs of the recording reach that segment's middle."""


def get_segment_length(protocol: Protocol) -> int:
    """Return the frame count of a segment: that of an input, within fixed bounds."""
    bounded = min(max(protocol.observed, _MIN_SEGMENT_FRAMES), _MAX_SEGMENT_FRAMES)
    return min(bounded, protocol.step)


def split_segments(motion: Floats, length: int) -> Floats:
    """Reshape (..., frames, coordinates) to (..., segments, `length`, coordinates).

    Frames after the last whole segment are dropped.
    """
    count = motion.shape[-2] // length
    return motion[..., : count * length, :].reshape(*motion.shape[:-2], count, length, -1)


def flatten_poses(motion: Floats) -> Floats:
    """Reshape windows of either protocol to (windows, persons or samples, frames, coordinates)."""
    return motion.reshape(len(motion), -1, motion.shape[-3], 3 * motion.shape[-2])


def select_windows(scene: Scene) -> ScreenedWindows:
    """Select all windows or, if `scene` is large, a random sample and its recordings' controls.

    The sample is seeded by the controls' answers, so it cannot be derived from the inputs.
    """
    _, recordings = np.unique(scene.recordings, return_inverse=True)
    starts = np.array(scene.starts)
    last_starts = np.zeros(recordings.max() + 1, np.intp)
    np.maximum.at(last_starts, recordings, starts)
    frames_ahead = last_starts[recordings] - starts
    is_control = frames_ahead == 0
    seed = hashlib.sha256(scene.future[is_control].tobytes()).digest()
    shuffled = np.random.default_rng(list(seed)).permutation(len(scene))
    sampled = shuffled[: scene.protocol.family.max_screened_windows]
    controls = np.flatnonzero(is_control & np.isin(recordings, recordings[sampled]))
    indices = np.union1d(sampled, controls)
    length = get_segment_length(scene.protocol)
    middles = (np.arange(scene.protocol.future // length) + 0.5) * length
    is_exposed = frames_ahead[indices, None] >= middles
    return ScreenedWindows(indices, recordings[indices], is_control[indices], is_exposed)
