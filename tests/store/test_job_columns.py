"""The derived columns of the job table."""

from sqlalchemy import delete

from motionboard.store.jobs.queue import SUBJECT_COLUMNS
from motionboard.store.tables import Job


def test_returned_columns_contain_no_null_test():
    """SQLite 3.40 gets them wrong in RETURNING, which would make every job a training run."""
    assert "NULL" not in str(delete(Job).returning(*SUBJECT_COLUMNS))
