"""Routes for resumable uploads: create the upload, send its parts, and complete it."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from motionboard.app.dependencies import CurrentSite, CurrentUser, NamedBenchmark
from motionboard.app.multipart import UNLIMITED_BODY_SIZE, hold_upload_slot, write_in_batches
from motionboard.store.challenges.visibility import get_submission
from motionboard.store.submissions import reports
from motionboard.store.submissions.reports import Report
from motionboard.store.uploads import service as upload_service
from motionboard.store.uploads.parts import PartWriter
from motionboard.store.uploads.service import NewUpload
from motionboard.store.uploads.state import UploadStatus, get_owned_state

router = APIRouter(tags=["uploads"])

_BATCH_BYTES = 4 * 2**20
_RAW_BODY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}

Offset = Annotated[int, Query(ge=0, description="Must equal the file's `received`")]
Crc32 = Annotated[
    int | None, Query(ge=0, lt=2**32, description="CRC-32 of the file up to the end of this part")
]


@router.post("/benchmarks/{name}/uploads", name="create", status_code=201)
def create_upload(
    site: CurrentSite, owner: CurrentUser, benchmark: NamedBenchmark, upload: NewUpload
) -> UploadStatus:
    """Create an upload. Everything except the files' content is validated now."""
    return upload_service.create_upload(site, owner, benchmark, upload)


@router.get("/uploads", name="own_uploads")
def list_own_uploads(site: CurrentSite, owner: CurrentUser) -> list[UploadStatus]:
    """List your unfinished uploads."""
    return list(upload_service.list_open_uploads(site, owner))


@router.get("/uploads/{id}", name="status")
def get_upload_status(site: CurrentSite, owner: CurrentUser, id: str) -> UploadStatus:
    """Return the number of bytes received for each file."""
    return get_owned_state(site, owner, id)


@router.put(
    "/uploads/{id}/files/{index}",
    name="send",
    max_body_size=UNLIMITED_BODY_SIZE,
    openapi_extra={"requestBody": {"required": True, "content": _RAW_BODY}},
)
async def receive_part(
    request: Request,
    site: CurrentSite,
    owner: CurrentUser,
    id: str,
    index: int,
    offset: Offset = 0,
    crc32: Crc32 = None,
) -> UploadStatus:
    """Append bytes to a file. If `crc32` is given, they are stored only if it matches."""
    async with hold_upload_slot(request, owner):
        part = await run_in_threadpool(PartWriter, site, owner, id, index, offset, crc32)
        await write_in_batches(part.write, request.stream(), _BATCH_BYTES)
    return await run_in_threadpool(part.finish)


@router.post("/uploads/{id}/complete", name="complete", status_code=202)
def complete_upload(response: Response, site: CurrentSite, owner: CurrentUser, id: str) -> Report:
    """Queue the files for scoring. Repeating the request returns the same submission."""
    submission_id = upload_service.complete_upload(site, owner, id)
    response.headers["Location"] = f"/api/v1/submissions/{submission_id}"
    return reports.build_report(site, get_submission(site, owner, submission_id), viewer=owner)


@router.delete("/uploads/{id}", name="forget", status_code=204)
def discard_upload(site: CurrentSite, owner: CurrentUser, id: str) -> None:
    """Discard an unfinished upload, or free the `resume_key` of a completed one."""
    upload_service.discard_upload(site, owner, id)
