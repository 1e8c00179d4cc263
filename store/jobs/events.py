"""Structured log records for the events in a job's lifecycle."""

import logging
import os
import socket

from motionboard.store.tables import JobKind

_INFO_EVENTS = ("claimed", "done", "refused", "given_back", "dropped")

_log = logging.getLogger("motionboard.jobs")


def get_worker_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def log_event(event: str, kind: JobKind, record_id: int | None, **fields: object) -> None:
    """Log `event`. `record_id` is the ID of a run, of an import or else of a submission."""
    record = {"training": "run", "import": "import"}.get(kind, "submission")
    _log.log(
        logging.INFO if event in _INFO_EVENTS else logging.WARNING,
        f"The {kind} of {record} {record_id}: {event}. {fields.get('reason', '')}".strip(),
        extra={"event": f"job.{event}", "kind": kind, record: record_id, **fields},
    )
