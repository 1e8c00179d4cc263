"""The submission form, and the forms that manage a submission."""

import secrets
from collections.abc import Mapping

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from motionboard.app.dependencies import (
    CurrentSite,
    CurrentUser,
    FormCheckbox,
    FormFields,
    NamedBenchmark,
)
from motionboard.app.forms.posts import get_form_post
from motionboard.app.leaderboard_query import is_in_final_ranking
from motionboard.app.multipart import UNLIMITED_BODY_SIZE, receive_submission
from motionboard.app.pages.form_changes import FormChanges
from motionboard.app.pages.forms import render_form_page, require_confirmation
from motionboard.app.pages.results import EntryQuery, render_submission
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.seeds import MAX_SEEDS
from motionboard.store.boards.phases import get_phase
from motionboard.store.boards.service import get_board
from motionboard.store.challenges.data_access import get_access
from motionboard.store.challenges.quota import get_quota
from motionboard.store.challenges.rules import get_rules
from motionboard.store.challenges.runtime import find_code_refusal
from motionboard.store.challenges.teams import find_user_team
from motionboard.store.challenges.training_budget import get_training_budget
from motionboard.store.challenges.visibility import is_author
from motionboard.store.site import Site
from motionboard.store.submissions import actions
from motionboard.store.submissions.actions import Action
from motionboard.store.submissions.queries import list_user_submissions
from motionboard.store.tables import Submission, User
from motionboard.store.validation import Edits, parse_model

router = APIRouter()


@router.get("/benchmarks/{name}/submit")
def show_submit_form(
    request: Request,
    site: CurrentSite,
    user: CurrentUser,
    benchmark: NamedBenchmark,
    retry: int = 0,
) -> Response:
    """Prefill the form from submission `retry`, or from the latest one if it was not scored."""
    if retry:
        previous: Submission | None = actions.get_managed_submission(site, user, retry)
    else:
        latest = list_user_submissions(site, user, get_board(site, benchmark), limit=1)
        previous = next((row for row in latest if row.status in ("failed", "cancelled")), None)
    fields: dict[str, object] = {}
    if previous:
        names = "method", "anonymous", "seeds", *Edits.model_fields
        fields = {name: getattr(previous, name) for name in names}
        fields |= {"private": previous.visibility != "public", "reproduce": previous.reproduced}
    return _render_form(request, site, user, benchmark, fields)


@router.post("/benchmarks/{name}/submit", max_body_size=UNLIMITED_BODY_SIZE)
async def create_submission(
    request: Request, site: CurrentSite, user: CurrentUser, benchmark: NamedBenchmark
) -> Response:
    """Handle the form without JavaScript. With it, the form uses the REST API to show progress."""
    try:
        submission = await receive_submission(request, site, user, benchmark)
        return _redirect_to_submission(request, submission.id)
    except MotionboardError as error:
        if not (fields := getattr(request.state, "submission_fields", None)):
            raise
        return await run_in_threadpool(_render_form, request, site, user, benchmark, fields, error)


@router.post("/submissions/{id}")
def edit_submission(
    request: Request, site: CurrentSite, user: CurrentUser, id: int, posted: FormFields
) -> Response:
    submission = actions.get_managed_submission(site, user, id)
    changes = FormChanges(posted, {name: getattr(submission, name) for name in Edits.model_fields})
    try:
        changes.require_current()
        actions.edit_submission(site, user, id, parse_model(Edits, changes.edited))
    except MotionboardError as error:
        return render_submission(request, site, user, id, EntryQuery(), error, changes.edited)
    return _redirect_to_submission(request, id)


@router.post("/submissions/{id}/{action}")
def apply_action(
    request: Request,
    site: CurrentSite,
    user: CurrentUser,
    id: int,
    action: Action,
    from_list: FormCheckbox = False,
) -> Response:
    _confirm_action(request, site, user, actions.get_managed_submission(site, user, id), action)
    board = actions.apply_action(site, user, id, action).board
    if from_list:
        return RedirectResponse(f"/benchmarks/{board.name}/entries", 303)
    return _redirect_to_submission(request, id)


def _confirm_action(
    request: Request, site: Site, user: User, submission: Submission, action: Action
) -> None:
    """Ask first if `action` cannot be undone by `user`, or changes a published final ranking."""
    owner_id, is_closed = submission.owner_id, get_phase(submission.board) == "closed"
    is_foreign = owner_id is not None and not is_author(site, user, owner_id, submission.team_id)
    if action == "reveal":
        question = f"Show your name on “{submission.method}”?"
        consequence = "Everyone who can see this entry will also see its authors and links."
        require_confirmation(request, question, consequence, button="Show my name")
        return
    if action == "cancel" and is_foreign:
        consequence = "It is not yours. It will not be scored, and its author must upload it again."
    elif action == "withdraw" and is_foreign:
        consequence = (
            "It is not yours, and only its authors can publish it again. "
            "To take it off the board in a way that you can undo, hide it instead."
        )
    elif action == "withdraw" and is_closed and is_in_final_ranking(request, submission):
        consequence = "It will leave the final ranking, and none of your other entries replaces it."
    else:
        return
    verb = action.capitalize()
    question = f"{verb} “{submission.method}”?"
    require_confirmation(request, question, consequence, button=f"{verb} the entry")


def _render_form(
    request: Request,
    site: Site,
    user: User,
    benchmark: Benchmark,
    fields: Mapping[str, object],
    error: MotionboardError | None = None,
) -> Response:
    board = get_board(site, benchmark)
    return render_form_page(
        request,
        "submissions/submit.html",
        error,
        benchmark=benchmark,
        rules=get_rules(site, benchmark, board),
        team=find_user_team(site, user, board),
        quota=get_quota(site, user, board),
        access=get_access(site, user, board),
        contact=site.settings.contact_text,
        code_refusal=find_code_refusal(site, user),
        training_budget=get_training_budget(site, user, board),
        fields=fields,
        max_seeds=MAX_SEEDS,
        request_key=secrets.token_hex(16),
    )


def _redirect_to_submission(request: Request, submission_id: int) -> Response:
    """Redirect to the submission's page, with the view that it showed if it posted the form."""
    path, post = f"/submissions/{submission_id}", get_form_post(request)
    return RedirectResponse(post.page if post and post.page.startswith(f"{path}?") else path, 303)
