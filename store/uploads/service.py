"""Creates, resumes, completes and discards resumable uploads."""

import hashlib
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import NotFound, Refusal
from motionboard.evaluator.formats.npy import NamedFile, format_size, is_numpy_file
from motionboard.evaluator.seeds import group_seeds
from motionboard.store.errors import Conflict, InsufficientStorage, QuotaExceeded
from motionboard.store.evaluations.baselines import validate_method_name
from motionboard.store.files import garbage_collection
from motionboard.store.site import Site
from motionboard.store.submissions import admission, staging
from motionboard.store.submissions import service as submission_service
from motionboard.store.tables import User
from motionboard.store.uploads.parts import get_digest
from motionboard.store.uploads.state import (
    ArrivingFile,
    DeclaredFile,
    UploadState,
    get_uploads_directory,
    list_states,
    lock_directory,
    lock_state,
)
from motionboard.store.validation import Details

MAX_OPEN_UPLOADS = 10
_IDLE_TIMEOUT_S = 3600
# For the database, which may share the disk.
_RESERVED_BYTES = 100_000_000


class NewUpload(Details):
    files: list[DeclaredFile] = Field(min_length=1, max_length=staging.MAX_FILES)
    resume_key: str | None = Field(
        default=None,
        max_length=1000,
        description="Creating again with the same key and files gives the same upload",
    )


def create_upload(site: Site, owner: User, benchmark: Benchmark, request: NewUpload) -> UploadState:
    details = Details.model_validate(request.model_dump(include=set(Details.model_fields)))
    validate_method_name(benchmark, details.method)
    _validate_declared_sizes(benchmark, request)
    identity = _compute_resume_hash(owner, benchmark, request)
    if resumed := _resume_upload(site, owner, identity, details):
        return resumed
    board = submission_service.authorize_submission(site, owner, benchmark)
    admission.check_details(site, owner, board, details)
    return allocate_upload(
        site,
        owner,
        request.files,
        benchmark=benchmark.name,
        identity=identity,
        data_hash=benchmark.data_hash,
        details=details,
    )


def allocate_upload(
    site: Site,
    owner: User,
    files: Sequence[DeclaredFile],
    *,
    benchmark: str,
    identity: str | None,
    data_hash: str = "",
    details: Details | None = None,
) -> UploadState:
    """Create an upload's directory. An upload of a dataset has no `data_hash` and no `details`."""
    get_uploads_directory(site).mkdir(exist_ok=True)
    with lock_directory(get_uploads_directory(site)):
        _evict_idle_upload(site, owner)
        _require_disk_space(site, sum(file.size for file in files))
        upload_id = secrets.token_hex(16)
        state = UploadState(
            id=upload_id,
            directory=get_uploads_directory(site) / upload_id,
            owner_id=owner.id,
            benchmark=benchmark,
            data_hash=data_hash,
            identity=identity,
            details=details,
            files=[ArrivingFile(**file.model_dump()) for file in files],
        )
        state.directory.mkdir()
        for file, named_file in zip(state.files, state.named_files, strict=True):
            with named_file.path.open("wb") as stream:
                stream.truncate(file.size)
        state.save()
    return state


def list_open_uploads(site: Site, owner: User) -> list[UploadState]:
    """Return the open uploads of `owner`, least recently saved first."""
    owned = (state for state in list_states(site) if state.owner_id == owner.id and state.is_open)
    return sorted(owned, key=lambda state: state.saved_at)


def complete_upload(site: Site, owner: User, upload_id: str) -> int:
    """Submit the upload and return the submission's id. This is idempotent.

    After a quota error, a rule violation or an outage, the upload stays open.
    """
    with lock_state(site, owner, upload_id) as state:
        if state.submission_id:
            return state.submission_id
        # A process may have died before, during or after its commit.
        garbage_collection.revoke_file_leases(
            site, f"{garbage_collection.SUBMISSIONS_PREFIX}{state.id}"
        )
        submission_id = state.find_submission(site) or _submit_upload(site, owner, state)
        # It is accepted even if the disk is now full.
        with suppress(OSError):
            state.close(submission_id=submission_id)
        return submission_id


