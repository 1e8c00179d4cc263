"""The status records through which workers report that they are alive."""

import shutil
from collections.abc import Sequence
from datetime import datetime, timedelta

from pydantic import BaseModel, Field
from sqlalchemy import delete

from motionboard.store.jobs.events import get_worker_name
from motionboard.store.site import Site
from motionboard.store.tables import WorkerRecord, get_utc_now
from motionboard.version import __version__

REPORT_INTERVAL_S = 5
LIVENESS_TIMEOUT = timedelta(seconds=3 * REPORT_INTERVAL_S)
"""A worker that has not reported for this long is considered dead."""

_RECORD_RETENTION = timedelta(hours=1)


class DeviceStatus(BaseModel):
    device: str = Field(description="cpu, cuda or cuda:N")
    cpu_fallback_reason: str | None = Field(
        default=None, description="Why a worker with `--device auto` runs models on the CPU"
    )
    device_error: str | None = Field(
        default=None, description="Why a worker that requires a GPU accepts no job"
    )
    gpu_name: str | None = None
    gpu_memory_used_bytes: int | None = Field(default=None, description="By all processes")
    gpu_memory_total_bytes: int | None = None


class CodeSupport(BaseModel):
    libraries: dict[str, str] = Field(default={}, description="The versions that code can import")
    sandbox_error: str | None = Field(default=None, description="Why it cannot confine a model")


def register_worker(
    site: Site,
    queues: Sequence[str],
    status: DeviceStatus,
    started_at: datetime,
    code_support: CodeSupport | None = None,
) -> None:
    attributes = status.model_dump() | (code_support or CodeSupport()).model_dump()
    free_bytes = shutil.disk_usage(site.home).free
    record = WorkerRecord(
        name=get_worker_name(),
        queues=list(queues),
        attributes={**attributes, "version": __version__, "free_disk_bytes": free_bytes},
        started_at=started_at,
        seen_at=get_utc_now(),
    )
    with site.begin_transaction() as session:
        session.execute(
            delete(WorkerRecord).where(WorkerRecord.seen_at < get_utc_now() - _RECORD_RETENTION)
        )
        session.merge(record)


def unregister_worker(site: Site) -> None:
    with site.begin_transaction() as session:
        session.execute(delete(WorkerRecord).where(WorkerRecord.name == get_worker_name()))
