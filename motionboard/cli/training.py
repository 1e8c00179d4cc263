"""The `train` and `promote` commands."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from motionboard.cli import common
from motionboard.evaluator.errors import MotionboardError

if TYPE_CHECKING:
    from motionboard.evaluator.protocol import Metric
    from motionboard.models.run_config import RunConfig

Json = dict[str, Any]


def train_model(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="See `motionboard models`.")],
    benchmark: common.BenchmarkName,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.safetensors", dir_okay=False)
    ] = None,
    epochs: Annotated[int | None, typer.Option(help="Default: the model's own.")] = None,
    seeds: Annotated[
        list[int] | None, typer.Option("--seed", help="Repeatable. Default: 10.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Override a hyperparameter."),
    ] = None,
    reference: Annotated[
        bool, typer.Option("--reference", help="Train as a run of the local site.")
    ] = False,
    server: common.Server = None,
    device: common.Device = "auto",
) -> None:
    """Train a built-in model, and save its best validation epoch (tandem.stochastic: its last).

    With -o alone it uses no site, and the same command resumes it after an interruption. With
    --reference or --server it is a run of that site, which replaces the model's reference entry if
    its validation error is lower.
    """
    from motionboard.models import run_config

    overrides: dict[str, object] = dict(setting.partition("=")[::2] for setting in settings or ())
    if epochs is not None:
        overrides["epochs"] = epochs
    config = run_config.parse_run_config(model, overrides, seeds or ())
    if not (output or reference or server):
        raise MotionboardError("Specify a destination: -o FILE, --reference or --server URL.")
    files = _build_output_paths(output, config.seeds) if output else {}
    if server:
        _train_on_server(server, benchmark, config, files)
    elif reference:
        _train_on_site(benchmark, config, files, device)
    else:
        _train_to_files(benchmark, config, files, device)
    for path in files.values():
        print(f"Wrote {path}")


def promote_run(
    run_id: Annotated[int, typer.Argument(metavar="RUN")], server: common.Server = None
) -> None:
    """Make a finished run its model's reference entry, regardless of its validation error."""
    if server:
        from motionboard.client.api import Client

        print(Client(server).call("POST", f"/runs/{run_id}/promote")["outcome"])
        return
    with common.open_local_site() as site:
        from motionboard.store.training import promotion
        from motionboard.store.training import reports as training_reports
        from motionboard.store.training import service as training_service

        admin = common.get_local_user(site)
        promotion.promote_run(site, admin, training_service.get_run(site, admin, run_id))
        finished_run = training_service.get_run(site, admin, run_id)
        print(training_reports.build_run_report(site, admin, finished_run).outcome)


def _build_output_paths(output: Path, seeds: list[int]) -> dict[int, Path]:
    common.validate_output_path(output)
    if len(seeds) == 1:
        return {seeds[0]: output}
    return {seed: output.with_stem(f"{output.stem}-seed-{seed}") for seed in seeds}


def _train_to_files(name: str, config: RunConfig, files: dict[int, Path], device: str) -> None:
    from motionboard.evaluator.benchmark import get_default_home, open_benchmark
    from motionboard.worker.processes.spawn import require_models_extra
    from motionboard.worker.training import process as training_process

    require_models_extra()
    common.fetch_benchmark(name)
    benchmark = open_benchmark(get_default_home(), name)
    hyperparameters = config.get_hyperparameters(benchmark)
    benchmark.check_trainable()
    weights = {seed: path.absolute() for seed, path in files.items()}
    try:
        with _display_progress(config, benchmark.protocol.ranking.metric) as show_progress:
            training_process.train_model(
                config.model,
                hyperparameters,
                benchmark,
                weights,
                device=device,
                report=show_progress,
            )
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes it.", file=sys.stderr)
        raise
    except training_process.TrainingCrashed as error:
        raise MotionboardError(f"{error} The same command resumes it.") from None
    training_process.delete_resume_state(weights)


