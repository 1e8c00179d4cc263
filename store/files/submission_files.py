"""The storage keys and records of the files of submissions and training runs."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from motionboard.evaluator.formats.npy import NamedFile
from motionboard.store.files import garbage_collection
from motionboard.store.site import Site
from motionboard.store.storage.base import LivenessCallback
from motionboard.store.tables import FileRecord, Submission, get_utc_now


@contextmanager
def fetch_files(
    site: Site, submission: Submission, report_liveness: LivenessCallback
) -> Iterator[list[NamedFile]]:
    """Yield the files of `submission` at local paths, which are valid until exit."""
    with ExitStack() as stack:
        files = []
        for index, record in enumerate(submission.files):
            key = build_storage_key(submission.storage_key, index)
            local_file = site.storage.open_local(key, record["sha256"], report_liveness)
            files.append(NamedFile(record["name"], stack.enter_context(local_file)))
        yield files


def compute_file_hash(submission: Submission) -> str:
    """Return the SHA-256 of the only file, or of the concatenated sorted digests of several."""
    digests: list[str] = sorted(record["sha256"] for record in submission.files)
    return (
        digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
    )


def is_deleted(record: FileRecord) -> bool:
    return "deleted_at" in record


def mark_deleted(record: FileRecord) -> None:
    record.setdefault("deleted_at", get_utc_now().isoformat())


def delete_files(site: Site, key: str) -> None:
    """Delete the files of storage key `key`. Call this after the commit that ends their use."""
    garbage_collection.delete_or_defer(site, build_storage_key(key))


def build_storage_key(storage_key: str, file: int | str = "") -> str:
    assert storage_key
    return f"{garbage_collection.SUBMISSIONS_PREFIX}{storage_key}/{file}"


def get_storage_directory(site: Site, key: str) -> Path:
    """Return the local storage's directory for the submission or run with storage key `key`."""
    return site.home / "submissions" / key


def list_stored_files(site: Site, submission: Submission) -> list[NamedFile]:
    """Return the files' paths in local storage. `fetch_files` works with any backend."""
    return build_named_files(get_storage_directory(site, submission.storage_key), submission.files)


def build_named_files(directory: Path, records: list[FileRecord]) -> list[NamedFile]:
    return [
        NamedFile(record["name"], directory / str(index)) for index, record in enumerate(records)
    ]
