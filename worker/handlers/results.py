"""Computes a submission's results from its stored files, for scoring and for analysis."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import MotionboardError, Refusal
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.inference_cost import Cost
from motionboard.evaluator.integrity import compute_sha256, verify_ground_truth
from motionboard.evaluator.protocol import ProgressCallback
from motionboard.evaluator.results import Result
from motionboard.evaluator.scoring import score_files
from motionboard.evaluator.seeds import group_seeds, score_seeds
from motionboard.store.evaluations.baselines import run_parameter_free_baseline
from motionboard.store.files.submission_files import fetch_files
from motionboard.store.tables import SCORE_QUEUE, Submission
from motionboard.worker.handlers.checkpoint_scoring import (
    create_sandbox,
    group_model_files,
    score_checkpoint,
)
from motionboard.worker.handlers.context import JobContext


def compute_results(
    context: JobContext[Any], submission: Submission
) -> tuple[Sequence[Result], Sequence[Cost]]:
    """Return a result for each seed, and a cost for each unless the files are predictions."""
    benchmark = context.load_benchmark(submission.board)
    try:
        return _score_submission(context, benchmark, submission)
    finally:
        # If the ground truth was damaged meanwhile, neither the scores nor a refusal is valid.
        verify_ground_truth(benchmark)


def _score_submission(
    context: JobContext[Any], benchmark: Benchmark, submission: Submission
) -> tuple[Sequence[Result], Sequence[Cost]]:
    if not submission.files:
        result, cost = run_parameter_free_baseline(benchmark, submission.method)
        return [result], [cost]
    if any("deleted_at" in file for file in submission.files):
        raise MotionboardError("Its files have been deleted, so it cannot be scored again.")
    site, report_progress = context.site, context.report_progress
    costs: list[Cost] = []

    def score_seed(files: list[NamedFile], progress: ProgressCallback) -> Result:
        if context.lease.queue == SCORE_QUEUE:
            return score_files(benchmark, files, progress)
        sandbox = create_sandbox(site, benchmark, submission, context.device, context.stop)
        # A reference entry skips the leak screen: the site trained it on the training split.
        screened = submission.owner is not None
        result, cost = score_checkpoint(benchmark, files, sandbox, progress, screened=screened)
        costs.append(cost)
        _check_same_architecture(costs[0], cost)
        return result

    with ExitStack() as stack:
        files = context.retry_on_storage_outage(
            lambda: stack.enter_context(fetch_files(site, submission, context.report_liveness))
        )
        if context.lease.in_background:
            _verify_stored_files(context, submission, files)
        if submission.seeds:
            return score_seeds(group_seeds(files), score_seed, report_progress), costs
        groups = group_model_files(submission, files)
        return [score_seed(group, report_progress) for group in groups], costs


def _check_same_architecture(first: Cost, cost: Cost) -> None:
    if cost["architecture"] != first["architecture"]:
        raise Refusal.from_mismatch(
            f"Its architecture is {cost['architecture']}",
            expected=f"{first['architecture']}, like the first seed",
            fix="Submit each architecture on its own",
        )


def _verify_stored_files(
    context: JobContext[Any], submission: Submission, files: list[NamedFile]
) -> None:
    """Raise unless `files` are as uploaded, so that a damaged file cannot replace good scores."""
    for file, record in zip(files, submission.files, strict=True):
        context.report_liveness()
        if compute_sha256(file.path) != record["sha256"]:
            raise MotionboardError(
                f"The stored copy of {file.name} no longer has its SHA-256. An admin can restore "
                "it from a backup."
            )
