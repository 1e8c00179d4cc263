"""Stages uploaded files under incoming/, and moves them to storage when they are accepted."""

import hashlib
import os
import secrets
import shutil
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from typing import IO, Self

from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.formats import checkpoint_detection
from motionboard.evaluator.formats.npy import NamedFile, format_size, is_numpy_file
from motionboard.store.errors import TooLarge
from motionboard.store.files import garbage_collection
from motionboard.store.files.submission_files import build_named_files, build_storage_key
from motionboard.store.site import Site
from motionboard.store.storage.base import StorageUnavailable
from motionboard.store.storage.local import start_write_back
from motionboard.store.storage.temporary_directories import INCOMING, create_temporary_directory
from motionboard.store.tables import FileRecord
from motionboard.store.validation import replace_unprintable

MAX_FILES = 50
_WRITE_BACK_BYTES = 2**21


class StagedFiles(ABC):
    """Hashes and counts files as they are written to a directory, which is deleted on exit."""

    def __init__(self, site: Site) -> None:
        self.records: list[FileRecord] = []
        self._site, self._total_size = site, 0
        self._exit_stack = ExitStack()
        self._stream: IO[bytes] | None = None
        self._digest, self._write_back_start = hashlib.sha256(), 0

    def __enter__(self) -> Self:
        self._directory = self._exit_stack.enter_context(
            create_temporary_directory(self._site.home, INCOMING)
        )
        return self

    def __exit__(self, exception_type: object, *_details: object) -> None:
        if self._stream:
            with suppress(OSError):
                self._stream.close()
        self._exit_stack.close()

    @property
    def files(self) -> list[NamedFile]:
        return build_named_files(self._directory, self.records)

    def begin_file(self, name: str) -> None:
        # The user's name is only a label: on disk, files are numbered.
        self._stream = (self._directory / str(len(self.records))).open("wb")
        self._digest, self._write_back_start = hashlib.sha256(), 0
        self.records.append({"name": sanitize_file_name(name), "size": 0, "sha256": ""})

    def write(self, data: bytes | memoryview) -> None:
        assert self._stream
        self.records[-1]["size"] += len(data)
        self._total_size += len(data)
        self._validate_size()
        self._digest.update(data)
        self._stream.write(data)
        if (size := self.records[-1]["size"]) - self._write_back_start >= _WRITE_BACK_BYTES:
            start_write_back(self._stream, self._write_back_start)
            self._write_back_start = size

    def end_file(self) -> None:
        assert self._stream
        self._stream.close()
        self.records[-1]["sha256"] = self._digest.hexdigest()

    def copy_file(self, file: NamedFile) -> None:
        self.begin_file(file.name)
        with file.path.open("rb") as source:
            shutil.copyfileobj(source, self)
        self.end_file()

    def link_file(self, file: NamedFile, sha256: str) -> None:
        """Add a complete file by a hard link, so that the original remains if the commit fails."""
        try:
            os.link(file.path, self._directory / str(len(self.records)))
        except OSError:
            # Some shares have no hard links.
            self.copy_file(file)
        else:
            size = file.path.stat().st_size
            self.records.append({"name": file.name, "size": size, "sha256": sha256})

    def _store_under(self, prefix: str) -> None:
        """Put the files in storage under `prefix`, which ends with a slash."""
        for index, (file, record) in enumerate(zip(self.files, self.records, strict=True)):
            self._site.storage.put(f"{prefix}{index}", file.path, record["sha256"])

    @abstractmethod
    def _validate_size(self) -> None:
        """Raise `TooLarge` if the last record or the total exceeds its limit."""


class Upload(StagedFiles):
    """A submission's files. Uncommitted ones are deleted from storage on exit."""

    def __init__(self, site: Site, benchmark: Benchmark, key: str | None = None) -> None:
        super().__init__(site)
        self.key = key or secrets.token_hex(16)
        self._benchmark = benchmark
        self._has_lease = self._was_released = False

    def __exit__(self, exception_type: object, *_details: object) -> None:
        super().__exit__(exception_type)
        if self._has_lease and (exception_type or not self._was_released):
            self._roll_back()

    def begin_file(self, name: str) -> None:
        if len(self.records) == MAX_FILES:
            raise TooLarge(
                f"A submission has at most {MAX_FILES} files. Send one for each scene, or one "
                "archive for each seed."
            )
        super().begin_file(name)

    def _validate_size(self) -> None:
        # Each file may be a seed, so the total is validated once the submission's fields are known.
        record = self.records[-1]
        validate_size(self._benchmark, record["size"], predictions=is_numpy_file(record["name"]))

    def store_files(self) -> None:
        """Put the files in storage under a lease.

        They are deleted unless `commit_files` follows.
        """
        prefix = build_storage_key(self.key)
        self._exit_stack.enter_context(garbage_collection.hold_file_lease(self._site, prefix))
        self._has_lease = True
        self._store_under(prefix)

    def commit_files(self, session: Session) -> None:
        """Release the lease in the transaction that inserts the submission."""
        prefix = build_storage_key(self.key)
        if not garbage_collection.release_file_lease(session.connection(), prefix):
            raise StorageUnavailable("the file lease expired")
        self._was_released = True

    def _roll_back(self) -> None:
        """Delete the stored files. If this fails, garbage collection deletes them."""
        site, key = self._site, build_storage_key(self.key)
        with suppress(SQLAlchemyError, OSError, StorageUnavailable):
            # After a release, only the database knows whether the commit succeeded.
            if not self._was_released:
                site.storage.delete(key)
            garbage_collection.revoke_file_leases(site, key)
            garbage_collection.delete_marked_files(site, key)


def sanitize_file_name(name: str) -> str:
    return replace_unprintable(name)[-200:]


def validate_size(benchmark: Benchmark, size: int, *, predictions: bool = False) -> None:
    """Raise `TooLarge` if `size` bytes exceed the limit, which may be lower for `predictions`."""
    if size > max(benchmark.size_limit, 0 if predictions else checkpoint_detection.SIZE_LIMIT):
        raise TooLarge(
            f"The upload is too large: the limit for {benchmark.name} is "
            f"{format_size(benchmark.size_limit)} of predictions, or a checkpoint or code of "
            f"{format_size(checkpoint_detection.SIZE_LIMIT)}. Send only the predictions for the "
            "test inputs, or only the model's weights. Seeds each have this limit in a resumable "
            "upload, which the form and `motionboard submit --seeds` use."
        )
