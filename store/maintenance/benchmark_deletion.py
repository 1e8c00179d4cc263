"""Deletes a benchmark with its data, entries, runs and teams.

The first transaction only sets `deleted_at`, which stops new entries. The remaining steps can be
repeated, so a worker finishes a deletion that was interrupted. The rows of the board, submissions,
evaluations and runs are blanked and retained: SQLite would reuse their ids, which identify cached
pages, stored files and permanent links.
"""

from contextlib import suppress
from functools import partial

from pydantic import BaseModel, Field
from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import DamagedBenchmark, NotFound
from motionboard.store import audit
from motionboard.store.accounts.users import lock_accounts
from motionboard.store.boards.service import get_board, load_board_benchmark, lock_board
from motionboard.store.errors import Conflict, InvalidInput
from motionboard.store.files import benchmark_sync, garbage_collection, submission_files
from motionboard.store.maintenance.account_deletion import (
    cancel_jobs,
    erase_submissions,
    list_submission_prefixes,
)
from motionboard.store.site import Site
from motionboard.store.tables import (
    Board,
    Evaluation,
    ExtraScores,
    Grant,
    Job,
    Membership,
    PendingNotification,
    RefusedUpload,
    Run,
    Steering,
    Submission,
    Team,
    User,
    get_utc_now,
)
from motionboard.store.uploads.state import UploadState, remove_uploads

# A deleted board gives up its data hash, so that the same import gets a new board.
_DELETED_HASH_PREFIX = "deleted "
IS_BEING_DELETED = Board.deleted_at.is_not(None) & ~Board.data_hash.startswith(_DELETED_HASH_PREFIX)

_BLANK_EVALUATION: dict[str, object] = {
    "scores": {},
    "window_errors": b"",
    **dict.fromkeys(("scores_by_seed", "cost", "recording_means", "plausibility", "joint_errors")),
}


class DeletionSummary(BaseModel):
    """What is deleted with a benchmark's data."""

    entry_count: int = Field(description="Including reference, private and failed ones")
    run_count: int
    team_count: int
    job_count: int = Field(description="Waiting or running scoring and training jobs")
    file_bytes: int = Field(description="The total size of the entries' files")
    has_bucket_copy: bool


def summarize_deletion(site: Site, board: Board) -> DeletionSummary:
    is_entry = Submission.board_id == board.id
    is_scoring = Job.submission_id.in_(select(Submission.id).where(is_entry))
    has_subject = is_scoring | Job.run_id.in_(select(Run.id).where(Run.board_id == board.id))
    conditions = is_entry, Run.board_id == board.id, Team.board_id == board.id
    stored_files = select(Submission.files).where(is_entry, garbage_collection.RETAINS_FILES)
    with site.open_read_session() as session:
        entry_count, run_count, team_count = (
            session.execute(select(func.count()).where(condition)).scalar_one()
            for condition in conditions
        )
        return DeletionSummary(
            entry_count=entry_count,
            run_count=run_count,
            team_count=team_count,
            job_count=session.execute(select(func.count(Job.id)).where(has_subject)).scalar_one(),
            file_bytes=sum(
                file["size"]
                for files in session.scalars(stored_files)
                for file in files
                if not submission_files.is_deleted(file)
            ),
            has_bucket_copy=site.storage.is_remote,
        )


def delete_benchmark(site: Site, benchmark: Benchmark, confirmation: str, *, actor: User) -> None:
    """Delete `benchmark`, if `confirmation` is its name."""
    board = get_board(site, benchmark)
    if confirmation.strip() != board.name:
        raise InvalidInput(f"confirm: expected the benchmark's name, {board.name}.")
    if garbage_collection.is_backing_up(site):
        raise Conflict(f"A backup is reading {board.name}. Try again when it has finished.")
    summary = summarize_deletion(site, board)
    detail = f"entries: {summary.entry_count:,}; runs: {summary.run_count:,}"
    mark = update(Board).where(Board.id == board.id, Board.deleted_at.is_(None))
    mark = mark.values(deleted_at=get_utc_now(), archived=True, revision=Board.revision + 1)
    with site.begin_transaction() as session:
        if session.scalar(mark.returning(Board.id)):
            audit.record_event(session, actor, "delete benchmark", board.name, detail)
    finish_deletions(site)


def finish_deletions(site: Site) -> None:
    """Remove the data and erase the rows of each board that is marked as deleted."""
    with site.open_read_session() as session:
        boards = session.scalars(select(Board).where(IS_BEING_DELETED)).all()
    # A backup that starts after this check omits these benchmarks.
    if not boards or garbage_collection.is_backing_up(site) or not site.storage.is_in_use():
        return
    for board in boards:
        # A job that outlived the data would fail as if the benchmark were damaged.
        with site.begin_transaction() as session:
            _lock_for_deletion(session, board)
            cancel_jobs(session, Submission.board_id == board.id, Run.board_id == board.id)
        # `NotFound` means that the data is gone, or that the name now belongs to other data.
        with suppress(NotFound):
            with suppress(DamagedBenchmark):
                load_board_benchmark(site, board)
            benchmark_sync.remove_benchmark(site, board.name)
        with site.begin_transaction() as session:
            _lock_for_deletion(session, board)
            if not session.scalar(select(Board.id).where(Board.id == board.id, IS_BEING_DELETED)):
                continue
            garbage_collection.mark_for_deletion(site, session, *_erase_board(session, board.id))
        remove_uploads(site, partial(_is_upload_to, board))
    garbage_collection.delete_marked_files(site)


def _lock_for_deletion(session: Session, board: Board) -> None:
    """Lock the admins, which excludes every deletion of an account, and then `board`."""
    lock_accounts(session, User.is_admin.is_(True))
    lock_board(session, board.id)


def _erase_board(session: Session, board_id: int) -> set[str]:
    """Cancel the board's jobs and blank its rows. Return the prefixes of their files."""
    is_entry, is_run = Submission.board_id == board_id, Run.board_id == board_id
    cancel_jobs(session, is_entry, is_run)
    prefixes = {
        prefix
        for submission_id, storage_key in erase_submissions(session, is_entry).items()
        for prefix in list_submission_prefixes(submission_id, storage_key)
    }
    entry_ids = select(Submission.id).where(is_entry)
    is_evaluation = Evaluation.submission_id.in_(entry_ids)
    session.execute(update(Evaluation).where(is_evaluation).values(_BLANK_EVALUATION))
    # Backups and the file cleanup treat a cancelled row as one without files.
    cancel_runs = update(Run).where(is_run).values(status="cancelled", progress=[], error=None)
    run_keys = session.scalars(cancel_runs.returning(Run.storage_key))
    prefixes.update(map(submission_files.build_storage_key, run_keys))
    cancel_entries = update(Submission).where(is_entry)
    session.execute(cancel_entries.values(status="cancelled", server_fault=False, team_id=None))
    for column in PendingNotification.submission_id, Steering.submission_id:
        session.execute(delete(column.class_).where(column.in_(entry_ids)))
    for table in Membership, Team, Grant, ExtraScores, RefusedUpload:
        session.execute(delete(table).filter_by(board_id=board_id))
    blank_board = dict.fromkeys(("title", "description", "licence"), "")
    blank_board["data_hash"] = f"{_DELETED_HASH_PREFIX}{board_id}"
    session.execute(update(Board).where(Board.id == board_id).values(blank_board))
    return prefixes


def _is_upload_to(board: Board, state: UploadState) -> bool:
    return (state.benchmark, state.data_hash) == (board.name, board.data_hash)
