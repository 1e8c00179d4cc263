"""Boards with their rules, teams, access grants and quota records."""

from datetime import datetime

from sqlalchemy import ForeignKey, Index, String, UniqueConstraint, false
from sqlalchemy.orm import Mapped, mapped_column

from motionboard.reporting.levels import RequiredLevel
from motionboard.store.tables.base import Base, get_utc_now


class Board(Base):
    """A benchmark's leaderboard. Different data under the same name gets a different board."""

    __tablename__ = "boards"
    __table_args__ = (UniqueConstraint("name", "data_hash"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    data_hash: Mapped[str]
    motion_open: Mapped[bool]
    futures_open: Mapped[bool]
    revision: Mapped[int] = mapped_column(default=0)
    """Incremented at each change to an entry, so that processes can detect a stale cache."""
    has_parameter_free_baselines: Mapped[bool] = mapped_column(
        "has_weightless", server_default=false()
    )
    title: Mapped[str] = mapped_column(server_default="")
    description: Mapped[str] = mapped_column(server_default="")
    """Markdown."""
    archived: Mapped[bool] = mapped_column(server_default=false())
    deleted_at: Mapped[datetime | None]
    """A deleted benchmark's rows are blanked and retained, so that no id is ever reused."""
    licence: Mapped[str] = mapped_column(server_default="")
    """The data's licence terms and attribution, as written by the host."""
    opens_at: Mapped[datetime | None]
    closes_at: Mapped[datetime | None]
    accepts_late_entries: Mapped[bool] = mapped_column(server_default=false())
    """Whether entries are accepted after `closes_at`, outside the final ranking."""
    scores_per_day: Mapped[int | None]
    """None means that the site's setting applies."""
    scores_in_total: Mapped[int | None]
    required_level: Mapped[RequiredLevel] = mapped_column(String, server_default="predictions")
    inputs_hidden: Mapped[bool] = mapped_column(server_default=false())
    """Whether only admins get the test inputs, and whatever is derived from single windows."""
    final_entries: Mapped[int] = mapped_column(server_default="1")
    team_size: Mapped[int] = mapped_column(server_default="10")
    entry_restricted: Mapped[bool] = mapped_column(server_default=false())
    """Whether submitting requires `opens_at` to be set and the account to have motion access."""

    # Resource limits of the models that the site runs. None means that the site's default applies.
    seconds_per_window: Mapped[float | None]
    memory_mb: Mapped[int | None]
    device_memory_mb: Mapped[int | None]
    thread_count: Mapped[int | None]
    disk_mb: Mapped[int | None]
    log_kb: Mapped[int | None]
    training_minutes: Mapped[int | None]
    """The time limit for training one seed."""
    training_budget_minutes: Mapped[int | None]
    """The training time that one account or team may use."""

    @property
    def min_level(self) -> RequiredLevel:
        """The lowest level that is accepted and ranked. Hidden inputs exclude prediction files."""
        excludes_files = self.inputs_hidden and self.required_level == "predictions"
        return "verified" if excludes_files else self.required_level


class Grant(Base):
    """An account's permission to download a benchmark's licensed motion."""

    __tablename__ = "grants"

    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"), primary_key=True)
    board_id: Mapped[int] = mapped_column(ForeignKey("boards.id"), primary_key=True)


class Team(Base):
    """Accounts that enter one board together, under one name and with one quota."""

    __tablename__ = "teams"
    __table_args__ = (UniqueConstraint("board_id", "name_key"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    board_id: Mapped[int] = mapped_column(ForeignKey("boards.id"))
    name: Mapped[str]
    name_key: Mapped[str]
    code: Mapped[str] = mapped_column(unique=True)
    """The secret with which an account joins the team."""


class Membership(Base):
    __tablename__ = "memberships"

    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"), primary_key=True)
    board_id: Mapped[int] = mapped_column(ForeignKey("boards.id"), primary_key=True)
    team_id: Mapped[int] = mapped_column(ForeignKey("teams.id"), index=True)


class ExtraScores(Base):
    """Attempts that an admin has granted beyond the quota. An account's team shares them."""

    __tablename__ = "extra_scores"

    id: Mapped[int] = mapped_column(primary_key=True)
    board_id: Mapped[int] = mapped_column(ForeignKey("boards.id"))
    owner_id: Mapped[int] = mapped_column(ForeignKey("users.id"), index=True)
    count: Mapped[int]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)


class RefusedUpload(Base):
    """An upload that was refused before it became a submission."""

    __tablename__ = "refused_uploads"
    __table_args__ = (Index(None, "owner_id", "created_at"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    board_id: Mapped[int] = mapped_column(ForeignKey("boards.id"))
    owner_id: Mapped[int] = mapped_column(ForeignKey("users.id"))
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
