"""A short run of `python -m benchmarks.chaos`."""

import shutil

from benchmarks.chaos import cluster, scenario
from benchmarks.stack import find_postgres_directory
from tests.support.forked_commands import ForkingInstallation
from tests.support.servers import require_installed


def test_invariants_hold_under_load_with_injected_faults(tmp_path, monkeypatch):
    require_installed(
        find_postgres_directory() and shutil.which("redis-server"), "Postgres or Redis"
    )
    monkeypatch.setattr(cluster, "Installation", ForkingInstallation)
    faults = "Redis flushed", "Postgres crashed", "every process killed", "Redis killed"
    result = scenario.run_scenario(
        tmp_path / "log",
        account_count=5,
        submissions_per_account=8,
        round_count=4,
        fault_names=faults,
    )
    assert result.violations == []
    assert result.job_events["scoring lapsed"] + result.job_events["scoring crashed"] > 0
