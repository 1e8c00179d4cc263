"""Responses that download access-controlled files."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from fastapi import Response
from fastapi.responses import FileResponse, StreamingResponse

from motionboard.store.site import Site

_PRIVATE_HEADERS = {"Cache-Control": "private, no-cache"}


class _LargeChunkFileResponse(FileResponse):
    # Each chunk is read in a worker thread, so the default of 64 KB is slow.
    chunk_size = 2**20


def build_file_response(path: Path, name: str) -> FileResponse:
    return _LargeChunkFileResponse(path, filename=name, headers=_PRIVATE_HEADERS)


def build_storage_response(site: Site, key: str, name: str) -> Response:
    """Return the file at `key` as an attachment. `name` must not be user input."""
    if path := site.storage.get_local_path(key):
        return build_file_response(path, name)
    return build_stream_response(site.storage.read_blocks(key), name)


def build_stream_response(blocks: Iterator[bytes], name: str) -> Response:
    # Read the first block now, while an error can still set the response status.
    first = next(blocks, b"")
    headers = _build_attachment_headers(name)
    return StreamingResponse(chain([first], blocks), 200, headers, "application/octet-stream")


def build_bytes_response(content: bytes, name: str, media_type: str) -> Response:
    """Return `content` as an attachment. `name` must not be user input."""
    return Response(content, 200, _build_attachment_headers(name), media_type)


def _build_attachment_headers(name: str) -> dict[str, str]:
    return _PRIVATE_HEADERS | {"Content-Disposition": f'attachment; filename="{name}"'}
