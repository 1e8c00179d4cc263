"""The handler of import jobs. It works in a temporary directory, so each attempt starts afresh."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from motionboard.evaluator import dataset_import
from motionboard.evaluator.errors import MotionboardError, Refusal
from motionboard.store.imports import outcomes
from motionboard.store.imports.service import get_options
from motionboard.store.storage.temporary_directories import create_temporary_directory
from motionboard.store.tables import DatasetImport
from motionboard.store.validation import replace_unprintable
from motionboard.worker.handlers.context import JobContext
from motionboard.worker.handlers.import_preview import preview_dataset
from motionboard.worker.handlers.import_source import prepare_source, select_path

_MAX_NOTES = 200


def handle_import(context: JobContext[DatasetImport]) -> None:
    site, lease = context.site, context.lease
    options, notes = get_options(lease.subject), list[str]()
    with create_temporary_directory(site.home) as workspace:
        source = prepare_source(context, workspace)

        def record_note(text: str) -> None:
            if len(notes) < _MAX_NOTES:
                notes.append(replace_unprintable(_shorten_paths(text, source)))
                outcomes.record_values(site, lease, notes=notes)

        with _report_refusals(source):
            if options.preview:
                preview_dataset(context, source, record_note)
                return
            benchmark = dataset_import.import_dataset(
                options.dataset,
                select_path(source, options),
                workspace / "home",
                options.name,
                sealed=options.sealed,
                official=options.official,
                private=options.private,
                progress=context.report_progress,
                note=record_note,
            )
        context.retry_on_storage_outage(lambda: outcomes.install_benchmark(site, lease, benchmark))


def _shorten_paths(text: str, source: Path) -> str:
    return text.replace(f"{source}/", "").replace(str(source), f"{source.name}/")


@contextmanager
def _report_refusals(source: Path) -> Iterator[None]:
    """Make an importer's error final, since the executor would retry a `NotFound`."""
    try:
        yield
    except MotionboardError as error:
        raise Refusal(_shorten_paths(str(error), source)) from error
    except PermissionError as error:
        name = _shorten_paths(str(error.filename), source)
        raise Refusal(f"The worker has no permission to read {name}.") from None
