"""Loads and validates the recordings of Human3.6M or HumanEva-I."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from motionboard.evaluator.errors import Refusal, format_list
from motionboard.evaluator.importing.bone_lengths import check_bone_lengths
from motionboard.evaluator.importing.notes import Note, format_relative_path, report_skipped
from motionboard.evaluator.protocol import OVERALL, Floats
from motionboard.evaluator.stochastic import MULTIMODAL
from motionboard.evaluator.stochastic.presets import VideoPose3dPreset
from motionboard.evaluator.stochastic.videopose3d import read_archive


@dataclass(frozen=True, eq=False)
class PoseRecording:
    subject: str
    title: str
    poses: Floats
    """Float32 positions relative to the pelvis, which is omitted: (frames, joints, 3)."""

    @property
    def name(self) -> str:
        return f"{self.subject}/{self.title}"

    @property
    def action(self) -> str:
        return parse_action(self.title)


def parse_action(title: str) -> str:
    """Return the action of a recording, which is the first word of its `title`."""
    word = next(iter(re.findall("[A-Za-z0-9]+", title)), "Other")[:40]
    return f"{word}_action" if word.lower() in (OVERALL, MULTIMODAL) else word


def load_recordings(dataset: VideoPose3dPreset, path: Path, note: Note) -> list[PoseRecording]:
    """Return the recordings that are long enough for a window, by subject and then by title."""
    if path.is_dir():
        if not (path / dataset.file).exists() and any(path.rglob("walking_1.txt")):
            raise Refusal.from_mismatch(
                f"{path} has Human3.6M's exponential maps",
                expected=dataset.source,
                fix="Import them with the preset h36m-256, h36m-8 or h36m-all",
            )
        others = [format_relative_path(e, path) for e in path.iterdir() if e.name != dataset.file]
        report_skipped(note, f"not {dataset.file}", others)
        path /= dataset.file
    subjects, protocol = read_archive(path), dataset.protocol
    if not subjects.keys() & dataset.test_subjects.keys():
        raise Refusal.from_mismatch(
            f"{path.name} has the subjects "
            f"{format_list(f'{name:.40}' for name in subjects) or 'none'}",
            expected=f"{protocol.dataset}'s, with {format_list(dataset.test_subjects)} for testing",
            fix=f"Give {dataset.file}, or name the other dataset",
        )
    split_subjects = (*dataset.training_subjects, *dataset.test_subjects)
    recordings, skipped = [], defaultdict[str, list[str]](list)
    for subject in dict.fromkeys((*split_subjects, *subjects)):
        for title, raw in sorted(subjects.get(subject, {}).items()):
            name = f"{subject}/{title}"
            if subject not in split_subjects:
                skipped[f"subject in no split of {protocol.dataset}"].append(name)
            elif name in dataset.excluded_recordings:
                skipped["left out by the published protocol"].append(name)
            elif raw.shape[:1] <= (protocol.observed + protocol.future,):
                skipped["too short for a window"].append(name)
            else:
                recordings.append(PoseRecording(subject, title, _extract_poses(dataset, name, raw)))
    for reason, names in skipped.items():
        report_skipped(note, reason, names)
    return recordings


def _extract_poses(dataset: VideoPose3dPreset, name: str, raw: Floats) -> Floats:
    if raw.shape[1:] != (dataset.raw_joints, 3):
        raise Refusal.from_mismatch(
            f"{name:.100} has shape {raw.shape}",
            expected=f"(frames, {dataset.raw_joints}, 3)",
            fix=f"Give {dataset.file} as VideoPose3D writes it",
        )
    positions = raw[:, dataset.kept_joints].astype(np.float64)
    if not np.isfinite(positions).all():
        raise Refusal.from_mismatch(
            f"{name:.100} holds NaN or infinity",
            expected="a position for every joint",
            fix="Split the recording at its gaps, as VideoPose3D's scripts do",
        )
    check_bone_lengths(
        f"{name:.100}",
        positions[None],
        dataset.protocol.skeleton,
        dataset.protocol.rate,
        fix="Otherwise check the order of the joints, or use `import custom` for another skeleton",
    )
    poses = positions[:, 1:] - positions[:, :1]
    if not 0.2 < (extent := float(np.abs(poses).max())) < 5:
        raise Refusal.from_mismatch(
            f"In {name:.100} the joints reach {extent:.4g} from the pelvis",
            expected="metres",
            fix="Convert the positions, as VideoPose3D's scripts do",
        )
    return poses.astype(np.float32)
