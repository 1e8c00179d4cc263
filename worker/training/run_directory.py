"""A run's working directory: its directory in local storage, or a copy that is uploaded to S3."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from motionboard.store.files import submission_files
from motionboard.store.files.garbage_collection import delete_or_defer
from motionboard.store.periodic import PeriodicTask
from motionboard.store.site import Site
from motionboard.store.storage.base import LivenessCallback, StorageUnavailable
from motionboard.store.tables import Run
from motionboard.store.training import service as training_service
from motionboard.worker.training.process import get_state_path

_UPLOAD_INTERVAL_S = 5


class RunDirectory:
    def __init__(self, site: Site, run: Run) -> None:
        self._site, self._run = site, run
        self._exit_stack = ExitStack()
        self._stored_mtimes: dict[Path, int] = {}

    def __enter__(self) -> Self:
        prefix = submission_files.build_storage_key(self._run.storage_key)
        opener = self._site.storage.open_working_directory(prefix)
        directory = self._exit_stack.enter_context(opener)
        self.weights = {
            seed: directory / training_service.format_weights_name(self._run.model, seed)
            for seed in self._run.seeds
        }
        self._state_paths = [get_state_path(path) for path in self.weights.values()]
        return self

    def __exit__(self, *_exception: object) -> None:
        """Delete files that were stored while the run was ending or being cancelled."""
        self._exit_stack.close()
        with suppress(SQLAlchemyError), self._site.open_read_session() as session:
            status = session.scalar(select(Run.status).where(Run.id == self._run.id))
            if status in ("failed", "cancelled"):
                submission_files.delete_files(self._site, self._run.storage_key)
            for state_path in self._state_paths if status == "done" else ():
                delete_or_defer(self._site, self._build_key(state_path))

    def fetch_state(self, report_liveness: LivenessCallback) -> None:
        for state_path in self._state_paths:
            try:
                self._site.storage.fetch(
                    self._build_key(state_path), state_path, report_liveness=report_liveness
                )
                self._stored_mtimes[state_path] = state_path.stat().st_mtime_ns
            except FileNotFoundError:
                state_path.unlink(missing_ok=True)

    def has_state(self) -> bool:
        return any(path.exists() for path in self._state_paths)

    @contextmanager
    def store_state_periodically(self) -> Iterator[None]:
        """Store the resume state in the background, so that slow storage cannot delay training."""
        task = PeriodicTask("State upload", self._store_state, _UPLOAD_INTERVAL_S, delay_first=True)
        try:
            with task:
                yield
        finally:
            task.thread.join()
            self._store_state()

    def store_weights(self) -> None:
        for path in self.weights.values():
            self._store_file(path)

    def _store_state(self) -> None:
        for state_path in self._state_paths:
            with suppress(FileNotFoundError, StorageUnavailable):
                self._store_file(state_path)

    def _store_file(self, path: Path) -> None:
        mtime_ns = path.stat().st_mtime_ns
        if self._stored_mtimes.get(path) != mtime_ns:
            self._site.storage.put(self._build_key(path), path)
            self._stored_mtimes[path] = mtime_ns

    def _build_key(self, path: Path) -> str:
        return submission_files.build_storage_key(self._run.storage_key, path.name)
