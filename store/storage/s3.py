"""Storage in an S3-compatible bucket."""

import errno
import hashlib
import logging
import math
import os
import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from obstore.exceptions import BaseError
from obstore.store import S3Store

from motionboard.store.errors import InvalidInput
from motionboard.store.storage.base import (
    BLOCK_BYTES,
    ChecksumMismatch,
    LivenessCallback,
    Storage,
    StorageUnavailable,
)
from motionboard.store.storage.temporary_directories import create_temporary_directory

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig, S3Config

_PART_BYTES = 8 * 2**20
_MAX_PARTS = 10_000
_MAX_CONCURRENT_PARTS = 4
_MIN_UPLOAD_BYTES_PER_TIMEOUT = 2 * 2**20
# These span at least 5 s, and about 15 s on average.
_MAX_RETRIES = 10
_INITIAL_BACKOFF = timedelta(seconds=0.5)
_THROTTLING_ERRORS = "SlowDown", "429 Too Many Requests"
# Half of a web process's threads, so that a bucket which hangs leaves the rest to serve boards.
_MAX_CONCURRENT_REQUESTS = 20
_SEMAPHORE_TIMEOUT_S = 2
_CREDENTIAL_VARIABLES = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
_ENDPOINT_VARIABLES = "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"

_log = logging.getLogger(__name__)


