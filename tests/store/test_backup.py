"""Backing up a site while it changes, and restoring it on another database and storage."""

import json
import os
import re
import shutil
import signal
import stat
import tracemalloc
import zipfile
from pathlib import Path

import pytest
from sqlalchemy import JSON, func, insert, select

from benchmarks.stack import Installation
from motionboard.evaluator.benchmark import open_benchmark
from motionboard.evaluator.errors import DamagedBenchmark
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.migrations import LATEST_REVISION, get_schema_revision, restore, upgrade_schema
from motionboard.migrations.restore import restore_backup
from motionboard.migrations.steps import apply_migrations
from motionboard.store.accounts import tokens, users
from motionboard.store.errors import Conflict, InvalidInput
from motionboard.store.files import benchmark_sync, garbage_collection
from motionboard.store.files.submission_files import build_storage_key
from motionboard.store.jobs import leases
from motionboard.store.jobs import queue as job_queue
from motionboard.store.maintenance import backup, backup_format
from motionboard.store.maintenance.backup import write_backup
from motionboard.store.settings import Settings
from motionboard.store.site import Site
from motionboard.store.storage.base import StorageUnavailable
from motionboard.store.submissions import service as submission_service
from motionboard.store.tables import Base, DatasetImport, Job, Submission, get_utc_now
from motionboard.store.tables.base import UtcDateTime
from motionboard.store.validation import Details
from motionboard.worker.runner import drain_queue
from tests.support.damage import truncate_file, zero_block
from tests.support.forked_commands import ForkingInstallation
from tests.support.servers import BACKENDS, PASSWORD, Account, SiteInstallation, run_in_process

RELEASED_REVISION = "e2a94c7b1f36"


class SourceSite(SiteInstallation):
    """A site to back up, with an admin and one scored and analysed submission."""

    def populate(self, benchmark):
        self.board, self.admin = self.add_benchmark(benchmark), self.create_account(admin=True)
        self.scored = self.submit_sample()
        drain_queue(self.site, "score")
        return self

    def clone(self, home):
        copy = SourceSite(shutil.copytree(self.home, home))
        copy.board = open_benchmark(home, self.board.name)
        copy.admin, copy.scored = self.admin, self.scored
        return copy

    def submit_sample(self):
        owner = tokens.authenticate_api_token(self.site, self.admin.token)
        files = [NamedFile("p.npz", self.board.sample_path)]
        return submission_service.submit_files(
            self.site, owner, self.board, Details(method="Mé"), files
        )


@pytest.fixture(scope="module", autouse=True)
def disable_notifications_and_sync():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job_queue, "notify_workers", lambda *_: None)
        # It would wait for the writes of every other test.
        patch.setattr(os, "sync", lambda: None)
        yield


@pytest.fixture(scope="module")
def source_template(tmp_path_factory, tiny_benchmark):
    template = SourceSite(tmp_path_factory.mktemp("template") / "home").populate(tiny_benchmark)
    template.site.engine.dispose()
    return template


@pytest.fixture
def source(request, tmp_path, tiny_benchmark, source_template):
    if getattr(request, "param", None) == "postgres":
        database_url = request.getfixturevalue("postgres").create_database()
        source = SourceSite(tmp_path / "source", database_url=database_url).populate(tiny_benchmark)
    else:
        source = source_template.clone(tmp_path / "source")
    yield source
    source.site.engine.dispose()


@pytest.fixture
def backup_path(source, tmp_path):
    return write_backup(source.site, tmp_path / "site.zip").path


@pytest.fixture
def target(tmp_path):
    return Settings(home=tmp_path / "target")


def write_complete_backup(site, directory):
    path, _, problems = write_backup(site, directory / "site.zip")
    assert problems == []
    return path


def read_rows(settings):
    site = Site(settings)
    with site.open_read_session() as session:
        rows = {
            name: session.execute(table.select().order_by(*table.primary_key)).all()
            for name, table in Base.metadata.tables.items()
            if name not in backup_format.TRANSIENT_TABLES
        }
    site.engine.dispose()
    return rows


def read_files(settings):
    storage = Site(settings).storage
    keys = [key for prefix in ("submissions/", "motion/") for key, _ in storage.list_files(prefix)]
    return {key: b"".join(storage.read_blocks(key)) for key in keys}


def fill_empty_tables(site):
    """Insert a row into each empty table, so that new tables are covered automatically."""
    samples = {int: 1, float: 0.1, bool: True, str: "x", bytes: b"\0\n\xff"}

    def build_value(session, column):
        for reference in column.foreign_keys:
            return session.scalar(select(reference.column).limit(1))
        if isinstance(column.type, UtcDateTime):
            return get_utc_now()
        return [] if isinstance(column.type, JSON) else samples[column.type.python_type]

    with site.begin_transaction() as session:
        for table in Base.metadata.sorted_tables:
            if not session.scalar(select(func.count()).select_from(table)):
                session.execute(insert(table).values({c: build_value(session, c) for c in table.c}))


