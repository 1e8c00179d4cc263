"""The directories under the host's datasets directory. No path or link may lead out of it."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.npy import is_metadata_file
from motionboard.store.errors import InvalidInput
from motionboard.store.settings import Settings

_MAX_LISTED = 500


def list_directories(settings: Settings) -> list[str]:
    """Return the relative paths of the directories one or two levels below the setting's."""
    if (root := settings.datasets_directory) is None:
        return []
    names = []
    for path in (*sorted(root.glob("[!.]*/")), *sorted(root.glob("[!.]*/[!.]*/")))[:_MAX_LISTED]:
        with suppress(InvalidInput):
            resolve_directory(settings, name := path.relative_to(root).as_posix())
            names.append(name)
    return sorted(names)


def resolve_directory(settings: Settings, relative_path: str) -> Path:
    if (root := settings.datasets_directory) is None:
        raise InvalidInput("directory: MOTIONBOARD_DATASETS_DIRECTORY is not set on this machine.")
    if relative_path.isprintable():
        path = (root / relative_path).resolve()
        if _is_allowed(settings, path) and path.is_dir():
            return path
    raise InvalidInput(f"directory: {relative_path!r} is not a directory under {root}.")


def link_files(
    settings: Settings, relative_path: str, target: Path, report_liveness: Callable[[], None]
) -> None:
    """Create the tree of `relative_path` in `target`, with a symbolic link for each regular file.

    An importer then reads only checked paths, and a description can be written beside them.
    """
    pending, visited = [(resolve_directory(settings, relative_path), target)], set()
    while pending:
        source, destination = pending.pop()
        name = Path(relative_path, destination.relative_to(target))
        if not _is_allowed(settings, source):
            raise Refusal.from_mismatch(
                f"{name} is a link to {source}",
                expected=f"only files under {settings.datasets_directory}, and none of the site's",
                fix="Replace the link with a copy, or use `motionboard import`",
            )
        report_liveness()
        if source.is_file():
            destination.symlink_to(source)
        elif source.is_dir() and source not in visited:
            visited.add(source)
            destination.mkdir()
            try:
                children = sorted(source.iterdir(), reverse=True)
            except PermissionError:
                raise Refusal(f"The worker has no permission to read {name}.") from None
            pending += [
                (child.resolve(), destination / child.name)
                for child in children
                if not is_metadata_file(f"{child.name}/")
            ]


def _is_allowed(settings: Settings, resolved_path: Path) -> bool:
    """The home is excluded if it is inside the datasets directory, since it has ground truth."""
    assert settings.datasets_directory
    root, home = settings.datasets_directory.resolve(), settings.home.resolve()
    is_in_home = home.is_relative_to(root) and resolved_path.is_relative_to(home)
    return resolved_path.is_relative_to(root) and not is_in_home
