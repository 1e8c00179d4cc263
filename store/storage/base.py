"""The interface of a storage backend, which addresses files by keys such as `submissions/KEY/0`."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from motionboard.evaluator.errors import MotionboardError

BLOCK_BYTES = 2**20
# Files of up to SMALL_FILE_BYTES are transferred MAX_CONCURRENT_FILES at a time.
MAX_CONCURRENT_FILES, SMALL_FILE_BYTES = 16, 2 * BLOCK_BYTES

LivenessCallback = Callable[[], None]
"""Called repeatedly during a long transfer. It may raise to abort the transfer."""


class StorageUnavailable(MotionboardError):
    """The storage has a temporary outage. The message is public, and `cause` is for the host."""

    def __init__(self, cause: str) -> None:
        super().__init__("The site's file storage is unavailable just now. Try again shortly.")
        self.cause = cause


class ChecksumMismatch(OSError):
    def __init__(self, location: str, expected: str, actual: str) -> None:
        message = f"SHA-256 mismatch: expected {expected}, got {actual}"
        super().__init__(errno.EBADMSG, message, location)


class Storage(ABC):
    """A prefix is a key that ends in a slash. Reading a missing key raises FileNotFoundError."""

    environment_variable: str
    """The variable that sets this storage's location."""
    is_remote: bool
    """Whether files are outside the home, which then has its own uploads and benchmark copies."""

    @abstractmethod
    def ensure_root(self) -> None:
        """Create any directory that `is_in_use` looks for."""

    @abstractmethod
    def is_in_use(self) -> bool:
        """Return False if no site stores files here, as in an unmounted share or a wrong prefix."""

    @abstractmethod
    def put(self, key: str, path: Path, sha256: str | None = None) -> None:
        """Store the file at `path` atomically and durably. The file may be moved."""

    @abstractmethod
    def read_blocks(self, key: str, sha256: str | None = None) -> Iterator[bytes]:
        """Yield the file's bytes. A download is verified against `sha256` or the stored digest."""

    @abstractmethod
    def read(self, key: str, start: int, length: int) -> bytes: ...

    @abstractmethod
    def list_files(self, prefix: str) -> Iterator[tuple[str, int]]:
        """Yield the key and size of every file under `prefix`, recursively."""

    @abstractmethod
    def list_directories(self, prefix: str) -> list[str]:
        """Return the names of the directories directly under `prefix`."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete a file, or all files under a prefix. A missing key is not an error."""

    @abstractmethod
    def get_local_path(self, key: str) -> Path | None:
        """Return the path at which `key` is stored on this machine, or None if there is none."""

    @abstractmethod
    def open_local(
        self, key: str, sha256: str, report_liveness: LivenessCallback
    ) -> AbstractContextManager[Path]:
        """Yield a path from which to read the file. A downloaded copy is removed on exit."""

    @abstractmethod
    def open_working_directory(self, prefix: str) -> AbstractContextManager[Path]:
        """Yield a directory for the files under `prefix`. Synchronize them by `fetch` and `put`."""

    def fetch(
        self,
        key: str,
        destination: Path,
        sha256: str | None = None,
        report_liveness: LivenessCallback = lambda: None,
    ) -> None:
        """Copy the file to `destination`, unless that is where it is stored."""
        if destination == self.get_local_path(key):
            return
        with destination.open("wb") as stream:
            for block in self.read_blocks(key, sha256):
                stream.write(block)
                report_liveness()


def is_safe_relative_path(key: str) -> bool:
    """Return whether the untrusted path `key` stays inside a directory that it is joined to."""
    return key.isprintable() and not {"", ".", ".."} & set(key.split("/"))
