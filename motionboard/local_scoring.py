"""The library functions that load data, run a model and score it in the caller's own process.

In each, `benchmark` names one that is imported into `home`, by default `MOTIONBOARD_HOME`. With
`server`, it names one of that site, which is read as the owner of `MOTIONBOARD_TOKEN` and cached in
`home`.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any, Literal, cast, overload

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from motionboard.evaluator import scoring
from motionboard.evaluator.benchmark import Split, get_default_home
from motionboard.evaluator.datasets import RecordingDataset, WindowDataset
from motionboard.evaluator.errors import MotionboardError, Refusal
from motionboard.evaluator.formats.mistakes import check_batch_formats
from motionboard.evaluator.formats.prediction_sources import Predictions
from motionboard.evaluator.protocol import Indices, ProgressCallback
from motionboard.evaluator.results import Batch, Result
from motionboard.evaluator.seeds import SeedPredictions
from motionboard.evaluator.sources import BenchmarkSource, open_local_source
from motionboard.evaluator.split_file import read_split_file
from motionboard.models.inference.callable_predictor import CallablePredictor, Model, use_eval_mode

Home = str | os.PathLike[str] | None


def open_source(benchmark: str, home: Home = None, server: str | None = None) -> BenchmarkSource:
    if not isinstance(benchmark, str):
        raise MotionboardError(
            f"The first argument is a {type(benchmark).__name__}. Expected a benchmark's name."
        )
    directory = Path(home) if home else get_default_home()
    if not server:
        return open_local_source(directory, benchmark)
    from motionboard.client.remote_source import open_remote_source

    return open_remote_source(directory, benchmark, server)


@overload
def load_dataset(
    benchmark: str,
    split: Split = ...,
    *,
    scene: str | None = ...,
    full_future: bool = ...,
    recordings: Literal[False] = ...,
    home: Home = ...,
    server: str | None = ...,
) -> WindowDataset: ...
@overload
def load_dataset(
    benchmark: str,
    split: Split = ...,
    *,
    scene: str | None = ...,
    recordings: Literal[True],
    home: Home = ...,
    server: str | None = ...,
) -> RecordingDataset: ...
def load_dataset(
    benchmark: str,
    split: Split = "train",
    *,
    scene: str | None = None,
    full_future: bool = False,
    recordings: bool = False,
    home: Home = None,
    server: str | None = None,
) -> WindowDataset | RecordingDataset:
    """Return a dataset of (observed, future) in float32 metres, centred as the site centres them.

    `scene` selects one scene. `full_future` gives futures as long as the test's. With
    `recordings`, each item is one whole recording instead.
    """
    if recordings and split == "test":
        raise MotionboardError("The test split has no whole recordings. Use train or validation.")
    source = open_source(benchmark, home, server)
    path, spec = source.get_split_path(split), source.protocol.spec
    if recordings:
        return RecordingDataset(path, spec, scene)
    return WindowDataset(path, spec, scene, full_future)


def score(
    benchmark: str,
    predictions: SeedPredictions,
    split: Split = "test",
    *,
    seeds: bool = False,
    home: Home = None,
    server: str | None = None,
    progress: ProgressCallback = lambda done, total: None,
) -> Result:
    """Score predictions exactly as the site does, or raise the `Refusal` that it would give.

    `predictions` is a file, a directory, a list of those, or a mapping from scene names to arrays.
    With `seeds`, it is a list with one of those for each seed. `split` is "test" or "validation".
    """
    opened = open_source(benchmark, home, server).open_split(split)
    with _limit_blas_threads():
        if seeds:
            return scoring.score_seed_predictions(opened, predictions, progress)
        return scoring.score_predictions(opened, cast(Predictions, predictions), progress)


def evaluate(
    benchmark: str,
    model: Model,
    split: Split = "validation",
    *,
    batch_size: int = 64,
    noise: Sequence[int] | None = None,
    home: Home = None,
    server: str | None = None,
) -> Result:
    """Run `model` on `split` as the site runs a checkpoint, and score it.

    A torch module receives tensors on its own device, in eval mode. Any other callable receives
    float32 NumPy arrays. `noise` is the shape, for one window, of a stochastic model's second
    argument of standard normal numbers.
    """
    opened = open_source(benchmark, home, server).open_split(split)
    predictor = CallablePredictor(model, opened.protocol, noise)
    batches = (
        Batch(scene, indices, predictor.predict_windows(scene.observed, indices))
        for scene in opened.scenes.values()
        for indices in _split_indices(len(scene), batch_size)
    )
    notes: list[str] = []
    with use_eval_mode(model), _limit_blas_threads():
        result = scoring.get_scorer(opened).score_batches(
            opened, _note_format_mistakes(batches, notes), screened=True
        )
    result.notes.extend(notes)
    return result


def predict(
    benchmark: str,
    model: Model,
    split: Split = "test",
    *,
    batch_size: int = 64,
    noise: Sequence[int] | None = None,
    home: Home = None,
    server: str | None = None,
) -> dict[str, NDArray[Any]]:
    """Run `model` as `evaluate` does, and return the arrays that `score` and `Client.submit` take.

    This needs no access to the test futures.
    """
    source = open_source(benchmark, home, server)
    predictor = CallablePredictor(model, source.protocol, noise)
    scenes = read_split_file(source.get_split_path(split, futures=False), source.protocol)
    arrays: dict[str, NDArray[Any]] = {}
    with use_eval_mode(model):
        for name, scene in scenes.items():
            for indices in _split_indices(len(scene), batch_size):
                predicted = predictor.predict_windows(scene.observed, indices)
                future = source.protocol.to_output_axes(predicted)
                if name not in arrays:
                    arrays[name] = np.empty((len(scene), *future.shape[1:]), np.float32)
                arrays[name][indices] = future
            arrays[f"{name}.ids"] = np.array(scene.ids)
    return arrays


def _split_indices(count: int, batch_size: int) -> list[Indices]:
    if batch_size < 1:
        raise MotionboardError(f"batch_size is {batch_size}. Expected at least 1.")
    return np.split(np.arange(count), range(batch_size, count, batch_size))


def _note_format_mistakes(batches: Iterable[Batch], notes: list[str]) -> Iterator[Batch]:
    """Yield `batches`. An untrained model can resemble a format mistake, so that is only noted."""
    try:
        yield from check_batch_formats(batches)
    except Refusal as refusal:
        notes.append(f"The site would refuse this model. {refusal}")


def _limit_blas_threads() -> AbstractContextManager[object]:
    """Windows are scored in parallel, so BLAS threads would only compete for the same cores."""
    limiter: AbstractContextManager[object] = _get_controller().limit(limits=1, user_api="blas")
    return limiter


@cache
def _get_controller() -> Any:
    return ThreadpoolController()
