"""Routes for teams. A team belongs to one benchmark."""

from fastapi import APIRouter

from motionboard.app.dependencies import Admin, CurrentSite, CurrentUser, NamedBenchmark
from motionboard.store.accounts import users
from motionboard.store.boards.service import get_board
from motionboard.store.challenges import teams
from motionboard.store.challenges.teams import TeamReport
from motionboard.store.validation import TeamName

router = APIRouter(tags=["teams"])


@router.get("/benchmarks/{name}/team", name="own_team")
def get_own_team(
    site: CurrentSite, user: CurrentUser, benchmark: NamedBenchmark
) -> TeamReport | None:
    """Return your team, or null if you have none."""
    return teams.find_user_team(site, user, get_board(site, benchmark))


@router.post("/benchmarks/{name}/team", name="found_team", status_code=201)
def create_team(
    site: CurrentSite, user: CurrentUser, benchmark: NamedBenchmark, body: TeamName
) -> TeamReport | None:
    """Create a team. Your submissions on this benchmark move to it."""
    teams.create_team(site, user, get_board(site, benchmark), body)
    return get_own_team(site, user, benchmark)


@router.post("/teams/{code}", name="join")
def join_team(site: CurrentSite, user: CurrentUser, code: str) -> TeamReport | None:
    """Join a team. Your submissions on its benchmark move to it."""
    return teams.find_user_team(site, user, teams.join_team(site, user, code))


@router.post("/benchmarks/{name}/team/code", name="renew_code")
def rotate_join_code(
    site: CurrentSite, user: CurrentUser, benchmark: NamedBenchmark
) -> TeamReport | None:
    """Replace the team's join code. The previous code stops working."""
    teams.rotate_join_code(site, user, get_board(site, benchmark))
    return get_own_team(site, user, benchmark)


@router.delete("/benchmarks/{name}/team", name="leave", status_code=204)
def leave_team(site: CurrentSite, user: CurrentUser, benchmark: NamedBenchmark) -> None:
    """Leave your team. This is not possible after it has submitted."""
    teams.leave_team(site, user, get_board(site, benchmark), actor=user)


@router.get("/benchmarks/{name}/teams", name="all_teams")
def list_teams(site: CurrentSite, _: Admin, benchmark: NamedBenchmark) -> list[TeamReport]:
    """Admins: list the teams and their members."""
    return teams.list_teams(site, get_board(site, benchmark))


@router.delete("/benchmarks/{name}/teams/members/{user}", status_code=204)
def remove_member(site: CurrentSite, admin: Admin, benchmark: NamedBenchmark, user: str) -> None:
    """Admins: remove an account from its team. Its submissions stay with the team."""
    teams.leave_team(site, users.get_user(site, user), get_board(site, benchmark), actor=admin)