def discard_upload(site: Site, owner: User, upload_id: str) -> None:
    """Delete an open upload, or prevent a completed one from being resumed."""
    with lock_state(site, owner, upload_id) as state:
        if state.is_open:
            state.remove()
        else:
            state.identity = None
            state.save()


def _validate_declared_sizes(benchmark: Benchmark, request: NewUpload) -> None:
    """Apply the size limit to all files of `request` together, or to each of its seeds."""
    files = [NamedFile(file.name, Path(str(index))) for index, file in enumerate(request.files)]
    sizes = {file.path: declared.size for file, declared in zip(files, request.files, strict=True)}
    for group in [seed.files for seed in group_seeds(files)] if request.seeds else [files]:
        predictions = any(is_numpy_file(file.name) for file in group)
        size = sum(sizes[file.path] for file in group)
        staging.validate_size(benchmark, size, predictions=predictions)


def _compute_resume_hash(owner: User, benchmark: Benchmark, request: NewUpload) -> str | None:
    parts = owner.id, benchmark.name, benchmark.data_hash, request.resume_key, request.files
    return hashlib.sha256(ascii(parts).encode()).hexdigest() if request.resume_key else None


def _resume_upload(
    site: Site, owner: User, identity: str | None, details: Details
) -> UploadState | None:
    for candidate in list_states(site) if identity else ():
        if candidate.identity != identity:
            continue
        with suppress(NotFound, Refusal), lock_state(site, owner, candidate.id) as state:
            if state.find_submission(site) is None:
                state.details = details
                state.save()
            if state.details == details:
                return state
    return None


def _evict_idle_upload(site: Site, owner: User) -> None:
    owned = list_open_uploads(site, owner)
    if len(owned) < MAX_OPEN_UPLOADS:
        return
    if not _is_idle(owned[0]):
        raise QuotaExceeded(
            f"You have {MAX_OPEN_UPLOADS} unfinished uploads, which is the limit. Finish one, "
            "discard one with DELETE /api/v1/uploads/ID, or wait until one has been idle for an "
            "hour."
        )
    discard_upload(site, owner, owned[0].id)


def _require_disk_space(site: Site, size: int) -> None:
    active = (state for state in list_states(site) if state.is_open and not _is_idle(state))
    reserved_bytes = sum(file.size - file.received for state in active for file in state.files)
    free_bytes = shutil.disk_usage(get_uploads_directory(site)).free
    if size > free_bytes - reserved_bytes - _RESERVED_BYTES:
        raise InsufficientStorage(
            f"The server's disk has no room for {format_size(size)}. Please tell its admins."
        )


def _is_idle(state: UploadState) -> bool:
    return time.time() - state.saved_at > _IDLE_TIMEOUT_S


def require_all_bytes(state: UploadState) -> None:
    for file in state.files:
        if file.received < file.size:
            raise Conflict(f"{file.name} is incomplete: send it from offset {file.received}.")


def iter_verified_files(state: UploadState) -> Iterator[tuple[NamedFile, str]]:
    """Yield each file and its SHA-256, or raise `Refusal` if it does not match its checksums."""
    for file, named_file in zip(state.files, state.named_files, strict=True):
        sha256 = get_digest(named_file.path).finish(file.size, file.crc32)
        if sha256 is None or sha256 != (file.sha256 or sha256).lower():
            raise Refusal(
                f"{file.name} does not match its checksum: it was damaged, or it changed "
                "while it was being sent. Upload it again."
            )
        yield named_file, sha256


def _submit_upload(site: Site, owner: User, state: UploadState) -> int:
    if state.details is None:
        raise Conflict(f"This upload is a dataset. Use POST /api/v1/uploads/{state.id}/import.")
    require_all_bytes(state)
    benchmark = state.open_benchmark(site)
    board = submission_service.authorize_submission(site, owner, benchmark)
    # Each attempt has its own storage key, so that cleaning up one cannot affect the next.
    key = f"{state.id}-{secrets.token_hex(4)}"
    with staging.Upload(site, benchmark, key) as upload, state.close_on_refusal():
        for named_file, sha256 in iter_verified_files(state):
            upload.link_file(named_file, sha256)
        return submission_service.accept_submission(
            site, owner, benchmark, board, state.details, upload
        ).id
