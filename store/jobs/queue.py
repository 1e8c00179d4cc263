"""The job table: enqueueing, querying and closing jobs.

A job's subject is a submission to score, an evaluation to analyse, a run to train or an import.
A transaction locks the job before its subject. If it needs the board, it locks that before both.

While the site trains a submission's code, the job of its run counts as the submission's job.
"""

from collections.abc import Collection

from sqlalchemy import (
    BindParameter,
    ColumnElement,
    Executable,
    bindparam,
    delete,
    func,
    select,
    union_all,
    update,
)
from sqlalchemy.orm import Session

from motionboard.store.boards.service import UPDATE_SUBMISSION
from motionboard.store.broker import notifier
from motionboard.store.files import submission_files
from motionboard.store.jobs.round_robin import get_training_position
from motionboard.store.site import Site
from motionboard.store.tables import (
    PENDING,
    DatasetImport,
    Evaluation,
    Job,
    JobKind,
    Run,
    Status,
    Submission,
    get_utc_now,
)

MAX_ATTEMPTS = 5
IS_BACKGROUND = Job.evaluation_id.is_not(None) | Job.is_rescore
SUBJECT_COLUMNS = Job.kind, Job.subject_id, Job.is_rescore.label("is_rescore")
"""The columns that `set_status` takes, in order."""

Subject = Submission | Run | Evaluation | DatasetImport

_FOREIGN_KEYS = {
    "scoring": Job.submission_id,
    "analysis": Job.evaluation_id,
    "training": Job.run_id,
    "import": Job.import_id,
}
_KINDS: dict[type[Subject], JobKind] = {
    Submission: "scoring",
    Evaluation: "analysis",
    Run: "training",
    DatasetImport: "import",
}
# Built once, since building a statement takes longer than running it.
_IDS: BindParameter[list[int]] = bindparam("ids", expanding=True)
_PENDING_IDS: dict[str, Executable] = {
    kind: select(column).where(column.in_(_IDS)) for kind, column in _FOREIGN_KEYS.items()
}
_PENDING_IDS["scoring"] = union_all(
    select(Job.submission_id).where(Job.submission_id.in_(_IDS)),
    select(Run.submission_id).join(Job).where(Run.submission_id.in_(_IDS)),
)


def enqueue_job(
    session: Session,
    kind: JobKind,
    subject_id: int,
    queue: str,
    *,
    is_rescore: bool = False,
    is_short: bool = False,
) -> Job:
    """Add a job to `session`. Call `notify_workers` after the commit."""
    foreign_key = {_FOREIGN_KEYS[kind].key: subject_id}
    session.add(job := Job(queue=queue, is_rescore=is_rescore, is_short=is_short, **foreign_key))
    return job


def notify_workers(site: Site, queue: str, consumer_name: str | None = None) -> None:
    """Wake the workers of `queue` without blocking. A lost or repeated notification is harmless."""
    notifier.send_notification(site.celery, queue, consumer_name or queue)


def build_job_condition(subject: Subject) -> ColumnElement[bool]:
    condition = _FOREIGN_KEYS[_KINDS[type(subject)]] == subject.id
    if isinstance(subject, Submission) and subject.reproduced:
        return condition | Job.run_id.in_(select(Run.id).where(Run.submission_id == subject.id))
    return condition


def get_job_status(site: Site, subject: Subject) -> Status | None:
    """Return "queued" or "running", or None if `subject` has no job."""
    with site.open_read_session() as session:
        job = session.scalar(select(Job).where(build_job_condition(subject)))
    return None if job is None else "running" if job.lease_token else "queued"


def is_pending(site: Site, subject: Subject) -> bool:
    return bool(_find_pending(site, _KINDS[type(subject)], [subject.id]))


def find_pending_submissions(site: Site, submission_ids: Collection[int]) -> set[int]:
    return _find_pending(site, "scoring", submission_ids)


def find_pending_analyses(site: Site, evaluation_ids: Collection[int]) -> set[int]:
    return _find_pending(site, "analysis", evaluation_ids)


def _find_pending(site: Site, kind: JobKind, ids: Collection[int]) -> set[int]:
    with site.open_read_session() as session:
        return set(filter(None, session.scalars(_PENDING_IDS[kind], {"ids": list(ids)})))


def get_queue_position(session: Session, subject: Subject) -> int:
    """Return the position of the job of `subject` in its queue, where 1 is next."""
    job = session.scalar(select(Job).where(build_job_condition(subject)))
    if job is None:
        return 1
    if job.run_id:
        return get_training_position(session, job)
    is_waiting = Job.queue == job.queue, Job.lease_token.is_(None), ~IS_BACKGROUND
    count_ahead = select(func.count()).where(*is_waiting, Job.id < job.id)
    return session.execute(count_ahead).scalar_one() + 1


def get_fraction_done(session: Session, subject: Subject) -> float | None:
    return session.scalar(select(Job.fraction_done).where(build_job_condition(subject)))


def cancel_job(site: Site, subject: Subject) -> bool:
    condition = build_job_condition(subject) & ~Job.is_rescore
    with site.begin_transaction() as session:
        # The first statement misses a scoring job that replaces the training job while it waits.
        is_closed = any(close_job(session, condition, "cancelled") for _ in range(2))
    if is_closed:
        delete_subject_files(site, subject)
    return is_closed


def close_job(
    session: Session,
    condition: ColumnElement[bool],
    status: Status,
    error: str | None = None,
    *,
    server_fault: bool = False,
) -> bool:
    """Delete the job that `condition` selects and set its subject's `status`, if the job exists.

    Only one transaction can delete a row, so each job has exactly one outcome.
    """
    row = session.execute(delete(Job).where(condition).returning(*SUBJECT_COLUMNS)).first()
    if row:
        set_status(session, *row, status, error, server_fault)
    return row is not None


def delete_subject_files(site: Site, subject: Subject) -> None:
    if isinstance(subject, Submission | Run) and subject.storage_key:
        submission_files.delete_files(site, subject.storage_key)


def set_status(
    session: Session,
    kind: JobKind,
    subject_id: int,
    is_rescore: bool,
    status: Status,
    error: str | None = None,
    server_fault: bool = False,
) -> None:
    """Set a subject's status. During a rescore, the submission stays done and keeps its scores."""
    if kind == "training":
        _set_run_status(session, subject_id, status, error, server_fault)
    elif kind == "import":
        change = update(DatasetImport).where(DatasetImport.id == subject_id)
        session.execute(change.values(status=status, error=error))
    elif kind == "scoring":
        outcome = {"status": status, "error": error, "server_fault": server_fault}
        values = {"rescoring_error": error} if is_rescore else outcome
        session.connection().execute(UPDATE_SUBMISSION, {"submission": subject_id, **values})


def _set_run_status(
    session: Session, run_id: int, status: Status, error: str | None, server_fault: bool
) -> None:
    """Set the status of a run, and of the submission whose code it trains."""
    change = update(Run).where(Run.id == run_id).values(status=status, error=error)
    if status in PENDING or server_fault:
        change = change.values(attempt_seconds=0)
    if status == "running":
        change = change.values(leased_at=get_utc_now())
    if submission_id := session.scalar(change.returning(Run.submission_id)):
        entry_status: Status = "queued" if status == "done" else status
        set_status(session, "scoring", submission_id, False, entry_status, error, server_fault)
