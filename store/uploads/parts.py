"""Writes one request's bytes into a resumable upload."""

import hashlib
import secrets
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from zlib_ng import zlib_ng

from motionboard.evaluator.errors import NotFound
from motionboard.evaluator.formats.npy import HEADER_BYTES, is_npy, is_numpy_file
from motionboard.evaluator.scoring import check_partial_archives
from motionboard.evaluator.seeds import group_seeds
from motionboard.store.boards.service import get_board
from motionboard.store.challenges.runtime import may_submit_code
from motionboard.store.errors import Conflict, TooLarge
from motionboard.store.site import Site
from motionboard.store.storage.local import start_write_back
from motionboard.store.submissions import admission
from motionboard.store.tables import User
from motionboard.store.uploads.state import UploadState, lock_state

_BLOCK_BYTES = 2**20
_HASH_EXECUTOR = ThreadPoolExecutor(2, "digest")


class IncrementalDigest:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._sha256 = hashlib.sha256()
        self._position = 0
        self._crc32 = 0

    def schedule_update(self, start: int, start_crc32: int, end: int, end_crc32: int) -> None:
        """Hash bytes `start` to `end`, which this process has just written, in the background."""

        def update_digest() -> None:
            with self._lock:
                self._hash_up_to(start)
                self._hash_up_to(end, end_crc32 if self._crc32 == start_crc32 else None)

        _HASH_EXECUTOR.submit(update_digest)

    def finish(self, size: int, crc32: int) -> str | None:
        """Return the SHA-256, or None if the file does not match `crc32`."""
        with self._lock:
            self._hash_up_to(size)
            return self._sha256.hexdigest() if self._crc32 == crc32 else None

    def _hash_up_to(self, end: int, known_crc32: int | None = None) -> None:
        if end <= self._position:
            return
        sha256, crc32 = self._sha256.copy(), self._crc32
        with self._path.open("rb", buffering=0) as file:
            for position in range(file.seek(self._position), end, _BLOCK_BYTES):
                block = file.read(min(_BLOCK_BYTES, end - position))
                sha256.update(block)
                crc32 = zlib_ng.crc32(block, crc32) if known_crc32 is None else known_crc32
        self._sha256, self._crc32, self._position = sha256, crc32, end


@lru_cache(maxsize=1000)
def get_digest(path: Path) -> IncrementalDigest:
    return IncrementalDigest(path)


class PartWriter:
    """Writes one part. With `crc32` it commits atomically, and otherwise as its bytes arrive."""

    def __init__(
        self, site: Site, owner: User, upload_id: str, index: int, offset: int, crc32: int | None
    ) -> None:
        self._site, self._owner, self._upload_id = site, owner, upload_id
        self._index, self._position, self._expected_crc32 = index, offset, crc32
        self._writer = secrets.token_hex(8)
        with lock_state(site, owner, upload_id) as state:
            if not 0 <= index < len(state.files):
                raise NotFound(f"This upload's files are numbered 0 to {len(state.files) - 1}.")
            if not state.is_open:
                outcome = f"submission {state.submission_id}" if state.details else "an import"
                raise Conflict(f"This upload is already {outcome}.")
            file = state.files[index]
            if offset != file.received:
                raise Conflict(f"Send {file.name} from offset {file.received}, not {offset}.")
            self._crc32 = file.crc32
            state.writer = self._writer
            state.save()

    def write(self, chunks: Sequence[bytes]) -> None:
        with self._lock_state() as state:
            file = state.files[self._index]
            if self._position + sum(map(len, chunks)) > file.size:
                raise TooLarge(f"{file.name} was declared with {file.size:,} bytes, and has more.")
            start = self._position
            with state.named_files[self._index].path.open("r+b") as stream:
                stream.seek(start)
                for chunk in chunks:
                    self._crc32 = zlib_ng.crc32(chunk, self._crc32)
                    self._position += stream.write(chunk)
                start_write_back(stream, start)
            if self._expected_crc32 is None:
                self._commit_progress(state)

    def finish(self) -> UploadState:
        with self._lock_state() as state:
            if self._expected_crc32 not in (None, self._crc32):
                file = state.files[self._index]
                raise Conflict(
                    f"This part brings the CRC-32 of {file.name} to {self._crc32}, not "
                    f"{self._expected_crc32}: it was damaged on the way, or the file has changed. "
                    f"Send it again from offset {file.received}."
                )
            self._commit_progress(state)
            return state

    @contextmanager
    def _lock_state(self) -> Iterator[UploadState]:
        with lock_state(self._site, self._owner, self._upload_id) as state:
            if state.writer != self._writer:
                raise Conflict("A later request has taken this upload over.")
            yield state

    def _commit_progress(self, state: UploadState) -> None:
        file = state.files[self._index]
        previous_progress = file.received, file.crc32
        file.received, file.crc32 = self._position, self._crc32
        if not state.headers_checked and all(
            file.received >= min(file.size, HEADER_BYTES) for file in state.files
        ):
            self._validate_headers(state)
            state.headers_checked = True
        state.save()
        get_digest(state.named_files[self._index].path).schedule_update(
            *previous_progress, self._position, self._crc32
        )

    def _validate_headers(self, state: UploadState) -> None:
        """Validate the headers of all files. For an archive, this covers only the first array."""
        if state.details is None:
            return
        site, owner, files = self._site, self._owner, state.named_files
        board = get_board(site, benchmark := state.open_benchmark(site))
        seeds = state.details.seeds
        with state.close_on_refusal():
            if all(map(is_npy, files)):
                admission.validate_files(site, owner, benchmark, board, files, state.details)
                return
            # Until an archive is complete, an array in it may be part of a code package.
            if may_submit_code(owner) and not all(is_numpy_file(file.name) for file in files):
                return
            with admission.record_refusals(site, owner, board):
                if not seeds:
                    check_partial_archives(benchmark, files)
                    return
                for seed in group_seeds(files):
                    with seed.label_refusals():
                        check_partial_archives(benchmark, seed.files)
