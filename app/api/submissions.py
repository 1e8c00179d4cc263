"""Routes that create, read and manage submissions."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from motionboard.app.dependencies import (
    Admin,
    CurrentSite,
    CurrentUser,
    NamedBenchmark,
    PageNumber,
    Private,
    Viewer,
)
from motionboard.app.long_polling import wait_while_pending
from motionboard.app.multipart import UNLIMITED_BODY_SIZE, receive_submission
from motionboard.app.pagination import REST_PAGE_SIZE, fetch_page
from motionboard.evaluator.benchmark import Benchmark
from motionboard.store.challenges.visibility import (
    get_result,
    get_submission,
    get_submission_partition,
)
from motionboard.store.jobs import queue as job_queue
from motionboard.store.site import Site
from motionboard.store.submissions import actions, reports
from motionboard.store.submissions.actions import Action
from motionboard.store.submissions.queries import list_user_submissions
from motionboard.store.submissions.reports import Analysis, Provenance, Report, Summary
from motionboard.store.tables import Submission, User
from motionboard.store.validation import Details, Edits, Reason

router = APIRouter(tags=["submissions"])

_IDEMPOTENCY_KEY_PARAMETER = {
    "name": "Idempotency-Key",
    "in": "header",
    "schema": {"type": "string"},
    "description": "Any text. Repeating an upload with the same key returns the same submission.",
}

WaitSeconds = Annotated[float, Query(ge=0, le=60, description="Seconds to wait for completion")]


def _get_visible_submission(
    site: CurrentSite, viewer: Viewer, id: int, private: Private = False
) -> tuple[Benchmark, Submission]:
    submission = get_submission(site, viewer, id)
    return get_submission_partition(site, viewer, submission, private=private), submission


VisibleSubmission = Annotated[tuple[Benchmark, Submission], Depends(_get_visible_submission)]


def _build_upload_body_schema() -> dict[str, object]:
    """Describe the multipart body, which FastAPI cannot infer because the route parses it."""
    schema = Details.model_json_schema()
    file = {"type": "string", "format": "binary"}
    schema["properties"]["files"] = {"type": "array", "items": file}
    schema["required"].append("files")
    return {"required": True, "content": {"multipart/form-data": {"schema": schema}}}


@router.post(
    "/benchmarks/{name}/submissions",
    name="submit",
    status_code=202,
    max_body_size=UNLIMITED_BODY_SIZE,
    openapi_extra={
        "requestBody": _build_upload_body_schema(),
        "parameters": [_IDEMPOTENCY_KEY_PARAMETER],
    },
)
async def create_submission(
    request: Request,
    response: Response,
    site: CurrentSite,
    owner: CurrentUser,
    benchmark: NamedBenchmark,
) -> Report:
    """Queue predictions, a checkpoint or code. Files with invalid headers are rejected with 422."""
    submission = await receive_submission(request, site, owner, benchmark)
    response.headers["Location"] = f"/api/v1/submissions/{submission.id}"
    return await run_in_threadpool(_load_report, site, owner, submission.id)


@router.get("/submissions", name="own_submissions")
def list_own_submissions(
    site: CurrentSite, owner: CurrentUser, page: PageNumber = 1
) -> list[Summary]:
    """List your and your teams' submissions, newest first, 100 per page."""
    submissions = fetch_page(partial(list_user_submissions, site, owner), page, REST_PAGE_SIZE).rows
    return [reports.build_summary(submission) for submission in submissions]


@router.get("/submissions/{id}", name="submission")
async def read_submission(
    request: Request,
    site: CurrentSite,
    viewer: Viewer,
    id: int,
    wait: WaitSeconds = 0,
    private: Private = False,
) -> Report:
    """Return the status, the queue position and, once scoring is done, the scores."""
    if wait:
        submission = await run_in_threadpool(get_submission, site, viewer, id)
        await wait_while_pending(request, job_queue.find_pending_submissions, submission.id, wait)
    return await run_in_threadpool(_load_report, site, viewer, id, private)


@router.get("/submissions/{id}/analysis", name="analysis")
async def read_analysis(
    request: Request,
    site: CurrentSite,
    viewer: Viewer,
    visible: VisibleSubmission,
    wait: WaitSeconds = 0,
) -> Analysis:
    """Return plausibility metrics and per-joint errors, which are computed after the scores."""
    evaluation = await run_in_threadpool(reports.get_public_evaluation, site, visible[1])
    await wait_while_pending(request, job_queue.find_pending_analyses, evaluation.id, wait)
    return await run_in_threadpool(reports.build_analysis, site, viewer, *visible)


@router.get("/submissions/{id}/evaluations", name="evaluations")
def list_evaluations(
    site: CurrentSite, viewer: Viewer, visible: VisibleSubmission
) -> list[Provenance]:
    """List a submission's evaluations, newest first. The leaderboard uses the newest."""
    return reports.list_evaluation_history(site, viewer, *visible)


@router.get("/submissions/{id}/errors", name="window_errors", response_class=Response)
def download_window_errors(
    site: CurrentSite, viewer: Viewer, id: int, visible: VisibleSubmission
) -> Response:
    """Download per-window errors as an .npz. This requires access to the test futures."""
    errors = reports.get_window_errors(site, viewer, *visible)
    headers = {
        "Content-Disposition": f'attachment; filename="submission-{id}-errors.npz"',
        "Cache-Control": "private",
    }
    return Response(errors, media_type="application/octet-stream", headers=headers)


@router.get("/results/{id}", name="result")
def read_result(site: CurrentSite, viewer: Viewer, id: int) -> Report:
    """Return a submission with the immutable scores of one evaluation."""
    return reports.build_report(site, *get_result(site, viewer, id), viewer=viewer)


@router.patch("/submissions/{id}", name="edit")
def edit_submission(site: CurrentSite, owner: CurrentUser, id: int, edits: Edits) -> Report:
    """Change the description or links. An empty string clears one."""
    actions.edit_submission(site, owner, id, edits)
    return _load_report(site, owner, id)


@router.post("/submissions/{id}/{action}", name="act")
def apply_action(site: CurrentSite, owner: CurrentUser, id: int, action: Action) -> Report:
    """Publish, withdraw, cancel (before scoring), anonymise or reveal a submission, or choose or
    unchoose it for the final ranking. Admins can also rescore it."""
    actions.apply_action(site, owner, id, action)
    return _load_report(site, owner, id)


@router.put("/submissions/{id}/hidden", name="hide", status_code=204)
def hide_submission(
    site: CurrentSite, admin: Admin, id: int, reason: Reason, scope: actions.HidingScope = "entry"
) -> None:
    """Admins: hide a submission. Its authors see the reason, and cannot unhide it."""
    actions.set_hidden(site, admin, id, reason, scope)


@router.delete("/submissions/{id}/hidden", name="unhide", status_code=204)
def unhide_submission(
    site: CurrentSite, admin: Admin, id: int, scope: actions.HidingScope = "entry"
) -> None:
    """Admins: restore a hidden submission."""
    actions.set_hidden(site, admin, id, None, scope)


def _load_report(
    site: Site, viewer: User | None, submission_id: int, private: bool = False
) -> Report:
    submission = get_submission(site, viewer, submission_id)
    return reports.build_report(site, submission, viewer=viewer, private=private)
