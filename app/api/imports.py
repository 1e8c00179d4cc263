"""Routes with which admins add a benchmark by importing a dataset."""

from functools import partial

from fastapi import APIRouter, Request, Response

from motionboard.app.dependencies import Admin, CurrentSite, PageNumber
from motionboard.app.multipart import UNLIMITED_BODY_SIZE, receive_dataset
from motionboard.app.pagination import REST_PAGE_SIZE, fetch_page
from motionboard.store.imports import service as import_service
from motionboard.store.imports import uploads
from motionboard.store.imports.options import ImportOptions
from motionboard.store.imports.service import ImportReport
from motionboard.store.uploads.state import UploadStatus

router = APIRouter(tags=["imports"])


def _build_body_schema() -> dict[str, object]:
    """Describe the multipart body, which FastAPI cannot infer because the route parses it."""
    schema = ImportOptions.model_json_schema()
    schema["properties"] |= {
        "files": {"type": "array", "items": {"type": "string", "format": "binary"}},
        "directory": {"type": "string", "description": "Under the host's datasets directory"},
    }
    return {"required": True, "content": {"multipart/form-data": {"schema": schema}}}


@router.post(
    "/benchmarks",
    name="add_benchmark",
    status_code=202,
    max_body_size=UNLIMITED_BODY_SIZE,
    openapi_extra={"requestBody": _build_body_schema()},
)
async def create_import(
    request: Request, response: Response, site: CurrentSite, admin: Admin
) -> ImportReport:
    """Admins: queue an import of `files` or of a `directory`. Archives are extracted."""
    report = await receive_dataset(request, site, admin)
    response.headers["Location"] = f"/api/v1/imports/{report.id}"
    return report


@router.post("/imports/uploads", name="create_dataset_upload", status_code=201)
def create_upload(
    site: CurrentSite, admin: Admin, upload: uploads.NewDatasetUpload
) -> UploadStatus:
    """Admins: create a resumable upload of a dataset. The options are only validated now."""
    return uploads.create_upload(site, admin, upload)


@router.post("/uploads/{id}/import", name="import_upload", status_code=202)
def import_upload(site: CurrentSite, admin: Admin, id: str, options: ImportOptions) -> ImportReport:
    """Admins: queue an import of a complete upload. Repeating it returns the same import."""
    return import_service.build_report(site, uploads.import_upload(site, admin, id, options))


@router.get("/imports", name="imports")
def list_imports(site: CurrentSite, _: Admin, page: PageNumber = 1) -> list[ImportReport]:
    """Admins: list the imports, newest first, 100 per page."""
    records = fetch_page(partial(import_service.list_imports, site), page, REST_PAGE_SIZE).rows
    return [import_service.build_report(site, record) for record in records]


@router.get("/imports/{id}", name="import")
def read_import(site: CurrentSite, _: Admin, id: int) -> ImportReport:
    """Admins: return an import's status, progress, notes and error."""
    return import_service.build_report(site, import_service.get_import(site, id))


@router.post("/imports/{id}/start", name="restart_import", status_code=202)
def restart_import(
    site: CurrentSite, admin: Admin, id: int, options: ImportOptions
) -> ImportReport:
    """Admins: queue a draft or a failed import again, with the same files and new options."""
    import_service.restart_import(site, admin, id, options)
    return read_import(site, admin, id)


@router.post("/imports/{id}/cancel", name="cancel_import")
def cancel_import(site: CurrentSite, admin: Admin, id: int) -> ImportReport:
    """Admins: stop or discard an import, and delete its uploaded files."""
    import_service.cancel_import(site, admin, id)
    return read_import(site, admin, id)
