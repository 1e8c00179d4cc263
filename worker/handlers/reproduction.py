"""Handles the training job of submitted code. Each lease trains one seed."""

from pathlib import Path

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.code_package import CodePackage, open_package
from motionboard.evaluator.formats.npy import NamedFile, format_size
from motionboard.evaluator.integrity import verify_all_files
from motionboard.store.storage.temporary_directories import create_temporary_directory
from motionboard.store.tables import Run
from motionboard.store.training import reproductions
from motionboard.store.training.source import load_source_archive
from motionboard.worker.handlers.checkpoint_scoring import create_sandbox
from motionboard.worker.handlers.code_trial import run_trial
from motionboard.worker.handlers.context import JobContext
from motionboard.worker.sandbox.code_model import load_code
from motionboard.worker.training.code_process import check_package, train_seed
from motionboard.worker.training.run_monitor import RunMonitor


def handle_reproduction(context: JobContext[Run]) -> None:
    site, lease = context.site, context.lease
    with create_temporary_directory(site.home) as directory:
        source_path, trained_path = directory / "source.zip", directory / "trained.zip"
        source_path.write_bytes(load_source_archive(site, lease.subject))
        (checkpoint_directory := directory.resolve() / "checkpoints").mkdir()
        with open_package([NamedFile("The trained package", source_path)]) as package:
            assert package
            _train_package(context, package, checkpoint_directory, trained_path)
        context.retry_on_storage_outage(
            lambda: reproductions.finish_seed(site, lease, trained_path)
        )


def _train_package(
    context: JobContext[Run], package: CodePackage, checkpoint_directory: Path, archive_path: Path
) -> None:
    """Train the current seed, and write `package` with its checkpoints to `archive_path`."""
    site, run = context.site, context.lease.subject
    entry, seed = reproductions.get_entry(run), reproductions.get_current_seed(run)
    verify_all_files(benchmark := context.load_benchmark(run.board))
    sandbox = create_sandbox(site, benchmark, entry, context.device, context.stop)
    with RunMonitor(site, context.lease, sandbox.limits.log_kb * 1000) as monitor:
        if error := monitor.find_budget_error():
            raise error
        if is_first_seed := not entry.files:
            check_package(sandbox, package, benchmark)
        train_seed(sandbox, package, benchmark, seed, checkpoint_directory, monitor)
        try:
            trained = package.replace_checkpoints(checkpoint_directory)
            with archive_path.open("wb") as stream:
                trained.write_archive(stream)
        except PermissionError:
            raise Refusal("train_model wrote a file or directory that is not readable.") from None
        file_count, size = len(trained.files) - len(package.files), trained.size - package.size
        monitor.append_message(f"Finished. Checkpoint files: {file_count:,} ({format_size(size)}).")
        # Scoring begins with the same trial, but only after the last seed.
        if is_first_seed and len(run.seeds) > 1:
            with load_code(sandbox, trained, benchmark.protocol) as model:
                run_trial(model, benchmark)
