"""After a crash at any step, garbage collection deletes exactly the unreferenced files."""

import os
import shutil
import signal
import sqlite3
import time
from contextlib import closing, contextmanager
from datetime import timedelta

import pytest
from sqlalchemy import event, select, update
from sqlalchemy.exc import OperationalError

from motionboard.evaluator.formats.npy import NamedFile
from motionboard.migrations import upgrade_schema
from motionboard.store.accounts import users
from motionboard.store.files import garbage_collection, submission_files
from motionboard.store.jobs import queue as job_queue
from motionboard.store.site import Site
from motionboard.store.storage.base import StorageUnavailable
from motionboard.store.storage.temporary_directories import (
    create_temporary_directory,
    remove_stale_directories,
)
from motionboard.store.submissions import service as submission_service
from motionboard.store.submissions import staging
from motionboard.store.tables import Job, Submission, UnreferencedFile, get_utc_now
from motionboard.store.training import service as training_service
from motionboard.store.validation import Details
from tests.support.servers import BACKENDS, PASSWORD, create_installation

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


class Harness:
    def __init__(self, installation, benchmark):
        self.site, self.home = installation.site, installation.home
        self.board = installation.add_benchmark(benchmark)
        self.admin = users.add_user(self.site, "host", PASSWORD, admin=True)

    def submit_sample(self):
        files = [NamedFile("p.npz", self.board.sample_path)]
        return submission_service.submit_files(
            self.site, self.admin, self.board, Details(method="M"), files
        )

    def list_stored(self):
        return {path.name for path in self.home.glob("submissions/*")}

    def list_referenced(self):
        with self.site.open_read_session() as session:
            needed = (Submission.status == "queued") | Submission.server_fault
            return set(session.scalars(select(Submission.storage_key).where(needed))) - {""}

    def expire_leases(self):
        for directory in (*self.home.glob("incoming/*"), *self.home.glob("scratch/*")):
            os.utime(directory, (0, time.time() - 60))
        with self.site.begin_transaction() as session:
            leases = update(UnreferencedFile).where(UnreferencedFile.lease_expires_at.is_not(None))
            session.execute(leases.values(lease_expires_at=get_utc_now() - timedelta(seconds=1)))

    def collect_garbage(self, **settings):
        site = Site(self.site.settings.model_copy(update=settings))
        upgrade_schema(site.engine)
        remove_stale_directories(site.home)
        garbage_collection.collect_garbage(site)
        garbage_collection.FinishedJobCleaner(site).delete_files()
        site.engine.dispose()

    def run_until_killed(self, action, target, step):
        """Run `action` in a child process that is killed when `target.step` returns."""
        self.site.engine.dispose()
        if (pid := os.fork()) == 0:
            original = getattr(target, step)
            setattr(target, step, lambda *a, **k: (original(*a, **k), os.kill(os.getpid(), 9)))
            try:
                action()
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL


@pytest.fixture(scope="module", params=BACKENDS)
def harness(request, tmp_path_factory, tiny_benchmark):
    with create_installation(
        request, request.param, tmp_path_factory.mktemp("site")
    ) as installation:
        (harness := Harness(installation, tiny_benchmark)).submit_sample()
        yield harness


@pytest.mark.parametrize(
    ("target", "step", "is_accepted"),
    [
        (staging.Upload, "end_file", False),
        (staging.Upload, "store_files", False),
        (staging.Upload, "commit_files", False),
        (job_queue, "notify_workers", True),
    ],
)
def test_crash_during_accept_leaves_no_unreferenced_file(
    harness, target, step, is_accepted, monkeypatch
):
    monkeypatch.setattr(job_queue, "notify_workers", lambda *_: None)
    before = harness.list_referenced()
    harness.run_until_killed(harness.submit_sample, target, step)
    remaining = harness.list_stored(), list(harness.home.glob("incoming/*"))
    harness.collect_garbage()
    assert (harness.list_stored(), list(harness.home.glob("incoming/*"))) == remaining
    harness.expire_leases()
    harness.collect_garbage()
    assert harness.list_stored() == harness.list_referenced()
    assert len(harness.list_referenced() - before) == is_accepted
    assert not list(harness.home.glob("incoming/*"))


