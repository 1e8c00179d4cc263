"""Refuses a recording whose bones vary or are asymmetric, as joint angles read as positions do."""

import numpy as np

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.protocol import Floats
from motionboard.evaluator.skeleton import Skeleton

# Optical motion capture measures up to 0.07, 3 cm of noise on each coordinate about 0.2, and the
# joint angles of a moving person 0.35 or more.
_MAX_VARIATION = 0.25
# Optical motion capture measures up to 0.08, and nearly static joint angles 0.16 or more.
_MAX_ASYMMETRY = 0.15
_BLOCK_SECONDS = 0.2
_MIN_BLOCK_FRAMES = 5


def check_bone_lengths(
    name: str, motion: Floats, skeleton: Skeleton, frame_rate: float, *, fix: str
) -> None:
    """Raise a `Refusal` if the bones of `motion`, (persons, frames, joints, 3) in metres, stretch.

    A person's variation is the sum over bones of the range from the 10th to the 90th percentile of
    length, divided by the sum of median lengths. Lengths are first averaged in short blocks of
    frames, so that neither measurement noise nor a brief tracking error counts. Motion that is not
    finite passes, and is left to the caller's own check.
    """
    joints, parents = np.transpose(skeleton.bones)
    block_frames = max(_MIN_BLOCK_FRAMES, round(_BLOCK_SECONDS * frame_rate))
    persons, frames = motion.shape[:2]
    if (block_count := frames // block_frames) < 2:
        return
    motion = motion[:, : block_count * block_frames]
    with np.errstate(all="ignore"):
        bones = motion.take(joints, axis=2) - motion.take(parents, axis=2)
        lengths = np.sqrt(np.einsum("pfbc,pfbc->pfb", bones, bones))
        lengths = lengths.reshape(persons, block_count, block_frames, -1).mean(axis=2)
        low, median, high = np.percentile(lengths, [10, 50, 90], axis=1)
        ranges = high - low
        variation = ranges.sum(axis=1) / median.sum(axis=1)
    fix = f"If these are joint angles, convert them to positions by forward kinematics. {fix}"
    if not (variation > _MAX_VARIATION).any():
        _check_symmetry(name, median, skeleton, fix)
        return
    person = np.nanargmax(variation)
    bone = ranges[person].argmax()
    start, end = (skeleton.joints[indices[bone]].name for indices in (parents, joints))
    raise Refusal.from_mismatch(
        f"The bones in {name} do not keep their length: those of person {person} vary by "
        f"{variation[person]:.0%}, and the one from {start} to {end} is between "
        f"{low[person, bone]:.3g} and {high[person, bone]:.3g} m",
        expected=f"joint positions, whose bone lengths vary by at most {_MAX_VARIATION:.0%}",
        fix=fix,
    )


def _check_symmetry(name: str, lengths: Floats, skeleton: Skeleton, fix: str) -> None:
    """Raise a `Refusal` if left and right differ in `lengths`, (persons, bones) in metres.

    A person's asymmetry is the summed difference between paired bones, divided by their summed
    mean length. A skeleton whose joint names do not pair its sides passes.
    """
    if (mirrors := skeleton.mirror_indices) is None:
        return
    indices = {frozenset(bone): index for index, bone in enumerate(skeleton.bones)}
    mirrored = [indices[frozenset(mirrors[joint] for joint in bone)] for bone in skeleton.bones]
    is_paired = np.arange(len(mirrored)) != mirrored
    with np.errstate(all="ignore"):
        differences = np.abs(lengths - lengths[:, mirrored])
        asymmetry = differences.sum(axis=1) / lengths[:, is_paired].sum(axis=1)
    if (asymmetry > _MAX_ASYMMETRY).any():
        person = np.nanargmax(asymmetry)
        raise Refusal.from_mismatch(
            f"The left and right bones of person {person} in {name} differ in length by "
            f"{asymmetry[person]:.0%}",
            expected=f"joint positions, whose two sides differ by at most {_MAX_ASYMMETRY:.0%}",
            fix=fix,
        )
