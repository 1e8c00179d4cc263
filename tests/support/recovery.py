"""Helpers for tests that block a job and stop its worker."""

import os

import psutil

from motionboard.store.files import submission_files
from motionboard.store.tables import Submission


def get_stored_path(installation, submission_id):
    with installation.site.open_read_session() as session:
        submission = session.get_one(Submission, submission_id)
        [file] = submission_files.list_stored_files(installation.site, submission)
    return file.path


def block_submission_file(installation, submission_id):
    """Replace the file with a FIFO, which blocks its job. Return a function that restores it."""
    path = get_stored_path(installation, submission_id)
    original = path.rename(path.with_name("original"))
    os.mkfifo(path)
    return lambda: original.replace(path)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
