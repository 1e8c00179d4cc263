"""Puts the files of an import, uploaded or the host's, into a temporary directory."""

import shutil
from contextlib import suppress
from pathlib import Path

from motionboard.evaluator import dataset_import
from motionboard.evaluator.custom.config import ConfigError, read_config
from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.extraction import Extractor
from motionboard.evaluator.formats.npy import NamedFile, is_metadata_file
from motionboard.store.imports import host_directories
from motionboard.store.imports.options import ImportOptions
from motionboard.store.tables import DatasetImport
from motionboard.worker.handlers.context import JobContext

# For the database, which may share the disk.
_RESERVED_BYTES = 100_000_000


def prepare_source(context: JobContext[DatasetImport], workspace: Path) -> Path:
    """Put the files in `workspace`. Return their directory, inside any that only wraps it."""
    site, record = context.site, context.lease.subject
    (source := workspace.resolve() / "files").mkdir()
    if record.directory:
        # An importer may read a subject's name from the last part of the path.
        name = host_directories.resolve_directory(site.settings, record.directory).name or "root"
        host_directories.link_files(
            site.settings, record.directory, source / name, context.report_liveness
        )
    free_bytes = max(0, shutil.disk_usage(workspace).free - _RESERVED_BYTES)
    size_limit = min(site.settings.dataset_limit_bytes, free_bytes)
    extractor = Extractor(source, workspace / "spool", size_limit, context.report_liveness)
    for index, file in enumerate(record.files):
        try:
            if record.storage_key is None:
                raise FileNotFoundError
            key = f"{record.storage_key}{index}"
            with site.storage.open_local(key, file["sha256"], context.report_liveness) as path:
                extractor.add_file(NamedFile(file["name"], path))
        except FileNotFoundError:
            raise Refusal(f"{file['name']} is no longer stored. Upload it again.") from None
    while len(children := list(source.iterdir())) == 1 and children[0].is_dir():
        source = children[0]
    if not children:
        raise Refusal("The dataset has no files.")
    return source


def select_path(source: Path, options: ImportOptions) -> Path:
    """Return the importer's PATH: a preset's only file, or else `source`."""
    if options.dataset == dataset_import.CUSTOM:
        install_description(source, options.description)
        return source
    files = [path for path in source.iterdir() if not is_metadata_file(path.name)]
    return files[0] if len(files) == 1 else source


def list_descriptions(source: Path) -> list[Path]:
    return [path for path in source.glob("[!.]*.toml", case_sensitive=False) if path.is_file()]


def install_description(source: Path, text: str | None) -> None:
    """Let `text` replace the TOML files in `source`, and confine the one in use to `source`."""
    if text:
        for path in list_descriptions(source):
            path.unlink()
        with (source / "description.toml").open("x", encoding="utf-8") as stream:
            stream.write(text)
    for path in list_descriptions(source):
        directory = None
        # The importer reports an invalid file.
        with suppress(ConfigError):
            directory = read_config(path).get_raw_value("recordings.folder")
        is_path = isinstance(directory, str) and directory.isprintable()
        if is_path and not (source / str(directory)).resolve().is_relative_to(source):
            raise Refusal(
                f"recordings.folder is {directory!r}. Expected a directory among the dataset's "
                "files."
            )
