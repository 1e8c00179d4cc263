"""The client's side of a resumable upload."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from motionboard.client.retry import Conflict, RetryPolicy, ServerUnavailable
from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.formats.npy import NamedFile, format_size

_HEADER_PART_BYTES = 2**20
_PART_BYTES = 2**26
_BLOCK_BYTES = 2**20


class _FilePosition(NamedTuple):
    """An offset in a file, and the CRC-32 of all bytes before it."""

    offset: int = 0
    crc32: int = 0


class _SourceFile:
    def __init__(self, file: NamedFile) -> None:
        self.name, self._path = file
        self.size, self._mtime_ns = self._read_size_and_mtime()
        self.sent = _FilePosition()

    def read_blocks(self, start: int, end: int) -> Iterator[bytes]:
        with self._path.open("rb") as stream:
            for position in range(stream.seek(start), end, _BLOCK_BYTES):
                block = stream.read(min(_BLOCK_BYTES, end - position))
                self.check_unchanged()
                yield block

    def compute_position(self, end: int, known_position: _FilePosition) -> _FilePosition:
        start, crc32 = known_position if known_position.offset <= end else _FilePosition()
        end = min(end, self.size)
        for block in self.read_blocks(start, end):
            crc32 = zlib_ng.crc32(block, crc32)
        return _FilePosition(end, crc32)

    def check_unchanged(self) -> None:
        if self._read_size_and_mtime() != (self.size, self._mtime_ns):
            raise MotionboardError(
                f"{self.name} changed while it was being sent. Submit it once it is complete."
            )

    def _read_size_and_mtime(self) -> tuple[int, int]:
        file_stat = self._path.stat()
        return file_stat.st_size, file_stat.st_mtime_ns


class ResumableUpload:
    """Uploads `files` in parts through `call`. `report_progress` takes the sent and total bytes."""

    def __init__(
        self,
        files: Sequence[NamedFile],
        call: Callable[..., Any],
        report_progress: Callable[[int, int], None],
        print_status: Callable[[str], None],
    ) -> None:
        self._sources = [_SourceFile(file) for file in files]
        self._call, self._report_progress, self._print_status = call, report_progress, print_status
        self._part_bytes = _PART_BYTES
        self._retry_policy = RetryPolicy("The upload", print_status)

    def submit(self, path: str, details: Mapping[str, object]) -> dict[str, Any]:
        # The resume key distinguishes other details, and other files of the same name and size.
        header_checksums = [
            source.compute_position(_HEADER_PART_BYTES, _FilePosition()) for source in self._sources
        ]
        request = {
            **details,
            "files": [{"name": source.name, "size": source.size} for source in self._sources],
            "resume_key": hashlib.sha256(
                json.dumps([details, header_checksums]).encode()
            ).hexdigest(),
        }
        create = partial(self._call, "POST", path, json=request)
        while True:
            created = self._retry_policy.call_with_retry(create, "Nothing was sent.")
            upload_path = f"/uploads/{created['id']}"
            submission = self._upload_and_complete(upload_path)
            if submission is None:
                self._print_status("The files have changed since the last attempt: starting over")
                self._call("DELETE", upload_path)
                continue
            # Until the upload is deleted, repeating the command returns the same submission.
            with suppress(MotionboardError):
                self._call("DELETE", upload_path)
            return submission

    def _upload_and_complete(self, upload_path: str) -> dict[str, Any] | None:
        """Return the submission, or None if the server's partial files differ from ours."""
        while True:
            try:
                if not self._sync_offsets(self._call("GET", upload_path)["files"]):
                    return None
                # Send every header first, so that a wrong shape is rejected immediately.
                for index, source in enumerate(self._sources):
                    self._send_parts(upload_path, index, min(_HEADER_PART_BYTES, source.size))
                for index, source in enumerate(self._sources):
                    self._send_parts(upload_path, index, source.size)
                for source in self._sources:
                    source.check_unchanged()
                submission: dict[str, Any] = self._call("POST", f"{upload_path}/complete")
                return submission
            except (ServerUnavailable, Conflict) as error:
                self._retry_policy.wait_or_raise(error)
                # An interrupted part is sent again, so use smaller parts on an unreliable link.
                self._part_bytes = max(self._part_bytes // 2, _HEADER_PART_BYTES)

    def _sync_offsets(self, server_files: Sequence[Mapping[str, int]]) -> bool:
        previous_bytes = self._count_sent_bytes()
        for source, file in zip(self._sources, server_files, strict=True):
            source.sent = source.compute_position(file["received"], source.sent)
            if source.sent.crc32 != file["crc32"]:
                return False
        if self._count_sent_bytes() and not previous_bytes:
            self._print_status(f"Resuming after {format_size(self._count_sent_bytes())}")
        return True

    def _send_parts(self, upload_path: str, index: int, end: int) -> None:
        source = self._sources[index]

        def compute_part_end(start: _FilePosition) -> _FilePosition:
            return source.compute_position(min(start.offset + self._part_bytes, end), start)

        if source.sent.offset >= end:
            return
        # Compute each part's checksum while the previous part is being sent.
        with ThreadPoolExecutor(1) as executor:
            next_part_end = executor.submit(compute_part_end, source.sent)
            while (start := source.sent.offset) < end:
                part_end = next_part_end.result()
                next_part_end = executor.submit(compute_part_end, part_end)
                self._call(
                    "PUT",
                    f"{upload_path}/files/{index}",
                    params={"offset": start, "crc32": part_end.crc32},
                    headers={"Content-Length": str(part_end.offset - start)},
                    content=self._track_progress(source.read_blocks(start, part_end.offset)),
                )
                source.sent = part_end
                self._retry_policy.reset()
                self._part_bytes = min(2 * self._part_bytes, _PART_BYTES)

    def _track_progress(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        sent, total = self._count_sent_bytes(), sum(source.size for source in self._sources)
        for block in blocks:
            yield block
            sent += len(block)
            self._report_progress(sent, total)

    def _count_sent_bytes(self) -> int:
        return sum(source.sent.offset for source in self._sources)
