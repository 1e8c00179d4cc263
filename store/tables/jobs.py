"""Training runs and their logs, jobs, steering requests and worker records."""

from datetime import datetime
from typing import Any, ClassVar, Literal

from sqlalchemy import JSON, BigInteger, ForeignKey, Index, String, case, false, func
from sqlalchemy.orm import Mapped, column_property, mapped_column, relationship

from motionboard.store.tables.accounts import User
from motionboard.store.tables.base import Base, get_utc_now
from motionboard.store.tables.boards import Board
from motionboard.store.tables.submissions import Status, Submission

SCORE_QUEUE, INFER_QUEUE, TRAIN_QUEUE = "score", "infer", "train"
IMPORT_QUEUE = "import"
"""Each worker of the score queue serves this one too, on another thread."""

JobKind = Literal["scoring", "analysis", "training", "import"]


class Run(Base):
    """One training of a reference baseline or of submitted code, with each seed in turn.

    A reproduction, which is a run of submitted code, has its `submission` from the start. It shares
    that submission's `storage_key`, and adds one file to it for each finished seed.
    """

    __tablename__ = "runs"
    __table_args__ = (Index(None, "participant_key", "leased_at"),)

    CODE_MODEL: ClassVar = "code"
    """The `model` of every reproduction."""

    id: Mapped[int] = mapped_column(primary_key=True)
    board_id: Mapped[int] = mapped_column(ForeignKey("boards.id"))
    started_by_id: Mapped[int] = mapped_column(ForeignKey("users.id"))
    model: Mapped[str]
    settings: Mapped[dict[str, float]] = mapped_column(JSON)
    seeds: Mapped[list[int]] = mapped_column(JSON)
    status: Mapped[Status] = mapped_column(String, default="queued")
    """The status of training alone. `submission` has the status of scoring its weights."""
    error: Mapped[str | None]
    storage_key: Mapped[str] = mapped_column("folder")
    progress: Mapped[list[dict[str, Any]]] = mapped_column(JSON, default=list)
    submission_id: Mapped[int | None] = mapped_column(ForeignKey("submissions.id"), unique=True)
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    source_hash: Mapped[str | None]
    """Set for a reproduction. It is empty once the author's account is deleted."""
    source_archive: Mapped[bytes | None] = mapped_column(deferred=True)
    """A reproduction's package, as `CodePackage.write_archive` writes it."""
    participant_key: Mapped[int] = mapped_column(server_default="0")
    """The account or team that the run is scheduled under, or 0 for the site."""
    leased_at: Mapped[datetime | None]
    """The start of the latest attempt."""
    finished_seconds: Mapped[float] = mapped_column(server_default="0")
    """The training time of a reproduction's finished seeds."""
    attempt_seconds: Mapped[float] = mapped_column(server_default="0")
    """The training time of its current seed. A retry resets it, which refunds that time."""

    board: Mapped[Board] = relationship(lazy="joined", innerjoin=True)
    started_by: Mapped[User] = relationship(lazy="joined", innerjoin=True)
    submission: Mapped[Submission | None] = relationship(lazy="joined")

    @property
    def is_reproduction(self) -> bool:
        return self.source_hash is not None


class LogChunk(Base):
    """A part of what a reproduction printed. The oldest parts are deleted at the size limit."""

    __tablename__ = "log_chunks"

    run_id: Mapped[int] = mapped_column(ForeignKey("runs.id"), primary_key=True)
    start_offset: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    """The number of UTF-8 bytes that precede `text` in the whole log."""
    text: Mapped[str]


class Job(Base):
    """A pending job. The row is deleted in the transaction that records its outcome."""

    __tablename__ = "jobs"

    id: Mapped[int] = mapped_column(primary_key=True)
    submission_id: Mapped[int | None] = mapped_column(ForeignKey("submissions.id"), unique=True)
    run_id: Mapped[int | None] = mapped_column(ForeignKey("runs.id"), unique=True)
    evaluation_id: Mapped[int | None] = mapped_column(ForeignKey("evaluations.id"), unique=True)
    """Set for an analysis, which waits for all other jobs in the queue."""
    import_id: Mapped[int | None] = mapped_column(ForeignKey("imports.id"), unique=True)
    queue: Mapped[str]
    attempts: Mapped[int] = mapped_column(default=0)
    lease_token: Mapped[str | None] = mapped_column("claim", unique=True)
    heartbeat_at: Mapped[datetime | None]
    fraction_done: Mapped[float | None]
    is_rescore: Mapped[bool] = mapped_column("again", server_default=false())
    """Whether the submission already has scores. A rescore has the priority of an analysis."""
    is_short: Mapped[bool] = mapped_column("quick", server_default=false())
    """Whether the job may run on the thread that each worker reserves for short jobs."""
    worker: Mapped[str | None]
    """The name of the worker that holds the lease."""
    created_at: Mapped[datetime | None] = mapped_column(default=get_utc_now)

    # Derived from the four foreign keys, of which exactly one is set.
    # In RETURNING, SQLite 3.40 (Debian 12) evaluates IS NOT NULL as true even for NULL.
    kind: Mapped[JobKind] = column_property(
        case(
            (run_id > 0, "training"),
            (evaluation_id > 0, "analysis"),
            (import_id > 0, "import"),
            else_="scoring",
        )
    )
    subject_id: Mapped[int] = column_property(
        func.coalesce(submission_id, run_id, evaluation_id, import_id)
    )


class Steering(Base):
    """A request to move a predicted future along its model's directions, stored for a minute."""

    __tablename__ = "steerings"

    id: Mapped[int] = mapped_column(primary_key=True)
    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"), index=True)
    submission_id: Mapped[int] = mapped_column(ForeignKey("submissions.id"))
    request: Mapped[dict[str, Any]] = mapped_column(JSON)
    status: Mapped[Status] = mapped_column(String, default="queued")
    error: Mapped[str | None]
    future: Mapped[bytes | None]
    """Little-endian float32."""
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)

    submission: Mapped[Submission] = relationship(lazy="raise")


class WorkerRecord(Base):
    """A worker's latest status report."""

    __tablename__ = "workers"

    name: Mapped[str] = mapped_column(primary_key=True)
    queues: Mapped[list[str]] = mapped_column(JSON)
    attributes: Mapped[dict[str, Any]] = mapped_column("facts", JSON)
    started_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    seen_at: Mapped[datetime] = mapped_column(default=get_utc_now)
