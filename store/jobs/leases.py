"""Job leases: acquired atomically, renewed by heartbeats, and released, closed or expired.

A job without a lease has a `heartbeat_at` only if it was postponed, and waits until that time.
"""

import logging
import secrets
from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Update, bindparam, func, select, update
from sqlalchemy.orm import Session, joinedload

from motionboard.evaluator.errors import MotionboardError, Refusal
from motionboard.evaluator.leaks.screen import LeakRefusal
from motionboard.store.boards.service import lock_board, update_entries
from motionboard.store.jobs import events as job_events
from motionboard.store.jobs import queue as job_queue
from motionboard.store.jobs.events import get_worker_name
from motionboard.store.jobs.queue import IS_BACKGROUND, MAX_ATTEMPTS, Subject
from motionboard.store.jobs.round_robin import ROUND_ROBIN_ORDER
from motionboard.store.site import Site
from motionboard.store.tables import (
    SCORE_QUEUE,
    TRAIN_QUEUE,
    DatasetImport,
    Evaluation,
    Job,
    JobKind,
    Run,
    Status,
    Submission,
    get_utc_now,
)
from motionboard.store.validation import replace_unprintable

LEASE_DURATION = timedelta(seconds=10)

_CRASH_RETRY_DELAY = timedelta(seconds=1)
_SUBJECT_LOADERS: dict[JobKind, tuple[type[Any], list[Any]]] = {
    "scoring": (Submission, []),
    "analysis": (Evaluation, [joinedload(Evaluation.submission)]),
    "training": (Run, []),
    "import": (DatasetImport, []),
}
# Built once, since building a statement takes longer than running it.
_NOW = bindparam("now", callable_=get_utc_now, type_=Job.heartbeat_at.type)
_IS_DUE = Job.lease_token.is_(None) & (Job.heartbeat_at.is_(None) | (Job.heartbeat_at <= _NOW))
_WAITING_SCORE = select(Job.id).where(Job.queue == SCORE_QUEUE, _IS_DUE, ~IS_BACKGROUND).limit(1)
_WAITING_QUEUES = select(Job.queue).where(_IS_DUE).distinct()
_log = logging.getLogger(__name__)


class LeaseLost(Exception):
    """The job was cancelled or reassigned, so its outcome was not recorded."""


@dataclass(frozen=True)
class Lease[S: Subject = Subject]:
    """The right to record a job's outcome. It expires when heartbeats stop."""

    token: str
    kind: JobKind
    queue: str
    subject: S
    in_background: bool = False
    attempt: int = 1
    worker: str = field(default_factory=get_worker_name)
    acquired_at: datetime = field(default_factory=get_utc_now)

    @property
    def job_condition(self) -> ColumnElement[bool]:
        return Job.lease_token == self.token

    def log_event(self, event: str, **details: object) -> None:
        subject: Subject = self.subject
        record_id = subject.submission_id if isinstance(subject, Evaluation) else subject.id
        seconds = round((get_utc_now() - self.acquired_at).total_seconds(), 3)
        fields = {"queue": self.queue, "attempt": self.attempt, "worker": self.worker}
        job_events.log_event(event, self.kind, record_id, **fields, seconds=seconds, **details)


def acquire_next_lease(site: Site, queue: str, *, short_only: bool = False) -> Lease | None:
    """Lease the oldest due job in `queue`. Analyses and rescores come after all other jobs.

    In the training queue, participants take turns.
    """
    return _execute_acquire(site, _build_queue_acquire_statement(queue, short_only))


def acquire_lease(site: Site, subject: Subject) -> Lease | None:
    return _execute_acquire(site, _build_acquire_statement(job_queue.build_job_condition(subject)))


def lease_analysis(job: Job, lease: Lease, evaluation: Evaluation) -> Lease[Evaluation]:
    """Lease the uncommitted analysis `job` to the holder of the completed scoring `lease`.

    The token stays the same, so a parent process that renews or releases it is not affected.
    """
    job.lease_token, job.worker = lease.token, lease.worker
    job.heartbeat_at, job.attempts = get_utc_now(), 1
    analysis_lease: Lease[Any] = lease
    return replace(analysis_lease, kind="analysis", subject=evaluation, in_background=True)


