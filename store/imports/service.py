"""Creates, restarts, cancels and reports imports."""

import hashlib
from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field
from sqlalchemy import select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from motionboard.evaluator.benchmark import get_benchmark_directory
from motionboard.evaluator.errors import NotFound
from motionboard.store import audit
from motionboard.store.errors import Conflict, InvalidInput
from motionboard.store.files import benchmark_sync, garbage_collection
from motionboard.store.imports import host_directories
from motionboard.store.imports.files import RETENTION, DatasetFiles
from motionboard.store.imports.options import ImportOptions
from motionboard.store.jobs import queue as job_queue
from motionboard.store.site import Site
from motionboard.store.storage.base import StorageUnavailable
from motionboard.store.tables import (
    IMPORT_QUEUE,
    MAX_ID,
    PENDING,
    SCORE_QUEUE,
    DatasetImport,
    ImportStatus,
    Job,
    User,
    get_utc_now,
)

_RESTARTABLE_STATUSES = "draft", "failed"


class ImportReport(BaseModel):
    id: int
    status: ImportStatus = Field(description="A draft has been previewed, and waits to be started")
    options: ImportOptions
    directory: str | None = Field(description="The source, under the host's datasets directory")
    files: list[str] = Field(description="The names of the uploaded files")
    fraction_done: float | None
    notes: list[str]
    error: str | None
    can_restart: bool
    started_by: str
    started_at: datetime


def create_import(
    site: Site,
    admin: User,
    options: ImportOptions,
    *,
    directory: str | None = None,
    files: DatasetFiles | None = None,
    idempotency_key: str | None = None,
) -> DatasetImport:
    """Queue an import of `files`, or of `directory` under the host's datasets directory.

    A request that repeats the `idempotency_key`, the options and the source of an earlier one
    returns that import.
    """
    records = files.records if files else []
    if bool(directory) == bool(records):
        raise InvalidInput("files: Send the dataset's files or name a `directory`, but not both.")
    identity = ascii((admin.id, idempotency_key, options, directory, records))
    request_key = hashlib.sha256(identity.encode()).hexdigest() if idempotency_key else None
    try:
        check_name_available(site, options.name)
        if directory:
            host_directories.resolve_directory(site.settings, directory)
        prefix = files.store_files() if files and records else None
        with site.begin_transaction() as session:
            record = DatasetImport(
                started_by_id=admin.id,
                request_key=request_key,
                options=options.model_dump(),
                directory=directory or None,
                files=records,
                storage_key=prefix,
            )
            session.add(record)
            session.flush()
            _enqueue_import(session, admin, record.id, options)
            if prefix and not garbage_collection.release_file_lease(session.connection(), prefix):
                raise StorageUnavailable("the file lease expired")
    except Conflict, IntegrityError:
        with site.open_read_session() as session:
            repeated = select(DatasetImport).where(DatasetImport.request_key == request_key)
            if request_key and (earlier := session.scalar(repeated)):
                return earlier
        raise
    job_queue.notify_workers(site, SCORE_QUEUE, IMPORT_QUEUE)
    return get_import(site, record.id)


def restart_import(site: Site, admin: User, import_id: int, options: ImportOptions) -> None:
    """Queue a draft or a failed import with new `options`. Repeating the request does nothing."""
    record = get_import(site, import_id)
    if can_restart(record):
        # An import that failed after it installed its benchmark may complete under that name.
        if not (record.data_hash and options.name == record.options["name"]):
            check_name_available(site, options.name, import_id)
        restart = update(DatasetImport).where(
            DatasetImport.id == import_id,
            DatasetImport.status.in_(_RESTARTABLE_STATUSES),
            DatasetImport.storage_key.is_not(None) | DatasetImport.directory.is_not(None),
        )
        values: dict[str, object] = {
            "status": "queued",
            "error": None,
            "notes": [],
            "started_at": get_utc_now(),
        }
        restart = restart.values(
            preview=None, started_by_id=admin.id, options=options.model_dump(), **values
        )
        with site.begin_transaction() as session:
            if session.scalar(restart.returning(DatasetImport.id)):
                _enqueue_import(session, admin, import_id, options)
        job_queue.notify_workers(site, SCORE_QUEUE, IMPORT_QUEUE)
        return
    if record.status in _RESTARTABLE_STATUSES:
        raise Conflict(
            f"The files of import {import_id} were deleted after {RETENTION.days} days. Upload "
            "them again."
        )
    if record.status == "cancelled" or get_options(record) != options:
        raise Conflict(f"Import {import_id} is {record.status}, so these options were not applied.")


