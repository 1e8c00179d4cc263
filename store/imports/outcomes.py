"""Records what an import's job produced. Each write requires the job's lease."""

from typing import Any

from sqlalchemy import update
from sqlalchemy.orm import Session

from motionboard.evaluator.benchmark import Benchmark, get_benchmark_directory, open_benchmark
from motionboard.store import audit
from motionboard.store.errors import Conflict
from motionboard.store.evaluations.baselines import ensure_baseline_entries
from motionboard.store.files import benchmark_sync
from motionboard.store.jobs import leases
from motionboard.store.jobs.leases import Lease
from motionboard.store.site import Site
from motionboard.store.tables import DatasetImport, Job, get_utc_now


def record_values(site: Site, lease: Lease[DatasetImport], **values: object) -> None:
    """Set columns of the import, or raise `LeaseLost` if its job was cancelled or reassigned."""
    renewal = update(Job).where(lease.job_condition).values(heartbeat_at=get_utc_now())
    with site.begin_transaction() as session:
        if session.scalar(renewal.returning(Job.id)) is None:
            raise leases.LeaseLost
        _update_import(session, lease, **values)


def finish_preview(site: Site, lease: Lease[DatasetImport], preview: dict[str, Any]) -> None:
    with site.begin_transaction() as session:
        leases.complete_job(session, lease)
        _update_import(session, lease, status="draft", preview=preview)


def install_benchmark(site: Site, lease: Lease[DatasetImport], imported: Benchmark) -> None:
    """Move `imported` from a temporary home into the site's, publish it and finish the job.

    An attempt that follows an interrupted one finds the same data there, and continues with it.
    """
    name, record = imported.name, lease.subject
    benchmark_sync.sync_benchmark(site, name)
    directory = get_benchmark_directory(site.home, name)
    if directory.exists() and open_benchmark(site.home, name).data_hash != imported.data_hash:
        raise Conflict(f"A different benchmark is already named {name}. Choose another name.")
    record_values(site, lease, data_hash=imported.data_hash)
    if not directory.exists():
        directory.parent.mkdir(exist_ok=True)
        imported.directory.rename(directory)
    benchmark_sync.publish_benchmark(site, name)
    ensure_baseline_entries(site, open_benchmark(site.home, name))
    detail = f"import {record.id}, {record.options['dataset']}, data hash {imported.data_hash[:12]}"
    with site.begin_transaction() as session:
        leases.complete_job(session, lease)
        _update_import(session, lease, preview=None)
        audit.record_event(session, record.started_by, "add benchmark", name, detail)


def _update_import(session: Session, lease: Lease[DatasetImport], **values: object) -> None:
    session.execute(
        update(DatasetImport).where(DatasetImport.id == lease.subject.id).values(values)
    )
