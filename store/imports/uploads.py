"""Resumable uploads of a dataset. Their parts are sent like those of a submission."""

import hashlib
from contextlib import suppress

from pydantic import Field

from motionboard.store.errors import Conflict
from motionboard.store.imports import service as import_service
from motionboard.store.imports.files import DatasetFiles, validate_size
from motionboard.store.imports.options import ImportOptions
from motionboard.store.site import Site
from motionboard.store.submissions.staging import MAX_FILES
from motionboard.store.tables import DatasetImport, User
from motionboard.store.uploads import service as upload_service
from motionboard.store.uploads.state import DeclaredFile, UploadState, lock_state


class NewDatasetUpload(ImportOptions):
    files: list[DeclaredFile] = Field(min_length=1, max_length=MAX_FILES)
    resume_key: str | None = Field(
        default=None,
        max_length=1000,
        description="Creating again with the same key and files gives the same upload",
    )


def create_upload(site: Site, admin: User, request: NewDatasetUpload) -> UploadState:
    validate_size(site, sum(file.size for file in request.files))
    import_service.check_name_available(site, request.name)
    parts = ascii((admin.id, request.resume_key, request.files))
    identity = hashlib.sha256(parts.encode()).hexdigest() if request.resume_key else None
    for state in upload_service.list_open_uploads(site, admin):
        if identity and state.identity == identity:
            return state
    return upload_service.allocate_upload(
        site, admin, request.files, benchmark=request.name, identity=identity
    )


def import_upload(site: Site, admin: User, upload_id: str, options: ImportOptions) -> DatasetImport:
    """Queue an import of the upload's files. This is idempotent, and an error leaves it open."""
    with lock_state(site, admin, upload_id) as state:
        if state.details:
            raise Conflict(f"Upload {upload_id} is for a submission, not for a dataset.")
        if state.import_id:
            return import_service.get_import(site, state.import_id)
        upload_service.require_all_bytes(state)
        with DatasetFiles(site) as files, state.close_on_refusal():
            for file, sha256 in upload_service.iter_verified_files(state):
                files.link_file(file, sha256)
            record = import_service.create_import(
                site, admin, options, files=files, idempotency_key=upload_id
            )
        state.import_id = record.id
        # It is accepted even if the disk is now full.
        with suppress(OSError):
            state.close()
        return record
