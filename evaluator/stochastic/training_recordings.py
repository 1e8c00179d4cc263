"""Stores the training split as whole recordings, so that a window can start at any frame."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.stochastic.recordings import PoseRecording

_FILE = "training-takes.npz"


def save_training_recordings(directory: Path, recordings: Sequence[PoseRecording]) -> None:
    poses: dict[str, Any] = {str(index): item.poses for index, item in enumerate(recordings)}
    names = np.array([(item.subject, item.title) for item in recordings], str)
    np.savez(directory / _FILE, names=names, **poses)


def load_training_recordings(benchmark: Benchmark) -> list[PoseRecording]:
    with np.load(benchmark.directory / _FILE) as stored:
        names = enumerate(stored["names"].tolist())
        return [
            PoseRecording(subject, title, stored[str(index)]) for index, (subject, title) in names
        ]
