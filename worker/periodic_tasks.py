"""The maintenance tasks that every worker runs."""

import time
from functools import partial

from motionboard.store.files import benchmark_sync, garbage_collection
from motionboard.store.imports.files import release_unused_files
from motionboard.store.jobs import leases
from motionboard.store.maintenance.account_deletion import process_pending_erasures
from motionboard.store.maintenance.benchmark_deletion import finish_deletions
from motionboard.store.maintenance.retention import Retention
from motionboard.store.periodic import PeriodicTask
from motionboard.store.site import Site
from motionboard.store.storage.temporary_directories import remove_stale_directories
from motionboard.store.submissions.notifications import send_due_notifications
from motionboard.store.uploads import cleanup as upload_cleanup

MAINTENANCE_INTERVAL_S = 2
_FINISHED_JOB_CLEANUP_INTERVAL_S = 15


def build_maintenance_tasks(site: Site) -> list[PeriodicTask]:
    build_task = partial(PeriodicTask, interval_s=MAINTENANCE_INTERVAL_S)
    cleaner = garbage_collection.FinishedJobCleaner(site)
    return [
        build_task("Lease recovery", LeaseRecovery(site)),
        build_task("Temporary file cleanup", partial(remove_stale_directories, site.home)),
        build_task("Garbage collection", partial(garbage_collection.collect_garbage, site)),
        build_task("Large file deletion", Retention(site).delete_expired_files),
        build_task("Account erasure", partial(process_pending_erasures, site)),
        build_task("Benchmark deletion", partial(finish_deletions, site)),
        build_task("Result notification", partial(send_due_notifications, site)),
        PeriodicTask("Job file cleanup", cleaner.delete_files, _FINISHED_JOB_CLEANUP_INTERVAL_S),
        PeriodicTask(
            "Import file cleanup",
            partial(release_unused_files, site),
            _FINISHED_JOB_CLEANUP_INTERVAL_S,
        ),
        benchmark_sync.build_sync_task(site),
        upload_cleanup.build_cleanup_task(site),
    ]


class LeaseRecovery:
    """Recovers expired leases once the database has been up long enough to receive heartbeats."""

    _GRACE_S = leases.LEASE_DURATION.total_seconds() / 2

    def __init__(self, site: Site) -> None:
        self._site = site
        self._database_seen_at: float | None = None
        self._database_up_since = 0.0

    def __call__(self) -> None:
        last_seen_at, self._database_seen_at = self._database_seen_at, None
        self._site.check_database()
        now = time.monotonic()
        if last_seen_at is None or now - last_seen_at > self._GRACE_S:
            self._database_up_since = now
        if now - self._database_up_since >= self._GRACE_S:
            leases.recover_expired_leases(self._site)
        self._database_seen_at = now
