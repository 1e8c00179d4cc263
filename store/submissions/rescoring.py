"""Rescoring of submissions. Earlier evaluations are retained, and no quota is charged.

The leak screen runs again too, and an entry that fails it is hidden. A reproduction whose training
failed by a server fault continues with its first unfinished seed.
"""

from pydantic import BaseModel, Field
from sqlalchemy import ColumnElement, select, true, update

from motionboard.store import audit
from motionboard.store.boards.service import lock_board
from motionboard.store.errors import Conflict, Forbidden
from motionboard.store.files.garbage_collection import RETAINS_FILES
from motionboard.store.files.submission_files import is_deleted
from motionboard.store.jobs import queue as job_queue
from motionboard.store.site import Site
from motionboard.store.tables import (
    INFER_QUEUE,
    PENDING,
    SCORE_QUEUE,
    TRAIN_QUEUE,
    Board,
    Job,
    Run,
    Submission,
    User,
)


class Rescoring(BaseModel):
    queued: int = 0
    pending: int = Field(0, description="Already waiting or running")
    without_files: int = Field(0, description="Left as they are, since their files are deleted")


def rescore_board(site: Site, admin: User, board: Board) -> Rescoring:
    return _enqueue_rescoring(site, admin, board.id, true(), board.name)


def rescore_submission(site: Site, admin: User, submission: Submission) -> None:
    condition, subject = Submission.id == submission.id, f"submission {submission.id}"
    outcome = _enqueue_rescoring(site, admin, submission.board_id, condition, subject)
    if outcome.pending:
        raise Conflict("This submission is already waiting to be scored.")
    if not outcome.queued:
        raise Conflict("This submission cannot be scored again, since its files are deleted.")


def _enqueue_rescoring(
    site: Site, admin: User, board_id: int, condition: ColumnElement[bool], subject: str
) -> Rescoring:
    """Queue the matching submissions. Those with scores wait behind all new uploads."""
    if not admin.is_admin:
        raise Forbidden("Only admins can have a submission scored again.")
    query = (
        select(Submission.id, Submission.status, Submission.checkpoint, Submission.files)
        .add_columns(Submission.owner_id, Job.id, Run.id, Run.status)
        .outerjoin(Job, Job.submission_id == Submission.id)
        .outerjoin(Run, (Run.submission_id == Submission.id) & (Run.source_hash != ""))
        .where(Submission.board_id == board_id, condition, RETAINS_FILES)
        .order_by(Submission.id)
    )
    outcome, queues = Rescoring(), set()
    with site.begin_transaction() as session:
        lock_board(session, board_id)
        for id, status, checkpoint, files, owner_id, job, run_id, run_status in session.execute(
            query
        ).all():
            if job or run_status in PENDING:
                outcome.pending += 1
            elif run_status == "failed":
                outcome.queued += 1
                queues.add(TRAIN_QUEUE)
                job_queue.enqueue_job(session, "training", run_id, TRAIN_QUEUE)
                job_queue.set_status(session, "training", run_id, False, "queued")
            elif any(map(is_deleted, files)) or (owner_id and not files):
                outcome.without_files += 1
            else:
                outcome.queued += 1
                queues.add(queue := INFER_QUEUE if checkpoint else SCORE_QUEUE)
                job_queue.enqueue_job(session, "scoring", id, queue, is_rescore=status == "done")
                if status != "done":
                    retry = update(Submission).where(Submission.id == id)
                    session.execute(retry.values(status="queued", error=None, server_fault=False))
        if outcome.queued:
            audit.record_event(session, admin, "rescore", subject, f"{outcome.queued:,} queued")
    for queue in queues:
        job_queue.notify_workers(site, queue)
    return outcome
