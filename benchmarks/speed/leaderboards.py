"""Compare a full leaderboard's request rate with /healthz, and time it after a new score."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import httpx2
import numpy as np
from sqlalchemy import insert

from benchmarks.measure import measure_seconds, print_result
from benchmarks.speed.load_test import run_load_test
from benchmarks.stack import Installation
from motionboard import Client, score
from motionboard.evaluator.analysis import analyze_result
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.inference_cost import Cost
from motionboard.evaluator.results import Result
from motionboard.store.boards.service import increment_revision
from motionboard.store.evaluations.baselines import ensure_baseline_entries
from motionboard.store.settings import Settings
from motionboard.store.site import Site
from motionboard.store.tables import Evaluation, Submission, User


def fill_board(benchmark: Benchmark, installation: Installation, entry_count: int) -> None:
    """Insert `entry_count` entries into the database, each a randomly scaled copy of one result."""
    site = Site(Settings.model_validate(installation.settings))
    board = ensure_baseline_entries(site, benchmark)
    result = score(benchmark.name, benchmark.sample_path, home=site.home)
    names = [f"{benchmark.name}-{number}" for number in range(entry_count)]
    account = {"password_hash": "", "is_admin": False}
    entry = {"board_id": board.id, "visibility": "public", "is_eligible": True, "status": "done"}
    entry |= {
        "files": [],
        **dict.fromkeys(("description", "paper_url", "code_url", "storage_key"), ""),
    }
    with site.begin_transaction() as session:
        entry["revision"] = increment_revision(session, board.id)
        accounts = [account | {"name": name, "name_key": name} for name in names]
        owners = session.scalars(insert(User).returning(User.id), accounts)
        rows = [
            entry | {"owner_id": owner, "method": f"Method {owner}", "verified": owner % 2 == 0}
            for owner in owners
        ]
        submissions = session.scalars(insert(Submission).returning(Submission), rows).all()
        session.add_all(public := list(_build_scaled_evaluations(result, submissions)))
        session.flush()
        if result.private:
            for public_evaluation, private in zip(
                public, _build_scaled_evaluations(result.private, submissions), strict=True
            ):
                private.public_evaluation_id = public_evaluation.id
                session.add(private)
    site.engine.dispose()


def _build_scaled_evaluations(
    result: Result, submissions: Sequence[Submission]
) -> Iterator[Evaluation]:
    """Yield evaluations without per-window errors, which are large and which no board reads."""
    analysis, means = (
        analyze_result(result),
        result.benchmark.compute_recording_means(result.window_errors),
    )
    generator = np.random.default_rng(0)
    for submission in submissions:
        factor = generator.uniform(0.5, 1.5)
        cost = Cost(
            architecture="onnx",
            parameters=int(10 ** generator.uniform(4, 8)),
            multiply_accumulates=None,
            ms_per_window=10 ** generator.uniform(0, 3),
            device="cpu",
        )
        yield Evaluation(
            submission_id=submission.id,
            scores={s: {k: v * factor for k, v in row.items()} for s, row in result.values.items()},
            recording_means=(
                means * factor * generator.uniform(0.95, 1.05, means.shape[1])
            ).tobytes(),
            cost=cost if submission.verified else None,
            **analysis._asdict(),
            **dict.fromkeys(("data_hash", "file_hash", "code_version", "device"), ""),
            notes=[],
            window_errors=b"",
            protocol_version=result.benchmark.protocol.version,
        )


def measure_first_request(benchmark: Benchmark, site: Installation, label: str) -> None:
    with Client(site.url) as client:
        elapsed_s = measure_seconds(partial(client.leaderboard, benchmark.name))
    print_result(label, f"{1000 * elapsed_s:.0f} ms")


def measure_board(benchmark: Benchmark, site: Installation, token: str, entry_count: int) -> None:
    paths = {
        "API": f"/api/v1/benchmarks/{benchmark.name}/leaderboard",
        "page": f"/benchmarks/{benchmark.name}",
    }
    with (
        httpx2.Client(base_url=site.url, timeout=60) as http,
        Client(site.url, token, progress=False) as client,
    ):

        def fetch_path(path: str) -> None:
            http.get(path).raise_for_status()

        if client.leaderboard(benchmark.name)["total"] < entry_count:
            raise RuntimeError(f"The board has fewer than {entry_count} entries.")
        submit = partial(client.submit, benchmark.name, benchmark.sample_path, method="New")
        fetch_path(paths["page"])
        health_rate = run_load_test(site.port, "/healthz").rate
        logged_in_rate = run_load_test(site.port, paths["page"], token).rate
        for name, path in paths.items():
            site.wait_until_idle()
            rate = run_load_test(site.port, path).rate
            summary = (
                f"{rate:,.0f} a second; /healthz {health_rate:,.0f}; {rate / health_rate:.2f} of it"
            )
            print_result(f"Leaderboard {name}", summary, target_met=rate >= health_rate / 4)
            uncached_ms = _measure_median_ms(submit, partial(fetch_path, path))
            print_result(f"Leaderboard {name}, just after a new score", f"{uncached_ms:.1f} ms")
        summary = f"{logged_in_rate:,.0f} a second; {logged_in_rate / health_rate:.2f} of /healthz"
        print_result(
            "Leaderboard page, logged in", summary, target_met=logged_in_rate >= health_rate / 2
        )


def _measure_median_ms(prepare: Callable[[], object], operation: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        prepare()
        times.append(measure_seconds(operation))
    return 1000 * statistics.median(times)
