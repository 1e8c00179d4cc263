"""Extracts an uploaded dataset into a directory, within limits on its size and file count."""

import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.archive_members import (
    MAX_MEMBERS,
    iter_tar_members,
    iter_zip_members,
)
from motionboard.evaluator.formats.byte_sources import Region, Source, translate_archive_errors
from motionboard.evaluator.formats.compression import Chunks, find_stream_decompressor
from motionboard.evaluator.formats.npy import NamedFile, format_size, is_metadata_file
from motionboard.evaluator.formats.signatures import detect_container

# An .npz file is a zip too, so the name decides what is extracted.
_ARCHIVE_NAME = re.compile(r".*\.(zip|tar(\.(gz|bz2|xz|zst))?|tgz|tbz2?|txz)", re.IGNORECASE)
_MAX_PATH_BYTES = 255
_CHUNK_BYTES = 2**20


class Extractor:
    """Writes regular files under `directory`, at most `size_limit` bytes of them in total.

    A compressed tar is first decompressed to `spool_path`, and counts twice until it is extracted.
    `report_liveness` is called for each chunk, and may raise to stop the extraction.
    """

    def __init__(
        self,
        directory: Path,
        spool_path: Path,
        size_limit: int,
        report_liveness: Callable[[], None],
    ) -> None:
        self._directory, self._spool_path = directory, spool_path
        self._size_limit, self._report_liveness = size_limit, report_liveness
        self._byte_count = self._member_count = 0

    def add_file(self, file: NamedFile) -> None:
        """Extract `file` if it is named like an archive, and otherwise copy it to its name."""
        region = Region.from_path(file.path)
        if not _ARCHIVE_NAME.fullmatch(file.name):
            self._add_member(file.name, Source.from_region(file.name, region))
            return
        head, spooled_bytes = region.read(0, 512), 0
        if detect_container(head) == "compressed":
            self._write_chunks(file.name, _decompress(file.name, region, head), self._spool_path)
            region = Region.from_path(self._spool_path)
            head, spooled_bytes = region.read(0, 512), region.size
        iter_members = iter_zip_members if detect_container(head) == "zip" else iter_tar_members
        for path, source in iter_members(file.name, region):
            self._add_member(path, source)
        self._spool_path.unlink(missing_ok=True)
        self._byte_count -= spooled_bytes

    def _add_member(self, member_path: str, source: Source) -> None:
        self._member_count += 1
        if self._member_count > MAX_MEMBERS:
            raise Refusal.from_mismatch(
                "The upload has too many files and directories",
                expected=f"at most {MAX_MEMBERS:,}",
                fix="Pack only the motion files",
            )
        if is_metadata_file(member_path) or (member_path.endswith("/") and not source.is_link):
            return
        path = str(PurePosixPath(member_path))
        is_outside = {"", ".", ".."} & set(path.split("/"))
        if is_outside or not path.isprintable() or len(path.encode()) > _MAX_PATH_BYTES:
            raise Refusal.from_mismatch(
                f"The upload contains the path {path[:_MAX_PATH_BYTES]!r}",
                expected=f"printable relative paths of at most {_MAX_PATH_BYTES} bytes, without ..",
                fix="Rename the file, or pack the directory from its parent",
            )
        if source.is_link:
            raise Refusal.from_mismatch(
                f"{path} in the upload is a link or a special file",
                expected="regular files and directories",
                fix="Replace it with a copy of its target, or remove it",
            )
        target = self._directory / path
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            self._write_chunks(path, source.read_chunks(_CHUNK_BYTES), target)
        except FileExistsError, NotADirectoryError:
            raise Refusal.from_mismatch(
                f"The upload contains {path} twice",
                expected="each path once",
                fix="Upload one archive that keeps the directories",
            ) from None

    def _write_chunks(self, name: str, chunks: Chunks, target: Path) -> None:
        with target.open("xb") as stream:
            for chunk in chunks:
                self._report_liveness()
                self._byte_count += len(chunk)
                if self._byte_count > self._size_limit:
                    raise Refusal.from_mismatch(
                        f"The upload is too large to extract, at {name}",
                        expected=f"at most {format_size(self._size_limit)}",
                        fix="Pack only the motion files, free disk space on the worker or raise "
                        "MOTIONBOARD_DATASET_LIMIT_GB",
                    )
                stream.write(chunk)


def _decompress(name: str, region: Region, head: bytes) -> Chunks:
    decompress = find_stream_decompressor(head)
    assert decompress
    with translate_archive_errors(name):
        yield from decompress(region.iter_chunks())
