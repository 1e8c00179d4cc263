"""Lists the members of untrusted zip and tar archives."""

import io
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.byte_sources import Region, Source, translate_archive_errors
from motionboard.evaluator.formats.compression import ZIP_METHODS, Chunks

MAX_MEMBERS = 50_000
ZIP_MEMBER_MAGIC = b"PK\3\4"
ZIP_MEMBER_HEADER = struct.Struct("<6xHH16xHH")
"""A zip local file header: flags, compression method, name length and extra field length."""

_MAX_ZIP_DIRECTORY_BYTES = 2**22
_MAX_TAR_HEADER_BYTES = 2**20
_ENCRYPTED_FLAG = 1

Members = Iterator[tuple[str, Source]]
"""Yields the path of each member in its archive, and its bytes."""


def iter_zip_members(name: str, region: Region) -> Members:
    with (
        translate_archive_errors(name),
        zipfile.ZipFile(_DirectoryStream(name, region, _MAX_ZIP_DIRECTORY_BYTES)) as archive,
    ):
        entries = archive.infolist()
    for entry in entries:
        key = entry.filename.replace("\\", "/")
        iter_chunks = partial(_iter_zip_member_chunks, f"{name}/{key}", region, entry)
        is_link = stat.S_ISLNK(entry.external_attr >> 16)
        yield key, Source(f"{name}/{key}", entry.file_size, iter_chunks, is_link=is_link)


def iter_tar_members(name: str, region: Region) -> Members:
    """Yield every member. A link, directory or device is never followed, and has no bytes."""
    stream = _DirectoryStream(name, region, _MAX_TAR_HEADER_BYTES)
    with translate_archive_errors(name), tarfile.TarFile(fileobj=stream) as archive:
        for entry in archive:
            if entry.issparse():
                raise Refusal.from_mismatch(
                    f"{name}/{entry.name} is a sparse tar member",
                    expected="a regular file",
                    fix="Run tar without --sparse",
                )
            key, size = (entry.name, entry.size) if entry.isreg() else (f"{entry.name}/", 0)
            source = Source.from_region(f"{name}/{key}", region.select(entry.offset_data, size))
            yield key, source if entry.isreg() or entry.isdir() else replace(source, is_link=True)
            # A member has up to four header blocks, with its extended attributes.
            stream.remaining_bytes += 4 * tarfile.BLOCKSIZE


def find_torch_directory(keys: Collection[str]) -> str | None:
    """Return the top directory of a torch.save file with the members `keys`, or None."""
    directories = (key.removesuffix("/data.pkl") for key in keys if key.endswith("/data.pkl"))
    return next(
        (d for d in directories if f"{d}/version" in keys or f"{d}/.data/version" in keys), None
    )


def build_member_limit_error(name: str) -> Refusal:
    return Refusal.from_mismatch(
        f"{name} has too many members",
        expected=f"at most {MAX_MEMBERS:,}",
        fix="Stack each scene's windows into one array, and pack only those",
    )


def _iter_zip_member_chunks(name: str, region: Region, entry: zipfile.ZipInfo) -> Chunks:
    """Yield the content of `entry`, verifying its CRC before the last chunk.

    zipfile cannot read Deflate64, and not every release limits the output of its other methods.
    """
    if entry.flag_bits & _ENCRYPTED_FLAG:
        raise Refusal.from_mismatch(
            f"{name} is encrypted", expected="an archive with no password", fix="Pack it again"
        )
    if entry.compress_type not in ZIP_METHODS:
        raise Refusal.from_mismatch(
            f"{name} uses unsupported compression method {entry.compress_type}",
            expected="a stored, Deflate, Deflate64, bzip2, LZMA or zstd zip member",
            fix="Pack it with numpy.savez_compressed or an ordinary zip program",
        )
    header = region.select(entry.header_offset, ZIP_MEMBER_HEADER.size).read(0, region.size)
    if not header.startswith(ZIP_MEMBER_MAGIC):
        raise zipfile.BadZipFile("the local file header has no signature")
    _, _, name_size, extra_size = ZIP_MEMBER_HEADER.unpack(header)
    start = entry.header_offset + len(header) + name_size + extra_size
    # Entries may overlap, so this bounds the total input by the total declared output.
    if entry.compress_size > 2 * entry.file_size + 1024:
        raise zipfile.BadZipFile("the compressed size is far above the declared size")
    compressed = region.select(start, entry.compress_size).iter_chunks()
    remaining_bytes, crc = entry.file_size, 0
    for output in ZIP_METHODS[entry.compress_type](compressed):
        chunk = output[:remaining_bytes]
        remaining_bytes, crc = remaining_bytes - len(chunk), zlib.crc32(chunk, crc)
        if not remaining_bytes and crc != entry.CRC:
            raise zipfile.BadZipFile("the CRC differs from the declared one")
        yield chunk
        if not remaining_bytes:
            return


class _DirectoryStream(io.RawIOBase):
    """Lets zipfile or tarfile read at most `max_bytes` of the headers in `region`."""

    def __init__(self, name: str, region: Region, max_bytes: int) -> None:
        self._name, self._region, self._position = name, region, 0
        self.remaining_bytes = self._max_bytes = max_bytes

    def read(self, size: int = -1) -> bytes:
        size = max(self._region.size - self._position, 0) if size < 0 else size
        self.remaining_bytes -= size
        if self.remaining_bytes < 0 or size > self._max_bytes:
            raise build_member_limit_error(self._name)
        data = self._region.read(self._position, size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := (0, self._position, self._region.size)[whence] + offset) < 0:
            raise OSError(f"the offset {position} is negative")
        self._position = position
        return position

    def seekable(self) -> bool:
        return True
