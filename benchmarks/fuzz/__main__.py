"""`python -m benchmarks.fuzz [SECONDS]` saves the first input of each failure."""

import math
import sys
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Annotated

import typer

from benchmarks.fuzz.harness import READ, REFUSED, CaseLimits, fuzz_target
from benchmarks.fuzz.targets import TARGETS
from benchmarks.measure import print_result


def main(
    seconds: Annotated[float, typer.Argument(help="Total CPU time for all readers.")] = 120,
    seed: int = 0,
    cases: Annotated[int | None, typer.Option(help="Cases per reader, with no time limit.")] = None,
    only: Annotated[list[str] | None, typer.Option(help=f"One of {', '.join(TARGETS)}.")] = None,
) -> None:
    """Check that each reader returns a result or raises a validation error, within the limits."""
    if unknown := set(only or ()) - TARGETS.keys():
        raise typer.BadParameter(f"Unknown reader {unknown.pop()}; see --help.")
    names, limits, failure_directory = only or list(TARGETS), CaseLimits(), None
    seconds_per_target = math.inf if cases else seconds / len(names)
    print(f"Seed {seed}; each case may take {limits.memory_mb} MB and {limits.cpu_seconds:g} s")
    for name in names:
        with TemporaryDirectory() as directory_name:
            target = TARGETS[name](directory := Path(directory_name))
            results = fuzz_target(
                target,
                directory,
                limits,
                seed=seed,
                cases=cases or sys.maxsize,
                seconds=seconds_per_target,
            )
        read, refused = results.counts[READ], results.counts[REFUSED]
        failure_count = results.counts.total() - read - refused
        print_result(name, f"{read:,} read, {refused:,} refused, {failure_count:,} failures")
        for case_index, outcome in results.failures.values():
            failure_directory = failure_directory or mkdtemp(prefix="motionboard-fuzz-")
            file_name, content = target.generate_case(seed, case_index)
            (path := Path(failure_directory, f"{name}-{case_index}-{file_name}")).write_bytes(
                content
            )
            print(f"    {' '.join(filter(None, outcome))}\n      {path}")
    sys.exit(1 if failure_directory else 0)


typer.run(main)
