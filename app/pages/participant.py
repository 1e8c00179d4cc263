"""A participant's page for one benchmark: quota, team and final entries."""

from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from motionboard.app.dependencies import (
    CurrentSite,
    CurrentUser,
    FormText,
    NamedBenchmark,
    PageNumber,
)
from motionboard.app.leaderboard_query import list_own_finals
from motionboard.app.pages.forms import require_confirmation
from motionboard.app.pagination import fetch_page
from motionboard.app.templating import render_page
from motionboard.store.boards.service import get_board
from motionboard.store.challenges import teams
from motionboard.store.challenges.quota import get_quota
from motionboard.store.challenges.rules import get_rules
from motionboard.store.leaderboard.entries import load_entries
from motionboard.store.submissions.queries import list_user_submissions
from motionboard.store.tables import Board, Submission
from motionboard.store.validation import TeamName, parse_model

router = APIRouter()


@router.get("/benchmarks/{name}/entries")
def show_entries(
    request: Request,
    site: CurrentSite,
    user: CurrentUser,
    benchmark: NamedBenchmark,
    page: PageNumber = 1,
) -> Response:
    board = get_board(site, benchmark)
    submissions = fetch_page(partial(list_user_submissions, site, user, board), page)
    scored = load_entries(site, benchmark, Submission.id.in_([row.id for row in submissions.rows]))
    return render_page(
        request,
        "benchmark/participant.html",
        benchmark=benchmark,
        rules=get_rules(site, benchmark, board),
        quota=get_quota(site, user, board),
        team=teams.find_user_team(site, user, board),
        entries={entry.submission_id: entry for entry in scored},
        final_ids=list_own_finals(request, user, benchmark, board),
        page=submissions,
    )


@router.post("/benchmarks/{name}/team")
def create_team(
    site: CurrentSite, user: CurrentUser, benchmark: NamedBenchmark, team: FormText = ""
) -> Response:
    board = get_board(site, benchmark)
    teams.create_team(site, user, board, parse_model(TeamName, {"name": team}))
    return _redirect_to_entries(board)


@router.post("/benchmarks/{name}/team/code")
def rotate_join_code(site: CurrentSite, user: CurrentUser, benchmark: NamedBenchmark) -> Response:
    teams.rotate_join_code(site, user, board := get_board(site, benchmark))
    return _redirect_to_entries(board)


@router.post("/benchmarks/{name}/team/leave")
def leave_team(
    request: Request, site: CurrentSite, user: CurrentUser, benchmark: NamedBenchmark
) -> Response:
    consequence = "Its link stops working. If you are its last member, the team is deleted."
    require_confirmation(request, "Leave your team?", consequence, button="Leave the team")
    teams.leave_team(site, user, board := get_board(site, benchmark), actor=user)
    return _redirect_to_entries(board)


@router.get("/teams/{code}")
def show_team_invitation(
    request: Request, site: CurrentSite, _: CurrentUser, code: str
) -> Response:
    board, team = teams.get_team_by_code(site, code)
    return render_page(request, "benchmark/join_team.html", board=board, team=team)


@router.post("/teams/{code}")
def join_team(site: CurrentSite, user: CurrentUser, code: str) -> Response:
    return _redirect_to_entries(teams.join_team(site, user, code))


def _redirect_to_entries(board: Board) -> Response:
    return RedirectResponse(f"/benchmarks/{board.name}/entries", 303)
