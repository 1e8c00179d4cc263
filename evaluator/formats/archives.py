"""Lists the arrays in untrusted files and archives, within limits on their size and nesting."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from motionboard.evaluator.allocator import MAX_IN_MEMORY_ARRAY_BYTES
from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats import archive_members
from motionboard.evaluator.formats.byte_sources import (
    Region,
    Source,
    Spool,
    translate_archive_errors,
)
from motionboard.evaluator.formats.compression import Chunks, Decompress, find_stream_decompressor
from motionboard.evaluator.formats.json_arrays import JsonReader
from motionboard.evaluator.formats.npy import (
    FORMATS,
    HEADER_BYTES,
    SAVE_PLAIN_ADVICE,
    NamedFile,
    StoredArray,
    format_size,
    is_array_file,
    is_metadata_file,
    parse_stored_array,
    read_header,
    remove_compression_suffix,
    select_array_files,
)
from motionboard.evaluator.formats.pickled_arrays import (
    LEGACY_TORCH_MAGIC,
    PickleReader,
    StorageReader,
)
from motionboard.evaluator.formats.safetensors_arrays import list_safetensors_arrays
from motionboard.evaluator.formats.signatures import detect_container

HEADER_CHECK_TIMEOUT_S = 1.0
"""The CPU time that a web request may spend on listing arrays."""

_MAX_ARCHIVE_DEPTH = 2
_CHUNK_BYTES = 2**20
_MAX_PICKLE_BYTES = 2**28
_MAX_LEGACY_HEADER_BYTES = 2**22
# Thousands of tensors may share one buffer, so a larger one is unpacked once, to disk.
_MAX_IN_MEMORY_TENSOR_BYTES = 2**21


class ListingTimeoutError(Exception):
    """Listing the arrays took more CPU time than `timeout_s`. The files may still be valid."""


@contextmanager
def open_arrays(
    files: Sequence[NamedFile], size_limit: int, timeout_s: float = math.inf
) -> Iterator[list[StoredArray]]:
    """Yield the arrays in `files`, which may unpack to at most `size_limit` bytes in total.

    An array's data is read when it is loaded, but a compressed stream or a nested archive is first
    unpacked to a temporary file. After `timeout_s` of CPU time, `ListingTimeoutError` is raised.
    """
    with ExitStack() as open_files:
        reader = _ArchiveReader(Spool(open_files), size_limit, time.thread_time() + timeout_s)
        yield [
            array
            for file in files
            if not is_metadata_file(file.name)
            for array in reader.list_arrays(Source.from_file(file), depth=0)
        ]


class _ArchiveReader:
    def __init__(self, spool: Spool, size_limit: int, deadline: float) -> None:
        self._spool = spool
        self._size_limit = size_limit
        self._deadline = deadline
        self._bytes_by_layer: Counter[str] = Counter()
        self._pickled_bytes = 0
        self._member_count = 0
        self._pickle_reader = PickleReader()
        self._json_reader = JsonReader()

    def list_arrays(self, source: Source, depth: int) -> list[StoredArray]:
        """Choose a reader by the first bytes of `source`, which is inside `depth` archives."""
        self._check_deadline()
        head = source.read_head()
        if detect_container(head) == "compressed" and (method := find_stream_decompressor(head)):
            name = remove_compression_suffix(source.name)
            chunks = self._decompress(source, method, depth)
            source = Source.from_region(name, self._spool.append(chunks))
            head = source.read_head()
        match detect_container(head):
            case "zip" | "tar" as container:
                return self._list_archive(source, container == "zip", depth)
            case "pickle" if head.startswith(LEGACY_TORCH_MAGIC):
                return self._list_legacy_torch(source)
            case "pickle":
                return self._list_pickle(source.name, source)
            case "json":
                return self._count_tensors(source.name, [self._json_reader.read_array(source)])
            case "safetensors":
                read_buffer = self._create_buffer_reader(source, _MAX_IN_MEMORY_TENSOR_BYTES)
                return self._count_tensors(
                    source.name, list_safetensors_arrays(source, read_buffer)
                )
        return self._list_npy(source, head)

    def _list_npy(self, source: Source, head: bytes) -> list[StoredArray]:
        shape, _, dtype, offset = read_header(source.name, head)
        # numpy.save stores a dict as a 0-d object array, and a ragged list as a 1-d one.
        if dtype.hasobject and len(shape) <= 1:
            return self._list_pickle(source.name, source, offset=offset)
        read_buffer = self._create_buffer_reader(source, MAX_IN_MEMORY_ARRAY_BYTES)
        # Rows of a file on disk are mapped rather than copied.
        read_chunks = None if source.region else source.read_chunks
        return [parse_stored_array(source.name, head, source.size, read_buffer, read_chunks)]

    def _list_archive(self, source: Source, is_zip: bool, depth: int) -> list[StoredArray]:
        name = source.name
        if depth == _MAX_ARCHIVE_DEPTH:
            raise Refusal.from_mismatch(
                f"{name} is an archive that is nested {depth + 1} levels deep",
                expected=f"at most {_MAX_ARCHIVE_DEPTH} levels",
                fix="Upload the innermost archive",
            )
        iterate = archive_members.iter_zip_members if is_zip else archive_members.iter_tar_members
        members: dict[str, Source] = {}
        for key, member in iterate(name, self._get_region(source, self._check_deadline)):
            self._member_count += 1
            if self._member_count > archive_members.MAX_MEMBERS:
                raise archive_members.build_member_limit_error(name)
            self._count_bytes(name, f"members at depth {depth}", member.size)
            if members.setdefault(key, member) is not member and is_array_file(key):
                raise Refusal.from_mismatch(
                    f"{member.name} is in its archive twice",
                    expected="each name once",
                    fix="Write a new archive instead of appending to the old one",
                )
        if (directory := archive_members.find_torch_directory(members)) is not None:
            return self._list_zipped_torch(name, members, directory)
        if not (selected := select_array_files(members)):
            raise Refusal.from_mismatch(
                f"{name} holds no .npy file", expected=FORMATS, fix=SAVE_PLAIN_ADVICE
            )
        return [array for key in selected for array in self.list_arrays(members[key], depth + 1)]

    def _list_zipped_torch(
        self, name: str, members: dict[str, Source], directory: str
    ) -> list[StoredArray]:
        readers = {
            key: self._create_buffer_reader(member, _MAX_IN_MEMORY_TENSOR_BYTES)
            for key, member in members.items()
        }
        pickled = members[f"{directory}/data.pkl"]
        return self._list_pickle(name, pickled, lambda key: readers[f"{directory}/data/{key}"]())

    def _list_legacy_torch(self, source: Source) -> list[StoredArray]:
        """Map the storages of a file that is too large to read whole. They follow its pickles."""
        if self._pickled_bytes + source.size <= _MAX_PICKLE_BYTES:
            return self._list_pickle(source.name, source)
        region = self._get_region(source, self._check_deadline)
        content = region.read(0, _MAX_LEGACY_HEADER_BYTES)
        self._count_pickled_bytes(source.name, len(content))
        arrays = self._pickle_reader.list_arrays(source.name, content, mapped=region.map_memory())
        return self._count_tensors(source.name, arrays)

    def _list_pickle(
        self, name: str, source: Source, read_storage: StorageReader | None = None, offset: int = 0
    ) -> list[StoredArray]:
        self._count_pickled_bytes(name, source.size)
        content = self._get_region(source, self._check_deadline).read(offset, source.size)
        arrays = self._pickle_reader.list_arrays(name, content, read_storage)
        return self._count_tensors(name, arrays)

    def _decompress(self, source: Source, decompress: Decompress, depth: int) -> Chunks:
        """Yield the decompressed `source`, stopping at the size limit or at an unknown format."""
        head = b""
        with translate_archive_errors(source.name):
            for chunk in decompress(source.read_chunks(_CHUNK_BYTES // 4)):
                self._count_bytes(source.name, f"streams at depth {depth}", len(chunk))
                if len(head) < HEADER_BYTES:
                    head += chunk[: HEADER_BYTES - len(head)]
                    if len(head) == HEADER_BYTES and detect_container(head) in (
                        "npy",
                        "compressed",
                    ):
                        read_header(source.name, head)
                yield chunk

    def _get_region(self, source: Source, on_chunk: Callable[[], None] = lambda: None) -> Region:
        """Return the bytes of `source` on disk, unpacking them to the spool if necessary."""

        def iter_chunks() -> Chunks:
            for chunk in source.read_chunks(_CHUNK_BYTES):
                on_chunk()
                yield chunk

        return source.region or self._spool.append(iter_chunks())

    def _create_buffer_reader(self, source: Source, max_in_memory_bytes: int) -> Callable[[], Any]:
        """Return a function that gives the bytes of `source`, memory-mapped unless they are few."""
        if not source.region and source.size <= max_in_memory_bytes:
            return source.read_all
        get_region = cache(partial(self._get_region, source))
        return lambda: get_region().map_memory()

    def _count_pickled_bytes(self, name: str, size: int) -> None:
        self._pickled_bytes += size
        if self._pickled_bytes > _MAX_PICKLE_BYTES:
            raise Refusal.from_mismatch(
                f"{name} holds {format_size(self._pickled_bytes)} of pickled data",
                expected=f"at most {format_size(_MAX_PICKLE_BYTES)} in a pickle",
                fix=SAVE_PLAIN_ADVICE,
            )

    def _count_tensors(self, name: str, arrays: list[StoredArray]) -> list[StoredArray]:
        # Tensors that overlap or have a stride of zero can be far larger than their file.
        size = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
        self._count_bytes(name, "tensors", size)
        self._member_count += len(arrays)
        if self._member_count > archive_members.MAX_MEMBERS:
            raise archive_members.build_member_limit_error(name)
        return arrays

    def _count_bytes(self, name: str, layer: str, size: int) -> None:
        """Apply the size limit to each `layer` of packing, since they all hold the same data."""
        self._bytes_by_layer[layer] += size
        if (total := self._bytes_by_layer[layer]) > self._size_limit:
            raise Refusal.from_mismatch(
                f"{name} is too large: it unpacks to {format_size(total)}",
                expected=f"at most {format_size(self._size_limit)} for this benchmark",
                fix="Pack only the predictions for the test inputs",
            )
        self._check_deadline()

    def _check_deadline(self) -> None:
        if time.thread_time() > self._deadline:
            raise ListingTimeoutError
