"""`python -m benchmarks.chaos --disk DIRECTORY` exits non-zero if an invariant is violated."""

import shutil
from collections import Counter
from pathlib import Path
from tempfile import mkdtemp
from typing import Annotated

import typer

from benchmarks.chaos import scenario
from benchmarks.measure import print_result

_DISK_BYTES = range(3 * 10**9, 10**10)


def main(
    disk: Annotated[
        Path | None, typer.Option(help="An empty file system of 3 to 10 GB, which gets filled.")
    ] = None,
    accounts: int = 50,
    submissions_per_account: Annotated[int, typer.Option("--each")] = 20,
    rounds: int = 30,
    seed: int = 0,
) -> None:
    if disk and not (disk.is_mount() and shutil.disk_usage(disk).total in _DISK_BYTES):
        raise SystemExit(f"{disk} must be the mount point of a 3 to 10 GB file system.")
    log_path = Path(mkdtemp(), "chaos.log")
    print(f"The site logs to {log_path}." + ("" if disk else " With no --disk, no disk is filled."))
    result = scenario.run_scenario(
        log_path,
        account_count=accounts,
        submissions_per_account=submissions_per_account,
        round_count=rounds,
        seed=seed,
        disk=disk,
    )
    print_result("Submissions to score", f"{result.scored_count:,} in {result.seconds:.0f} s")
    _print_counts("Faults", result.faults)
    _print_counts("Jobs, as logged", result.job_events)
    _print_counts("Errors that the client raised", result.client_errors)
    print("\n".join(result.violations) or "All invariants hold.")
    raise SystemExit(bool(result.violations))


def _print_counts(title: str, counts: Counter[str]) -> None:
    print(title)
    for name, count in counts.most_common():
        print_result(f"{count:>6,}  {name}", "")


if __name__ == "__main__":
    typer.run(main)