def _train_on_server(
    server: str, benchmark: str, config: RunConfig, files: dict[int, Path]
) -> None:
    from motionboard.client.api import Client, quote_path_segment
    from motionboard.evaluator.registry import get_protocol

    client = Client(server)
    run = client.start_run(benchmark, config.model, seeds=config.seeds, settings=config.overrides)
    run_url = f"{client.server}/runs/{run['id']}"
    print(f"Started {run_url}; it continues if you interrupt this.", file=sys.stderr)
    info = client.call("GET", f"/benchmarks/{quote_path_segment(benchmark)}")
    protocol = get_protocol(info["protocol_spec"])
    _follow_run(config, protocol.ranking.metric, lambda: client.run(run["id"]))
    for seed, path in files.items():
        client.weights(run["id"], path, seed=seed)


def _train_on_site(name: str, config: RunConfig, files: dict[int, Path], device: str) -> None:
    with common.open_local_site() as site:
        from motionboard.store.boards.service import load_benchmark
        from motionboard.store.training import reports as training_reports
        from motionboard.store.training import service as training_service
        from motionboard.worker.processes.spawn import require_models_extra
        from motionboard.worker.runner import run_job_inline
        from motionboard.worker.sandbox.probe import probe_gpu

        require_models_extra()
        if device.startswith("cuda"):
            probe_gpu(device)
        admin, benchmark = common.get_local_user(site), load_benchmark(site, name)
        hyperparameters = config.get_hyperparameters(benchmark)
        run = training_service.start_run(
            site, admin, benchmark, config.model, hyperparameters, config.seeds
        )

        def train_and_score() -> None:
            run_job_inline(site, run, device)
            if entry := training_service.get_run(site, admin, run.id).submission:
                run_job_inline(site, entry, device)

        def get_report() -> Json:
            return training_reports.build_run_report(
                site, admin, training_service.get_run(site, admin, run.id)
            ).model_dump()

        print(f"Started run {run.id}; a worker resumes it if you interrupt this.", file=sys.stderr)
        threading.Thread(target=train_and_score, daemon=True).start()
        _follow_run(config, benchmark.protocol.ranking.metric, get_report)
        for seed, path in files.items():
            training_service.copy_weights(site, run, seed, path)


def _follow_run(config: RunConfig, metric: Metric, get_report: Callable[[], Json]) -> None:
    with _display_progress(config, metric) as show_progress:
        while (run := get_report())["status"] in ("queued", "running"):
            show_progress(run["progress"])
            time.sleep(0.5)
        show_progress(run["progress"])
    if run["status"] != "done":
        raise MotionboardError(run["error"] or f"Run {run['id']} was cancelled.")
    print(f"Scored as submission {run['submission_id']}. {run['outcome']}")
    if run["reference_run_id"] != run["id"]:
        print(f"To replace the reference entry anyway, run `motionboard promote {run['id']}`.")


@contextmanager
def _display_progress(config: RunConfig, metric: Metric) -> Iterator[Callable[[list[Json]], None]]:
    """Yield a callback that updates a progress bar and prints a line for each new epoch."""
    from motionboard.progress import show_progress_bar

    printed_line_counts = dict.fromkeys(config.seeds, 0)

    def show_progress(progress: list[Json]) -> None:
        for seed in progress:
            for line in _format_epoch_lines(seed, metric)[printed_line_counts[seed["seed"]] :]:
                printed_line_counts[seed["seed"]] += 1
                print(f"Seed {seed['seed']}, {line}", file=sys.stderr)
        if progress:
            steps = progress[0]["epochs"] * progress[0]["steps_per_epoch"]
            report_progress(sum(seed["step"] for seed in progress), steps * len(config.seeds))

    with show_progress_bar(f"Training {config.model}", show_time_remaining=True) as report_progress:
        yield show_progress


def _format_epoch_lines(seed: Json, metric: Metric) -> list[str]:
    from motionboard.models.training.progress import format_with_unit

    lines = [
        f"{stage['title']}, epoch {number}: loss {loss:.4g}"
        for stage in seed.get("preparations", ())
        for number, loss in enumerate(stage["losses"], 1)
    ]
    for epoch in seed["history"]:
        saved = " (saved)" if epoch["epoch"] == seed["best_epoch"] else ""
        error = f"{metric.title} {format_with_unit(metric, epoch['validation_mm'])}"
        lines.append(f"epoch {epoch['epoch']}: loss {epoch['loss']:.4g}, validation {error}{saved}")
    return lines
