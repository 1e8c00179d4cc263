"""Finds a dataset's files at any depth of the directory into which a user unpacked them."""

import filecmp
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from motionboard.evaluator.errors import NotFound, Refusal, format_list
from motionboard.evaluator.formats.npy import NamedFile, is_metadata_file
from motionboard.evaluator.importing.notes import Note, report_skipped

# A browser appends " (1)" to a second download, and a file manager " copy" or " - Copy".
_COPY_SUFFIX = re.compile(r"( ?\(\d+\)| (- )?copy( \d+)?)+(?=(\.\w+)?$)", re.IGNORECASE)
_WINDOWS_METADATA = re.compile(r"(thumbs\.db|desktop\.ini|.*:zone\.identifier)", re.IGNORECASE)


def find_source_files[Key](
    directory: Path, parse_key: Callable[[str], Key | None], *, expected: str, note: Note
) -> dict[Key, NamedFile]:
    """Return the files under `directory` by key, and report the others to `note`.

    `parse_key` takes an absolute POSIX path without the suffixes of copies, and returns None if it
    is not a file of the dataset. `expected` describes the layout in a refusal.
    """
    if not directory.exists():
        raise NotFound(f"There is no file or directory {directory}.")
    if not directory.is_dir():
        raise Refusal.from_mismatch(
            f"{directory} is a file",
            expected=expected,
            fix="Pass the directory that contains it, or unpack it if it is an archive",
        )
    files: dict[Key, NamedFile] = {}
    skipped, copies = [], []
    for file in sorted(_walk_files(directory.resolve())):
        key = parse_key("/".join(_COPY_SUFFIX.sub("", part) for part in file.path.parts))
        if key is None:
            skipped.append(file.name)
        elif (first := files.setdefault(key, file)) is not file:
            if not filecmp.cmp(first.path, file.path, shallow=False):
                raise Refusal.from_mismatch(
                    f"{first.name} and {file.name} are the same file of the dataset, but differ",
                    expected="one version of each file",
                    fix="Remove one, or pass the directory of one version",
                )
            copies.append(file.name)
    if not files:
        raise Refusal.from_mismatch(
            f"{directory} has {f'only {format_list(skipped)}' if skipped else 'no file'}",
            expected=expected,
            fix="Check the path, and unpack any archive",
        )
    report_skipped(note, "not a file of this protocol", _group_by_directory(skipped, files))
    report_skipped(note, "an identical copy", copies)
    return files


def _walk_files(root: Path) -> Iterator[NamedFile]:
    """Yield the files under `root` without metadata files, following each link once."""
    visited = set()
    for directory, subdirectories, names in root.walk(on_error=_raise_error, follow_symlinks=True):
        if (target := directory.resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(target)
        subdirectories[:] = sorted(n for n in subdirectories if not is_metadata_file(f"{n}/"))
        prefix = "".join(f"{part}/" for part in directory.relative_to(root).parts)
        for name in names:
            if not (is_metadata_file(name) or _WINDOWS_METADATA.fullmatch(name)):
                yield NamedFile(prefix + name, directory / name)


def _raise_error(error: OSError) -> None:
    raise Refusal(f"{error.filename} cannot be read: {error.strerror}.")


def _group_by_directory[Key](skipped: list[str], files: dict[Key, NamedFile]) -> set[str]:
    """Replace the `skipped` names in each directory that holds none of `files` by its name."""
    used = {prefix for file in files.values() for prefix in _list_prefixes(file.name)}
    return {next((p for p in _list_prefixes(name) if p not in used), name) for name in skipped}


def _list_prefixes(name: str) -> list[str]:
    return [name[: match.end()] for match in re.finditer("/", name)]