def test_backup_round_trips_through_postgres_and_s3(source, postgres, s3, tmp_path):
    source.submit_sample()
    fill_empty_tables(source.site)
    with source.site.begin_transaction() as session:
        # A backup omits the files of unfinished imports, so a restore clears their keys.
        session.get_one(DatasetImport, 1).storage_key = None
    rows, files = read_rows(source.site.settings), read_files(source.site.settings)
    assert all(rows.values())
    assert {key.split("/")[0] for key in files} == {"submissions", "motion"}
    remote_settings = {
        "database_url": postgres.create_database(),
        "storage_url": s3.create_bucket(),
    }
    restore_backup(
        remote := Settings(home=tmp_path / "there", **remote_settings),
        write_complete_backup(source.site, tmp_path),
    )
    assert (read_rows(remote), read_files(remote)) == (rows, files)

    # Back up from a new home, which has no local copy of any file.
    new_site = Site(Settings(home=tmp_path / "elsewhere", **remote_settings))
    restore_backup(
        local := Settings(home=tmp_path / "back"), write_complete_backup(new_site, tmp_path)
    )
    new_site.engine.dispose()
    assert (read_rows(local), read_files(local)) == (rows, files)
    restored = open_benchmark(local.home, source.board.name)
    assert (
        restored.get_download_path().read_bytes() == source.board.get_download_path().read_bytes()
    )


def test_site_restored_on_postgres_resumes_its_jobs(source, postgres, tmp_path):
    leased = source.submit_sample()
    leases.acquire_lease(source.site, leased)
    with source.site.begin_transaction() as session:
        session.get_one(Submission, leased.id).description = "Postgres has no \0"
    assert "submissions 4" in run_in_process(source, "backup", file := tmp_path / "site.zip").stdout
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    with ForkingInstallation(tmp_path / "moved", database_url=postgres.create_database()) as moved:
        assert run_in_process(moved, "restore", file).returncode == 0
        site = Site(Settings(**moved.settings))
        with site.open_read_session() as session:
            job = session.scalar(select(Job).where(Job.submission_id == leased.id))
        assert (job.lease_token, job.attempts) == (None, 0)
        moved.start_server("--no-worker")
        admin = Account(moved, token=source.admin.token)
        next_id = admin.enqueue_predictions(source.board)
        drain_queue(site, "score")
        site.engine.dispose()
        assert next_id == leased.id + 1
        scores = admin.get_report(source.scored.id)["scores"]
        assert admin.get_report(leased.id)["scores"] == scores != []
        assert admin.get_report(next_id)["status"] == "done"
        login = {"username": source.admin.name, "password": PASSWORD}
        assert Account(moved).http.post("/login", data=login).status_code == 303


@pytest.mark.parametrize("source", BACKENDS, indirect=True)
def test_backup_is_a_consistent_snapshot(source, target, tmp_path, monkeypatch):
    """The site scores, accepts and deletes between any two of the backup's members."""
    site, cancelled, create_member = (
        source.site,
        source.submit_sample(),
        backup_format.create_member,
    )
    source.submit_sample()
    rows, files = read_rows(site.settings), read_files(site.settings)

    def modify_site_and_create_member(archive, name):
        if name == "tables/jobs":
            job_queue.cancel_job(site, cancelled)
            source.submit_sample()
            drain_queue(site, "score")
        garbage_collection.collect_garbage(site)
        return create_member(archive, name)

    monkeypatch.setattr(backup_format, "create_member", modify_site_and_create_member)
    monkeypatch.setattr(backup, "create_member", modify_site_and_create_member)
    restore_backup(target, write_complete_backup(site, tmp_path))
    assert (read_rows(target), read_files(target)) == (rows, files)
    assert read_rows(site.settings) != rows
    garbage_collection.collect_garbage(site)
    assert build_storage_key(cancelled.storage_key, 0) not in read_files(site.settings)


def test_backup_with_revoked_lease_is_discarded(source, backup_path):
    before = backup_path.read_bytes()
    with pytest.raises(Conflict, match="stalled"):
        write_backup(
            source.site,
            backup_path,
            lambda *_: garbage_collection.revoke_file_leases(
                source.site, garbage_collection.BACKUP_PREFIX
            ),
        )
    assert backup_path.read_bytes() == before
    assert not list(backup_path.parent.glob("*.part"))


