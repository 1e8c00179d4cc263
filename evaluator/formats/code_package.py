"""Reads, validates and packs a code package. Nothing here imports or runs the package's code."""

import hashlib
import io
import os
import re
import stat
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import IO, Any, Self, cast

from motionboard.evaluator.errors import NotFound, Refusal, format_list
from motionboard.evaluator.formats.archive_members import (
    MAX_MEMBERS,
    Members,
    iter_tar_members,
    iter_zip_members,
)
from motionboard.evaluator.formats.byte_sources import Region, Source, translate_archive_errors
from motionboard.evaluator.formats.compression import Chunks, find_stream_decompressor
from motionboard.evaluator.formats.npy import NamedFile, format_size, is_metadata_file
from motionboard.evaluator.formats.signatures import detect_container

ENTRY_FILE = "motionboard_entry.py"
CHECKPOINT_DIRECTORY = "checkpoints"
SIZE_LIMIT = 512_000_000
SOURCE_SIZE_LIMIT = 500_000
MAX_FILE_COUNT = 10_000

_IGNORED_NAMES = frozenset(("__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini"))
_MAX_PATH_BYTES = 255
_CHUNK_BYTES = 2**20
# A compressed tar with this much data before its first Python file is read as predictions.
_MAX_LEADING_DATA_BYTES = 16_000_000
# Control characters other than white space, and those that reorder text on screen.
_NON_TEXT = re.compile(r"[\0-\x08\x0e-\x1f\x7f\u202a-\u202e\u2066-\u2069]")


@dataclass(frozen=True)
class CodePackage:
    name: str
    files: dict[str, Source]
    """The regular files by their relative POSIX path, in sorted order."""

    @property
    def size(self) -> int:
        return sum(source.size for source in self.files.values())

    def compute_hash(self) -> str:
        """Return a SHA-256 of the paths and contents, which does not depend on the container.

        It is the digest of the text that `sha256sum` prints for the files in sorted order.
        """
        listing = hashlib.sha256()
        for path, source in self.files.items():
            digest = hashlib.sha256()
            for chunk in source.read_chunks(_CHUNK_BYTES):
                digest.update(chunk)
            listing.update(f"{digest.hexdigest()}  {path}\n".encode())
        return listing.hexdigest()

    def write_archive(self, stream: IO[bytes]) -> None:
        """Write an uncompressed zip whose bytes depend only on the paths and contents."""
        with zipfile.ZipFile(stream, "w") as archive:
            for path, source in self.files.items():
                info = zipfile.ZipInfo(path)
                # These are the attributes of Unix, on every system.
                info.create_system, info.external_attr = 3, (stat.S_IFREG | 0o644) << 16
                with archive.open(info, "w") as member:
                    member.writelines(source.read_chunks(_CHUNK_BYTES))

    def extract(self, directory: Path) -> None:
        """Write the files into `directory`, which must be new or empty."""
        for path, source in self.files.items():
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            with (directory / path).open("xb") as file:
                file.writelines(source.read_chunks(_CHUNK_BYTES))

    def replace_checkpoints(self, directory: Path | None) -> Self:
        """Return the package with the files of `directory`, or none, as its checkpoints."""
        members = [item for item in self.files.items() if not _is_checkpoint(item[0])]
        if directory:
            members += _iter_directory(directory, f"{CHECKPOINT_DIRECTORY}/")
        return replace(self, files=_validate_members(self.name, members))

    def check_source_only(self) -> None:
        """Raise `Refusal` unless the package is a small amount of text that a person can review."""
        expected = "source text only, since the site trains the model itself"
        if checkpoints := list(filter(_is_checkpoint, self.files)):
            raise Refusal.from_mismatch(
                f"{self.name} contains {format_list(checkpoints)}",
                expected=expected,
                fix=f"Leave out {CHECKPOINT_DIRECTORY}/",
            )
        binary = [
            path
            for path, source in self.files.items()
            if source.size <= SOURCE_SIZE_LIMIT and not _is_text(source)
        ]
        # The names of empty files can hold data too.
        if self.size + sum(len(path.encode()) for path in self.files) > SOURCE_SIZE_LIMIT:
            error = _build_size_error(self.name, self.files, SOURCE_SIZE_LIMIT)
            if binary:
                raise Refusal(f"{error} Also remove what is not UTF-8 text: {format_list(binary)}.")
            raise error
        if binary:
            raise Refusal.from_mismatch(
                f"{self.name} contains files that are not plain UTF-8 text: {format_list(binary)}",
                expected=expected,
                fix="Remove them, and compute any constants in train_model",
            )


