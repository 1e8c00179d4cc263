"""Limits how often a participant may submit to a benchmark. Admins have no limit.

Only a revealed score uses the scoring quota. Attempts without a score have a higher limit, which
prevents probing of the leak checks. A pending submission counts in both limits, and a submission
that fails through a server error counts in neither.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from pydantic import BaseModel, Field, computed_field
from sqlalchemy import Integer, cast, func, literal, select, true, union_all
from sqlalchemy.orm import Session

from motionboard.store import audit
from motionboard.store.boards.phases import format_utc_time, get_phase
from motionboard.store.challenges.participants import Participant, get_participant, lock_participant
from motionboard.store.errors import Conflict, InvalidInput, QuotaExceeded
from motionboard.store.settings import Settings
from motionboard.store.site import Site
from motionboard.store.tables import (
    PENDING,
    Board,
    ExtraScores,
    RefusedUpload,
    Submission,
    User,
    get_utc_now,
)

PERIOD = timedelta(hours=24)
MAX_GRANTED_ATTEMPTS = 1000


class Allowance(BaseModel):
    limit: int
    used: int
    next_at: datetime | None = Field(description="When one more becomes free, if one ever does")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def left(self) -> int:
        return max(0, self.limit - self.used)


class Quota(BaseModel):
    scores: Allowance = Field(description="In any 24 hours")
    total: Allowance | None
    extra: Allowance = Field(description="Granted by an admin, and used once the others are spent")
    refusals: Allowance = Field(description="Attempts that end without a score, in any 24 hours")

    @computed_field(description="How many can be submitted now")  # type: ignore[prop-decorator]
    @property
    def left(self) -> int:
        return min(self.regular_left + self.extra.left, self.refusals.left)

    @property
    def regular_left(self) -> int:
        return min(allowance.left for allowance in (self.scores, self.total) if allowance)


class GrantedAttempts(BaseModel):
    user: str
    count: int
    unused: int = Field(description="How many can be taken back. A team uses its members' grants.")


def get_quota(site: Site, user: User, board: Board) -> Quota | None:
    if user.is_admin:
        return None
    with site.open_read_session() as session:
        return compute_quota(
            session, site.settings, get_participant(session, user, board.id), board
        )


def check_quota(
    session: Session, settings: Settings, user: User, participant: Participant, board: Board
) -> bool:
    """Raise `QuotaExceeded` if none is left. Return whether a granted attempt would be used."""
    if user.is_admin:
        return False
    quota = compute_quota(session, settings, participant, board)
    possessive = "Your team's" if participant.team_id else "Your"
    usage = "used or held by pending submissions"
    if not quota.extra.left and quota.total and not quota.total.left:
        raise QuotaExceeded(
            f"{possessive} quota of {quota.total.limit} scores in all on {board.name} is {usage}."
        )
    if not quota.extra.left and not quota.scores.left:
        raise QuotaExceeded(
            f"{possessive} quota of {quota.scores.limit} scores in 24 hours on {board.name} is "
            f"{usage}. The next is free by {format_utc_time(quota.scores.next_at)}."
        )
    if not quota.refusals.left:
        raise QuotaExceeded(
            f"You have reached the limit of {quota.refusals.limit} refused or cancelled attempts "
            f"in 24 hours on {board.name}. Try again at {format_utc_time(quota.refusals.next_at)}."
        )
    return not quota.regular_left


def grant_attempts(site: Site, user: User, board: Board, count: int, *, actor: User) -> None:
    """Grant `count` extra attempts, shared with the user's team, and reset the refusal count."""
    if not 1 <= count <= MAX_GRANTED_ATTEMPTS:
        raise InvalidInput(f"count: grant 1 to {MAX_GRANTED_ATTEMPTS:,} attempts at a time.")
    with site.begin_transaction() as session:
        session.add(ExtraScores(board_id=board.id, owner_id=user.id, count=count))
        audit.record_event(session, actor, "grant attempts", user.name, f"{count} on {board.name}")