def test_locked_temporary_directory_is_not_removed(harness):
    with create_temporary_directory(harness.home) as directory:
        harness.expire_leases()
        harness.collect_garbage()
        assert directory.exists()


def test_commit_with_lost_response_retains_its_files(harness, monkeypatch):
    transaction, before = harness.site.begin_transaction, harness.list_referenced()

    @contextmanager
    def commit_and_disconnect():
        monkeypatch.undo()
        with transaction() as session:
            yield session
        raise OperationalError("COMMIT", None, ConnectionResetError())

    monkeypatch.setattr(harness.site, "begin_transaction", commit_and_disconnect)
    with pytest.raises(OperationalError):
        harness.submit_sample()
    harness.expire_leases()
    harness.collect_garbage()
    assert harness.list_stored() == harness.list_referenced() > before


def test_failed_commit_deletes_its_files_immediately(harness):
    def fail(*_):
        raise OperationalError("INSERT", None, ConnectionResetError())

    before = harness.list_stored()
    event.listen(Job, "before_insert", fail)
    try:
        with pytest.raises(OperationalError):
            harness.submit_sample()
    finally:
        event.remove(Job, "before_insert", fail)
    assert harness.list_stored() == before


def test_process_with_expired_lease_cannot_commit(harness, monkeypatch):
    store_files, before = staging.Upload.store_files, harness.list_referenced()
    monkeypatch.setattr(
        staging.Upload,
        "store_files",
        lambda self: (store_files(self), harness.expire_leases(), harness.collect_garbage()),
    )
    with pytest.raises(StorageUnavailable):
        harness.submit_sample()
    assert harness.list_stored() == harness.list_referenced() == before


def test_cleanup_deletes_finished_job_files_unless_server_fault(harness):
    refused, server_failure = harness.submit_sample(), harness.submit_sample()
    cancelled, done = (
        training_service.start_run(harness.site, harness.admin, harness.board, "m", {}, [1])
        for _ in "ab"
    )
    for run in cancelled, done:
        (directory := submission_files.get_storage_directory(harness.site, run.storage_key)).mkdir()
        for name in "w", "w.resume", ".w.resume.1.part":
            (directory / name).touch()
    with harness.site.begin_transaction() as session:
        job_queue.close_job(session, Job.submission_id == refused.id, "failed")
        job_queue.close_job(
            session, Job.submission_id == server_failure.id, "failed", server_fault=True
        )
        job_queue.close_job(session, Job.run_id == cancelled.id, "cancelled")
        job_queue.close_job(session, Job.run_id == done.id, "done")
    harness.collect_garbage()
    assert server_failure.storage_key in harness.list_stored()
    assert harness.list_stored() == harness.list_referenced() | {done.storage_key}
    assert [path.name for path in directory.iterdir()] == ["w"]
    shutil.rmtree(directory)


def test_deletions_wait_for_a_backup(harness):
    entry = harness.submit_sample()
    with garbage_collection.hold_file_lease(harness.site, f"{garbage_collection.BACKUP_PREFIX}1/"):
        job_queue.cancel_job(harness.site, entry)
        harness.collect_garbage()
        assert entry.storage_key in harness.list_stored()
    harness.expire_leases()
    harness.collect_garbage()
    assert harness.list_stored() == harness.list_referenced()


@pytest.mark.parametrize("harness", ["embedded"], indirect=True)
def test_another_database_deletes_nothing(harness, tmp_path, monkeypatch):
    """This includes a copy taken between storing an upload's files and its commit."""
    store_files = staging.Upload.store_files

    def store_and_copy(self):
        store_files(self)
        with closing(sqlite3.connect(harness.home / "motionboard.db")) as database:
            database.execute("VACUUM INTO ?", [str(tmp_path / "copy.db")])

    monkeypatch.setattr(staging.Upload, "store_files", store_and_copy)
    harness.submit_sample()
    with closing(sqlite3.connect(tmp_path / "copy.db")) as copy, copy:
        assert copy.execute("UPDATE loose_files SET held_until = '2000-01-01 00:00:00'").rowcount
    for name in "copy", "empty":
        harness.collect_garbage(database_url=f"sqlite:///{tmp_path}/{name}.db")
    assert harness.list_stored() == harness.list_referenced()
