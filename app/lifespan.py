"""Loads the boards, and maintains the data directory, which with S3 no worker can reach."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial

from fastapi import FastAPI

from motionboard.store.files import benchmark_sync
from motionboard.store.periodic import PeriodicTask
from motionboard.store.site import Site
from motionboard.store.storage.base import StorageUnavailable
from motionboard.store.storage.temporary_directories import remove_stale_directories
from motionboard.store.uploads import cleanup as upload_cleanup


@asynccontextmanager
async def manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
    with ExitStack() as stack:
        preload = PeriodicTask("Board preloading", app.state.standings.preload_standings, None)
        stack.enter_context(preload)
        if app.state.site.storage.is_remote:
            for task in _build_maintenance_tasks(app.state.site):
                stack.enter_context(task)
        yield


def _build_maintenance_tasks(site: Site) -> list[PeriodicTask]:
    def publish_benchmarks() -> None:
        # Visitors see this directory's benchmarks, so workers need them in the bucket even if
        # their import was interrupted.
        for name in benchmark_sync.list_unpublished(site):
            benchmark_sync.publish_benchmark(site, name)

    return [
        PeriodicTask("Temporary file cleanup", partial(remove_stale_directories, site.home), 5),
        # The S3 backend logs its own outages.
        PeriodicTask("Publishing", publish_benchmarks, 30, ignored_errors=(StorageUnavailable,)),
        benchmark_sync.build_sync_task(site),
        upload_cleanup.build_cleanup_task(site),
    ]
