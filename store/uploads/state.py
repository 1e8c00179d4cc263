"""A resumable upload's directory: its numbered files, its state and the lock that guards both.

A file has its full length from the start. Its first `received` bytes are verified and immutable,
and the rest are undefined, so a writer may die at any point.
"""

import fcntl
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from sqlalchemy import select

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import NotFound, Refusal
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.store.boards.service import load_benchmark
from motionboard.store.site import Site
from motionboard.store.submissions.staging import sanitize_file_name
from motionboard.store.tables import Submission, User
from motionboard.store.validation import Details, replace_unprintable

RETENTION_HOURS = 24
STATE_FILE = "state.json"

_OTHER_SERVER_HINT = (
    " If yours is new, it may have begun on another of this site's web servers. Its admins must "
    "then have those share a home, or send each client to the same one."
)


class DeclaredFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Annotated[str, Field(min_length=1), AfterValidator(sanitize_file_name)]
    size: int = Field(ge=0, lt=2**53)
    sha256: Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")] | None = Field(
        default=None, description="If given, the upload completes only with a file that has it"
    )


class ArrivingFile(DeclaredFile):
    received: int = Field(default=0, description="The offset at which to go on")
    crc32: int = Field(default=0, description="Of the bytes received")


class UploadStatus(BaseModel):
    id: str
    benchmark: str
    details: Details | None = Field(description="Null if the files are a dataset")
    files: list[ArrivingFile]
    submission_id: int | None = None
    import_id: int | None = None


class UploadState(UploadStatus):
    directory: Path = Field(exclude=True, default=Path())
    owner_id: int
    data_hash: str
    identity: str | None
    """The hash that a request must have to resume this upload."""
    writer: str | None = None
    """The token of the only request that may write. A later request replaces it."""
    headers_checked: bool = False
    refusal: str | None = None
    saved_at: float = 0

    @property
    def is_open(self) -> bool:
        return not (self.submission_id or self.import_id or self.refusal)

    @property
    def named_files(self) -> list[NamedFile]:
        return [
            NamedFile(file.name, self.directory / str(index))
            for index, file in enumerate(self.files)
        ]

    def open_benchmark(self, site: Site) -> Benchmark:
        benchmark = load_benchmark(site, self.benchmark)
        if benchmark.data_hash != self.data_hash:
            raise NotFound(f"The data of {self.benchmark} was replaced during this upload.")
        return benchmark

    def find_submission(self, site: Site) -> int | None:
        """Return the submission's id, even if its process died before it closed the upload."""
        conditions = (
            Submission.owner_id == self.owner_id,
            Submission.storage_key.startswith(self.id),
        )
        with site.open_read_session() as session:
            return session.scalar(select(Submission.id).where(*conditions))

    def save(self) -> None:
        # No fsync, which would also wait for the data. Completion detects a power failure's damage.
        self.saved_at = time.time()
        temporary_path = self.directory / f"{STATE_FILE}.part"
        temporary_path.write_text(self.model_dump_json(), "utf-8")
        temporary_path.replace(self.directory / STATE_FILE)

    def close(self, *, submission_id: int | None = None, refusal: str | None = None) -> None:
        """Delete the data and store the outcome, for a client that missed the response."""
        self.submission_id, self.refusal, self.writer = submission_id, refusal, None
        self.save()
        self.remove_stale_files()

    @contextmanager
    def close_on_refusal(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            self.close(refusal=replace_unprintable(str(refusal)))
            raise

    def remove_stale_files(self) -> None:
        (self.directory / f"{STATE_FILE}.part").unlink(missing_ok=True)
        for file in [] if self.is_open else self.named_files:
            file.path.unlink(missing_ok=True)

    def remove(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)


def get_uploads_directory(site: Site) -> Path:
    return site.home / "uploads"


def read_state(directory: Path) -> UploadState | None:
    with suppress(FileNotFoundError, NotADirectoryError, ValidationError):
        state = UploadState.model_validate_json((directory / STATE_FILE).read_bytes())
        state.directory = directory
        return state
    return None


def list_states(site: Site) -> list[UploadState]:
    directories = get_uploads_directory(site).glob("*")
    return [state for directory in directories if (state := read_state(directory))]


def remove_uploads(site: Site, is_selected: Callable[[UploadState], bool]) -> None:
    """Remove the selected uploads in this home. Even a completed one stores its file names."""
    for state in filter(is_selected, list_states(site)):
        with suppress(NotFound), lock_directory(state.directory):
            state.remove()


def get_owned_state(site: Site, owner: User, upload_id: str) -> UploadState:
    """Return the state of an upload of `owner`, or raise its `Refusal` if it was refused."""
    is_id = re.fullmatch("[0-9a-f]{32}", upload_id)
    state = read_state(get_uploads_directory(site) / upload_id) if is_id else None
    if state is None or state.owner_id != owner.id:
        raise NotFound(
            f"You have no upload {upload_id}. One that is idle for {RETENTION_HOURS} hours is "
            f"removed.{_OTHER_SERVER_HINT if site.storage.is_remote else ''}"
        )
    if state.refusal:
        raise Refusal(state.refusal)
    return state


@contextmanager
def lock_directory(directory: Path, *, wait: bool = True) -> Iterator[None]:
    """Lock `directory` across threads and processes. Never wait for a client while holding it."""
    try:
        lock = (directory / "lock").open("a")
    except FileNotFoundError:
        raise NotFound("The upload has been removed.") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


@contextmanager
def lock_state(site: Site, owner: User, upload_id: str) -> Iterator[UploadState]:
    with lock_directory(get_owned_state(site, owner, upload_id).directory):
        yield get_owned_state(site, owner, upload_id)
