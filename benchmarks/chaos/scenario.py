"""Send the submissions in rounds, and inject a fault in the middle of each round."""

import json
import os
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import select
from sqlalchemy.exc import OperationalError

from benchmarks.chaos import invariants
from benchmarks.chaos.clients import Attempt, Kind, Participants
from benchmarks.chaos.cluster import Cluster, create_cluster
from benchmarks.stack import is_responding, wait_until
from motionboard.evaluator.multi_person.mi_motion import import_mi_motion
from motionboard.evaluator.synthetic.dataset import write_raw_dataset
from motionboard.migrations import upgrade_schema
from motionboard.store.accounts import tokens, users
from motionboard.store.challenges.rules import RuleChanges, update_rules
from motionboard.store.files import submission_files
from motionboard.store.settings import Settings
from motionboard.store.site import Site
from motionboard.store.tables import Job, Submission

_CLEANUP_TIMEOUT_S = 90


@dataclass
class ScenarioResult:
    scored_count: int = 0
    seconds: float = 0
    faults: Counter[str] = field(default_factory=Counter)
    job_events: Counter[str] = field(default_factory=Counter)
    client_errors: Counter[str] = field(default_factory=Counter)
    violations: list[str] = field(default_factory=list)


def run_scenario(
    log_path: Path,
    *,
    account_count: int,
    submissions_per_account: int,
    round_count: int,
    seed: int = 0,
    disk: Path | None = None,
    fault_names: Sequence[str] = (),
) -> ScenarioResult:
    """Run the scenario with all faults or with `fault_names`. `disk` is a file system to fill."""
    result, start_time = ScenarioResult(), time.monotonic()
    attempts = _plan_attempts(account_count, submissions_per_account, seed)
    with TemporaryDirectory() as upload_directory, TemporaryDirectory(dir=disk) as directory:
        # Postgres runs as another user if this one is root.
        Path(directory).chmod(0o755)
        with create_cluster(Path(directory).resolve(), log_path, seed) as cluster:
            site = Site(Settings.model_validate(cluster.site.settings))
            participants = _prepare_site(
                site, cluster, attempts, submissions_per_account, Path(upload_directory)
            )
            faults = cluster.build_fault_injectors(with_disk=disk is not None)
            fault_cycle = cycle([(name, faults[name]) for name in fault_names or faults])
            with _run_cluster(site, cluster, participants, attempts[0]):
                for number in range(round_count):
                    name, inject_fault = next(fault_cycle)
                    _run_round(
                        cluster, participants, attempts[1:][number::round_count], inject_fault
                    )
                    result.faults[name] += 1
                cluster.site.wait_until_idle()
                result.seconds = time.monotonic() - start_time
                result.violations = _check_invariants(site, cluster, participants, attempts)
            site.engine.dispose()
    result.scored_count = account_count * submissions_per_account
    result.client_errors, result.job_events = participants.error_counts, _count_job_events(log_path)
    return result


def _plan_attempts(account_count: int, submissions_per_account: int, seed: int) -> list[Attempt]:
    """Return the submissions: a poison job first, and a file with a NaN for every fifth account."""
    kinds: list[tuple[int, Kind]] = [
        (account, "resumable" if (account + index) % 4 == 0 else "whole")
        for account in range(account_count)
        for index in range(submissions_per_account)
    ]
    kinds += [(account, "invalid") for account in range(1, account_count, 5)]
    random.Random(seed).shuffle(kinds)
    kinds.insert(0, (0, "poison"))
    return [Attempt(n, f"lab{account}", kind) for n, (account, kind) in enumerate(kinds)]


def _prepare_site(
    site: Site,
    cluster: Cluster,
    attempts: Sequence[Attempt],
    submissions_per_account: int,
    upload_directory: Path,
) -> Participants:
    upgrade_schema(site.engine)
    write_raw_dataset(upload_directory / "raw", test_frames=301, training_recordings=1)
    benchmark = import_mi_motion(
        upload_directory / "raw", site.home, "cup", origin="synthetic", sealed=False
    )
    # Allow one more, since a pending submission that will fail also counts against the quota.
    update_rules(
        site,
        benchmark,
        RuleChanges(
            scores_per_day=submissions_per_account + 1, scores_in_total=submissions_per_account + 1
        ),
        actor=None,
    )
    api_tokens = {}
    for name in {"admin", *(attempt.account for attempt in attempts)}:
        user = users.add_user(site, name, os.urandom(9).hex(), admin=name == "admin")
        api_tokens[name] = tokens.create_api_token(site, user, "chaos")
    return Participants(benchmark, api_tokens, cluster.urls, upload_directory)


@contextmanager
def _run_cluster(
    site: Site, cluster: Cluster, participants: Participants, poison: Attempt
) -> Iterator[None]:
    """Run the services. The file of `poison` becomes a FIFO whose readers are killed."""
    with cluster.supervise_services(cluster.web_servers):
        participants.submit_attempt(poison)
        with site.open_read_session() as session:
            submission = session.get_one(Submission, poison.submission_id)
        [file] = submission_files.list_stored_files(site, submission)
        file.path.unlink()
        os.mkfifo(file.path)
        stop_event = threading.Event()
        poison_job = select(Job.worker, Job.attempts).where(Job.submission_id == submission.id)

        def kill_scorers() -> None:
            while not stop_event.wait(0.5):
                with suppress(OperationalError), site.open_read_session() as session:
                    for name, attempt in session.execute(poison_job):
                        for worker in cluster.workers:
                            worker.kill_scorer(name or "", attempt)

        threading.Thread(target=kill_scorers, daemon=True).start()
        try:
            with cluster.supervise_services(cluster.workers):
                yield
        finally:
            stop_event.set()


def _run_round(
    cluster: Cluster,
    participants: Participants,
    attempts: Sequence[Attempt],
    inject_fault: Callable[[], object],
) -> None:
    """Inject the fault during a burst of `attempts`, and send the last third while it lasts."""
    wait_until(lambda: all(is_responding(f"{url}/healthz") for url in cluster.urls), 120)
    burst_size = len(attempts) * 2 // 3
    with ThreadPoolExecutor(8) as pool, ThreadPoolExecutor(1) as fault_pool:
        futures = [
            pool.submit(participants.submit_attempt, attempt) for attempt in attempts[:burst_size]
        ]
        for _ in islice(as_completed(futures), burst_size // 2):
            pass
        fault_future = fault_pool.submit(inject_fault)
        for attempt in attempts[burst_size:]:
            wait([fault_future], timeout=0.5)
            futures.append(pool.submit(participants.submit_attempt, attempt))
        fault_future.result()
        for future in futures:
            future.result()


def _check_invariants(
    site: Site, cluster: Cluster, participants: Participants, attempts: list[Attempt]
) -> list[str]:
    deadline = time.monotonic() + _CLEANUP_TIMEOUT_S
    while any(invariants.find_storage_violations(site)) and time.monotonic() < deadline:
        time.sleep(1)
    exit_count = sum(service.unexplained_exits for service in cluster.web_servers + cluster.workers)
    return [
        *invariants.find_outcome_violations(site, participants, attempts),
        *invariants.find_quota_violations(participants, attempts),
        *invariants.find_board_violations(participants, attempts),
        *invariants.find_storage_violations(site),
        *([f"{exit_count} processes exited unexpectedly"] if exit_count else []),
    ]


def _count_job_events(log_path: Path) -> Counter[str]:
    lines = (json.loads(line) for line in log_path.read_text().splitlines() if '"job.' in line)
    return Counter(f"{line['kind']} {line['event'].removeprefix('job.')}" for line in lines)
