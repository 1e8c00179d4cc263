"""Run a reader on mutated inputs in a resource-limited child, and report each case's outcome."""

import itertools
import logging
import multiprocessing
import os
import resource
import signal
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random
from typing import NamedTuple

import psutil

from benchmarks.fuzz.mutations import mutate_content
from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.formats.npy import NamedFile

READ, REFUSED = "read", "refused"

# A blocked reader uses no CPU time, so wall time is limited too, loosely for busy machines.
_MAX_WALL_TIME_FACTOR = 20


class Input(NamedTuple):
    name: str
    content: bytes


@dataclass(frozen=True)
class Target:
    read: Callable[[NamedFile], object]
    valid_inputs: Sequence[Input]

    def generate_case(self, seed: int, case_index: int) -> Input:
        """Return case `case_index`: first the unchanged valid inputs, then mutations of each."""
        name, content = self.valid_inputs[case_index % len(self.valid_inputs)]
        if case_index >= len(self.valid_inputs):
            random = Random(f"{seed} {case_index}")
            for _ in range(random.choice((1, 1, 1, 2, 2, 4))):
                content = mutate_content(content, random)
        return Input(name, content)


@dataclass(frozen=True)
class CaseLimits:
    memory_mb: int = 256
    cpu_seconds: float = 3


class CaseOutcome(NamedTuple):
    kind: str
    """READ, REFUSED, or a failure: exception, no message, crash, hang, memory or valid refused."""
    location: str = ""
    detail: str = ""


@dataclass
class FuzzResults:
    counts: Counter[str] = field(default_factory=Counter)
    failures: dict[tuple[str, str], tuple[int, CaseOutcome]] = field(default_factory=dict)
    """The first case of each kind and location."""


def fuzz_target(
    target: Target, directory: Path, limits: CaseLimits, *, seed: int, cases: int, seconds: float
) -> FuzzResults:
    """Run until `cases` cases have ended or `seconds` of CPU time are spent."""
    results, case_index = FuzzResults(), 0
    while case_index < cases and seconds > 0:
        before = _get_child_cpu_seconds()
        for outcome in _run_in_child(
            target, directory, limits, seed, range(case_index, cases), seconds
        ):
            if outcome.kind == REFUSED and case_index < len(target.valid_inputs):
                outcome = outcome._replace(kind="valid refused")
            results.counts[outcome.kind] += 1
            if outcome.kind not in (READ, REFUSED):
                results.failures.setdefault((outcome.kind, outcome.location), (case_index, outcome))
            case_index += 1
        seconds -= _get_child_cpu_seconds() - before
    return results


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _run_in_child(
    target: Target,
    directory: Path,
    limits: CaseLimits,
    seed: int,
    case_indices: range,
    seconds: float,
) -> Iterator[CaseOutcome]:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    inputs = (target.generate_case(seed, case_index) for case_index in case_indices)
    # A reader may parse in a process of its own, whose CPU time counts too.
    inputs_in_time = itertools.takewhile(lambda _: sum(os.times()[:4]) < seconds, inputs)
    child = context.Process(
        target=_run_cases, args=(target, inputs_in_time, directory, limits, sender), daemon=True
    )
    child.start()
    sender.close()
    with receiver:
        try:
            yield from iter(receiver.recv, None)
        except EOFError:
            child.join()
            if (exit_code := child.exitcode) in (-signal.SIGPROF, -signal.SIGALRM):
                yield CaseOutcome("hang", detail=f"over {limits.cpu_seconds:g} s")
            else:
                yield CaseOutcome("crash", f"status {exit_code}")
    child.join()


def _run_cases(
    target: Target, inputs: Iterator[Input], directory: Path, limits: CaseLimits, sender: Connection
) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    limit_bytes = limits.memory_mb * 2**20
    # Threads' stacks count as data though they stay untouched, so the hard limit leaves room.
    data_limit = psutil.Process().memory_info().data + 4 * limit_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (data_limit, data_limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # With no handler these signals end the process, even in the middle of a library's C code.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    path, process = directory / f"case-{os.getpid()}", psutil.Process()
    for name, content in inputs:
        path.write_bytes(content)
        resident = process.memory_info().rss
        signal.setitimer(signal.ITIMER_PROF, limits.cpu_seconds)
        signal.setitimer(signal.ITIMER_REAL, _MAX_WALL_TIME_FACTOR * limits.cpu_seconds)
        outcome = _run_case(target, NamedFile(name, path))
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
        path.unlink()
        if (
            growth := 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - resident
        ) > limit_bytes:
            outcome = CaseOutcome("memory", outcome.location, f"grew by {growth // 2**20:,} MB")
        sender.send(outcome)
        # The peak never falls, so the next case needs a new process.
        if outcome.kind == "memory":
            break
    sender.send(None)


def _run_case(target: Target, file: NamedFile) -> CaseOutcome:
    try:
        target.read(file)
    except BaseException as error:
        # A reader may have converted a MemoryError to a Refusal.
        causes = list(_iterate_causes(error))
        if memory_error := next(
            (cause for cause in causes if isinstance(cause, MemoryError)), None
        ):
            return _build_error_outcome("memory", memory_error)
        if not isinstance(error, MotionboardError):
            return _build_error_outcome("exception", error)
        return _build_error_outcome(REFUSED if str(error).strip() else "no message", error)
    return CaseOutcome(READ)


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__


def _build_error_outcome(kind: str, error: BaseException) -> CaseOutcome:
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    file, line = ([f for f in frames if "/motionboard/" in f[0]] or frames)[-1]
    location = f"{file.rpartition('/motionboard/')[2]}:{line}"
    return CaseOutcome(kind, location, f"{type(error).__name__}: {str(error)[:300]!a}")
