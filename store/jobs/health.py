"""A snapshot of the queues and their workers, for admins and for monitoring."""

from datetime import datetime, timedelta

from pydantic import BaseModel, Field
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from motionboard.store.jobs import queue as job_queue
from motionboard.store.jobs import worker_registry
from motionboard.store.site import Site
from motionboard.store.tables import (
    IMPORT_QUEUE,
    INFER_QUEUE,
    SCORE_QUEUE,
    TRAIN_QUEUE,
    Board,
    Evaluation,
    Job,
    Submission,
    WorkerRecord,
    get_utc_now,
)

_MAX_FAILURES = 20
_START_ADVICE = "Start one with `motionboard worker`."
_DELAY_THRESHOLD = timedelta(seconds=5)
_FAILED = Submission.server_fault | Submission.rescoring_error.is_not(None)


class QueueState(BaseModel):
    name: str
    waiting: int = 0
    running: int = 0
    background: int = Field(default=0, description="Waiting analyses and rescores")
    oldest_wait_seconds: float = Field(
        default=0, description="The longest wait among the `waiting` jobs"
    )
    workers: int = Field(description="The number of live workers that serve the queue")


class RunningJob(BaseModel):
    kind: str = Field(description="scoring, analysis, training or import")
    submission_id: int | None
    run_id: int | None
    import_id: int | None
    background: bool = Field(description="Whether it is an analysis or a rescore")
    queue: str
    worker: str | None
    attempts: int
    fraction_done: float | None
    silent_seconds: float = Field(description="Time since the last heartbeat")


class WorkerState(worker_registry.DeviceStatus, worker_registry.CodeSupport):
    name: str
    queues: list[str]
    version: str
    free_disk_bytes: int
    started_at: datetime
    seen_at: datetime
    silent_seconds: float
    alive: bool

    def serves_queue(self, queue: str) -> bool:
        return self.alive and not self.device_error and queue in self.queues


class Failure(BaseModel):
    submission_id: int
    benchmark: str
    submitted_at: datetime
    error: str


class Health(BaseModel):
    warnings: list[str]
    queues: list[QueueState]
    running: list[RunningJob]
    workers: list[WorkerState]
    failures: list[Failure] = Field(description="The latest failures caused by the server")
    failure_count: int = Field(description="The total number of failures caused by the server")


def get_queue_health(site: Site) -> Health:
    with site.open_read_session() as session:
        workers = list_workers(session)
        queues = _list_queue_states(session, workers)
        return Health(
            warnings=[
                f"No worker serves the {queue.name} queue, so its jobs will wait until one does. "
                + (describe_device_error(workers, queue.name) or _START_ADVICE)
                for queue in queues
                if queue.waiting + queue.background and not queue.workers
            ],
            queues=queues,
            running=_list_running_jobs(session),
            workers=workers,
            failures=_list_failures(session),
            failure_count=session.execute(select(func.count()).where(_FAILED)).scalar_one(),
        )


def count_submissions_by_status(site: Site) -> dict[str, int]:
    with site.open_read_session() as session:
        counts = select(Submission.status, func.count()).group_by(Submission.status)
        return dict(session.execute(counts).all())


def list_workers(session: Session) -> list[WorkerState]:
    records = session.scalars(select(WorkerRecord).order_by(WorkerRecord.name))
    return [_build_worker_state(record) for record in records]


def describe_device_error(workers: list[WorkerState], queue: str) -> str | None:
    """Return why a live worker of `queue` accepts no job, if there is such a worker."""
    for worker in workers:
        if worker.alive and queue in worker.queues and worker.device_error:
            return f"{worker.name} accepts no job. {worker.device_error}"
    return None


def is_delayed(session: Session, submission: Submission) -> bool:
    """Return whether the job of the queued `submission` was postponed, or has no worker."""
    if get_utc_now() - submission.created_at < _DELAY_THRESHOLD:
        return False
    job = session.scalar(select(Job).where(job_queue.build_job_condition(submission)))
    if job is None or job.lease_token:
        return False
    has_worker = any(worker.serves_queue(job.queue) for worker in list_workers(session))
    return job.heartbeat_at is not None or not has_worker


def _build_worker_state(record: WorkerRecord) -> WorkerState:
    return WorkerState(
        name=record.name,
        queues=record.queues,
        **record.attributes,
        started_at=record.started_at,
        seen_at=record.seen_at,
        silent_seconds=_compute_age_s(record.seen_at),
        alive=get_utc_now() - record.seen_at < worker_registry.LIVENESS_TIMEOUT,
    )


def _list_queue_states(session: Session, workers: list[WorkerState]) -> list[QueueState]:
    queues = {
        name: QueueState(name=name, workers=sum(worker.serves_queue(name) for worker in workers))
        for name in (SCORE_QUEUE, INFER_QUEUE, TRAIN_QUEUE)
    }
    group_columns = Job.queue, Job.lease_token.is_not(None), job_queue.IS_BACKGROUND
    counts = select(*group_columns, func.count(), func.min(Job.created_at)).group_by(*group_columns)
    for name, is_running, is_background, count, oldest in session.execute(counts):
        if name == IMPORT_QUEUE:
            queues.setdefault(name, QueueState(name=name, workers=queues[SCORE_QUEUE].workers))
        if is_running:
            queues[name].running += count
        elif is_background:
            queues[name].background = count
        else:
            queues[name].waiting, queues[name].oldest_wait_seconds = count, _compute_age_s(oldest)
    return list(queues.values())


def _list_running_jobs(session: Session) -> list[RunningJob]:
    query = select(Job, Evaluation.submission_id).outerjoin(Evaluation).order_by(Job.id)
    return [
        RunningJob(
            kind=job.kind,
            submission_id=analysed_id or job.submission_id,
            run_id=job.run_id,
            import_id=job.import_id,
            background=bool(analysed_id or job.is_rescore),
            queue=job.queue,
            worker=job.worker,
            attempts=job.attempts,
            fraction_done=job.fraction_done,
            silent_seconds=_compute_age_s(job.heartbeat_at),
        )
        for job, analysed_id in session.execute(query.where(Job.lease_token.is_not(None)))
    ]


def _list_failures(session: Session) -> list[Failure]:
    error = func.coalesce(Submission.error, Submission.rescoring_error, "")
    query = (
        select(Submission.id, Board.name, Submission.created_at, error)
        .join(Submission.board)
        .where(_FAILED)
        .order_by(Submission.id.desc())
    )
    return [
        Failure(submission_id=submission_id, benchmark=name, submitted_at=created_at, error=text)
        for submission_id, name, created_at, text in session.execute(query.limit(_MAX_FAILURES))
    ]


def _compute_age_s(timestamp: datetime | None) -> float:
    return max(0, round((get_utc_now() - timestamp).total_seconds(), 1)) if timestamp else 0
