"""The pages of a run of submitted code: its progress and log, and its source."""

from fastapi import APIRouter, Request, Response

from motionboard.app.dependencies import CurrentSite, Viewer
from motionboard.app.templating import render_page
from motionboard.evaluator.errors import NotFound
from motionboard.evaluator.formats.code_package import ENTRY_FILE
from motionboard.store.boards.phases import get_phase
from motionboard.store.boards.service import load_board_benchmark
from motionboard.store.challenges.data_access import get_access
from motionboard.store.challenges.visibility import is_owner_or_admin
from motionboard.store.site import Site
from motionboard.store.tables import Run, User
from motionboard.store.training import logs, reproductions, source
from motionboard.store.training import reports as training_reports
from motionboard.store.training import service as training_service

router = APIRouter()

_MAX_SHOWN_LOG_BYTES = 50_000


def render_reproduction(request: Request, site: Site, viewer: User | None, run: Run) -> Response:
    entry, access = reproductions.get_entry(run), get_access(site, viewer, run.board)
    log = (
        logs.read_log(site, viewer, run, max_bytes=_MAX_SHOWN_LOG_BYTES) if access.motion else None
    )
    can_manage = is_owner_or_admin(site, viewer, entry)
    is_open = get_phase(run.board) != "closed" or bool(viewer and viewer.is_admin)
    return render_page(
        request,
        "training/reproduction.html",
        report=training_reports.build_run_report(site, viewer, run),
        benchmark=load_board_benchmark(site, run.board),
        benchmark_title=run.board.title,
        finished_count=len(entry.files),
        server_fault=entry.server_fault,
        log=log,
        log_text=log and _apply_carriage_returns(log.text),
        can_cancel=can_manage and is_open,
        budget=reproductions.get_run_budget(site, run) if can_manage else None,
        can_download=access.motion and training_service.has_weights(run),
    )


@router.get("/runs/{id}/source")
def show_source(
    request: Request, site: CurrentSite, viewer: Viewer, id: int, path: str = ENTRY_FILE
) -> Response:
    run = training_service.get_run(site, viewer, id)
    files = source.list_source_files(site, run)
    if not (shown := next((file for file in files if file.path == path), None)):
        raise NotFound(f"The source of run {id} has no such file.")
    return render_page(
        request,
        "training/source.html",
        report=training_reports.build_run_summary(site, viewer, run),
        files=files,
        shown=shown,
        # Python also ends a line at a lone carriage return.
        lines=shown.text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n"),
    )


def _apply_carriage_returns(text: str) -> str:
    """Return `text` with only the last state of each line that a progress bar has redrawn."""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