def renew_lease(site: Site, lease: Lease, fraction_done: float | None = None) -> bool:
    """Record a heartbeat. Return False if the job was cancelled or reassigned."""
    with site.begin_transaction() as session:
        renewal = update(Job).where(lease.job_condition).values(heartbeat_at=get_utc_now())
        if fraction_done is not None:
            renewal = renewal.values(fraction_done=fraction_done)
        return session.scalar(renewal.returning(Job.id)) is not None


def complete_job(session: Session, lease: Lease) -> None:
    """Close the job as done, in the transaction that stores its results, or raise `LeaseLost`."""
    if not job_queue.close_job(session, lease.job_condition, "done"):
        raise LeaseLost


def record_failure(site: Site, lease: Lease, error: MotionboardError) -> None:
    """Fail the job. Any `error` other than a `Refusal` is the server's fault.

    A scored entry in which a rescore finds a leak is hidden, and keeps its files and scores.
    """
    # The lines after the first are a traceback.
    subject, reason = lease.subject, "\n".join(map(replace_unprintable, str(error).split("\n")))
    if isinstance(subject, Evaluation):
        _log.warning("Submission %d cannot be analysed: %s", subject.submission_id, reason)
    is_reproduction = isinstance(subject, Run) and subject.is_reproduction
    server_fault = (lease.kind == "scoring" or is_reproduction) and not isinstance(error, Refusal)
    with site.begin_transaction() as session:
        if isinstance(subject, Submission):
            lock_board(session, subject.board_id)
        is_closed = job_queue.close_job(
            session, lease.job_condition, "failed", reason, server_fault=server_fault
        )
        is_leak = is_closed and lease.in_background and isinstance(error, LeakRefusal)
        if is_leak and isinstance(subject, Submission):
            hidden_because = func.coalesce(Submission.hidden_because, reason)
            values = {"hidden_because": hidden_because, "rescoring_error": None}
            update_entries(session, subject.board_id, Submission.id == subject.id, **values)
    if is_closed and not (server_fault or lease.in_background):
        job_queue.delete_subject_files(site, subject)


def release_lease(site: Site, lease: Lease, retry_delay: timedelta | None = None) -> bool:
    """Requeue the job after `retry_delay` without counting an attempt.

    Return False if `lease` is no longer held.
    """
    with site.begin_transaction() as session:
        return bool(_requeue_job(session, lease.job_condition, retry_delay, is_counted=False))


def requeue_after_progress(session: Session, lease: Lease) -> None:
    """Requeue the job with no attempts counted, in the transaction that stores a partial result."""
    session.execute(update(Job).where(lease.job_condition).values(attempts=0))
    _requeue_job(session, lease.job_condition, None)


def record_crash(site: Site, lease: Lease) -> Status | None:
    """Count a failed attempt. Return the job's new status, or None if `lease` is no longer held."""
    with site.begin_transaction() as session:
        return _count_attempt(session, lease.job_condition, lease.kind, _CRASH_RETRY_DELAY)


def recover_expired_leases(site: Site) -> None:
    """Requeue the jobs of workers that stopped sending heartbeats, or fail them at the limit."""
    expiry = get_utc_now() - LEASE_DURATION
    # One worker's jobs send heartbeats at different times, but must be recovered together.
    is_stale = Job.lease_token.is_not(None) & (Job.heartbeat_at < expiry + LEASE_DURATION / 2)
    record_ids_by_worker: defaultdict[str | None, dict[Job, int]] = defaultdict(dict)
    with site.open_read_session() as session:
        query = select(Job, Evaluation.submission_id).outerjoin(Evaluation).where(is_stale)
        for job, analysed_id in session.execute(query):
            record_ids_by_worker[job.worker][job] = analysed_id or job.subject_id
    for jobs in record_ids_by_worker.values():
        if not any(job.heartbeat_at and job.heartbeat_at < expiry for job in jobs):
            continue
        # Training, imports and retries run in subprocesses, so are least likely to kill the worker.
        in_process = [job for job in jobs if job.kind not in ("training", "import")]
        counted_jobs = [job for job in in_process if job.attempts == 1] or in_process or jobs
        for job, record_id in jobs.items():
            condition = (Job.lease_token == job.lease_token) & is_stale
            with site.begin_transaction() as session:
                if job in counted_jobs:
                    status = _count_attempt(session, condition, job.kind)
                else:
                    status = _requeue_job(session, condition, None, is_counted=False)
            if status:
                _log_expiry(job, record_id, status)


