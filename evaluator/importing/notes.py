"""The messages by which an import tells its user what it decided and what it skipped."""

from collections.abc import Callable, Iterable
from pathlib import Path

from motionboard.evaluator.errors import format_list

Note = Callable[[str], None]
"""Receives a message for the user who runs an import."""

_MAX_LISTED_NAMES = 200


def report_skipped(note: Note, reason: str, names: Iterable[str]) -> None:
    """Send `note` the count and names of what was skipped for `reason`, if anything was."""
    if printable := [name if name.isprintable() else repr(name) for name in sorted(names)]:
        note(f"Skipped {len(printable):,} ({reason}): {format_list(printable, _MAX_LISTED_NAMES)}.")


def format_relative_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, with a trailing slash if it is a directory."""
    return path.relative_to(directory).as_posix() + ("/" if path.is_dir() else "")
