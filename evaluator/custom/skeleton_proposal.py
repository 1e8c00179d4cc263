"""Proposes the `skeleton` table of a description, from joint names and a sample of poses."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.custom.recordings import MAX_PERSONS
from motionboard.evaluator.custom.sources import RecordingSource, group_joints
from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.protocol import Floats
from motionboard.evaluator.skeleton import NO_JOINT, Joint

_POSE_COUNT = 40
_MAX_JOINTS = 200
_MIN_PRESENT_SHARE = 0.9
_FINGER = re.compile(r"(?i)finger|thumb|index|pinky|hand.*(middle|ring)|(middle|ring)\D?\d")
_ROOT = re.compile(r"(?i)(mid|c)?[ _]?(hips?|pelvis)|root|sacr(um)?|spine_?base")
_HEAD = re.compile(r"(?i)head|[lr]fhd|nose")
_FOOT = re.compile(r"(?i)foot|ankle|heel|^[lr](ank|hee)$")


@dataclass(frozen=True, eq=False)
class PoseSample:
    """Evenly spaced poses of one recording's first person."""

    poses: Floats
    """(poses, joints, 3) in the file's units and axes."""
    joints: tuple[str, ...]
    parents: tuple[int, ...] | None
    has_names: bool
    persons: int
    frames: int


def sample_poses(source: RecordingSource, stored: NDArray[Any]) -> PoseSample:
    """Sample `stored`, the array of `source`. Named joints that are often missing are left out."""
    shape = stored.shape
    leading = shape[:-2] if shape[-1:] == (3,) else shape[:-1]
    if stored.dtype.kind not in "fiu" or len(leading) not in (1, 2) or shape[-1] % 3 or 0 in shape:
        raise Refusal(
            f"{source.file.name} holds {stored.dtype} of shape {shape}. Expected positions of "
            "shape (frames, joints, 3), with or without an axis of persons."
        )
    motion = stored.reshape(leading[0], leading[1] if leading[1:] else 1, -1, 3)
    if motion.shape[1] > max(len(motion), 1):
        motion = motion.swapaxes(0, 1)
    frames, persons, joint_count, _ = motion.shape
    poses = motion[np.linspace(0, frames - 1, _POSE_COUNT).astype(int), 0].astype(float)
    poses[~(np.abs(poses) < 1e12).all(axis=2)] = np.nan
    indices = {f"joint_{index}": index for index in range(joint_count)}
    if source.joints:
        groups = group_joints(source.joints)
        largest = max(groups, key=len)
        is_present = np.isfinite(motion[:, 0, :, 0]).mean(axis=0) >= _MIN_PRESENT_SHARE
        indices = {n: i for n, i in largest.items() if is_present[i] or source.parents}
        persons = sum(group.keys() >= indices.keys() for group in groups)
    poses = poses[:, (kept := list(indices.values()))]
    poses = poses[np.isfinite(poses).all(axis=(1, 2))]
    if len(kept) < 2 or not np.ptp(poses, axis=1).any() or persons > MAX_PERSONS:
        raise Refusal(
            f"{source.file.name} has {persons} persons, and {len(kept)} joints that are mostly "
            f"present. Expected 1 to {MAX_PERSONS} persons, and frames with 2 or more joints apart."
        )
    parents = None
    if source.parents:
        new_indices = {old: new for new, old in enumerate(kept)}
        parents = tuple(new_indices.get(source.parents[index], NO_JOINT) for index in kept)
    return PoseSample(poses, tuple(indices), parents, bool(source.joints), persons, frames)


def propose_skeleton(sample: PoseSample) -> dict[str, Any]:
    """Return the keys of the `skeleton` table, with joints by name."""
    if sample.parents:
        parents = _prune_hierarchy(sample, sample.parents)
    elif len(sample.joints) > _MAX_JOINTS:
        raise Refusal(
            f"The files have {len(sample.joints)} joints. Expected at most {_MAX_JOINTS}."
        )
    else:
        parents = _link_joints(sample)
    names = list(parents)
    root = next(name for name, parent in parents.items() if not parent)
    skeleton = {"joints": names, "parents": list(parents.values()), "root": root}
    if head := next(filter(_HEAD.fullmatch, names), None):
        skeleton["head"] = head
    feet = {Joint(n, NO_JOINT, (0, 0)).side: n for n in reversed(names) if _FOOT.search(n)}
    if feet.keys() >= {1, -1}:
        skeleton["feet"] = [feet[1], feet[-1]]
    return skeleton


def _prune_hierarchy(sample: PoseSample, parents: Sequence[int]) -> dict[str, str]:
    """Return each kept joint's parent, without fingers, a reference node or coincident joints."""
    poses, names = sample.poses, sample.joints
    tolerance = 1e-3 * np.ptp(poses[0] - poses[0, 0], axis=0).max()
    lengths = np.linalg.norm(poses - poses[:, list(parents)], axis=2)
    # A reference node above the pelvis stays on the floor, so its link is not a bone.
    top = next((index for index in range(len(names)) if parents.count(index) > 1), 0)
    if not _ROOT.fullmatch(names[top]) and np.ptp(lengths[:, top]) <= tolerance:
        top = 0
    replacements, kept = {top: top}, {names[top]: ""}
    for index, (name, parent) in enumerate(zip(names, parents, strict=True)):
        if parent not in replacements or _FINGER.search(name):
            continue
        if lengths[:, index].max() <= tolerance:
            replacements[index] = replacements[parent]
        else:
            replacements[index], kept[name] = index, names[replacements[parent]]
    return kept


def _link_joints(sample: PoseSample) -> dict[str, str]:
    """Return each joint's parent in the spanning tree of the shortest and most rigid links."""
    poses, names = sample.poses, sample.joints
    distances = np.linalg.norm(poses[:, :, None] - poses[:, None], axis=3)
    costs = distances.std(axis=0) + 0.05 * distances.mean(axis=0)
    central = int(distances.mean(axis=(0, 1)).argmin())
    parents = {next((i for i, name in enumerate(names) if _ROOT.fullmatch(name)), central): ""}
    while len(parents) < len(names):
        linked = list(parents)
        costs[:, linked] = np.inf
        row, child = divmod(int(costs[linked].argmin()), len(names))
        parents[child] = names[linked[row]]
    return {name: parents[index] for index, name in enumerate(names)}