def has_stale_lease(site: Site, queue: str, since: datetime) -> bool:
    """Return whether a leased job in `queue` has had no heartbeat at or after `since`."""
    is_stale = Job.lease_token.is_not(None) & (Job.heartbeat_at < since)
    with site.open_read_session() as session:
        return session.scalar(select(Job.id).where(Job.queue == queue, is_stale)) is not None


def has_waiting_scoring_job(session: Session) -> bool:
    return session.scalar(_WAITING_SCORE) is not None


def list_waiting_queues(site: Site) -> list[str]:
    with site.open_read_session() as session:
        return list(session.scalars(_WAITING_QUEUES))


@cache
def _build_queue_acquire_statement(queue: str, short_only: bool) -> Update:
    # A retry is not short: it starts a process, and may hang as the previous attempt did.
    is_short = (Job.is_short, Job.attempts == 0) if short_only else ()
    order = ROUND_ROBIN_ORDER if queue == TRAIN_QUEUE else IS_BACKGROUND
    return _build_acquire_statement(Job.queue == queue, *is_short, order=order)


def _build_acquire_statement(
    *conditions: ColumnElement[bool], order: ColumnElement[Any] = IS_BACKGROUND
) -> Update:
    waiting = select(Job.id).where(*conditions, _IS_DUE).order_by(order, Job.id)
    oldest = waiting.limit(1).with_for_update(skip_locked=True).scalar_subquery()
    return (
        update(Job)
        .where(Job.id == oldest)
        .values(heartbeat_at=_NOW, attempts=Job.attempts + 1)
        .returning(*job_queue.SUBJECT_COLUMNS, Job.queue, Job.attempts)
    )


def _execute_acquire(site: Site, statement: Update) -> Lease | None:
    token = secrets.token_hex(16)
    with site.begin_transaction() as session:
        column_values = {"claim": token, "worker": get_worker_name()}
        if (row := session.connection().execute(statement, column_values).first()) is None:
            return None
        kind, subject_id, is_rescore, queue, attempt = row
        job_queue.set_status(session, kind, subject_id, is_rescore, "running")
        table, options = _SUBJECT_LOADERS[kind]
        subject = session.get_one(table, subject_id, options=options)
    return Lease(token, kind, queue, subject, is_rescore or kind == "analysis", attempt)


def _count_attempt(
    session: Session,
    condition: ColumnElement[bool],
    kind: JobKind,
    retry_delay: timedelta | None = None,
) -> Status | None:
    if _requeue_job(session, condition & (Job.attempts < MAX_ATTEMPTS), retry_delay):
        return "queued"
    cause = f"was interrupted {MAX_ATTEMPTS} times by a fault on the server"
    reason = (
        f"Training {cause}, with no saved progress in between. The worker's log has the cause."
        if kind == "training"
        else f"The import {cause}. The worker's log has the cause."
        if kind == "import"
        else f"Scoring {cause}. It does not count against your quota. Please tell this site's "
        "admins."
    )
    is_closed = job_queue.close_job(session, condition, "failed", reason, server_fault=True)
    return "failed" if is_closed else None


def _requeue_job(
    session: Session,
    condition: ColumnElement[bool],
    retry_delay: timedelta | None,
    *,
    is_counted: bool = True,
) -> Status | None:
    """Clear the lease. Return "queued", or None if no job matches `condition`."""
    release = update(Job).values(
        lease_token=None,
        heartbeat_at=get_utc_now() + retry_delay if retry_delay else None,
        fraction_done=None,
        worker=None,
        attempts=Job.attempts if is_counted else Job.attempts - 1,
    )
    row = session.execute(release.where(condition).returning(*job_queue.SUBJECT_COLUMNS)).first()
    if row is None:
        return None
    job_queue.set_status(session, *row, "queued")
    return "queued"


def _log_expiry(job: Job, record_id: int, status: Status) -> None:
    fields = {"queue": job.queue, "attempt": job.attempts, "worker": job.worker}
    reason = "The worker stopped sending heartbeats."
    for event in ("lapsed", "failed") if status == "failed" else ("lapsed",):
        job_events.log_event(event, job.kind, record_id, **fields, reason=reason)
