"""Deletes large prediction files once nothing needs them, if the host has asked for that."""

from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from motionboard.store.boards.service import lock_board, mark_changed
from motionboard.store.evaluations.service import IS_PRIVATE
from motionboard.store.files import garbage_collection, submission_files
from motionboard.store.periodic import Throttle
from motionboard.store.site import Site
from motionboard.store.tables import Evaluation, FileRecord, Job, Submission, get_utc_now

_BATCH_SIZE = 200
# Ids may commit out of order, so the scan restarts at this interval.
_FULL_SCAN_INTERVAL_S = 3600


class Retention:
    """Scans the evaluations in id order, so that each call reads only those that are newly due."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._last_id = 0
        self._full_scans = Throttle(_FULL_SCAN_INTERVAL_S)

    def delete_expired_files(self) -> None:
        days = self._site.settings.large_file_days
        if days is None or not self._site.storage.is_in_use():
            return
        if self._full_scans.try_acquire():
            self._last_id = 0
        analysed = Evaluation.plausibility.is_not(None)
        query = (
            select(Evaluation.id, Evaluation.created_at, analysed, Submission.id, Submission.files)
            .select_from(Evaluation)
            .join(Submission)
            .where(Evaluation.id > self._last_id)
            .where(Evaluation.cost.is_(None), ~IS_PRIVATE)
        )
        with self._site.open_read_session() as session:
            rows = session.execute(query.order_by(Evaluation.id).limit(_BATCH_SIZE)).all()
        for evaluation_id, scored_at, is_analysed, submission_id, files in rows:
            if self._find_large_files(files):
                if get_utc_now() - scored_at < timedelta(days=days):
                    break
                with self._site.open_read_session() as session:
                    if _has_pending_job(session, submission_id):
                        break
                if is_analysed and not self._mark_files_deleted(submission_id):
                    break
            self._last_id = evaluation_id
        if rows:
            garbage_collection.delete_marked_files(self._site)

    def _find_large_files(self, files: list[FileRecord]) -> list[int]:
        min_bytes = self._site.settings.large_file_mb * 1e6
        return [
            index
            for index, file in enumerate(files)
            if file["size"] >= min_bytes and not submission_files.is_deleted(file)
        ]

    def _mark_files_deleted(self, submission_id: int) -> bool:
        """Mark the submission's large files for deletion, or return False if it now has a job."""
        board_query = select(Submission.board_id).where(Submission.id == submission_id)
        with self._site.begin_transaction() as session:
            # Every transaction that adds a job locks the board too.
            lock_board(session, session.scalars(board_query).one())
            if _has_pending_job(session, submission_id):
                return False
            if submission := session.get(Submission, submission_id):
                for index in self._find_large_files(submission.files):
                    submission_files.mark_deleted(submission.files[index])
                    key = submission_files.build_storage_key(submission.storage_key, index)
                    garbage_collection.mark_for_deletion(self._site, session, key)
                mark_changed(session, submission, files=submission.files)
        return True


def _has_pending_job(session: Session, submission_id: int) -> bool:
    evaluation_ids = select(Evaluation.id).where(Evaluation.submission_id == submission_id)
    is_related = (Job.submission_id == submission_id) | Job.evaluation_id.in_(evaluation_ids)
    return session.scalar(select(Job.id).where(is_related).limit(1)) is not None
