"""The handler of analysis jobs, which follow each scoring job."""

from collections.abc import Sequence

from motionboard.evaluator.results import Result
from motionboard.store.evaluations.analysis import record_analysis
from motionboard.store.tables import Evaluation, Submission
from motionboard.worker.handlers.context import JobContext
from motionboard.worker.handlers.results import compute_results


def handle_analysis(context: JobContext[Evaluation]) -> None:
    """Recompute the results, which are no longer in memory, and analyse them."""
    submission = context.lease.subject.submission
    results, _ = compute_results(context, submission)
    analyse_results(context, submission, results)


def analyse_results(
    context: JobContext[Evaluation], submission: Submission, results: Sequence[Result]
) -> None:
    context.retry_on_storage_outage(
        lambda: record_analysis(context.site, context.lease, submission, results)
    )
