"""Prepares the files of a submission for upload, and packs code directories into archives."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.code_package import ENTRY_FILE, open_package
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.seeds import SeedPredictions, open_submitted_files


@contextmanager
def open_upload(
    entry: SeedPredictions, *, seeds: bool, reproduce: bool
) -> Iterator[tuple[list[NamedFile], bool]]:
    """Yield the files to upload for `entry`, and whether they are code.

    Each package becomes one zip without its hidden files, so those never leave this machine.
    With `reproduce`, its checkpoints are omitted too.
    """
    is_single = isinstance(entry, str | os.PathLike | Mapping)
    sources = list(cast(Sequence[object], [entry] if is_single else entry))
    with TemporaryDirectory() as directory:
        groups = [[source] for source in sources] if seeds else [sources]
        archives = [
            _pack_code(group, Path(directory, f"seed-{number}"), reproduce=reproduce)
            for number, group in enumerate(groups, 1)
        ]
        if is_code := any(archives):
            sources = [archive or group[0] for archive, group in zip(archives, groups, strict=True)]
        elif reproduce:
            raise Refusal.from_mismatch(
                f"There is no {ENTRY_FILE} to train",
                expected="a code package, since the site reproduces a model from its source",
                fix="Give the directory that contains that file",
            )
        uploaded = cast(SeedPredictions, entry if is_single and not is_code else sources)
        with open_submitted_files(uploaded, seeds=seeds) as files:
            yield files, is_code


def _pack_code(
    sources: Sequence[object], output_directory: Path, *, reproduce: bool
) -> Path | None:
    """Write the package that `sources` are into `output_directory`, and return the zip's path."""
    paths = [Path(source) for source in sources if isinstance(source, str | os.PathLike)]
    files = [NamedFile(path.absolute().name, path) for path in paths if path.exists()]
    if len(files) < len(sources):
        return None
    with open_package(files) as package:
        if package is None:
            return None
        if reproduce:
            (package := package.replace_checkpoints(None)).check_source_only()
        output_directory.mkdir()
        stem = files[0].name.removesuffix(".zip") if len(files) == 1 else "package"
        with (archive := output_directory / f"{stem}.zip").open("wb") as stream:
            package.write_archive(stream)
    return archive
