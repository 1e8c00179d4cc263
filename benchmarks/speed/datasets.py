"""Generated datasets. Each is written once, and all parts of a run share it."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.multi_person import SKELETON
from motionboard.evaluator.multi_person.mi_motion import import_mi_motion
from motionboard.evaluator.synthetic import generate_recording
from motionboard.evaluator.synthetic.dataset import write_raw_dataset

SCALES = {"usual": 1, "tenfold": 10}
_WINDOWS_PER_RECORDING = 12
_CUSTOM_TOML = f"""
protocol = "multi-person"
frame_rate = 25
recordings = {{ units = "m", up = "z" }}
windows = {{ observed = 25, future = 50, horizons_ms = [400, 1000] }}
split = {{ test = ["test_*"], train = ["train_*"] }}

[skeleton]
joints = {[joint.name for joint in SKELETON.joints]}
parents = {SKELETON.parents}
root = {SKELETON.root}
head = {SKELETON.head}
"""


@cache
def ensure_mi_motion_files(scale: int) -> Path:
    """Return a directory in MI-Motion's layout, which has `300 * scale` test windows."""
    directory = Path(_get_shared_directory().name, f"mi-motion-{scale}")
    frame_count = 225 + 75 * _WINDOWS_PER_RECORDING * scale
    write_raw_dataset(directory, test_frames=frame_count, training_recordings=2, seed=7)
    return directory


@cache
def ensure_custom_files(scale: int) -> Path:
    """Return a directory of `10 * scale` recordings, with their TOML file."""
    (directory := Path(_get_shared_directory().name, f"custom-{scale}")).mkdir()
    (directory / "custom.toml").write_text(_CUSTOM_TOML)
    for seed in range(10 * scale):
        motion = np.delete(generate_recording("park", 3, 1500, seed)[:, ::3], (2, 6), axis=2)
        np.save(directory / f"{'train' if seed % 2 else 'test'}_{seed}.npy", motion)
    return directory


def import_benchmark(home: Path, name: str, scale: int = 1) -> Benchmark:
    """Import an unsealed benchmark, on which every statistic of the leak screen runs."""
    raw_directory = ensure_mi_motion_files(scale)
    return import_mi_motion(raw_directory, home, name, origin="synthetic", sealed=False)


def import_both_sizes(home: Path) -> list[Benchmark]:
    return [import_benchmark(home, name, scale) for name, scale in SCALES.items()]


@cache
def _get_shared_directory() -> TemporaryDirectory[str]:
    """Return a directory that is deleted when the process exits."""
    return TemporaryDirectory()
