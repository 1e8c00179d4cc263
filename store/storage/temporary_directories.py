"""Temporary directories. Each holds a file lock, so that those of dead processes can be found."""

import fcntl
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

INCOMING, SCRATCH = "incoming", "scratch"
LOCK_GRACE_PERIOD_S = 20
"""The time for which a new directory may exist before it is locked."""


@contextmanager
def create_temporary_directory(home: Path, kind: str = SCRATCH) -> Iterator[Path]:
    directory = home / kind / secrets.token_hex(16)
    directory.mkdir(parents=True)
    try:
        with (directory / ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def remove_stale_directories(home: Path) -> None:
    for directory in (*home.glob(f"{INCOMING}/*/"), *home.glob(f"{SCRATCH}/*/")):
        with suppress(FileNotFoundError, BlockingIOError):
            if time.time() - directory.stat().st_mtime < LOCK_GRACE_PERIOD_S:
                continue
            # A missing lock file is not created, since the disk may be full.
            with suppress(FileNotFoundError), (directory / ".lock").open("r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(directory, ignore_errors=True)