@contextmanager
def open_package(files: Sequence[NamedFile]) -> Iterator[CodePackage | None]:
    """Yield the package that `files` are, or None. Raise `Refusal` for an invalid package.

    A package is one directory, one zip or tar archive, or loose files that include `ENTRY_FILE`.
    """
    files = [file for file in files if not is_metadata_file(file.name)]
    if any(_is_entry_file(file.name) for file in files):
        yield _build_package("The package", [(f.name, Source.from_file(f)) for f in files])
        return
    with ExitStack() as stack:
        for file in files:
            if members := _list_package_members(file, stack):
                if len(files) > 1:
                    raise Refusal.from_mismatch(
                        f"The code package {file.name} is one of {len(files)} files",
                        expected="one package and no other file",
                        fix=f"Put its weights into its {CHECKPOINT_DIRECTORY}/ directory",
                    )
                yield _build_package(file.name, members)
                return
        yield None


def is_package(files: Sequence[NamedFile]) -> bool:
    """Return whether `files` are a package. Raise `Refusal` if they are an invalid one."""
    with open_package(files) as package:
        return package is not None


def read_directory(directory: Path) -> CodePackage:
    if not directory.is_dir():
        raise NotFound(f"There is no directory {directory}.")
    return _build_package(directory.resolve().name, list(_iter_directory(directory)))


def pack_directory(directory: Path, stream: IO[bytes]) -> None:
    read_directory(directory).write_archive(stream)


def _list_package_members(file: NamedFile, stack: ExitStack) -> list[tuple[str, Source]]:
    """Return the members of the directory or archive `file`, or none if it has no entry file."""
    if file.path.is_dir():
        has_entry = any(any(file.path.glob(prefix + ENTRY_FILE)) for prefix in ("", "*/"))
        return list(_iter_directory(file.path)) if has_entry else []
    members: list[tuple[str, Source]] = []
    try:
        for path, source in _iter_archive(file, stack):
            if len(members) > MAX_MEMBERS:
                raise _build_count_error(file.name)
            members.append((path, source))
    except Refusal:
        # Without an entry file, the readers of predictions and weights report the problem.
        if any(_is_entry_file(path) for path, _ in members):
            raise
    return members if any(_is_entry_file(path) for path, _ in members) else []


def _iter_archive(file: NamedFile, stack: ExitStack) -> Members:
    region = Region.from_path(file.path)
    head = region.read(0, 512)
    match detect_container(head):
        case "zip":
            yield from iter_zip_members(file.name, region)
        case "tar":
            yield from iter_tar_members(file.name, region)
        case "compressed" if decompress := find_stream_decompressor(head):
            spool = stack.enter_context(TemporaryFile())  # noqa: SIM115
            stream = cast(IO[bytes], _SpooledStream(decompress(region.iter_chunks()), spool))
            yield from _iter_compressed_tar(file.name, stream)


def _iter_compressed_tar(name: str, stream: IO[bytes]) -> Members:
    """Yield the members in `stream`. Stop early for predictions, which are slow to decompress."""
    region = Region(lambda: nullcontext(stream), 0, 2**62)
    with translate_archive_errors(name):
        if detect_container(region.read(0, 512)) != "tar":
            return
    has_python, data_bytes, total_bytes = False, 0, 0
    for path, source in iter_tar_members(name, region):
        yield path, source
        has_python |= path.endswith(".py")
        if not (has_python or _is_ignored(path) or CHECKPOINT_DIRECTORY in path.split("/")):
            data_bytes += source.size
        if data_bytes > _MAX_LEADING_DATA_BYTES:
            return
        # This counts ignored members too, since they must be decompressed.
        if (total_bytes := total_bytes + source.size) > SIZE_LIMIT:
            raise _build_size_error(name, {path: source}, SIZE_LIMIT)


class _SpooledStream(io.RawIOBase):
    """Gives random access to `chunks`, and copies into `spool` only as many as are needed."""

    def __init__(self, chunks: Chunks, spool: IO[bytes]) -> None:
        self._chunks, self._spool, self._position = chunks, spool, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset
        return offset

    def read(self, size: int = -1) -> Any:
        if (end := self._position + size) > 2 * SIZE_LIMIT:
            raise EOFError(f"the offset {end} exceeds {2 * SIZE_LIMIT}")
        self._spool.seek(0, io.SEEK_END)
        while self._spool.tell() < end and (chunk := next(self._chunks, None)) is not None:
            self._spool.write(chunk)
        self._spool.seek(self._position)
        return self._spool.read(size)


