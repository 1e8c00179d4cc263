"""Scores predictions, for the worker, the command line and `motionboard.score`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from motionboard.evaluator.baselines import predict_parameter_free
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import Refusal, format_list
from motionboard.evaluator.family import Scorer
from motionboard.evaluator.formats import archives
from motionboard.evaluator.formats.archives import open_arrays
from motionboard.evaluator.formats.array_names import get_array_role
from motionboard.evaluator.formats.checkpoint_detection import detect_checkpoint_format
from motionboard.evaluator.formats.npy import NamedFile, wrap_array
from motionboard.evaluator.formats.partial_archives import read_first_header
from motionboard.evaluator.formats.prediction_sources import (
    Predictions,
    convert_to_arrays,
    list_named_files,
)
from motionboard.evaluator.formats.window_files import MissingWindowsError, is_numbered_window
from motionboard.evaluator.integrity import verify_ground_truth
from motionboard.evaluator.protocol import ProgressCallback
from motionboard.evaluator.results import Batch, Result
from motionboard.evaluator.seeds import (
    SeedPredictions,
    average_results,
    group_seeds,
    open_submitted_files,
    score_seeds,
)

_BATCH_WINDOWS = 64


def get_scorer(benchmark: Benchmark) -> Scorer:
    return benchmark.protocol.family.load_scorer()


def score_predictions(
    opened: Benchmark,
    predictions: Predictions,
    progress: ProgressCallback = lambda done, total: None,
) -> Result:
    """Score a file, a directory, a list of those, or a mapping from scene names to arrays."""
    if isinstance(predictions, Mapping):
        arrays = [wrap_array(*item) for item in convert_to_arrays(predictions).items()]
        return get_scorer(opened).score_arrays(opened, arrays, progress)
    return _score_local_files(opened, list_named_files(predictions), progress)


def score_seed_predictions(
    opened: Benchmark, predictions: SeedPredictions, progress: ProgressCallback
) -> Result:
    """Return the mean and spread of `predictions`, which has one item for each seed."""
    with open_submitted_files(predictions, seeds=True) as files:
        score_seed = partial(_score_local_files, opened)
        return average_results(score_seeds(group_seeds(files), score_seed, progress))


def _score_local_files(
    opened: Benchmark, files: Sequence[NamedFile], progress: ProgressCallback
) -> Result:
    if models := [file.name for file in files if detect_checkpoint_format(file)]:
        raise Refusal.from_mismatch(
            f"{format_list(models)} is a checkpoint",
            expected="predicted motion",
            fix="Run a checkpoint with `motionboard predict`, and save arrays with numpy.savez",
        )
    return score_files(opened, files, progress)


def check_headers(benchmark: Benchmark, files: Sequence[NamedFile]) -> None:
    """Check every header, or only the first ones if `files` unpack too slowly for a request."""
    try:
        with open_arrays(files, benchmark.size_limit, archives.HEADER_CHECK_TIMEOUT_S) as arrays:
            get_scorer(benchmark).check_headers(benchmark, arrays)
    except archives.ListingTimeoutError:
        check_partial_archives(benchmark, files)


def check_partial_archives(benchmark: Benchmark, files: Sequence[NamedFile]) -> None:
    """Check the first array of each incomplete archive, for errors that no later one can fix."""
    for array in filter(None, map(read_first_header, files)):
        is_window = is_numbered_window(list(benchmark.scenes.values()), array)
        if get_array_role(array.name) == "predicted" and len(array.shape) >= 3 and not is_window:
            with suppress(MissingWindowsError):
                get_scorer(benchmark).check_headers(benchmark, [array])


def score_files(
    benchmark: Benchmark, files: Sequence[NamedFile], progress: ProgressCallback
) -> Result:
    with open_arrays(files, benchmark.size_limit) as arrays:
        return get_scorer(benchmark).score_arrays(benchmark, arrays, progress)


def warm_caches(benchmark: Benchmark) -> None:
    verify_ground_truth(benchmark)
    get_scorer(benchmark).warm_caches(benchmark)


def score_parameter_free(benchmark: Benchmark, name: str) -> Result:
    batches = (
        Batch(scene, rows, predict_parameter_free(name, benchmark.protocol, scene.observed[rows]))
        for scene in benchmark.scenes.values()
        for rows in np.array_split(np.arange(len(scene)), -(-len(scene) // _BATCH_WINDOWS))
    )
    return get_scorer(benchmark).score_batches(benchmark, batches, screened=False)
