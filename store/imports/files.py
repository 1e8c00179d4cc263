"""The uploaded files of an import: staged under incoming/, stored, and deleted after use."""

import secrets
from datetime import timedelta

from sqlalchemy import select, update

from motionboard.evaluator.formats.npy import format_size
from motionboard.store.errors import TooLarge
from motionboard.store.files import garbage_collection
from motionboard.store.site import Site
from motionboard.store.submissions.staging import StagedFiles
from motionboard.store.tables import DatasetImport, get_utc_now

MAX_FILES = 10_000
RETENTION = timedelta(days=7)
"""How long a draft or a failed import keeps its files, so that it can be started again."""


class DatasetFiles(StagedFiles):
    def store_files(self) -> str:
        """Store the files and return their prefix. Release its lease to keep them."""
        prefix = f"imports/{secrets.token_hex(16)}/"
        self._exit_stack.enter_context(garbage_collection.hold_file_lease(self._site, prefix))
        self._store_under(prefix)
        return prefix

    def _validate_size(self) -> None:
        validate_size(self._site, self._total_size)


def validate_size(site: Site, size: int) -> None:
    if size > (limit := site.settings.dataset_limit_bytes):
        raise TooLarge(
            f"The upload is larger than {format_size(limit)}. Send only the motion files, or raise "
            "MOTIONBOARD_DATASET_LIMIT_GB."
        )


def release_unused_files(site: Site) -> None:
    """Mark the files of finished and abandoned imports for garbage collection."""
    is_abandoned = DatasetImport.status.in_(("draft", "failed")) & (
        DatasetImport.started_at < get_utc_now() - RETENTION
    )
    is_unused = DatasetImport.status.in_(("done", "cancelled")) | is_abandoned
    stored = select(DatasetImport.storage_key).where(DatasetImport.storage_key.is_not(None))
    with site.open_read_session() as session:
        prefixes = session.scalars(stored.where(is_unused)).all()
    for prefix in filter(None, prefixes):
        release = update(DatasetImport).where(DatasetImport.storage_key == prefix, is_unused)
        with site.begin_transaction() as session:
            if session.scalar(release.values(storage_key=None).returning(DatasetImport.id)):
                garbage_collection.mark_for_deletion(site, session, prefix)
