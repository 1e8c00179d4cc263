"""Scores a checkpoint or code on a benchmark's test windows, without exposing any ground truth."""

import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import batched
from statistics import fmean

import numpy as np

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.code_package import CodePackage, open_package
from motionboard.evaluator.formats.mistakes import check_batch_formats
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.inference_cost import Cost
from motionboard.evaluator.leaks.causal_order import (
    WindowBatch,
    build_causal_batches,
    plan_processes,
)
from motionboard.evaluator.leaks.screen import LeakRefusal
from motionboard.evaluator.protocol import ProgressCallback
from motionboard.evaluator.results import Batch, Result
from motionboard.evaluator.scoring import get_scorer
from motionboard.evaluator.seeds import group_seeds
from motionboard.store.challenges.data_access import get_access
from motionboard.store.challenges.limits import get_limits
from motionboard.store.site import Site
from motionboard.store.storage.temporary_directories import create_temporary_directory
from motionboard.store.tables import Submission
from motionboard.worker.handlers.code_trial import run_diagnosis, run_trial
from motionboard.worker.sandbox.code_model import load_code
from motionboard.worker.sandbox.process import ModelProxy, Sandbox, describe_missing_graphs
from motionboard.worker.sandbox.watchdog import LimitRefusal


def create_sandbox(
    site: Site, benchmark: Benchmark, submission: Submission, device: str, stop: threading.Event
) -> Sandbox:
    board, owner = submission.board, submission.owner
    return Sandbox(
        device,
        get_limits(site.settings, board, submission.is_code),
        trusted=owner is None or submission.by_admin,
        canary_path=next(iter(benchmark.scenes.values())).file,
        stop=stop,
        create_scratch_directory=partial(create_temporary_directory, site.home),
        hides_inputs=board.inputs_hidden,
        has_motion_access=get_access(site, owner, board).motion,
    )


def group_model_files(submission: Submission, files: list[NamedFile]) -> list[list[NamedFile]]:
    """Group `files` by model: one for each seed, or else one with all files."""
    if submission.seeds:
        return [seed.files for seed in group_seeds(files)]
    is_trained_here = submission.owner is None or submission.reproduced
    return [[file] for file in files] if is_trained_here else [files]


def score_checkpoint(
    benchmark: Benchmark,
    files: Sequence[NamedFile],
    sandbox: Sandbox,
    progress: ProgressCallback,
    *,
    screened: bool = True,
) -> tuple[Result, Cost]:
    """Score the model in `files`. If `screened`, leaked ground truth raises `LeakRefusal`."""
    with open_package(files) as package:
        if package:
            return _score_code(benchmark, package, sandbox, progress, screened=screened)
    person_counts = {scene.persons for scene in benchmark.scenes.values()}
    with sandbox.load(files, benchmark.protocol, person_counts) as model:
        scenes = [scene for scene in benchmark.scenes.values() if scene.persons in model.persons]
        batches = _predict_batches(model, build_causal_batches(scenes), progress)
        try:
            result = get_scorer(benchmark).score_batches(
                benchmark, check_batch_formats(batches), screened=screened
            )
        except Refusal as refusal:
            # The format check follows the last window. Earlier refusals are already redacted.
            is_complete = model.window_count == sum(map(len, scenes))
            if sandbox.hides_inputs and is_complete and not isinstance(refusal, LeakRefusal):
                raise Refusal(
                    "The model's output has a format mistake. The details are withheld, since the "
                    "test inputs are hidden. `motionboard score --split validation` shows them."
                ) from None
            raise
    if missing_counts := person_counts - set(model.persons):
        result.notes.append(describe_missing_graphs(missing_counts))
    return result, model.cost


def _score_code(
    benchmark: Benchmark,
    package: CodePackage,
    sandbox: Sandbox,
    progress: ProgressCallback,
    *,
    screened: bool,
) -> tuple[Result, Cost]:
    """Score `package`. No refusal has text or numbers that it chose after seeing a test window."""
    costs: list[Cost] = []
    window_counts: list[int] = []
    is_on_test_windows = False

    def report_progress(done: int, _total: int) -> None:
        progress(sum(window_counts) + done, sum(map(len, benchmark.scenes.values())))

    def predict_in_processes() -> Generator[Batch]:
        nonlocal is_on_test_windows
        for window_batches in plan_processes(benchmark):
            with load_code(sandbox, package, benchmark.protocol) as model:
                if not is_on_test_windows:
                    run_trial(model, benchmark, synthetic=not sandbox.has_motion_access)
                is_on_test_windows = True
                parts = [
                    list(part)
                    for batch in window_batches
                    for part in batched(
                        batch, model.get_batch_size(batch[0][0].persons), strict=False
                    )
                ]
                yield from _predict_batches(model, parts, report_progress)
            costs.append(model.cost)
            window_counts.append(model.window_count)

    try:
        with closing(predict_in_processes()) as batches:
            result = get_scorer(benchmark).score_batches(
                benchmark, check_batch_formats(batches), screened=screened
            )
        ms_per_window = fmean([cost["ms_per_window"] for cost in costs], window_counts)
        return result, {**costs[0], "ms_per_window": ms_per_window}
    except Refusal as refusal:
        if not is_on_test_windows or isinstance(refusal, LeakRefusal | LimitRefusal):
            raise
    # A new process has seen no test window, so its failure may be shown.
    with load_code(sandbox, package, benchmark.protocol) as model:
        run_diagnosis(model, benchmark, synthetic=not sandbox.has_motion_access)
    raise Refusal(
        "The code failed on a test window, or its output has a format mistake there. The cause is "
        "withheld, since it could reveal test data. `motionboard predict` shows exceptions, and "
        "`motionboard score` format mistakes."
    )


def _predict_batches(
    model: ModelProxy, batches: Sequence[WindowBatch], progress: ProgressCallback
) -> Iterator[Batch]:
    window_count = sum(map(len, batches))
    for batch in batches:
        progress(model.window_count, window_count)
        observed = np.stack([scene.observed[index] for scene, index in batch])
        futures = model.predict(observed, [index for _, index in batch], centred=True)
        for scene in dict.fromkeys(scene for scene, _ in batch):
            rows = [row for row, (other, _) in enumerate(batch) if other is scene]
            yield Batch(scene, np.array([batch[row][1] for row in rows]), futures[rows])
