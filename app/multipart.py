"""Receives a multipart submission or dataset, and streams its files to disk once authorized."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager
from functools import partial

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.formats.code_package import ENTRY_FILE
from motionboard.store.challenges.runtime import require_code_permission
from motionboard.store.errors import InvalidInput, TooLarge
from motionboard.store.imports import files as dataset_files
from motionboard.store.imports import service as import_service
from motionboard.store.imports.options import ImportOptions
from motionboard.store.site import Site
from motionboard.store.submissions import service as submission_service
from motionboard.store.submissions.staging import MAX_FILES, Upload, validate_size
from motionboard.store.tables import Submission, User
from motionboard.store.validation import Details, parse_model

UNLIMITED_BODY_SIZE = 2**50
"""The upload routes' `max_body_size`. This module enforces the benchmark's own limit."""

MAX_CONCURRENT_UPLOADS = 10

_UPLOAD_SLOT_TIMEOUT_S = 30
_BATCH_BYTES = 2**20
_MAX_FIELD_BYTES = 32 * 1024
_MAX_FIELD_COUNT = 20


@asynccontextmanager
async def hold_upload_slot(request: Request, owner: User) -> AsyncIterator[None]:
    """Limit the uploads that this process reads from `owner` at once. Further ones wait."""
    semaphores = request.app.state.upload_semaphores
    semaphore = semaphores.setdefault(owner.id, asyncio.Semaphore(MAX_CONCURRENT_UPLOADS))
    try:
        await asyncio.wait_for(semaphore.acquire(), _UPLOAD_SLOT_TIMEOUT_S)
    except TimeoutError:
        # Not 429, which clients treat as an exhausted quota and do not retry.
        raise HTTPException(
            503,
            f"This account has {MAX_CONCURRENT_UPLOADS} uploads in progress, which is the limit. "
            "Send this one again when one of them has ended",
            {"Retry-After": str(_UPLOAD_SLOT_TIMEOUT_S)},
        ) from None
    try:
        yield
    finally:
        semaphore.release()


async def receive_submission(
    request: Request, site: Site, owner: User, benchmark: Benchmark
) -> Submission:
    async with hold_upload_slot(request, owner):
        return await _receive_multipart(request, site, owner, benchmark)


async def _receive_multipart(
    request: Request, site: Site, owner: User, benchmark: Benchmark
) -> Submission:
    boundary = _get_boundary(request, "`method`")
    validate_size(benchmark, int(request.headers.get("content-length", 0)))
    # A form without JavaScript cannot set a header.
    key = request.headers.get("idempotency-key", request.query_params.get("request_key"))
    board = await run_in_threadpool(
        submission_service.authorize_submission, site, owner, benchmark, key
    )
    with ExitStack() as exit_stack:
        upload = exit_stack.enter_context(Upload(site, benchmark))
        check_file, check_size = (
            partial(_check_code, site, owner),
            partial(validate_size, benchmark),
        )
        form = await _read_form(
            request, partial(_MultipartForm, boundary, upload, MAX_FILES, check_file), check_size
        )
        # The submit page uses these to refill the form after an error.
        request.state.submission_fields = form.fields
        details = parse_model(Details, form.fields)

        def accept() -> Submission:
            # Closing the upload may query the database and storage, and must follow the commit.
            with exit_stack.pop_all():
                return submission_service.accept_submission(
                    site, owner, benchmark, board, details, upload, key
                )

        return await run_in_threadpool(accept)


def _check_code(site: Site, owner: User, fields: Mapping[str, str], file_name: str) -> None:
    """Require the permission for code if `file_name` or the `fields` before that file imply it."""
    is_declared = any(fields.get(name, "").lower() == "true" for name in ("code", "reproduce"))
    if is_declared or file_name.rpartition("/")[2] == ENTRY_FILE:
        require_code_permission(site, owner)


async def receive_dataset(request: Request, site: Site, admin: User) -> import_service.ImportReport:
    """Queue the import that a form describes."""
    check_size = partial(dataset_files.validate_size, site)
    check_size(int(request.headers.get("content-length", 0)))
    boundary = _get_boundary(request, "`dataset`, `name`")
    with dataset_files.DatasetFiles(site) as files:
        create_form = partial(
            _MultipartForm, boundary, files, dataset_files.MAX_FILES, lambda *_: None
        )
        async with hold_upload_slot(request, admin):
            form = await _read_form(request, create_form, check_size)
        fields = form.fields | {"private": "\n".join(form.repeated_fields["private"])}

        def accept() -> import_service.ImportReport:
            record = import_service.create_import(
                site,
                admin,
                parse_model(ImportOptions, fields),
                directory=fields.get("directory"),
                files=files,
                idempotency_key=request.headers.get("idempotency-key"),
            )
            return import_service.build_report(site, record)

        return await run_in_threadpool(accept)


def _get_boundary(request: Request, required_fields: str) -> bytes:
    media_type, options = parse_options_header(request.headers.get("content-type"))
    if media_type != b"multipart/form-data" or not options.get(b"boundary"):
        raise InvalidInput(
            f"Send multipart/form-data, with {required_fields} and one or more `files`."
        )
    return options[b"boundary"]


async def _read_form(
    request: Request, create_form: Callable[[], _MultipartForm], check_size: Callable[[int], None]
) -> _MultipartForm:
    async def stream_within_limit() -> AsyncIterator[bytes]:
        received = 0
        async for chunk in request.stream():
            received += len(chunk)
            check_size(received)
            yield chunk

    try:
        # The parser validates the boundary when it is created.
        form = create_form()
        await write_in_batches(form.write, stream_within_limit(), _BATCH_BYTES)
    except FormParserError as error:
        raise InvalidInput(f"The multipart body is malformed: {error}.") from None
    if not form.is_complete:
        raise InvalidInput("The upload ended early. Send it again.")
    return form


async def _batch_chunks(
    chunks: AsyncIterator[bytes], batch_bytes: int
) -> AsyncIterator[list[bytes]]:
    batch: list[bytes] = []
    size = 0
    async for chunk in chunks:
        batch.append(chunk)
        size += len(chunk)
        if size >= batch_bytes:
            yield batch
            batch, size = [], 0
    yield batch


async def write_in_batches(
    write: Callable[[list[bytes]], None], chunks: AsyncIterator[bytes], batch_bytes: int
) -> None:
    """Call `write` on each batch of `chunks` in a thread, while receiving the next batch."""
    loop = asyncio.get_running_loop()
    pending_write = None
    try:
        async for batch in _batch_chunks(chunks, batch_bytes):
            if pending_write:
                await pending_write
            pending_write = loop.run_in_executor(None, write, batch)
    finally:
        if pending_write:
            await pending_write


class _MultipartForm:
    def __init__(
        self,
        boundary: bytes,
        upload: Upload | dataset_files.DatasetFiles,
        max_files: int,
        check_file: Callable[[Mapping[str, str], str], None],
    ) -> None:
        self.fields: dict[str, str] = {}
        self.repeated_fields = defaultdict[str, list[str]](list)
        self.is_complete = False
        self._upload, self._max_files, self._check_file = upload, max_files, check_file
        self._part_count = 0
        self._headers = bytearray()
        self._name = ""
        self._text: bytearray | None = None
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header_data,
                "on_header_value": self._on_header_data,
                "on_header_end": lambda: self._headers.extend(b"\n"),
                "on_headers_finished": self._begin_part,
                "on_part_data": self._on_part_data,
                "on_part_end": self._end_part,
                "on_end": self._on_end,
            },
        )

    def write(self, chunks: list[bytes]) -> None:
        for chunk in chunks:
            self._parser.write(chunk)

    def _on_header_data(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]

    def _begin_part(self) -> None:
        self._part_count += 1
        if self._part_count > self._max_files + _MAX_FIELD_COUNT:
            raise TooLarge(f"A request has at most {self._max_files:,} files and a few fields.")
        lines = bytes(self._headers).split(b"\n")
        self._headers.clear()
        disposition = (line for line in lines if line.lower().startswith(b"content-disposition"))
        _, options = parse_options_header(next(disposition, b""))
        self._name = options.get(b"name", b"").decode(errors="replace")
        # A file input with no file selected sends an empty file name.
        if file_name := options.get(b"filename", b"").decode(errors="replace"):
            self._check_file(self.fields, file_name)
            self._upload.begin_file(file_name)
        self._text = None if file_name else bytearray()

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._text is None:
            self._upload.write(memoryview(data)[start:end])
            return
        self._text += data[start:end]
        if len(self._text) > _MAX_FIELD_BYTES:
            raise TooLarge(f"The field {self._name} is longer than {_MAX_FIELD_BYTES:,} bytes.")

    def _end_part(self) -> None:
        if self._text is None:
            self._upload.end_file()
        elif self._text and self._name == "files":
            raise InvalidInput("`files` holds text, not a file. With curl, write -F files=@PATH.")
        elif self._text:
            self.fields[self._name] = self._text.decode(errors="replace")
            self.repeated_fields[self._name].append(self.fields[self._name])

    def _on_end(self) -> None:
        self.is_complete = True