def test_backup_of_damaged_site_is_marked_incomplete(source, backup_path, target):
    before, deleted = backup_path.read_bytes(), source.submit_sample()
    corrupted_key = build_storage_key(source.scored.storage_key, 0)
    with (source.home / corrupted_key).open("r+b") as stream:
        stream.write(b"rot")
    source.site.storage.delete(build_storage_key(deleted.storage_key))
    path, _, [problem] = write_backup(source.site, backup_path)
    assert (path.name, backup_path.read_bytes()) == ("site.zip.incomplete", before)
    assert set(re.findall(r"submissions/\w+/0", problem)) == {
        corrupted_key,
        build_storage_key(deleted.storage_key, 0),
    }
    restore_backup(target, path)
    assert read_rows(target) == read_rows(source.site.settings)


@pytest.mark.parametrize(
    ("pattern", "damage", "expected"),
    [
        ("benchmarks/*/windows/park.npy", Path.unlink, "windows/park.npy cannot be read"),
        ("benchmarks/*/windows/street.npy", zero_block, "SHA-256 of windows/street.npy"),
        ("benchmarks/*/train.npz", zero_block, "SHA-256 of train.npz"),
        ("benchmarks/*/benchmark.json", Path.unlink, "benchmark.json cannot be read"),
        ("benchmarks/board*", shutil.rmtree, "no longer has: benchmarks/board"),
        ("motion/*/park.npy", Path.unlink, "no longer has: motion/"),
        ("motion/*/park.npy", truncate_file, "no longer has: motion/"),
    ],
)
def test_damage_never_replaces_a_complete_backup(source, backup_path, pattern, damage, expected):
    before = backup_path.read_bytes()
    damage(next(source.home.glob(pattern)))
    run = run_in_process(source, "backup", backup_path)
    assert (run.returncode, expected in run.stderr) == (1, True), run.stderr
    assert backup_path.read_bytes() == before


def test_empty_database_never_replaces_a_complete_backup(source, backup_path):
    before = backup_path.read_bytes()
    source.site.engine.dispose()
    (source.home / "motionboard.db").write_bytes(b"")
    assert "is empty" in run_in_process(source, "backup", backup_path).stderr
    # Starting the site creates the tables again.
    upgrade_schema(source.site.engine)
    error = run_in_process(source, "backup", backup_path).stderr
    assert "has no submissions" in error
    assert "3 rows of submissions" in error
    assert backup_path.read_bytes() == before


def test_backup_repairs_benchmark_from_bucket_or_is_incomplete(backup_path, s3, tmp_path):
    restore_backup(
        settings := Settings(home=tmp_path / "t", storage_url=s3.create_bucket()), backup_path
    )
    zero_block(path := next(settings.home.glob("benchmarks/*/windows/park.npy")))
    assert write_backup(Site(settings), backup_path).problems == []

    before, site = backup_path.read_bytes(), Site(settings)
    # Each backup command is a new process, whose repairs are not throttled yet.
    benchmark_sync._repair_throttles.clear()
    zero_block(path)
    [key] = (key for key, _ in site.storage.list_files("benchmarks/") if key.endswith("park.npy"))
    site.storage.put(key, path)
    written, _, [problem] = write_backup(site, backup_path)
    assert "windows/park.npy is missing or changed in the bucket" in problem
    assert backup_path.read_bytes() == before
    with pytest.raises(DamagedBenchmark, match=r"park\.npy"):
        benchmark_sync.verify_published(site.storage, key.split("/")[1])
    restore_backup(Settings(home=tmp_path / "u", storage_url=s3.create_bucket()), written)


def rewrite_archive(path, change):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    change(members, manifest := json.loads(members["backup.json"]))
    with zipfile.ZipFile(changed := path.with_name("changed.zip"), "w") as new:
        for name, content in (members | {"backup.json": json.dumps(manifest)}).items():
            new.writestr(name, content)
    return changed.read_bytes()


