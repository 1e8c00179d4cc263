"""Run every benchmark at the usual size and at ten times that size, on SQLite and on Postgres.

`python -m benchmarks PART...` runs some of the parts that are listed at the end of this file.
`python -m benchmarks gpu` is not among them, and runs only when it is named.
"""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import coverage
from benchmarks.gpu import command as gpu_command
from benchmarks.measure import print_result, wait_until_cpu_idle
from benchmarks.speed import (
    capacity,
    code_uploads,
    commands,
    connections,
    datasets,
    importing,
    large_uploads,
    leaderboards,
    metrics,
    models,
    routes,
    stochastic,
    uploads,
    validation,
)
from benchmarks.speed.stochastic import FULL_WINDOW_COUNT
from benchmarks.stack import Installation, kill_process_group, start_postgres_and_redis
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.formats.npy import format_size

_BOARD_ENTRIES = (1_000, 10_000)


def describe_benchmark(benchmark: Benchmark) -> str:
    size = format_size(benchmark.sample_path.stat().st_size)
    return f"{benchmark.window_counts['test']:,} windows, {size}"


def create_filled_board(site: Installation, entry_count: int) -> Benchmark:
    board = datasets.import_benchmark(site.home, f"board{entry_count}")
    leaderboards.fill_board(board, site, entry_count)
    return board


def iter_setups() -> Iterator[tuple[str, Installation, str]]:
    """Yield the title, a new installation and its admin's token, for each kind of database."""
    for title, services in (
        ("Embedded", nullcontext({})),
        ("Postgres and Redis", start_postgres_and_redis()),
    ):
        with (
            TemporaryDirectory() as directory,
            services as settings,
            Installation(Path(directory, "home"), spare_sandbox=False, **settings) as site,
        ):
            yield title, site, site.create_admin()


def measure_scoring() -> None:
    with TemporaryDirectory() as directory:
        for benchmark in datasets.import_both_sizes(home := Path(directory, "home")):
            print(f"\nNo server: {describe_benchmark(benchmark)}")
            metrics.measure_metrics(benchmark, Installation(home))


def measure_uploads() -> None:
    for title, site, token in iter_setups():
        benchmarks = datasets.import_both_sizes(site.home)
        site.start_server()
        if "broker_url" in site.settings:
            site.start_worker()
        for benchmark in benchmarks:
            print(f"\n{title}, one upload: {describe_benchmark(benchmark)}")
            uploads.measure_latency(benchmark, site, token)


def measure_queues() -> None:
    for title, site, token in iter_setups():
        benchmarks = datasets.import_both_sizes(site.home)
        site.start_server("--no-worker")
        for benchmark in benchmarks:
            print(f"\n{title}, a full queue: {describe_benchmark(benchmark)}")
            uploads.measure_queue(benchmark, site, token)


def measure_leaderboards() -> None:
    for title, site, token in iter_setups():
        web_server = site.start_server("--no-worker")
        site.start_worker("--queue", "score")
        for entry_count in _BOARD_ENTRIES:
            print(f"\n{title}, a board of {entry_count:,} entries")
            board = create_filled_board(site, entry_count)
            leaderboards.measure_first_request(board, site, "First request, with nothing loaded")
            leaderboards.measure_board(board, site, token, entry_count)
        kill_process_group(web_server)
        web_server = site.start_server("--no-worker")
        wait_until_cpu_idle(web_server.pid, interval_s=0.5)
        leaderboards.measure_first_request(board, site, "First request, after a restart's preload")


def measure_models() -> None:
    with TemporaryDirectory() as directory:
        home = Path(directory, "home")
        usual, tenfold = datasets.import_both_sizes(home)
        print("\nA training step of 32 windows")
        models.measure_training(usual)
        print("\nValidation in a training loop")
        validation.measure_validation(usual)
        print("\nRunning a baseline for one second")
        models.measure_inference(usual)
        models.measure_sld()
        models.measure_sampling()
        with Installation(home) as site:
            for benchmark in usual, tenfold:
                print(f"\nA checkpoint, both seconds: {describe_benchmark(benchmark)}")
                models.measure_interfaces(benchmark, site)


def measure_code() -> None:
    with TemporaryDirectory() as directory:
        site = Installation(Path(directory, "home"))
        benchmarks = datasets.import_both_sizes(site.home)
        token = site.create_admin()
        for benchmark in benchmarks:
            print(f"\nA code package: {describe_benchmark(benchmark)}")
            package_directory = Path(directory, f"{benchmark.name}-entry")
            code_uploads.measure_code_upload(benchmark, package_directory, token)


def iter_stochastic_sizes() -> Iterator[tuple[Benchmark, Path, Installation]]:
    """Yield a benchmark, its predictions and its site, at a tenth of the size and at 5 GB."""
    for name, window_count in ("tenth", FULL_WINDOW_COUNT // 10), ("full", FULL_WINDOW_COUNT):
        with TemporaryDirectory() as directory, Installation(Path(directory, "home")) as site:
            print(f"\nHuman3.6M's layout, {name} size")
            benchmark, file = stochastic.generate_benchmark(site.home, name, window_count)
            print_result(
                "Predictions",
                f"{len(benchmark.scenes['all']):,} windows, {format_size(file.stat().st_size)}",
            )
            yield benchmark, file, site


def measure_stochastic() -> None:
    for benchmark, file, site in iter_stochastic_sizes():
        stochastic.measure_metrics(benchmark, file, site)


def measure_large_uploads() -> None:
    """Upload stochastic predictions. This writes 15 GB of temporary files."""
    for benchmark, file, site in iter_stochastic_sizes():
        token = site.create_admin()
        site.start_server("--no-worker")
        stochastic.measure_first_visit(benchmark, site)
        large_uploads.measure_large_upload(benchmark, site, token, file)
        site.start_worker()
        site.wait_until_idle()
        stochastic.measure_whole_job(benchmark, file, site, token)


def measure_capacity() -> None:
    with TemporaryDirectory() as directory, start_postgres_and_redis() as settings:
        home = Path(directory, "home")
        benchmark = datasets.import_benchmark(home, "usual")
        with Installation(home, **settings) as site:
            token = site.create_admin()
            site.start_server("--no-worker")
            print(f"\nThroughput on Postgres and Redis: {describe_benchmark(benchmark)}")
            capacity.measure_throughput(benchmark, site, token)
            site.start_worker()
            for entry_count in _BOARD_ENTRIES:
                print(f"\nA board of {entry_count:,} entries, while uploads to it are scored")
                board = create_filled_board(site, entry_count)
                capacity.measure_busy_board(board, site, token)


if __name__ == "__main__":
    if sys.argv[1:2] == ["gpu"]:
        gpu_command.app(sys.argv[2:], prog_name="python -m benchmarks gpu")
    parts = {
        "scoring": measure_scoring,
        "uploads": measure_uploads,
        "queue": measure_queues,
        "leaderboard": measure_leaderboards,
        "commands": commands.measure_commands,
        "importing": importing.measure_import,
        "routes": routes.measure_routes,
        "capacity": measure_capacity,
        "connections": connections.measure_connection_load,
        "stochastic": measure_stochastic,
        "large-uploads": measure_large_uploads,
        "models": measure_models,
        "code": measure_code,
        "coverage": coverage.measure_coverage,
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
