"""Writes generated motion in MI-Motion's raw layout, for the demo, tests and benchmarks."""

from itertools import count, islice
from pathlib import Path

import numpy as np

from motionboard.evaluator.multi_person.presets import MI_MOTION
from motionboard.evaluator.multi_person.raw_recordings import METRES_PER_UNIT, SCENES
from motionboard.evaluator.synthetic import generate_recording

_CROWD_RECORDINGS = 5


def write_raw_dataset(
    directory: Path, *, test_frames: int = 700, training_recordings: int = 6, seed: int = 0
) -> None:
    """Write five test recordings per scene, and `training_recordings` in the first four scenes."""
    for scene_index, (code, scene) in enumerate(SCENES.items()):
        test_numbers = MI_MOTION.test_numbers.get(code, range(_CROWD_RECORDINGS))
        lengths = dict.fromkeys(test_numbers, test_frames)
        if code in MI_MOTION.test_numbers:
            unused = (number for number in count() if number not in test_numbers)
            lengths |= dict.fromkeys(islice(unused, training_recordings), 600)
        (directory / code).mkdir(parents=True)
        for number, frames in lengths.items():
            motion = generate_recording(
                scene,
                MI_MOTION.person_counts[code],
                frames,
                (seed * 10 + scene_index) * 10**4 + number,
            )
            raw = (motion / METRES_PER_UNIT).astype(np.float32)
            np.save(directory / code / f"{code}_{number}.npy", raw)
