"""Admin pages for submissions, the job queues and the audit log."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse

from motionboard.app.dependencies import Admin, CurrentSite, FormCheckbox, FormText, PageNumber
from motionboard.app.pagination import fetch_page
from motionboard.app.templating import render_page
from motionboard.store import audit
from motionboard.store.boards.service import list_benchmarks
from motionboard.store.evaluations.baselines import ensure_baseline_entries
from motionboard.store.jobs.health import get_queue_health
from motionboard.store.jobs.queue import MAX_ATTEMPTS
from motionboard.store.submissions import actions
from motionboard.store.submissions.queries import search_submissions
from motionboard.store.validation import Reason, parse_model

router = APIRouter(prefix="/admin")


@router.get("/entries")
def show_submissions(
    request: Request,
    site: CurrentSite,
    _: Admin,
    benchmark: str = "",
    find: str = "",
    page: PageNumber = 1,
) -> Response:
    benchmarks = {item.name: item for item in list_benchmarks(site)}
    board = (
        ensure_baseline_entries(site, benchmarks[benchmark]) if benchmark in benchmarks else None
    )
    return render_page(
        request,
        "admin/submissions.html",
        names=list(benchmarks),
        query={"benchmark": benchmark, "find": find},
        page=fetch_page(partial(search_submissions, site, board, find.strip()), page),
    )


@router.post("/entries/{id}")
def set_hidden(
    site: CurrentSite,
    admin: Admin,
    id: int,
    hidden: FormCheckbox,
    reason: FormText = "",
    scope: Annotated[actions.HidingScope, Form()] = "entry",
) -> Response:
    explanation = parse_model(Reason, {"reason": reason}) if hidden else None
    actions.set_hidden(site, admin, id, explanation, scope)
    return RedirectResponse(f"/submissions/{id}", 303)


@router.get("/audit")
def show_audit_log(
    request: Request, site: CurrentSite, _: Admin, find: str = "", page: PageNumber = 1
) -> Response:
    events = fetch_page(partial(audit.list_events, site, containing=find.strip()), page)
    return render_page(
        request,
        "admin/audit_log.html",
        query={"find": find},
        page=events,
        lines=audit.build_lines(site, events.rows),
    )


@router.get("/queue")
def show_queue(request: Request, site: CurrentSite, _: Admin) -> Response:
    return render_page(
        request, "admin/queue.html", health=get_queue_health(site), max_attempts=MAX_ATTEMPTS
    )
