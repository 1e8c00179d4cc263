"""Stores and serves what a run of submitted code prints."""

from pydantic import BaseModel, Field
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from motionboard.store.challenges.data_access import require_access
from motionboard.store.jobs import leases
from motionboard.store.site import Site
from motionboard.store.tables import LogChunk, Run, User
from motionboard.store.training.reproductions import lock_job

# The log is truncated at chunk boundaries, so a chunk is a small part of the limit.
_MIN_CHUNKS_PER_LOG = 16


class RunLog(BaseModel):
    text: str
    skipped_bytes: int = Field(description="The output between `offset` and `text` that is omitted")
    next_offset: int = Field(description="The `offset` that continues after `text`")


def append_log(
    site: Site, lease: leases.Lease[Run], text: str, *, skipped_bytes: int = 0, max_bytes: int
) -> None:
    """Append `text` and keep at most the last `max_bytes`, or raise `LeaseLost`.

    `skipped_bytes` of output before `text` were discarded.
    """
    run_id, chunk_length = lease.subject.id, max_bytes // _MIN_CHUNKS_PER_LOG
    is_own = LogChunk.run_id == run_id
    with site.begin_transaction() as session:
        lock_job(session, lease)
        last = _find_last_chunk(session, run_id)
        offset = (_compute_end_offset(last) if last else 0) + skipped_bytes
        for start in range(0, len(text), chunk_length):
            part = text[start : start + chunk_length]
            session.add(chunk := LogChunk(run_id=run_id, start_offset=offset, text=part))
            offset = _compute_end_offset(chunk)
        session.execute(delete(LogChunk).where(is_own, LogChunk.start_offset < offset - max_bytes))


def read_log(
    site: Site, viewer: User | None, run: Run, offset: int = 0, *, max_bytes: int | None = None
) -> RunLog:
    """Return the log from `offset`, or only about its last `max_bytes`.

    The code can print the training data, so `viewer` needs access to the benchmark's motion.
    """
    require_access(site, viewer, run.board, futures=False)
    query = select(LogChunk).where(LogChunk.run_id == run.id).order_by(LogChunk.start_offset)
    with site.open_read_session() as session:
        start = offset
        if max_bytes and (last := _find_last_chunk(session, run.id)):
            start = max(offset, last.start_offset - max_bytes)
        chunks = session.scalars(query.where(LogChunk.start_offset >= start)).all()
    return RunLog(
        text="".join(chunk.text for chunk in chunks),
        skipped_bytes=chunks[0].start_offset - offset if chunks else 0,
        next_offset=_compute_end_offset(chunks[-1]) if chunks else offset,
    )


def _find_last_chunk(session: Session, run_id: int) -> LogChunk | None:
    query = select(LogChunk).where(LogChunk.run_id == run_id)
    return session.scalar(query.order_by(LogChunk.start_offset.desc()).limit(1))


def _compute_end_offset(chunk: LogChunk) -> int:
    return chunk.start_offset + len(chunk.text.encode())
