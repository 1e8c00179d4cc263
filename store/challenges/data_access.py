"""Controls access to a benchmark's licensed motion, its test inputs and its test futures."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from motionboard.evaluator.benchmark import Benchmark, Split
from motionboard.store import audit
from motionboard.store.accounts.users import lock_account
from motionboard.store.boards.phases import describe_opening, get_phase, require_open
from motionboard.store.boards.service import get_board, load_board_benchmark
from motionboard.store.challenges.visibility import can_see_private
from motionboard.store.errors import Forbidden, Unauthenticated
from motionboard.store.evaluations.baselines import ensure_baseline_entries
from motionboard.store.site import Site
from motionboard.store.tables import Board, Grant, User
from motionboard.store.validation import Licence


@dataclass(frozen=True)
class Access:
    motion: bool
    """Whether the training and validation splits are served."""
    inputs: bool
    """Whether the test inputs are served, and so predictions, which can repeat them."""
    futures: bool


def get_access(site: Site, user: User | None, board: Board) -> Access:
    if user and user.is_admin:
        return Access(motion=True, inputs=True, futures=True)
    motion = board.motion_open
    if user and not motion:
        with site.open_read_session() as session:
            motion = session.get(Grant, (user.id, board.id)) is not None
    inputs = motion and not board.inputs_hidden and get_phase(board) != "upcoming"
    # The files of the futures contain the inputs, and per-window errors can encode them.
    futures = motion and board.futures_open and not board.inputs_hidden
    # With the private futures, anyone could work out the private scores.
    if futures and not can_see_private(user, board):
        futures = load_board_benchmark(site, board).private is None
    return Access(motion=motion, inputs=inputs, futures=futures)


def require_access(site: Site, user: User | None, board: Board, *, futures: bool) -> Access:
    access = get_access(site, user, board)
    if not access.motion:
        reason = f"The motion of {board.name} is licensed"
        if user is None:
            raise Unauthenticated(f"{reason}. Log in, or send an API token.")
        raise Forbidden(f"{reason}. To be allowed it, ask {site.settings.contact_text}.")
    if futures and not access.futures:
        raise Forbidden(
            f"The test futures of {board.name}, and what would give them away, are for admins only."
        )
    return access


def are_inputs_hidden(user: User | None, board: Board) -> bool:
    """Return whether the rule `inputs_hidden` applies to `user`.

    It also withholds the per-joint errors, in which a model could encode a pose of its input.
    """
    return board.inputs_hidden and not (user and user.is_admin)


def require_input_access(
    site: Site, user: User | None, board: Board, *, futures: bool = False
) -> Access:
    if are_inputs_hidden(user, board):
        raise Forbidden(
            f"The test inputs of {board.name} are hidden, and so are the predictions for them. "
            "Develop on the validation split, and submit a model or its code."
        )
    access = require_access(site, user, board, futures=futures)
    if not access.inputs:
        opening = describe_opening(board)
        raise Forbidden(f"The test inputs of {board.name} are not served until {opening}.")
    return access


def require_submit_permission(
    site: Site, session: Session, user: User, board: Board, at: datetime | None = None
) -> None:
    """Raise `Forbidden` unless `board` accepts a submission from `user` at the time `at`."""
    require_open(user, board, at)
    needs_grant = board.entry_restricted and not (board.motion_open or user.is_admin)
    if needs_grant and session.get(Grant, (user.id, board.id)) is None:
        raise Forbidden(
            f"{board.name} takes entries only from accounts that may have its motion. To have "
            f"{user.name} allowed, ask {site.settings.contact_text}."
        )


def get_motion_file(
    site: Site, user: User | None, benchmark: Benchmark, split: Split, *, futures: bool
) -> Path:
    require = require_input_access if split == "test" else require_access
    require(site, user, get_board(site, benchmark), futures=futures and split == "test")
    return benchmark.get_download_path(split, futures=futures)


def set_motion_grant(
    site: Site, user: User, benchmark: Benchmark, allowed: bool, *, actor: User | None
) -> None:
    board = ensure_baseline_entries(site, benchmark)
    with site.begin_transaction() as session:
        lock_account(session, user)
        session.execute(delete(Grant).where(Grant.user_id == user.id, Grant.board_id == board.id))
        if allowed:
            session.add(Grant(user_id=user.id, board_id=board.id))
        audit.record_event(
            session, actor, "allow motion" if allowed else "revoke motion", user.name, board.name
        )


def list_grants(site: Site, users: list[User]) -> set[tuple[int, int]]:
    """Return the (user id, board id) pair of each motion grant of `users`."""
    query = select(Grant).where(Grant.user_id.in_([user.id for user in users]))
    with site.open_read_session() as session:
        return {(grant.user_id, grant.board_id) for grant in session.scalars(query)}


def set_licence(site: Site, benchmark: Benchmark, licence: Licence, *, actor: User) -> None:
    _update_board(site, ensure_baseline_entries(site, benchmark), actor, licence=licence.text)


def set_open_access(
    site: Site,
    benchmark: Benchmark,
    *,
    motion: bool | None = None,
    futures: bool | None = None,
    actor: User,
) -> None:
    """Set whether the motion and the test futures are open. None leaves a setting unchanged."""
    settings = {"motion_open": motion, "futures_open": futures}
    values = {name: value for name, value in settings.items() if value is not None}
    _update_board(site, ensure_baseline_entries(site, benchmark), actor, **values)


def _update_board(site: Site, board: Board, actor: User, **values: object) -> None:
    changes = [f"{name}: {new}" for name, new in values.items() if new != getattr(board, name)]
    with site.begin_transaction() as session:
        session.execute(update(Board).where(Board.id == board.id).values(values))
        if changes:
            audit.record_event(session, actor, "change terms", board.name, "; ".join(changes))
