"""Submissions and their evaluations."""

from datetime import datetime
from typing import Literal, NotRequired, TypedDict

from sqlalchemy import JSON, ForeignKey, Index, String, false
from sqlalchemy.orm import Mapped, mapped_column, relationship

from motionboard.evaluator.inference_cost import Cost
from motionboard.evaluator.protocol import Values
from motionboard.store.tables.accounts import User
from motionboard.store.tables.base import Base, get_utc_now
from motionboard.store.tables.boards import Board, Team

Status = Literal["queued", "running", "done", "failed", "cancelled"]
Visibility = Literal["public", "private", "withdrawn"]

PENDING: tuple[Status, ...] = ("queued", "running")


class FileRecord(TypedDict):
    """One uploaded file. Its index in `Submission.files` is its name in storage."""

    name: str
    size: int
    sha256: str
    seed: NotRequired[int]
    """The number of the seed that the file belongs to, from 1, if the files were sent as seeds."""
    deleted_at: NotRequired[str]
    """The ISO 8601 time at which retention or an account's deletion removed the file."""


class Submission(Base):
    __tablename__ = "submissions"
    __table_args__ = (Index(None, "board_id", "revision"), Index(None, "owner_id", "created_at"))

    id: Mapped[int] = mapped_column(primary_key=True)
    board_id: Mapped[int] = mapped_column(ForeignKey("boards.id"))
    owner_id: Mapped[int | None] = mapped_column(ForeignKey("users.id"))
    """None for a reference entry."""
    method: Mapped[str]
    description: Mapped[str]
    paper_url: Mapped[str]
    code_url: Mapped[str]
    visibility: Mapped[Visibility] = mapped_column(String)
    status: Mapped[Status] = mapped_column(String, default="queued")
    error: Mapped[str | None]
    verified: Mapped[bool] = mapped_column(default=False)
    storage_key: Mapped[str] = mapped_column("folder")
    files: Mapped[list[FileRecord]] = mapped_column(JSON)
    revision: Mapped[int] = mapped_column(default=0)
    """The board's revision at this entry's last change."""
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    team_id: Mapped[int | None] = mapped_column(ForeignKey("teams.id"), index=True)
    checkpoint: Mapped[bool] = mapped_column(server_default=false())
    """Whether its files are a model: weights, ONNX graphs or a code package."""
    is_code: Mapped[bool] = mapped_column(server_default=false())
    """Whether its files are a code package."""
    reproduced: Mapped[bool] = mapped_column(server_default=false())
    """Whether the site trains its code. It has the level "reproduced" once it is `verified`."""
    anonymous: Mapped[bool] = mapped_column(server_default=false())
    anonymous_at_close: Mapped[bool | None]
    """The value of `anonymous` at the close, if it changed later. The final ranking uses it."""
    hidden_because: Mapped[str | None]
    """Set by an admin. Its owner cannot undo it."""
    final: Mapped[bool] = mapped_column(server_default=false())
    """Whether its owner has chosen it for the final ranking."""
    is_eligible: Mapped[bool] = mapped_column("contends", server_default=false())
    """Whether it is public or, after the board's close, was public at the close."""
    by_admin: Mapped[bool] = mapped_column(server_default=false())
    """Admins have the ground truth and no quota, so the final ranking excludes their entries."""
    extra: Mapped[bool] = mapped_column(server_default=false())
    """Whether it is charged to granted attempts, and not to the quota."""
    server_fault: Mapped[bool] = mapped_column(server_default=false())
    """Whether it failed by a server error. It then uses no quota and retains its files."""
    rescoring_error: Mapped[str | None]
    mail_pending: Mapped[bool] = mapped_column("mail_owed", server_default=false(), index=True)
    """Whether its outcome has yet to be emailed to its owner."""
    request_key: Mapped[str | None]
    """A digest of the idempotency key and content, which identifies a repeated request."""

    # No inner join: under a run's outer one, SQLite would make it for every submission.
    board: Mapped[Board] = relationship(lazy="joined")
    owner: Mapped[User | None] = relationship(lazy="joined")
    team: Mapped[Team | None] = relationship(lazy="joined")

    @property
    def late(self) -> bool:
        """Whether a participant submitted it after the close."""
        closes_at = self.board.closes_at
        return bool(self.owner_id and closes_at and self.created_at >= closes_at)

    @property
    def seeds(self) -> bool:
        """Whether its owner sent the files as seeds."""
        return any("seed" in file for file in self.files)


class Evaluation(Base):
    """One scoring of a submission. The leaderboard uses the latest.

    The private partition's scores are in a separate row, so that public queries cannot expose them.
    """

    __tablename__ = "evaluations"

    id: Mapped[int] = mapped_column(primary_key=True)
    submission_id: Mapped[int] = mapped_column(ForeignKey("submissions.id"), index=True)
    scores: Mapped[Values] = mapped_column(JSON)
    scores_by_seed: Mapped[list[Values] | None] = mapped_column(JSON(none_as_null=True))
    """The scores of each seed, if `scores` is the mean over several seeds."""
    cost: Mapped[Cost | None] = mapped_column(JSON(none_as_null=True))
    """The inference cost, if the site ran the model."""
    notes: Mapped[list[str]] = mapped_column(JSON)
    data_hash: Mapped[str]
    file_hash: Mapped[str]
    code_version: Mapped[str]
    protocol_version: Mapped[int]
    seed: Mapped[int | None]
    device: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    window_errors: Mapped[bytes] = mapped_column(deferred=True)
    """An .npz file, stored in the row so that it commits with the scores."""
    recording_means: Mapped[bytes | None]
    """`Benchmark.recording_means` as little-endian float64, in `protocol_version`'s rows."""
    plausibility: Mapped[Values | None] = mapped_column(JSON(none_as_null=True))
    joint_errors: Mapped[Values | None] = mapped_column(JSON(none_as_null=True))
    """The analysis job writes `plausibility` and `joint_errors`, and the viewer's files."""
    public_evaluation_id: Mapped[int | None] = mapped_column(
        "twin_id", ForeignKey("evaluations.id"), unique=True
    )
    """For the private partition's row, the public row of the same scoring."""

    submission: Mapped[Submission] = relationship(lazy="raise")
