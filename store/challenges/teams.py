"""Manages teams, whose members share one name and one quota on a board.

An account's submissions move to the team that it joins. A member cannot leave a team that has
submitted, because that would create a second quota.
"""

import secrets
import unicodedata

from pydantic import BaseModel, Field
from sqlalchemy import ColumnElement, delete, func, select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from motionboard.evaluator.errors import NotFound
from motionboard.store import audit
from motionboard.store.boards.phases import require_not_closed
from motionboard.store.boards.service import update_entries
from motionboard.store.challenges.participants import Participant, get_participant, lock_participant
from motionboard.store.challenges.quota import compute_quota
from motionboard.store.errors import Conflict, Forbidden
from motionboard.store.site import Site
from motionboard.store.tables import Board, Membership, Submission, Team, User
from motionboard.store.validation import TeamName

_TEAMS_FIXED_MESSAGE = "its teams are fixed"


class TeamReport(BaseModel):
    name: str
    members: list[str]
    code: str = Field(description="Whoever has it may join, here or at `/teams/{code}`")


def find_user_team(site: Site, user: User, board: Board) -> TeamReport | None:
    team_id = select(Membership.team_id).filter_by(user_id=user.id, board_id=board.id)
    return next(iter(_build_team_reports(site, Team.id == team_id.scalar_subquery())), None)


def list_teams(site: Site, board: Board) -> list[TeamReport]:
    """Return every team of `board` with its join code, which only admins may see."""
    return _build_team_reports(site, Team.board_id == board.id)


def get_team_by_code(site: Site, code: str) -> tuple[Board, TeamReport]:
    with site.open_read_session() as session:
        query = select(Board).join(Team).where(Team.code == code)
        board = session.scalar(query) if code.isascii() and code.isalnum() else None
    if board is None or not (reports := _build_team_reports(site, Team.code == code)):
        raise NotFound("No team has this code. Ask one of its members for the current link.")
    return board, reports[0]


def create_team(site: Site, user: User, board: Board, team_name: TeamName) -> None:
    if board.team_size == 1:
        raise Forbidden(f"{board.name} has no teams.")
    key = unicodedata.normalize("NFKC", team_name.name).casefold()
    try:
        with site.begin_transaction() as session:
            solo = _lock_solo_participant(session, user, board)
            join_code = generate_join_code()
            team = Team(board_id=board.id, name=team_name.name, name_key=key, code=join_code)
            session.add(team)
            session.flush()
            _add_member(session, user, solo, team.id)
    except IntegrityError:
        raise Conflict(f"{board.name} has a team named {team_name.name} already.") from None


def join_team(site: Site, user: User, code: str) -> Board:
    board, _ = get_team_by_code(site, code)
    with site.begin_transaction() as session:
        solo = _lock_solo_participant(session, user, board)
        if (team_id := session.scalar(select(Team.id).where(Team.code == code))) is None:
            raise NotFound("This team's code has just been changed.")
        _add_member(session, user, solo, team_id)
        team = get_participant(session, user, board.id)
        if len(team.member_ids) > board.team_size:
            raise Conflict(f"A team on {board.name} has at most {board.team_size} members.")
        chosen = select(func.count()).where(
            team.submission_condition, Submission.final, Submission.is_eligible
        )
        if session.execute(chosen).scalar_one() > board.final_entries:
            # The team's choices stand, since the slots do not hold the new member's too.
            is_own_choice = team.submission_condition & (Submission.owner_id == user.id)
            update_entries(session, board.id, is_own_choice & Submission.final, final=False)
        solo_quota = compute_quota(session, site.settings, solo, board)
        quota = compute_quota(session, site.settings, team, board)
        for period, own_allowance, team_allowance in (
            ("all", solo_quota.total, quota.total),
            ("24 hours", solo_quota.scores, quota.scores),
        ):
            if (
                own_allowance
                and team_allowance
                and own_allowance.used
                and team_allowance.used > team_allowance.limit
            ):
                raise Conflict(
                    f"You and this team have used {team_allowance.used} scores in {period}, and a "
                    f"team's quota is {team_allowance.limit}, so you cannot join it"
                    + ("." if period == "all" else " yet.")
                )
    return board


def leave_team(site: Site, user: User, board: Board, *, actor: User) -> None:
    """Remove `user` from its team. An admin may remove anyone; submissions stay with the team."""
    require_not_closed(actor, board, _TEAMS_FIXED_MESSAGE)
    with site.begin_transaction() as session:
        team = lock_participant(session, user, board.id)
        if team.team_id is None:
            raise NotFound(f"{user.name} is in no team on {board.name}.")
        is_last = team.member_ids == [user.id]
        others = team.submission_condition & (Submission.owner_id != user.id)
        if is_last and not _has_submission(session, others):
            update_entries(session, board.id, team.submission_condition, team_id=None)
            session.execute(delete(Membership).where(Membership.team_id == team.team_id))
            session.execute(delete(Team).where(Team.id == team.team_id))
        elif not actor.is_admin and _has_submission(session, team.submission_condition):
            raise Conflict("Your team has submitted, so only an admin can take you out of it.")
        else:
            session.execute(delete(Membership).filter_by(user_id=user.id, board_id=board.id))
            session.execute(
                update(Team).where(Team.id == team.team_id).values(code=generate_join_code())
            )
        if actor.is_admin:
            audit.record_event(session, actor, "remove from team", user.name, board.name)


def rotate_join_code(site: Site, user: User, board: Board) -> None:
    with site.begin_transaction() as session:
        if (team_id := lock_participant(session, user, board.id).team_id) is None:
            raise NotFound(f"You are in no team on {board.name}.")
        session.execute(update(Team).where(Team.id == team_id).values(code=generate_join_code()))


def _lock_solo_participant(session: Session, user: User, board: Board) -> Participant:
    require_not_closed(user, board, _TEAMS_FIXED_MESSAGE)
    if (participant := lock_participant(session, user, board.id)).team_id:
        raise Conflict(f"You are in a team on {board.name} already.")
    return participant


def _add_member(session: Session, user: User, solo: Participant, team_id: int) -> None:
    session.add(Membership(user_id=user.id, board_id=solo.board_id, team_id=team_id))
    update_entries(session, solo.board_id, solo.submission_condition, team_id=team_id)


def _has_submission(session: Session, condition: ColumnElement[bool]) -> bool:
    return session.scalar(select(Submission.id).where(condition).limit(1)) is not None


def _build_team_reports(site: Site, condition: ColumnElement[bool]) -> list[TeamReport]:
    members = select(Team.name, Team.code, User.name).join_from(Team, Membership).join(User)
    teams: dict[str, TeamReport] = {}
    with site.open_read_session() as session:
        ordered = members.where(condition).order_by(Team.name_key, User.name_key)
        for name, code, member in session.execute(ordered):
            teams.setdefault(code, TeamReport(name=name, members=[], code=code)).members.append(
                member
            )
    return list(teams.values())


def generate_join_code() -> str:
    return secrets.token_hex(12)
