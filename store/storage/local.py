"""Storage in a directory of the local file system."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from motionboard.evaluator.formats.writing import write_atomically
from motionboard.store.storage.base import BLOCK_BYTES, LivenessCallback, Storage


class LocalStorage(Storage):
    environment_variable = "MOTIONBOARD_HOME"
    is_remote = False

    def __init__(self, root: Path) -> None:
        self._root = root

    def __str__(self) -> str:
        return str(self._root)

    def ensure_root(self) -> None:
        (self._root / "submissions").mkdir(exist_ok=True)

    def is_in_use(self) -> bool:
        return (self._root / "submissions").is_dir()

    def put(self, key: str, path: Path, sha256: str | None = None) -> None:
        if (target := self._root / key) == path:
            return
        is_new_directory = not target.parent.exists()
        target.parent.mkdir(parents=True, exist_ok=True)
        fsync_path(path)
        try:
            path.rename(target)
        except OSError as error:
            # A subdirectory of the root may be a separate volume.
            if error.errno != errno.EXDEV:
                raise
            with path.open("rb") as source:
                write_atomically(target, partial(shutil.copyfileobj, source))
        for directory in target.parents[: 2 if is_new_directory else 1]:
            fsync_path(directory)

    def read_blocks(self, key: str, sha256: str | None = None) -> Iterator[bytes]:
        with (self._root / key).open("rb") as stream:
            yield from iter(partial(stream.read, BLOCK_BYTES), b"")

    def read(self, key: str, start: int, length: int) -> bytes:
        with (self._root / key).open("rb") as stream:
            stream.seek(start)
            return stream.read(length)

    def list_files(self, prefix: str) -> Iterator[tuple[str, int]]:
        with suppress(FileNotFoundError), os.scandir(self._root / prefix) as entries:
            for entry in entries:
                if entry.is_dir():
                    yield from self.list_files(f"{prefix}{entry.name}/")
                    continue
                with suppress(FileNotFoundError):
                    yield prefix + entry.name, entry.stat().st_size

    def list_directories(self, prefix: str) -> list[str]:
        with suppress(FileNotFoundError), os.scandir(self._root / prefix) as entries:
            return [entry.name for entry in entries if entry.is_dir()]
        return []

    def delete(self, key: str) -> None:
        path = self._root / key
        # Another process may be deleting it too.
        while os.path.lexists(path):
            with suppress(FileNotFoundError):
                (shutil.rmtree if key.endswith("/") else os.unlink)(path)

    def get_local_path(self, key: str) -> Path:
        return self._root / key

    @contextmanager
    def open_local(
        self, key: str, sha256: str, report_liveness: LivenessCallback
    ) -> Iterator[Path]:
        yield self._root / key

    @contextmanager
    def open_working_directory(self, prefix: str) -> Iterator[Path]:
        (directory := self._root / prefix).mkdir(exist_ok=True)
        for stale_file in directory.glob(".*.part"):
            stale_file.unlink(missing_ok=True)
        yield directory


def find_existing_ancestor(path: Path) -> Path:
    return next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())


def start_write_back(stream: IO[bytes], start: int) -> None:
    """Start writing `stream` to disk from `start` to its position, to shorten a later fsync."""
    stream.flush()
    if hasattr(os, "posix_fadvise") and (length := stream.tell() - start) > 0:
        os.posix_fadvise(stream.fileno(), start, length, os.POSIX_FADV_DONTNEED)


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
