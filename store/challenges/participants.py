"""Resolves the participant that a submission is ranked under: a single account or its team."""

from dataclasses import dataclass

from sqlalchemy import ColumnElement, bindparam, select, update
from sqlalchemy.orm import Session, aliased

from motionboard.store.accounts.users import lock_account
from motionboard.store.boards.service import lock_board
from motionboard.store.tables import Membership, Submission, Team, User

_OWN_MEMBERSHIP = aliased(Membership)
# Built once: every upload runs it.
_TEAMMATES = (
    select(Membership.team_id, Membership.user_id)
    .join(_OWN_MEMBERSHIP, _OWN_MEMBERSHIP.team_id == Membership.team_id)
    .where(
        _OWN_MEMBERSHIP.user_id == bindparam("user"), _OWN_MEMBERSHIP.board_id == bindparam("board")
    )
)


@dataclass(frozen=True)
class Participant:
    board_id: int
    team_id: int | None
    member_ids: list[int]

    @property
    def submission_condition(self) -> ColumnElement[bool]:
        """This SQL condition selects the submissions that are ranked under the participant."""
        if self.team_id:
            return Submission.team_id == self.team_id
        owned = Submission.owner_id.in_(self.member_ids) & Submission.team_id.is_(None)
        return owned & (Submission.board_id == self.board_id)


def compute_participant_key(owner_id: int | None, team_id: int | None) -> int:
    """Return a unique key: negative for a team, positive for an account and 0 for the site."""
    return -team_id if team_id else owner_id or 0


def get_participant(session: Session, user: User, board_id: int) -> Participant:
    members = session.execute(_TEAMMATES, {"user": user.id, "board": board_id}).all()
    team_id = members[0].team_id if members else None
    return Participant(board_id, team_id, [member.user_id for member in members] or [user.id])


def lock_participant(session: Session, user: User, board_id: int) -> Participant:
    """Lock the account and the board until the transaction ends, and return the participant."""
    lock_account(session, user)
    lock_board(session, board_id)
    return get_participant(session, user, board_id)


def lock_team(session: Session, user: User, board_id: int) -> Participant:
    """Lock the team of `user`, if it has one, and return the participant.

    The caller has locked the account and has a shared lock on the board, so the members are fixed.
    """
    participant = get_participant(session, user, board_id)
    if participant.team_id:
        session.execute(update(Team).where(Team.id == participant.team_id).values(name=Team.name))
    return participant


def lock_submission_participant(session: Session, submission: Submission) -> None:
    """Lock the owner, the board and the team of `submission`, until the transaction ends.

    The owner may have been deleted or removed from the team, so `lock_participant` does not apply.
    """
    session.execute(update(User).where(User.id == submission.owner_id).values(name=User.name))
    lock_board(session, submission.board_id)
    # `team_id` changes only while the board is locked, so it is read after that lock.
    team_id = select(Submission.team_id).where(Submission.id == submission.id).scalar_subquery()
    session.execute(update(Team).where(Team.id == team_id).values(name=Team.name))
