"""Admin pages that add a benchmark: the form, and the page of an import."""

from contextlib import suppress

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse

from motionboard.app.dependencies import Admin, CurrentSite, FormFields
from motionboard.app.error_handlers import get_status_code
from motionboard.app.forms import posts
from motionboard.app.forms.refill import refill_page
from motionboard.app.pages.admin import description_form
from motionboard.app.pages.forms import require_confirmation
from motionboard.app.templating import render_page
from motionboard.evaluator.dataset_import import CUSTOM, describe_sources, describe_windows
from motionboard.evaluator.errors import NotFound
from motionboard.evaluator.importing.sealing import describe_sealing
from motionboard.store.boards.service import load_benchmark
from motionboard.store.errors import Conflict, InvalidInput
from motionboard.store.imports import host_directories
from motionboard.store.imports import service as import_service
from motionboard.store.imports.options import ImportOptions
from motionboard.store.validation import parse_model

router = APIRouter(prefix="/admin/imports")

_MAX_LISTED = 30
# A description may name thousands of recordings.
_MAX_DESCRIPTION_FORM_BYTES = 4 * 2**20


@router.get("")
def show_form(request: Request, site: CurrentSite, _: Admin) -> Response:
    return render_page(
        request,
        "imports/form.html",
        sources=describe_sources(),
        directories=host_directories.list_directories(site.settings),
        settings=site.settings,
        imports=import_service.list_imports(site, limit=_MAX_LISTED),
    )


@router.post("")
def import_directory(site: CurrentSite, admin: Admin, form: FormFields) -> Response:
    """Import a directory of the host. The page's script sends chosen files over REST instead."""
    options = _parse_options(form, preview=form.get("dataset") == CUSTOM)
    if not (directory := form.get("directory")):
        raise InvalidInput("Choose the dataset's files, or a directory on the server.")
    record = import_service.create_import(site, admin, options, directory=directory)
    return RedirectResponse(f"/admin/imports/{record.id}", 303)


@router.get("/{id}")
def show_import(request: Request, site: CurrentSite, _: Admin, id: int) -> Response:
    record = import_service.get_import(site, id)
    report = import_service.build_report(site, record)
    summary, has_private = None, False
    if record.status == "done":
        with suppress(NotFound):
            benchmark = load_benchmark(site, report.options.name)
            if benchmark.data_hash == record.data_hash:
                summary = [*describe_windows(benchmark), describe_sealing(benchmark)]
                has_private = benchmark.private is not None
    return render_page(
        request,
        "imports/import.html",
        report=report,
        summary=summary,
        has_private=has_private,
        sources=describe_sources(),
        preview=import_service.get_preview(site, record) if report.can_restart else None,
        fields=description_form.FIELDS,
        original=description_form.format_fields(report.options.description),
    )


@router.get("/{id}/preview")
def get_preview(site: CurrentSite, _: Admin, id: int) -> Response:
    if (preview := import_service.get_preview(site, import_service.get_import(site, id))) is None:
        raise NotFound(f"Import {id} has no preview.")
    return JSONResponse(preview, headers={"Cache-Control": "private, no-store"})


@router.post("/{id}", max_body_size=_MAX_DESCRIPTION_FORM_BYTES)
def restart_import(
    request: Request, site: CurrentSite, admin: Admin, id: int, form: FormFields
) -> Response:
    """Take a multipart form, since one that `FormPosts` reads and refills must be small."""
    path, is_custom = f"/admin/imports/{id}", form.get("dataset") == CUSTOM
    try:
        description = description_form.apply_changes(form) if is_custom else None
        # Without a description, one must be proposed first.
        is_preview = is_custom and (form.get("step") != "import" or not description)
        options = _parse_options(form, description=description, preview=is_preview)
        import_service.restart_import(site, admin, id, options)
    except (InvalidInput, Conflict) as error:
        page = show_import(request, site, admin, id)
        post = posts.FormPost(
            action=path, page=path, fields=list(form.items()), confirmed_questions=[]
        )
        html = refill_page(bytes(page.body).decode(), post, posts.FormError(str(error)))
        return HTMLResponse(html, get_status_code(error), {"Cache-Control": "private, no-cache"})
    return RedirectResponse(path, 303)


@router.post("/{id}/cancel")
def cancel_import(request: Request, site: CurrentSite, admin: Admin, id: int) -> Response:
    if import_service.get_import(site, id).storage_key:
        consequence = "Its uploaded files are deleted, and no benchmark is added."
        require_confirmation(
            request, f"Cancel import {id}?", consequence, button="Cancel the import"
        )
    import_service.cancel_import(site, admin, id)
    return RedirectResponse(f"/admin/imports/{id}", 303)


def _parse_options(form: dict[str, str], **overrides: object) -> ImportOptions:
    return parse_model(
        ImportOptions, {name: text for name, text in form.items() if text} | overrides
    )
