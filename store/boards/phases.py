"""The phases in which a board does and does not accept submissions."""

from datetime import UTC, datetime
from typing import Literal

from motionboard.store.errors import Forbidden
from motionboard.store.tables import Board, User, get_utc_now

Phase = Literal["upcoming", "open", "closed"]


def get_phase(board: Board, at: datetime | None = None) -> Phase:
    at = at or get_utc_now()
    if board.closes_at and at >= board.closes_at:
        return "closed"
    if board.opens_at is None:
        return "upcoming" if board.entry_restricted else "open"
    return "upcoming" if at < board.opens_at else "open"


def describe_opening(board: Board) -> str:
    """Return the words that follow "until" in a message about an upcoming `board`."""
    if board.opens_at:
        return format_utc_time(board.opens_at)
    return (
        "an admin opens it, under Admin > Benchmarks or with "
        f"`motionboard rules {board.name} --opens-at now`"
    )


def require_open(user: User, board: Board, at: datetime | None = None) -> None:
    """Raise `Forbidden` unless `user` may submit at time `at`. The schedule binds no admin."""
    require_not_archived(board)
    phase = "open" if user.is_admin else get_phase(board, at)
    if phase == "upcoming":
        raise Forbidden(f"{board.name} takes no entries until {describe_opening(board)}.")
    if phase == "closed" and not board.accepts_late_entries:
        raise Forbidden(
            f"{board.name} closed at {format_utc_time(board.closes_at)}. It accepts only uploads "
            "that were complete by then."
        )


def require_not_archived(board: Board) -> None:
    if board.archived:
        raise Forbidden(f"{board.name} is archived, so it accepts no entries.")


def require_not_closed(user: User, board: Board, consequence: str) -> None:
    """Forbid a change that could alter the final ranking after the close, except to admins."""
    if get_phase(board) == "closed" and not user.is_admin:
        raise Forbidden(f"{board.name} has closed, so {consequence}.")


def format_utc_time(time: datetime | None) -> str:
    if time is None:
        return ""
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S}".removesuffix(":00") + " UTC"
