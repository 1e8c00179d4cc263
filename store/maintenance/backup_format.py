"""A backup's format: a zip file of `backup.json`, each table's rows, and files under their keys.

A row is a line of JSON, followed by the bytes of its binary columns, whose lengths it gives.
"""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

from pydantic import BaseModel
from sqlalchemy import (
    JSON,
    Connection,
    DateTime,
    LargeBinary,
    MetaData,
    Table,
    Text,
    cast,
    column,
    insert,
    select,
    table,
)

from motionboard.evaluator.benchmark import NAME_PATTERN
from motionboard.store.errors import InvalidInput
from motionboard.store.storage.base import BLOCK_BYTES, is_safe_relative_path
from motionboard.store.tables import (
    Base,
    FormReceipt,
    Steering,
    UnreferencedFile,
    WorkerRecord,
    get_utc_now,
)
from motionboard.version import __version__

FORMAT_VERSION = 1
REVISION_TABLE = "alembic_version"
TRANSIENT_TABLES = {
    REVISION_TABLE,
    *(model.__tablename__ for model in (FormReceipt, UnreferencedFile, Steering, WorkerRecord)),
}
"""Tables that are not backed up, since their rows are valid only in this installation."""

_MANIFEST_NAME = "backup.json"
_TABLES_PREFIX = "tables/"
_BATCH_BYTES = 4 * 2**20
_BATCH_ROWS = 50


class Manifest(BaseModel):
    format: int = FORMAT_VERSION
    release: str = __version__
    made_at: datetime
    revision: str
    columns: dict[str, list[str]]
    rows: dict[str, int]
    files: int = 0


def create_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    return archive.open(name, "w", force_zip64=True)


def reflect_tables(connection: Connection) -> dict[str, Table]:
    (schema := MetaData()).reflect(connection)
    return dict(schema.tables)


def write_tables(archive: zipfile.ZipFile, connection: Connection) -> Manifest:
    tables = reflect_tables(connection)
    revision = connection.execute(select(tables[REVISION_TABLE])).scalar_one()
    manifest = Manifest(made_at=get_utc_now(), revision=revision, columns={}, rows={})
    for name in sorted(tables.keys() & Base.metadata.tables.keys() - TRANSIENT_TABLES):
        source = tables[name]
        # JSON is saved as text, which distinguishes a JSON null from SQL NULL.
        query = select(*(cast(c, Text) if isinstance(c.type, JSON) else c for c in source.c))
        query = query.order_by(*source.primary_key).execution_options(yield_per=_BATCH_ROWS)
        manifest.columns[name], manifest.rows[name] = source.c.keys(), 0
        with create_member(archive, _TABLES_PREFIX + name) as stream:
            for row in connection.execute(query):
                line = json.dumps(list(row), default=_encode_cell).encode() + b"\n"
                stream.write(b"".join([line, *(cell for cell in row if isinstance(cell, bytes))]))
                manifest.rows[name] += 1
    return manifest


def write_manifest(archive: zipfile.ZipFile, manifest: Manifest) -> None:
    manifest.files = len(list_stored_keys(archive))
    archive.writestr(_MANIFEST_NAME, manifest.model_dump_json(indent=1))


def load_table(
    archive: zipfile.ZipFile, connection: Connection, target: Table, names: list[str]
) -> None:
    types = [target.c[name].type for name in names]
    columns = (
        column(n, None if isinstance(t, JSON) else t) for n, t in zip(names, types, strict=True)
    )
    statement = insert(table(target.name, *columns))
    with archive.open(_TABLES_PREFIX + target.name) as stream:
        while True:
            batch, end = [], stream.tell() + _BATCH_BYTES
            while stream.tell() < end and (line := stream.readline()):
                cells = zip(names, types, json.loads(line), strict=True)
                decoded_row = {
                    name: _decode_cell(column_type, cell, stream)
                    for name, column_type, cell in cells
                }
                batch.append(decoded_row)
            if not batch:
                return
            connection.execute(statement, batch)


def list_stored_keys(archive: zipfile.ZipFile) -> list[str]:
    return [
        n for n in archive.namelist() if n != _MANIFEST_NAME and not n.startswith(_TABLES_PREFIX)
    ]


@contextmanager
def open_backup(path: Path) -> Iterator[tuple[zipfile.ZipFile, Manifest]]:
    """Yield the archive and its manifest, after validating every member's name and checksum."""
    with path.open("rb") as stream:
        try:
            archive = zipfile.ZipFile(stream)
            manifest = _validate_archive(archive)
        except InvalidInput:
            raise
        except Exception as error:
            raise InvalidInput(
                f"{path} is damaged, truncated or not a Motionboard backup ({str(error)[:200]})."
            ) from None
        yield archive, manifest


def build_newer_release_error(release: object) -> InvalidInput:
    return InvalidInput(
        f"This backup was made by a newer Motionboard ({release}). Upgrade this one."
    )


def read_manifest(archive: zipfile.ZipFile) -> Manifest:
    fields = json.loads(archive.read(_MANIFEST_NAME))
    if fields["format"] > FORMAT_VERSION:
        raise build_newer_release_error(fields.get("release"))
    return Manifest.model_validate(fields)


def _validate_archive(archive: zipfile.ZipFile) -> Manifest:
    manifest, keys = read_manifest(archive), list_stored_keys(archive)
    for key in keys:
        prefix, directory, *rest = [*key.split("/"), ""]
        is_known = prefix in ("submissions", "motion", "benchmarks") and NAME_PATTERN.fullmatch(
            directory
        )
        if not (is_known and len(rest) > 1 and is_safe_relative_path(key)):
            raise InvalidInput(f"This backup names {key!r}, which is outside a site's directories.")
    expected = {_MANIFEST_NAME, *keys, *(_TABLES_PREFIX + name for name in manifest.columns)}
    if sorted(archive.namelist()) != sorted(expected) or len(keys) != manifest.files:
        raise ValueError("its members do not match its manifest")
    for info in archive.infolist():
        with archive.open(info) as stream:
            while stream.read(BLOCK_BYTES):
                pass
    return manifest


def _encode_cell(value: object) -> int | str:
    if isinstance(value, bytes):
        return len(value)
    if isinstance(value, datetime):
        return (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)).isoformat()
    raise TypeError(f"A backup cannot store a value of type {type(value).__name__}")


def _decode_cell(column_type: object, cell: Any, stream: IO[bytes]) -> object:
    if cell is not None and isinstance(column_type, LargeBinary):
        return stream.read(cell)
    if cell is not None and isinstance(column_type, DateTime):
        return datetime.fromisoformat(cell)
    # SQLite stores a NUL in text, and Postgres does not.
    return cell.replace("\0", "\ufffd") if isinstance(cell, str) else cell