def list_granted_attempts(site: Site, board: Board) -> list[GrantedAttempts]:
    """Return the total that each account has been granted on `board`, by name."""
    totals = select(User, func.sum(ExtraScores.count)).join_from(ExtraScores, User)
    query = totals.where(ExtraScores.board_id == board.id).group_by(User.id).order_by(User.name_key)
    grants = []
    with site.open_read_session() as session:
        for user, count in session.execute(query).all():
            participant = get_participant(session, user, board.id)
            left = compute_quota(session, site.settings, participant, board).extra.left
            grants.append(GrantedAttempts(user=user.name, count=count, unused=min(count, left)))
    return grants


def revoke_attempts(site: Site, user: User, board: Board, *, actor: User) -> int:
    """Take back the unused attempts that were granted to `user`, and return their number."""
    query = select(ExtraScores).filter_by(owner_id=user.id, board_id=board.id)
    revoked_count = 0
    with site.begin_transaction() as session:
        participant = lock_participant(session, user, board.id)
        left = compute_quota(session, site.settings, participant, board).extra.left
        for grant in session.scalars(query.order_by(ExtraScores.id.desc())).all():
            count = min(grant.count, left - revoked_count)
            grant.count -= count
            revoked_count += count
            if not grant.count:
                session.delete(grant)
        if not revoked_count:
            raise Conflict(f"{user.name} has no unused granted attempts on {board.name}.")
        detail = f"{revoked_count} on {board.name}"
        audit.record_event(session, actor, "revoke attempts", user.name, detail)
    return revoked_count


def compute_quota(
    session: Session, settings: Settings, participant: Participant, board: Board
) -> Quota:
    """Return the quota of `participant` on `board`.

    It counts what the members submitted before they joined, what former members submitted for the
    team, and what deleted accounts with a member's name submitted.
    """
    since, members = get_utc_now() - PERIOD, participant.member_ids
    predecessors = session.scalars(select(User.id).where(User.successor_id.in_(members))).all()
    # A deleted account's granted attempts are deleted with it, so their use is not inherited.
    inherited = Submission.owner_id.in_(predecessors) & ~Submission.extra
    submitted = select(
        Submission.status, Submission.created_at, cast(Submission.extra, Integer)
    ).where(
        Submission.owner_id.in_(members) | participant.submission_condition | inherited,
        Submission.board_id == board.id,
        ~Submission.server_fault,
        true() if board.scores_in_total else (Submission.created_at > since) | Submission.extra,
    )
    refused = select(literal("failed"), RefusedUpload.created_at, literal(0)).where(
        RefusedUpload.owner_id.in_([*members, *predecessors]),
        RefusedUpload.board_id == board.id,
        RefusedUpload.created_at > since,
    )
    granted = select(literal("granted"), ExtraScores.created_at, ExtraScores.count).where(
        ExtraScores.owner_id.in_(members), ExtraScores.board_id == board.id
    )
    rows: Sequence[Any] = session.execute(union_all(submitted, refused, granted)).all()
    grants = [(timestamp, count) for kind, timestamp, count in rows if kind == "granted"]
    charged = [(timestamp, extra) for kind, timestamp, extra in rows if kind in (*PENDING, "done")]
    regular = [timestamp for timestamp, extra in charged if not extra]
    unscored = [timestamp for kind, timestamp, _ in rows if kind not in ("done", "granted")]
    refusals_reset_at = max([since, *(timestamp for timestamp, _ in grants)])
    # The total limits tuning on the test set until the final ranking is decided.
    is_late = board.accepts_late_entries and get_phase(board) == "closed"
    total = None if is_late else board.scores_in_total
    return Quota(
        scores=_compute_daily_allowance(
            board.scores_per_day or settings.scores_per_day, regular, since
        ),
        total=Allowance(limit=total, used=len(regular), next_at=None) if total else None,
        extra=Allowance(
            limit=sum(count for _, count in grants), used=len(charged) - len(regular), next_at=None
        ),
        refusals=_compute_daily_allowance(settings.refusals_per_day, unscored, refusals_reset_at),
    )


def _compute_daily_allowance(limit: int, times: list[datetime], since: datetime) -> Allowance:
    used = sorted(timestamp for timestamp in times if timestamp > since)
    if not used:
        return Allowance(limit=limit, used=0, next_at=None)
    # Rounded up to a minute, so that a retry at the stated time succeeds.
    free_at = used[-limit:][0] + PERIOD + timedelta(minutes=1)
    return Allowance(limit=limit, used=len(used), next_at=free_at.replace(second=0, microsecond=0))
