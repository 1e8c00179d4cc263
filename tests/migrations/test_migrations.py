from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, Table, select, text
from sqlalchemy.exc import IntegrityError

from motionboard.migrations import LATEST_REVISION, get_schema_revision, upgrade_schema
from motionboard.migrations.steps import apply_migrations, list_revisions
from motionboard.store.tables import Base, Board, get_utc_now

RELEASED_REVISION = "e2a94c7b1f36"


def drop_schema(installation):
    Base.metadata.drop_all(installation.site.engine)
    with installation.site.begin_transaction() as session:
        session.execute(text("DROP TABLE alembic_version"))


def insert_row(connection, name, values):
    """Insert `values` into the reflected table, with empty values for other required columns."""
    table = Table(name, MetaData(), autoload_with=connection)
    needed = [c for c in table.c if not (c.nullable or c.primary_key or c.name in values)]
    blank = {
        c.name: get_utc_now() if c.name == "created_at" else c.type.python_type() for c in needed
    }
    connection.execute(table.insert().values(blank | values))


def test_latest_revision_matches_the_last_migration():
    assert list_revisions()[0] == LATEST_REVISION


def test_migrations_build_the_schema_of_the_tables(stopped_site):
    with stopped_site.site.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_concurrent_commands_can_migrate_an_empty_database(stopped_site):
    drop_schema(stopped_site)
    stopped_site.site.engine.dispose()
    for file in stopped_site.home.glob("motionboard.db*"):
        file.unlink()
    with ThreadPoolExecutor(4) as pool:
        runs = pool.map(lambda n: stopped_site.run_command("user", "add", f"lab{n}"), range(4))
    assert [run.stderr for run in runs] == [""] * 4


def test_database_of_a_newer_release_is_refused(stopped_site):
    with stopped_site.site.begin_transaction() as session:
        session.execute(text("UPDATE alembic_version SET version_num = 'later'"))
    run = stopped_site.run_command("user", "add", "lab")
    assert (run.returncode, "newer Motionboard" in run.stderr) == (1, True)


def test_upgrade_from_the_released_schema_preserves_rows(stopped_site):
    engine = stopped_site.site.engine
    drop_schema(stopped_site)
    files = [{"name": "sample.npz", "size": 1, "sha256": ""}]
    entry = {"board_id": 1, "owner_id": 1, "visibility": "public", "files": files}
    with engine.begin() as connection:
        apply_migrations(connection, RELEASED_REVISION)
        (schema := MetaData()).reflect(connection)
        for name, values in [
            ("users", {"name": "lab"}),
            ("boards", {"name": "cup"}),
            ("boards", {"name": "models", "verified_only": True}),
            ("submissions", entry | {"method": "Scored", "status": "done"}),
            ("submissions", entry | {"method": "Waiting", "status": "queued"}),
            ("evaluations", {"submission_id": 1, "scores": {"all": {"x": 1.5}}, "notes": []}),
            ("jobs", {"submission_id": 2, "queue": "score"}),
        ]:
            insert_row(connection, name, values)
        tables = [table for name, table in schema.tables.items() if name != "alembic_version"]
        queries = [select(*(c for c in table.c if c.name != "verified_only")) for table in tables]
        before = {query: connection.execute(query).all() for query in queries}

    upgrade_schema(engine)
    with engine.connect() as connection:
        assert get_schema_revision(connection) == LATEST_REVISION
        for query, expected_rows in before.items():
            assert connection.execute(query).all()[: len(expected_rows)] == expected_rows
        levels = connection.scalars(select(Board.required_level).order_by(Board.id)).all()
        assert levels == ["predictions", "verified"]
        with pytest.raises(IntegrityError):
            connection.execute(text("DELETE FROM submissions"))
