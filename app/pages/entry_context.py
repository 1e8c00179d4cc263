"""Template context shared by the submission page and the comparison page."""

from collections.abc import Sequence
from typing import TypedDict

from fastapi import Request

from motionboard.app.leaderboard_query import get_current_ranking
from motionboard.evaluator.benchmark import Benchmark
from motionboard.reporting.views import View
from motionboard.store.boards.phases import get_phase
from motionboard.store.boards.service import get_board
from motionboard.store.challenges.data_access import are_inputs_hidden, get_access
from motionboard.store.evaluations.service import load_joint_errors
from motionboard.store.leaderboard.entries import Entry
from motionboard.store.leaderboard.viewer import WindowViewer
from motionboard.store.site import Site
from motionboard.store.submissions.queries import list_user_submissions
from motionboard.store.tables import User

_MAX_CHOICES = 100


class MotionContext(TypedDict):
    windows: WindowViewer | None
    motion_notice: str
    """Why the rules withhold the test windows, if they do."""
    contact: str


def build_motion_context(
    site: Site, viewer: User | None, benchmark: Benchmark, entries: Sequence[Entry], view: View
) -> MotionContext:
    board = get_board(site, benchmark)
    windows, notice = None, ""
    if get_access(site, viewer, board).inputs:
        windows = WindowViewer(site, viewer, benchmark, entries, view.column)
    elif board.inputs_hidden:
        notice = "The test inputs are hidden, so only admins see the motion and the joints' errors."
    elif get_phase(board) == "upcoming":
        notice = "The motion is shown once the benchmark opens."
    return MotionContext(windows=windows, motion_notice=notice, contact=site.settings.contact_text)


def load_visible_joint_errors(
    site: Site, viewer: User | None, benchmark: Benchmark, entries: Sequence[Entry], scene: str
) -> list[dict[str, float] | None]:
    """Return each entry's per-joint errors in `scene`, or None where `viewer` gets none."""
    if are_inputs_hidden(viewer, get_board(site, benchmark)):
        return [None] * len(entries)
    return [load_joint_errors(site, entry.evaluation_id, scene) for entry in entries]


def list_comparison_choices(
    request: Request, viewer: User | None, benchmark: Benchmark, view: View, ids: Sequence[int]
) -> dict[str, dict[int, str]]:
    """Return the entries that can be added to `ids`: the top-ranked ones and the viewer's own."""
    best = get_current_ranking(request, benchmark, view).list_top_entries(_MAX_CHOICES)
    site = request.app.state.site
    board = get_board(site, benchmark)
    submissions = list_user_submissions(site, viewer, board, limit=_MAX_CHOICES) if viewer else []
    ranked = {
        e.submission_id: f"{e.method} · {e.owner}" for e in best if e.submission_id not in ids
    }
    unranked = {
        row.id: f"{row.method} #{row.id} · {row.visibility}"
        for row in submissions
        if row.status == "done" and row.id not in (*ids, *ranked)
    }
    groups = {"On the leaderboard": ranked, "Your other submissions": unranked}
    return {title: choices for title, choices in groups.items() if choices}