def _iter_directory(directory: Path, prefix: str = "") -> Members:
    """Yield the files below `directory` that are not ignored, without following any link."""
    pending = [(directory, prefix)]
    while pending:
        parent, prefix = pending.pop()
        with os.scandir(parent) as entries:
            for entry in entries:
                path, location = prefix + entry.name, Path(entry.path)
                if _is_ignored(entry.name):
                    continue
                _check_path(directory.name, path)
                if entry.is_file(follow_symlinks=False):
                    yield path, Source.from_file(NamedFile(path, location))
                elif not entry.is_dir(follow_symlinks=False):
                    raise _build_link_error(directory.name, path)
                elif not (location / "pyvenv.cfg").exists():
                    pending.append((location, f"{path}/"))


def _build_package(name: str, members: list[tuple[str, Source]]) -> CodePackage:
    """Validate `members`, and remove the one directory that may wrap them."""
    files = _validate_members(name, members)
    if ENTRY_FILE not in files and len({path.partition("/")[0] for path in files}) == 1:
        files = {path.partition("/")[2]: source for path, source in files.items()}
    if ENTRY_FILE not in files:
        raise Refusal.from_mismatch(
            f"{name} has no {ENTRY_FILE} at its top",
            expected="that file beside the modules that it imports",
            fix="Use the directory that contains it. `motionboard starter` writes an example",
        )
    return CodePackage(name, files)


def _validate_members(name: str, members: Iterable[tuple[str, Source]]) -> dict[str, Source]:
    """Return the regular files among `members` that are not ignored, by normalized path."""
    files: dict[str, Source] = {}
    for member_path, source in members:
        is_directory = member_path.endswith("/") and not source.is_link
        if is_directory or _is_ignored(member_path):
            continue
        _check_path(name, path := str(PurePosixPath(member_path)))
        if source.is_link:
            raise _build_link_error(name, path)
        if files.setdefault(path, source) is not source:
            raise _build_duplicate_error(name, path)
    if len(files) > MAX_FILE_COUNT:
        raise _build_count_error(name)
    directories = {str(parent) for path in files for parent in PurePosixPath(path).parents}
    if conflicts := directories & files.keys():
        raise _build_duplicate_error(name, min(conflicts))
    if len(directories) > MAX_FILE_COUNT:
        raise _build_count_error(name)
    if sum(source.size for source in files.values()) > SIZE_LIMIT:
        raise _build_size_error(name, files, SIZE_LIMIT)
    return dict(sorted(files.items()))


def _check_path(name: str, path: str) -> None:
    if (
        not path.isprintable()
        or len(path.encode()) > _MAX_PATH_BYTES
        or re.search(r"\\|^[A-Za-z]:", path)
        or {"", ".", ".."} & set(path.split("/"))
    ):
        raise Refusal.from_mismatch(
            f"{name} contains the path {path[:_MAX_PATH_BYTES]!r}",
            expected=f"printable paths of at most {_MAX_PATH_BYTES} bytes inside the package",
            fix="Rename the file, or pack the directory from its parent",
        )


def _is_ignored(path: str) -> bool:
    """Hidden files are ignored, since they are history, caches or credentials such as `.env`."""
    parts = path.split("/")
    return any(part in _IGNORED_NAMES or (part[:1] == "." and part.strip(".")) for part in parts)


def _is_entry_file(path: str) -> bool:
    return path.rpartition("/")[2] == ENTRY_FILE and not _is_ignored(path)


def _is_checkpoint(path: str) -> bool:
    return path.partition("/")[0] == CHECKPOINT_DIRECTORY


def _is_text(source: Source) -> bool:
    try:
        return not _NON_TEXT.search(str(source.read_all(), "utf-8"))
    except UnicodeDecodeError:
        return False


def _build_size_error(name: str, files: dict[str, Source], limit: int) -> Refusal:
    largest = sorted(files, key=lambda path: -files[path].size)[:3]
    sizes = ", ".join(f"{path} ({format_size(files[path].size)})" for path in largest)
    return Refusal.from_mismatch(
        f"{name} is too large, with {sizes}",
        expected=f"at most {format_size(limit)} in total",
        fix="Leave out data, logs and other files that the entry does not need",
    )


def _build_count_error(name: str) -> Refusal:
    return Refusal.from_mismatch(
        f"{name} has too many files or directories",
        expected=f"at most {MAX_FILE_COUNT:,}",
        fix="Leave out data, logs and installed libraries",
    )


def _build_link_error(name: str, path: str) -> Refusal:
    return Refusal.from_mismatch(
        f"{path} in {name} is a link or a special file",
        expected="regular files and directories",
        fix="Replace it with a copy of its target, or remove it",
    )


def _build_duplicate_error(name: str, path: str) -> Refusal:
    return Refusal.from_mismatch(
        f"{name} contains {path} twice", expected="each path once", fix="Write a new archive"
    )