def cancel_import(site: Site, admin: User, import_id: int) -> None:
    """Stop the job, or discard a draft or a failed import. Repeating the request does nothing."""
    record = get_import(site, import_id)
    is_this = DatasetImport.id == import_id
    with site.begin_transaction() as session:
        had_job = job_queue.close_job(session, Job.import_id == import_id, "cancelled")
        discard = update(DatasetImport).where(
            is_this, DatasetImport.status.in_(_RESTARTABLE_STATUSES)
        )
        is_discarded = session.scalar(
            discard.values(status="cancelled").returning(DatasetImport.id)
        )
        if session.scalar(select(DatasetImport.data_hash).where(is_this)) and not is_discarded:
            raise Conflict(f"Import {import_id} has already added its benchmark.")
        if had_job or is_discarded:
            session.execute(update(DatasetImport).where(is_this).values(preview=None))
            name = record.options["name"]
            audit.record_event(session, admin, "cancel import", name, f"import {import_id}")


def check_name_available(site: Site, name: str, import_id: int | None = None) -> None:
    """Raise `Conflict` if a benchmark, or a pending import other than `import_id`, has `name`."""
    benchmark_sync.sync_benchmark(site, name)
    if get_benchmark_directory(site.home, name).exists():
        raise Conflict(f"name: A benchmark is already named {name}. Choose another name.")
    with site.open_read_session() as session:
        for other in session.scalars(
            select(DatasetImport).where(DatasetImport.status.in_(PENDING))
        ):
            if other.id != import_id and other.options["name"] == name:
                raise Conflict(f"name: Import {other.id} is already adding {name}.")


def get_import(site: Site, import_id: int) -> DatasetImport:
    with site.open_read_session() as session:
        if 0 < import_id <= MAX_ID and (record := session.get(DatasetImport, import_id)):
            return record
    raise NotFound(f"There is no import {import_id}.")


def list_imports(site: Site, *, offset: int = 0, limit: int) -> list[DatasetImport]:
    query = select(DatasetImport).order_by(DatasetImport.id.desc()).offset(offset).limit(limit)
    with site.open_read_session() as session:
        return list(session.scalars(query))


def get_options(record: DatasetImport) -> ImportOptions:
    # Not validated again, since a later release may lack the preset.
    return ImportOptions.model_construct(**record.options)


def get_preview(site: Site, record: DatasetImport) -> dict[str, Any] | None:
    with site.open_read_session() as session:
        query = select(DatasetImport.preview).where(DatasetImport.id == record.id)
        preview: dict[str, Any] | None = session.scalar(query)
    return preview


def can_restart(record: DatasetImport) -> bool:
    return record.status in _RESTARTABLE_STATUSES and bool(record.directory or record.storage_key)


def build_report(site: Site, record: DatasetImport) -> ImportReport:
    with site.open_read_session() as session:
        fraction_done = job_queue.get_fraction_done(session, record)
    return ImportReport(
        id=record.id,
        status=record.status,
        options=get_options(record),
        directory=record.directory,
        files=[file["name"] for file in record.files],
        fraction_done=fraction_done,
        notes=record.notes,
        error=record.error,
        can_restart=can_restart(record),
        started_by=record.started_by.name,
        started_at=record.started_at,
    )


def _enqueue_import(session: Session, admin: User, import_id: int, options: ImportOptions) -> None:
    job_queue.enqueue_job(session, "import", import_id, IMPORT_QUEUE)
    if not options.preview:
        detail = f"import {import_id}, {options.dataset}"
        audit.record_event(session, admin, "start import", options.name, detail)