class S3Storage(Storage):
    """Each object stores its SHA-256 as metadata, against which a full read is verified."""

    environment_variable = "MOTIONBOARD_STORAGE_URL"
    is_remote = True

    def __init__(self, url: str, home: Path, timeout: timedelta) -> None:
        self._home = home
        self._url = url.rstrip("/")
        self._timeout = timeout
        self._connect = cache(partial(_create_store, self._url))
        self._is_in_use = False
        self._failure: str | None = None
        # Wrong settings are reported at once, not at the first request.
        self._get_store()
        self._request_semaphore = threading.Semaphore(_MAX_CONCURRENT_REQUESTS)

    def __str__(self) -> str:
        return self._url

    def put(self, key: str, path: Path, sha256: str | None = None) -> None:
        # Hash and upload through one descriptor, since the file may be replaced meanwhile.
        with path.open("rb") as stream:
            sha256 = sha256 or hashlib.file_digest(stream, "sha256").hexdigest()
            file_bytes = stream.seek(0, os.SEEK_END)
            part_bytes = max(_PART_BYTES, file_bytes // _MAX_PARTS + 1)
            stream.seek(0)
            with self._guard_request():
                self._get_store(min(file_bytes, _MAX_CONCURRENT_PARTS * part_bytes)).put(
                    key,
                    stream,
                    attributes={"sha256": sha256},
                    chunk_size=part_bytes,
                    max_concurrency=_MAX_CONCURRENT_PARTS,
                )

    def read_blocks(self, key: str, sha256: str | None = None) -> Iterator[bytes]:
        digest = hashlib.sha256()
        with self._guard_request(key):
            response = self._get_store().get(key)
        sha256 = sha256 or response.attributes.get("sha256")
        for block in self._iterate_stream(response.stream(BLOCK_BYTES)):
            digest.update(block)
            yield bytes(block)
        if sha256 and sha256 != digest.hexdigest():
            raise ChecksumMismatch(f"{self}/{key}", sha256, digest.hexdigest())

    def read(self, key: str, start: int, length: int) -> bytes:
        with self._guard_request(key):
            return bytes(self._get_store().get_range(key, start=start, length=length))

    def list_files(self, prefix: str) -> Iterator[tuple[str, int]]:
        for page in self._iterate_stream(self._get_store().list(prefix or None, chunk_size=1000)):
            yield from ((item["path"], item["size"]) for item in page)

    def list_directories(self, prefix: str) -> list[str]:
        with self._guard_request():
            paths = self._get_store().list_with_delimiter(prefix)["common_prefixes"]
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def delete(self, key: str) -> None:
        if keys := [child for child, _ in self.list_files(key)] if key.endswith("/") else [key]:
            with self._guard_request():
                self._get_store().delete(keys)

    def get_local_path(self, key: str) -> None:
        return None

    @contextmanager
    def open_local(
        self, key: str, sha256: str, report_liveness: LivenessCallback
    ) -> Iterator[Path]:
        with create_temporary_directory(self._home) as directory:
            self.fetch(key, path := directory / key.rpartition("/")[2], sha256, report_liveness)
            yield path

    def open_working_directory(self, prefix: str) -> AbstractContextManager[Path]:
        return create_temporary_directory(self._home)

    def ensure_root(self) -> None:
        """Do nothing, since a bucket has no directories."""

    def is_in_use(self) -> bool:
        self._is_in_use = self._is_in_use or any(self.list_files(""))
        return self._is_in_use

    def _get_store(self, bytes_in_flight: int = 0) -> S3Store:
        """Return a client whose timeout leaves time to send `bytes_in_flight`.

        obstore's read_timeout runs until the response begins, so it covers the whole upload.
        """
        timeout_factor = max(1, math.ceil(bytes_in_flight / _MIN_UPLOAD_BYTES_PER_TIMEOUT))
        # During a known outage a request fails at its first error, so that it holds no thread.
        max_retries = _MAX_RETRIES if self._failure in (None, *_THROTTLING_ERRORS) else 0
        return self._connect(self._timeout * timeout_factor, max_retries)

    def _iterate_stream[Chunk](self, stream: Iterator[Chunk]) -> Iterator[Chunk]:
        """Acquire the semaphore for each chunk, so that a slow reader does not hold it."""
        while True:
            with self._guard_request():
                chunk = next(stream, None)
            if chunk is None:
                return
            yield chunk

    @contextmanager
    def _guard_request(self, key: str | None = None) -> Iterator[None]:
        timeout_s = 0 if self._failure else _SEMAPHORE_TIMEOUT_S
        if not self._request_semaphore.acquire(timeout=timeout_s):
            raise self._record_failure("no answer")
        try:
            yield
            self._failure = None
        except (BaseError, OSError) as error:
            cause = _parse_error_cause(error)
            # Any other 404 means a missing bucket, or a proxy with no upstream server.
            if key and cause == "NoSuchKey":
                raise FileNotFoundError(errno.ENOENT, "No such file", f"{self}/{key}") from None
            raise self._record_failure(cause) from None
        finally:
            self._request_semaphore.release()

    def _record_failure(self, cause: str) -> StorageUnavailable:
        """Return the error to raise, and log `cause` if it differs from the previous failure."""
        if cause != self._failure:
            _log.warning("The bucket %s failed: %s", self, cause)
        self._failure = cause
        return StorageUnavailable(cause)


def _parse_error_cause(error: Exception) -> str:
    """Return only the error code or status, since the response body may echo the credentials."""
    if code := re.search(r"<Code>(\w+)</Code>", str(error)):
        return code[1]
    if status := re.search(r"status code: (\d+[ A-Za-z]*)", str(error)):
        return status[1]
    return "no answer"


def get_region_config(endpoint: str) -> S3Config:
    """Return the region that an Amazon `endpoint` names, unless the environment sets one."""
    match = re.search(r"([a-z]{2}(-gov)?-[a-z]+-\d+)(\.vpce)?\.amazonaws\.com", endpoint)
    is_set = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return {"region": match[1]} if match and not is_set else {}


def _create_store(url: str, timeout: timedelta, max_retries: int) -> S3Store:
    """Require credentials and an endpoint, which obstore would otherwise seek on the network."""
    if missing := [name for name in _CREDENTIAL_VARIABLES if not os.environ.get(name)]:
        raise InvalidInput(
            f"MOTIONBOARD_STORAGE_URL needs credentials: set {' and '.join(missing)}."
        )
    endpoint = next(filter(None, map(os.environ.get, _ENDPOINT_VARIABLES)), "")
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", endpoint, re.ASCII):
        raise InvalidInput(
            "MOTIONBOARD_STORAGE_URL needs AWS_ENDPOINT_URL, the server's address with no password "
            "in it. For Amazon's, that is https://s3.REGION.amazonaws.com."
        )
    if not re.fullmatch(r"s3://[\w.-]+(/\w[\w.=-]*)*", url, re.ASCII):
        raise InvalidInput(
            "MOTIONBOARD_STORAGE_URL must be s3://BUCKET or s3://BUCKET/PREFIX, of letters, "
            "digits, dots, - and _."
        )
    key, secret = (os.environ[name].strip() for name in _CREDENTIAL_VARIABLES)
    client: ClientConfig = {
        "allow_http": endpoint.startswith("http://"),
        # Only a stalled transfer times out, so that files can be of any size.
        "timeout": timedelta(days=1),
        "read_timeout": timeout,
    }
    retries: RetryConfig = {
        "max_retries": max_retries,
        # A retry reuses the request's signature, which expires.
        "retry_timeout": min(timeout, timedelta(minutes=5)),
        "backoff": {
            "init_backoff": _INITIAL_BACKOFF,
            "max_backoff": 10 * _INITIAL_BACKOFF,
            "base": 2,
        },
    }
    if ca_bundle := os.environ.get("AWS_CA_BUNDLE"):
        client["root_certificate"] = Path(ca_bundle).read_bytes()
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    try:
        return S3Store(
            bucket,
            prefix=prefix or None,
            access_key_id=key,
            secret_access_key=secret,
            endpoint=endpoint,
            client_options=client,
            retry_config=retries,
            config=get_region_config(endpoint),
        )
    except (BaseError, ValueError) as error:
        raise InvalidInput(f"An AWS_ variable is wrong: {str(error).splitlines()[0]}") from None