def test_restore_of_invalid_archive_changes_nothing(backup_path, target):
    original = backup_path.read_bytes()
    flipped = bytearray(original)
    flipped[len(original) // 2] ^= 1
    for content, expected_message in [
        (b"", "not a Motionboard backup"),
        (original[: len(original) // 2], "truncated"),
        (original[:-1], "truncated"),
        (flipped, "Bad CRC-32"),
        (
            rewrite_archive(backup_path, lambda members, _: members.pop("tables/users")),
            "do not match its manifest",
        ),
        (
            rewrite_archive(backup_path, lambda members, _: members.update({"motion/1/../x": b""})),
            "outside",
        ),
        (
            rewrite_archive(backup_path, lambda _, manifest: manifest.update(revision="later")),
            "newer",
        ),
        (rewrite_archive(backup_path, lambda _, manifest: manifest.update(format=2)), "newer"),
    ]:
        (bad := backup_path.with_name("bad.zip")).write_bytes(content)
        with pytest.raises(InvalidInput, match=expected_message):
            restore_backup(target, bad)
        assert not target.home.exists()
    for corrupt in (
        lambda members, _: members.update({"tables/users": b""}),
        lambda m, _: m.update({"tables/users": m["tables/users"].replace(b"true", b'"yes"')}),
    ):
        bad.write_bytes(rewrite_archive(backup_path, corrupt))
        with pytest.raises(InvalidInput, match="do not fit"):
            restore_backup(target, bad)
    restore_backup(target, backup_path)


def test_restore_refuses_a_nonempty_site(source, backup_path, target):
    rows, files = read_rows(source.site.settings), read_files(source.site.settings)
    with pytest.raises(Conflict, match="already has files"):
        restore_backup(source.site.settings, backup_path)
    assert (read_rows(source.site.settings), read_files(source.site.settings)) == (rows, files)
    upgrade_schema((site := Site(target)).engine)
    users.add_user(site, "first", PASSWORD)
    with pytest.raises(Conflict, match="already has rows"):
        restore_backup(target, backup_path)
    assert users.get_user(site, "first")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_restore_can_be_repeated_after_a_kill(source, backup_path, target):
    if (pid := os.fork()) == 0:
        try:
            restore_backup(
                target, backup_path, lambda done, _: done == 3 and os.kill(os.getpid(), 9)
            )
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
    restore_backup(target, backup_path)
    assert read_files(target) == read_files(source.site.settings)


def test_restore_can_be_repeated_after_an_outage(source, backup_path, s3, tmp_path, monkeypatch):
    target = Settings(home=tmp_path / "t", storage_url=s3.create_bucket())
    restore_files = restore._restore_files

    def restore_then_fail(site, *arguments):
        restore_files(site, *arguments)
        with s3.simulate_failure("403 Forbidden"):
            restore_files(site, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(restore, "_restore_files", restore_then_fail)
        with pytest.raises(StorageUnavailable):
            restore_backup(target, backup_path)
    assert read_files(target) == {}
    restore_backup(target, backup_path)
    assert read_files(target) == read_files(source.site.settings)


def test_restore_migrates_the_released_schema(source, postgres, tmp_path):
    old, file = Site(Settings(home=tmp_path / "old")), tmp_path / "old.zip"
    rows = read_rows(source.site.settings)
    with old.engine.begin() as connection, zipfile.ZipFile(file, "w") as archive:
        apply_migrations(connection, RELEASED_REVISION)
        tables = backup_format.reflect_tables(connection)
        for name in "users", "boards", "submissions", "evaluations":
            for row in (row._mapping for row in rows[name] if row._mapping.get("owner_id", 1)):
                if row.get("submission_id", source.scored.id) == source.scored.id:
                    values = {c.name: row[c.name] for c in tables[name].c if c.name in row}
                    connection.execute(insert(tables[name]), values)
        backup_format.write_manifest(archive, backup_format.write_tables(archive, connection))
    restore_backup(
        new := Settings(home=tmp_path / "new", database_url=postgres.create_database()), file
    )
    migrated = read_rows(new)
    assert migrated["users"] == rows["users"]
    assert [(row.method, row.anonymous) for row in migrated["submissions"]] == [("Mé", False)]
    assert migrated["evaluations"][0].scores in [row.scores for row in rows["evaluations"]]


@pytest.mark.parametrize("revision", [RELEASED_REVISION, LATEST_REVISION])
def test_backup_leaves_the_schema_unchanged(revision, target, tmp_path):
    upgrade_schema((site := Site(target)).engine, revision)
    run = run_in_process(Installation(site.home), "backup", file := tmp_path / "site.zip")
    assert run.returncode == 0, run.stderr
    with backup_format.open_backup(file) as (_, manifest), site.engine.connect() as connection:
        assert manifest.revision == get_schema_revision(connection) == revision


def test_backup_refuses_a_newer_schema(source, tmp_path):
    with source.site.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = 'later'")
    run = run_in_process(source, "backup", tmp_path / "site.zip")
    assert (run.returncode, "newer Motionboard" in run.stderr) == (1, True)


def test_backup_and_restore_stream_large_files(source, target, tmp_path):
    with (source.home / f"motion/{source.scored.id}/large.npy").open("wb") as stream:
        stream.truncate(size := 64 * 2**20)
    tracemalloc.start()
    try:
        restore_backup(target, write_complete_backup(source.site, tmp_path))
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()
    assert (target.home / f"motion/{source.scored.id}/large.npy").stat().st_size == size
