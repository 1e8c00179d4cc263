"""Records the progress of a run of submitted code, which trains one seed in each lease."""

from pathlib import Path

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from motionboard.evaluator.integrity import compute_sha256
from motionboard.store.boards.service import lock_board
from motionboard.store.challenges.participants import Participant
from motionboard.store.challenges.training_budget import TrainingBudget, compute_training_budget
from motionboard.store.files import submission_files
from motionboard.store.files.garbage_collection import RETAINS_FILES
from motionboard.store.jobs import leases
from motionboard.store.jobs import queue as job_queue
from motionboard.store.site import Site
from motionboard.store.tables import (
    INFER_QUEUE,
    Board,
    FileRecord,
    Job,
    Membership,
    Run,
    Submission,
)


def get_entry(run: Run) -> Submission:
    assert run.submission
    return run.submission


def get_current_seed(run: Run) -> int:
    return run.seeds[len(get_entry(run).files)]


def format_package_name(seed: int) -> str:
    return f"seed-{seed}.zip"


def get_run_budget(site: Site, run: Run) -> TrainingBudget | None:
    """Return the current budget that `run` is charged to, or None for an admin's run."""
    if get_entry(run).by_admin:
        return None
    with site.open_read_session() as session:
        entry = session.get_one(Submission, run.submission_id)
        member_ids = [run.started_by_id]
        if entry.team_id:
            member_ids += session.scalars(
                select(Membership.user_id).where(Membership.team_id == entry.team_id)
            )
        participant = Participant(run.board_id, entry.team_id, member_ids)
        board = session.get_one(Board, run.board_id)
        return compute_training_budget(session, site.settings, participant, board)


def lock_job(session: Session, lease: leases.Lease[Run]) -> None:
    """Lock the job until the transaction ends, or raise `LeaseLost`."""
    lock = update(Job).where(lease.job_condition).values(attempts=Job.attempts)
    if session.scalar(lock.returning(Job.id)) is None:
        raise leases.LeaseLost


def record_training_time(site: Site, lease: leases.Lease[Run], device: str, seconds: float) -> None:
    """Store the `device` and the elapsed `seconds` of the current seed, or raise `LeaseLost`."""
    run = lease.subject
    current = {"seed": get_current_seed(run), "device": device, "seconds": seconds}
    progress = [*run.progress[: len(get_entry(run).files)], current]
    with site.begin_transaction() as session:
        lock_job(session, lease)
        values = {"progress": progress, "attempt_seconds": seconds}
        session.execute(update(Run).where(Run.id == run.id).values(values))


def finish_seed(site: Site, lease: leases.Lease[Run], archive_path: Path) -> None:
    """Add the trained package to the entry, and queue the next seed or else the scoring.

    The job of the next seed waits for its turn again. Raise `LeaseLost` if the lease is not held.
    """
    run, entry = lease.subject, get_entry(lease.subject)
    record = FileRecord(
        name=format_package_name(get_current_seed(run)),
        size=archive_path.stat().st_size,
        sha256=compute_sha256(archive_path),
    )
    # The holder of a later lease writes the same key.
    if not leases.renew_lease(site, lease):
        raise leases.LeaseLost
    key = submission_files.build_storage_key(run.storage_key, len(entry.files))
    site.storage.put(key, archive_path, record["sha256"])
    files = [*entry.files, record]
    charge = update(Run).where(Run.id == run.id)
    charge = charge.values(
        finished_seconds=Run.finished_seconds + Run.attempt_seconds, attempt_seconds=0
    )
    try:
        with site.begin_transaction() as session:
            lock_board(session, run.board_id)
            lock_job(session, lease)
            session.execute(charge)
            session.execute(update(Submission).where(Submission.id == entry.id).values(files=files))
            if len(files) < len(run.seeds):
                leases.requeue_after_progress(session, lease)
                return
            leases.complete_job(session, lease)
            job_queue.enqueue_job(session, "scoring", entry.id, INFER_QUEUE)
    except leases.LeaseLost:
        with site.open_read_session() as session:
            if not session.scalar(select(RETAINS_FILES).where(Submission.id == entry.id)):
                submission_files.delete_files(site, run.storage_key)
        raise
    job_queue.notify_workers(site, INFER_QUEUE)
