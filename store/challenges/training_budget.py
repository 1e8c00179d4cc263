"""Limits the time for which the site trains a participant's code. Admins have no limit.

A run counts in full until `PERIOD` after its last seed began. Time that a server fault wasted does
not count.
"""

from datetime import timedelta

from pydantic import BaseModel, computed_field
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from motionboard.store.challenges.participants import Participant, get_participant
from motionboard.store.settings import Settings
from motionboard.store.site import Site
from motionboard.store.tables import Board, Run, Submission, User, get_utc_now

PERIOD = timedelta(days=7)


class TrainingBudget(BaseModel):
    limit_minutes: int
    used_minutes: float

    @computed_field  # type: ignore[prop-decorator]
    @property
    def left_minutes(self) -> float:
        return max(0, self.limit_minutes - self.used_minutes)

    def describe_exhaustion(self, board: Board) -> str:
        return (
            f"The training budget on {board.name} is used up: {self.limit_minutes:,} minutes for "
            f"each account or team in any {PERIOD.days} days."
        )


def get_budget_minutes(settings: Settings, board: Board) -> int:
    return board.training_budget_minutes or settings.training_budget_minutes


def get_training_budget(site: Site, user: User, board: Board) -> TrainingBudget | None:
    if user.is_admin:
        return None
    with site.open_read_session() as session:
        participant = get_participant(session, user, board.id)
        return compute_training_budget(session, site.settings, participant, board)


def compute_training_budget(
    session: Session, settings: Settings, participant: Participant, board: Board
) -> TrainingBudget:
    """Return the budget of `participant`. Like the quota, it covers its members' earlier runs."""
    members = participant.member_ids
    predecessors = select(User.id).where(User.successor_id.in_(members))
    is_charged = Submission.owner_id.in_(members) | Submission.owner_id.in_(predecessors)
    used_s = session.scalar(
        select(func.sum(Run.finished_seconds + Run.attempt_seconds))
        .join(Run.submission)
        .where(is_charged | participant.submission_condition, ~Submission.server_fault)
        .where(Run.board_id == board.id, Run.leased_at > get_utc_now() - PERIOD)
    )
    return TrainingBudget(
        limit_minutes=get_budget_minutes(settings, board), used_minutes=(used_s or 0) / 60
    )
