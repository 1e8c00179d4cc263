"""Gives uniform access to the bytes of files, archive members and decompressed streams."""

import io
import struct
import tarfile
import threading
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, Self

import numpy as np

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.compression import DECOMPRESSION_ERRORS, Chunks
from motionboard.evaluator.formats.npy import HEADER_BYTES, NamedFile

_READ_BYTES = 2**18
_ARCHIVE_ERRORS = (
    *DECOMPRESSION_ERRORS,
    zipfile.BadZipFile,
    tarfile.TarError,
    struct.error,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
    ValueError,
)


@dataclass(frozen=True)
class Region:
    """A byte range of a file. It keeps no file descriptor, so thousands can exist at once."""

    open_file: Callable[[], AbstractContextManager[IO[bytes]]]
    offset: int
    size: int

    @classmethod
    def from_path(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(lambda: path.open("rb"), 0, file.seek(0, io.SEEK_END))

    def select(self, start: int, size: int) -> Self:
        if min(start, size) < 0 or start + size > self.size:
            raise EOFError(f"{size} bytes at offset {start} exceed the size {self.size}")
        return replace(self, offset=self.offset + start, size=size)

    def read(self, start: int, size: int) -> bytes:
        """Return at most `size` bytes from the offset `start`."""
        if start >= self.size:
            return b""
        with self.open_file() as file:
            file.seek(self.offset + start)
            return file.read(min(size, self.size - start))

    def iter_chunks(self) -> Chunks:
        # The first chunk is small, since a header check reads no more.
        yield self.read(0, HEADER_BYTES)
        for start in range(HEADER_BYTES, self.size, _READ_BYTES):
            yield self.read(start, _READ_BYTES)

    def map_memory(self) -> Any:
        if not self.size:
            return b""
        with self.open_file() as file:
            return np.memmap(file, mode="r", offset=self.offset, shape=self.size)


@dataclass(frozen=True)
class Source:
    """The bytes of a file or of an archive member, which are read only on demand."""

    name: str
    size: int
    iter_chunks: Callable[[], Chunks]
    region: Region | None = None
    """Where the bytes are on disk, or None if they can only be read sequentially."""
    is_link: bool = False
    """Whether the archive member is a link or a special file, which is never followed."""

    @classmethod
    def from_region(cls, name: str, region: Region) -> Self:
        return cls(name, region.size, region.iter_chunks, region)

    @classmethod
    def from_file(cls, file: NamedFile) -> Self:
        return cls.from_region(file.name, Region.from_path(file.path))

    def read_chunks(self, size: int, offset: int = 0) -> Chunks:
        """Yield the bytes from `offset` in chunks of `size` bytes. The last may be shorter."""
        views, pending = self._iter_views(), memoryview(b"")
        for start in range(offset, self.size, size):
            skipped = offset if start == offset else 0
            remaining, output = min(size, self.size - start), io.BytesIO()
            while remaining:
                pending = pending or next(views)
                count = output.write(pending[skipped : skipped + remaining])
                pending, skipped = pending[skipped + count :], max(skipped - len(pending), 0)
                remaining -= count
            yield output.getvalue()

    def read_head(self) -> bytes:
        return next(self.read_chunks(HEADER_BYTES), b"")

    def read_all(self) -> memoryview:
        # NumPy requests huge pages, with which a large buffer fills twice as fast.
        buffer, start = np.empty(self.size, np.uint8).data, 0
        for chunk in self._iter_views():
            buffer[start : start + len(chunk)] = chunk
            start += len(chunk)
        return buffer.toreadonly()

    def _iter_views(self) -> Iterator[memoryview]:
        """Yield exactly `size` bytes in total without copying them, or raise `Refusal`."""
        with translate_archive_errors(self.name):
            chunks, remaining = self.iter_chunks(), self.size
            while remaining:
                if (chunk := next(chunks, None)) is None:
                    raise EOFError("the member is shorter than its declared size")
                yield (view := memoryview(chunk)[:remaining])
                remaining -= len(view)


class Spool:
    """One anonymous temporary file that gives random access to any number of sequential streams."""

    def __init__(self, open_files: ExitStack) -> None:
        self._open_files = open_files
        self._lock = threading.RLock()
        self._size = 0

    def append(self, chunks: Chunks) -> Region:
        with self._open_file() as file:
            start = self._size
            for chunk in chunks:
                # Producing `chunk` may have read from this file.
                file.seek(self._size)
                self._size += file.write(chunk)
            file.flush()
            return Region(self._open_file, start, self._size - start)

    @cached_property
    def _file(self) -> IO[bytes]:
        return self._open_files.enter_context(TemporaryFile())

    @contextmanager
    def _open_file(self) -> Iterator[IO[bytes]]:
        with self._lock:
            yield self._file


@contextmanager
def translate_archive_errors(name: str) -> Iterator[None]:
    try:
        yield
    except _ARCHIVE_ERRORS:
        raise Refusal.from_mismatch(
            f"{name} is truncated or damaged",
            expected="a complete archive",
            fix="Save it again, and check that the copy is complete",
        ) from None
