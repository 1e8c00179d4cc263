"""The number of CPUs that this process may use, which in a container is less than it sees."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

# More threads would mostly wait for the GIL.
_MAX_SCORING_THREADS = 8


def get_cpu_count(root: Path = Path("/")) -> int:
    """Return the CPUs of the affinity mask, capped by the cgroup quotas found under `root`."""
    return min([os.process_cpu_count() or 1, *map(math.ceil, _read_quotas(root))])


def get_scoring_thread_count() -> int:
    return min(get_cpu_count(), _MAX_SCORING_THREADS)


def _read_quotas(root: Path) -> Iterator[float]:
    """Yield the quota, in CPUs, of this process's cgroup and of each ancestor that has one."""
    if not (memberships := root / "proc/self/cgroup").exists():
        return
    for line in memberships.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # cgroup v2
            mount, file_names = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, file_names = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group_path = PurePosixPath(group.lstrip("/"))
        for ancestor in (group_path, *group_path.parents):
            # A container mounts its own group as the root, so deeper paths may not exist.
            with suppress(OSError):
                contents = ((root / mount / ancestor / name).read_text() for name in file_names)
                quota, period = " ".join(contents).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)
