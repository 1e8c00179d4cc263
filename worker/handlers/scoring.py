"""The handler of scoring jobs, for predictions and for checkpoints."""

import time
from functools import partial

from motionboard.store.evaluations.service import build_evaluations, commit_evaluation
from motionboard.store.tables import Submission
from motionboard.worker.handlers.analysis import analyse_results
from motionboard.worker.handlers.context import FollowUp, JobContext
from motionboard.worker.handlers.results import compute_results

_SHORT_JOB_MAX_S = 2


def handle_scoring(context: JobContext[Submission]) -> FollowUp | None:
    """Commit the scores. Return the analysis if it should run now, with the results in memory."""
    submission, started_at = context.lease.subject, time.monotonic()
    results, costs = compute_results(context, submission)
    was_short = not costs and time.monotonic() - started_at < _SHORT_JOB_MAX_S
    evaluations = build_evaluations(submission, results, costs)
    if lease := commit_evaluation(context.site, context.lease, *evaluations, was_short=was_short):
        return FollowUp(lease, partial(analyse_results, submission=submission, results=results))
    return None
