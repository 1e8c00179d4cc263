"""Tries a code package on training windows, on which its errors may be shown to its author."""

import numpy as np

from motionboard.evaluator.benchmark import Benchmark, report_read_errors
from motionboard.evaluator.formats.mistakes import check_motion_format
from motionboard.evaluator.protocol import Floats
from motionboard.evaluator.split_file import read_split_file
from motionboard.models.inference.predictor import generate_random_windows
from motionboard.worker.sandbox.code_model import SandboxedCode

# Enough for every check of `check_motion_format`.
_MIN_DIAGNOSIS_WINDOWS = 16


def run_trial(model: SandboxedCode, benchmark: Benchmark, *, synthetic: bool = False) -> None:
    """Predict one window for each number of persons, and leave that out of the model's cost.

    With `synthetic`, the windows are generated, for an author who may not see the licensed motion.
    """
    for persons in _list_person_counts(benchmark):
        model.predict(_select_windows(benchmark, persons, 1, synthetic), [0], centred=True)
    model.reset_timing()


def run_diagnosis(model: SandboxedCode, benchmark: Benchmark, *, synthetic: bool) -> None:
    """Predict full batches, and raise the `Refusal` for an exception or a format mistake.

    `model` must not have received a test window.
    """
    protocol = benchmark.protocol
    for persons in _list_person_counts(benchmark):
        batch_size = model.get_batch_size(persons)
        observed = _select_windows(
            benchmark, persons, max(batch_size, _MIN_DIAGNOSIS_WINDOWS), synthetic
        )
        observed = observed - protocol.compute_centre(observed)
        batches = np.split(np.arange(len(observed)), range(batch_size, len(observed), batch_size))
        futures = [model.predict(observed[rows], rows.tolist(), centred=False) for rows in batches]
        predicted = protocol.average_samples(np.concatenate(futures))
        check_motion_format("training windows", protocol, observed, predicted)


def _list_person_counts(benchmark: Benchmark) -> list[int]:
    return sorted({scene.persons for scene in benchmark.scenes.values()})


def _select_windows(benchmark: Benchmark, persons: int, count: int, synthetic: bool) -> Floats:
    """Return `count` training inputs, or random ones if `synthetic` or none has `persons`."""
    if benchmark.window_counts["train"] and not synthetic:
        with report_read_errors(benchmark.directory):
            scenes = read_split_file(benchmark.get_download_path("train"), benchmark.protocol)
        if matches := [scene for scene in scenes.values() if scene.persons == persons]:
            scene = max(matches, key=len)
            return scene.observed[np.linspace(0, len(scene) - 1, count, dtype=int)]
    return generate_random_windows(benchmark.protocol, count, persons)
