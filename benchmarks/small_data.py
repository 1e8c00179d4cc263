"""The smallest datasets that can be imported for each protocol."""

from pathlib import Path

import numpy as np

from motionboard.evaluator.multi_person.presets import MI_MOTION
from motionboard.evaluator.multi_person.raw_recordings import METRES_PER_UNIT, SCENES
from motionboard.evaluator.stochastic.videopose3d import read_archive
from motionboard.evaluator.synthetic import generate_recording
from motionboard.evaluator.synthetic.archive import write_archive


def write_raw_directory(directory: Path, recordings: int = 1) -> Path:
    """Write `recordings` test recordings of two windows for each scene, and return their root."""
    for code in SCENES:
        (directory / "raw" / code).mkdir(parents=True)
        for number in MI_MOTION.test_numbers.get(code, range(recordings))[:recordings]:
            save_recording(directory / "raw", code, number)
    return directory / "raw"


def save_recording(raw_directory: Path, code: str, number: int) -> None:
    motion = generate_recording(SCENES[code], 2, 301, 100 * int(code[1]) + number) / METRES_PER_UNIT
    np.save(raw_directory / code / f"{code}_{number}.npy", motion.astype(np.float32))


def write_small_archive(directory: Path) -> Path:
    """Write a HumanEva-I archive with three short test recordings and one training recording."""
    write_archive(path := directory / "takes.npz", "humaneva", test_frames=80)
    recordings = read_archive(path)
    training = {"Walking 1": recordings["Train/S1"]["Walking 1"][:80]}
    subjects = {"Validate/S1": recordings["Validate/S1"], "Train/S1": training}
    np.savez(path, positions_3d=np.array(subjects))
    return path
