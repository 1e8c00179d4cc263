"""Queries that list an account's submissions, or search all of them for an admin."""

import re

from sqlalchemy import ColumnElement, false, select, true
from sqlalchemy.orm import Session

from motionboard.store.challenges.participants import Participant
from motionboard.store.challenges.visibility import IS_LISTED
from motionboard.store.site import Site
from motionboard.store.tables import Board, Membership, Submission, Team, User
from motionboard.store.validation import replace_unprintable


def list_user_submissions(
    site: Site, user: User, board: Board | None = None, *, offset: int = 0, limit: int
) -> list[Submission]:
    """Return the submissions of `user` and of their teams, newest first."""
    teams = select(Membership.team_id).where(Membership.user_id == user.id)
    is_individual = (Submission.owner_id == user.id) & Submission.team_id.is_(None)
    is_owned = is_individual | Submission.team_id.in_(teams)
    return _list_newest(
        site, is_owned & (Submission.board_id == board.id if board else true()), offset, limit
    )


def search_submissions(
    site: Site, board: Board | None, containing: str, *, offset: int, limit: int
) -> list[Submission]:
    """Return the submissions whose id, method, owner, team or status matches `containing`."""
    text = replace_unprintable(containing)
    matching = (
        Submission.method.icontains(text, autoescape=True)
        | Submission.owner.has(User.name.icontains(text, autoescape=True))
        | Submission.team.has(Team.name.icontains(text, autoescape=True))
        | (Submission.status == text.lower())
        | (Submission.hidden_because.is_not(None) if text.lower() == "hidden" else false())
    )
    if number := re.fullmatch(r"(?:#|submission |entry )?([0-9]{1,9})", text.lower()):
        matching |= Submission.id == int(number[1])
    is_on_board = Submission.board_id == board.id if board else true()
    return _list_newest(site, matching & is_on_board, offset, limit)


def list_listed_namesakes(site: Site, submission: Submission) -> list[Submission]:
    """Return the other public results that share a board row with `submission`, newest first."""
    with site.open_read_session() as session:
        is_namesake = Submission.id.in_(find_namesake_ids(session, submission))
    is_other = (Submission.id != submission.id) & (Submission.anonymous == submission.anonymous)
    is_shown = IS_LISTED & (Submission.status == "done")
    return _list_newest(site, is_namesake & is_other & is_shown, 0, 100)


def find_namesake_ids(session: Session, submission: Submission) -> list[int]:
    """Return the ids of the participant's submissions with the method name of `submission`."""
    query = select(Submission.id, Submission.method).where(build_author_condition(submission))
    method = submission.method.casefold()
    return [row.id for row in session.execute(query) if row.method.casefold() == method]


def build_author_condition(submission: Submission) -> ColumnElement[bool]:
    """Select the submissions that are ranked under the same account or team, or the site."""
    if submission.owner_id is None:
        return (Submission.board_id == submission.board_id) & Submission.owner_id.is_(None)
    participant = Participant(submission.board_id, submission.team_id, [submission.owner_id])
    return participant.submission_condition


def _list_newest(
    site: Site, condition: ColumnElement[bool], offset: int, limit: int
) -> list[Submission]:
    is_retained = Submission.board.has(Board.deleted_at.is_(None))
    query = select(Submission).where(condition, is_retained).order_by(Submission.id.desc())
    with site.open_read_session() as session:
        return list(session.scalars(query.offset(offset).limit(limit)))
