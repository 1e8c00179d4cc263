"""Writes generated motion in the file layouts of the presets that are read as clips."""

import json
import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from motionboard.evaluator.protocol import Floats

_WAVE_COUNT = 3


def generate_waves(frame_count: int, column_count: int, seed: Iterable[int]) -> Floats:
    """Return smooth values of shape (frames, columns), each column a sum of random sine waves."""
    generator = np.random.default_rng(list(seed))
    frequencies = generator.uniform(0.01, 0.08, (_WAVE_COUNT, 1, column_count))
    phases = generator.uniform(0, 2 * np.pi, frequencies.shape)
    waves: Floats = 0.15 * np.sin(frequencies * np.arange(frame_count)[:, None] + phases).sum(0)
    return waves


def write_h36m(directory: Path, row_counts: Mapping[str, int]) -> None:
    """Write exponential maps. `row_counts` has the length of each take, such as S5/walking_1."""
    for name, row_count in row_counts.items():
        values = generate_waves(row_count, 99, name.encode())
        np.savetxt(_prepare_path(directory, f"{name}.txt"), values, "%.7f", ",")


def write_amass(directory: Path, frame_counts: Mapping[str, int], frame_rate: float = 120) -> None:
    """Write SMPL+H poses. `frame_counts` has the length of each recording, SET/SUBJECT/NAME."""
    for name, frame_count in frame_counts.items():
        np.savez(
            _prepare_path(directory, f"{name}_poses.npz"),
            poses=generate_waves(frame_count, 156, name.encode()),
            mocap_framerate=np.float64(frame_rate),
            gender="female",
        )


def write_3dpw(directory: Path, frame_counts: Mapping[str, int]) -> None:
    """Write two persons' poses. `frame_counts` has the length of each sequence, SPLIT/NAME."""
    for name, frame_count in frame_counts.items():
        poses = np.hsplit(generate_waves(frame_count, 2 * 72, name.encode()), 2)
        sequence = {"sequence": name, "genders": ["m", "f"], "poses_60Hz": poses}
        _prepare_path(directory, f"{name}.pkl").write_bytes(pickle.dumps(sequence, protocol=2))


def write_somof(directory: Path, recording_count: int = 2, windows_per_recording: int = 4) -> None:
    """Write the challenge's files and the test answers, with abutting windows in each split."""
    for split in "train", "valid", "test":
        recordings = [f"{split}_walk_{index:02}" for index in range(recording_count)]
        motion = [generate_waves(30 * windows_per_recording, 78, r.encode()) for r in recordings]
        windows = np.reshape(motion, (-1, 30, 2, 39)).swapaxes(1, 2)
        images = [
            [f"{recording}/image_{20 + 60 * index + 2 * frame:05}.jpg" for frame in range(16)]
            for recording in recordings
            for index in range(windows_per_recording)
        ]
        contents = {f"3dpw_{split}_in": windows[:, :, :16].tolist()}
        contents[f"3dpw_{split}_frames_in"] = images
        if split == "test":
            contents["test_in"] = windows.tolist()
        else:
            contents[f"3dpw_{split}_out"] = windows[:, :, 16:].tolist()
        for name, content in contents.items():
            _prepare_path(directory, f"{name}.json").write_text(json.dumps(content), "utf-8")


def write_cmu_umpm(directory: Path, window_count: int = 8) -> None:
    """Write TBIFormer's files. Those of MuPoTS-3D have two recordings of overlapping windows."""
    mixed_person_counts = {
        "Mocap_UMPM/train_3_75_mocap_umpm": 3,
        "Mocap_UMPM/test_3_75_mocap_umpm": 3,
        "mix1_6persons": 6,
        "mix2_10persons": 10,
    }
    for name, persons in mixed_person_counts.items():
        motion = generate_waves(75, window_count * persons * 45, name.encode())
        windows = np.moveaxis(motion.reshape(75, window_count, persons, 45), 0, 2)
        np.save(_prepare_path(directory, f"{name}.npy"), np.ascontiguousarray(windows))
    frames = np.add.outer(30 * np.arange(window_count // 2), np.arange(150))
    for persons in 2, 3:
        takes = [
            generate_waves(int(frames.max()) + 1, persons * 45, (persons, i)) for i in range(2)
        ]
        windows = np.array(takes)[:, frames].reshape(-1, 150, persons, 45).swapaxes(1, 2)
        np.save(_prepare_path(directory, f"MuPoTs3D/mupots_150_{persons}persons.npy"), windows)


def _prepare_path(directory: Path, name: str) -> Path:
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
