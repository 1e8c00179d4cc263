"""Writes generated motion as VideoPose3D's archives, for the demo, tests and benchmarks."""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from motionboard.evaluator.protocol import Floats
from motionboard.evaluator.stochastic.presets import PRESETS, VideoPose3dPreset
from motionboard.evaluator.synthetic import generate_recording
from motionboard.evaluator.synthetic.signals import FPS

_ACTIONS = {"Walking": "street", "Playing": "park", "Exercising": "special_locations"}
# Each dataset joint is the mean of the generated joints at these indices.
_SOURCE_JOINTS = {
    "Pelvis": [14, 17],
    "Spine": [11],
    "Thorax": [1],
    "Neck": [1],
    "Nose": [0, 0, 1],
    "Head": [0],
} | {
    f"{side} {joint}": [first + offset]
    for side, shoulder, hip in (("Right", 3, 14), ("Left", 7, 17))
    for first, joints in (
        (shoulder, ("shoulder", "elbow", "wrist")),
        (hip, ("hip", "knee", "ankle")),
    )
    for offset, joint in enumerate(joints)
}


def write_archive(
    path: Path,
    dataset_name: str,
    *,
    recordings_per_action: int = 1,
    test_frames: int = 200,
    seed: int = 0,
) -> None:
    """Write an archive with `recordings_per_action` recordings of three actions per subject."""
    [dataset] = (preset for preset in PRESETS if preset.name == dataset_name)
    subjects: dict[str, dict[str, Floats]] = {}
    combinations = product(
        (*dataset.training_subjects, *dataset.test_subjects), _ACTIONS, range(recordings_per_action)
    )
    for index, (subject, action, repetition) in enumerate(combinations):
        frames = test_frames if subject in dataset.test_subjects else 3 * dataset.protocol.future
        motion = _generate_positions(dataset, _ACTIONS[action], frames, seed * 10**4 + index)
        subjects.setdefault(subject, {})[f"{action} {repetition + 1}"] = motion
    positions: Any = subjects
    np.savez(path, positions_3d=positions)


def _generate_positions(dataset: VideoPose3dPreset, scene: str, frames: int, seed: int) -> Floats:
    times = np.arange(frames) * dataset.protocol.frame_ms * FPS / 1000
    previous, fraction = times.astype(int), (times % 1)[:, None, None]
    [motion] = generate_recording(scene, 1, int(previous[-1]) + 2, seed)
    resampled = (1 - fraction) * motion[previous] + fraction * motion[previous + 1]
    raw = np.zeros((frames, dataset.raw_joints, 3), np.float32)
    for joint_index, joint in zip(
        dataset.kept_joints, dataset.protocol.skeleton.joints, strict=True
    ):
        raw[:, joint_index] = resampled[:, _SOURCE_JOINTS[joint.name]].mean(axis=1)
    return raw
