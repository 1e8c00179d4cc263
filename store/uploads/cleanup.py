"""Removes abandoned resumable uploads, and the files that a dead process left in one."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from motionboard.evaluator.errors import NotFound
from motionboard.store.periodic import PeriodicTask
from motionboard.store.site import Site
from motionboard.store.storage.temporary_directories import LOCK_GRACE_PERIOD_S
from motionboard.store.uploads.state import (
    RETENTION_HOURS,
    STATE_FILE,
    get_uploads_directory,
    lock_directory,
    read_state,
)

_CLEANUP_INTERVAL_S = 15


def build_cleanup_task(site: Site) -> PeriodicTask:
    return PeriodicTask(
        "Upload cleanup", lambda: remove_abandoned_uploads(site), _CLEANUP_INTERVAL_S
    )


def remove_abandoned_uploads(site: Site) -> None:
    for directory in get_uploads_directory(site).glob("*/"):
        with suppress(FileNotFoundError, NotFound, BlockingIOError):
            _clean_upload_directory(site, directory)


def _clean_upload_directory(site: Site, directory: Path) -> None:
    def get_idle_s() -> float:
        # Saving the state updates the directory's modification time.
        return time.time() - directory.stat().st_mtime

    names = {path.name for path in directory.iterdir()} - {"lock"}
    if get_idle_s() < (RETENTION_HOURS * 3600 if names == {STATE_FILE} else LOCK_GRACE_PERIOD_S):
        return
    if STATE_FILE not in names:
        with lock_directory(directory.parent, wait=False):
            if not (directory / STATE_FILE).exists():
                shutil.rmtree(directory)
        return
    # This is read before locking, which may create a file and so update that time.
    is_expired = get_idle_s() >= RETENTION_HOURS * 3600
    with lock_directory(directory, wait=False):
        if is_expired:
            shutil.rmtree(directory)
        elif state := read_state(directory):
            is_complete = all(file.received == file.size for file in state.files)
            if state.is_open and is_complete and (submission_id := state.find_submission(site)):
                state.close(submission_id=submission_id)
            state.remove_stale_files()
