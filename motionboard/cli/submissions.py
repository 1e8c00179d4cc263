"""The `score` and `submit` commands."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from motionboard.cli import common
from motionboard.cli.result_output import AllMetrics, print_report, print_result
from motionboard.evaluator.inference_cost import format_cost

if TYPE_CHECKING:
    from motionboard.store.site import Site
    from motionboard.store.tables import User

Files = Annotated[
    list[Path],
    typer.Argument(
        metavar="FILE...",
        help="NumPy, pickle, torch.save or safetensors files, archives of them, or a directory.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Seeds = Annotated[
    bool, typer.Option("--seeds", help="Each FILE is one seed. Report their mean and spread.")
]


def score_predictions(
    benchmark: common.BenchmarkName,
    files: Files,
    split: common.ScoredSplit = "test",
    seeds: Seeds = False,
    server: common.Server = None,
    as_json: AsJson = False,
    all_metrics: AllMetrics = False,
) -> None:
    """Score predictions locally, as the server would, including on any private recordings."""
    from motionboard.evaluator import scoring
    from motionboard.local_scoring import open_source
    from motionboard.progress import show_progress_bar

    if not server:
        common.fetch_benchmark(benchmark)
    opened = open_source(benchmark, server=server).open_split(split)
    with show_progress_bar("Scoring", enabled=sys.stderr.isatty()) as progress:
        score = scoring.score_seed_predictions if seeds else scoring.score_predictions
        result = score(opened, files, progress)
    print_result(result, as_json, all_metrics)


def submit_entry(
    benchmark: common.BenchmarkName,
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="Predictions, a weights file, ONNX graphs, or a directory or archive of code.",
        ),
    ],
    method: Annotated[str, typer.Option(metavar="NAME", help="The entry's name on the board.")],
    description: str = "",
    paper_url: Annotated[str, typer.Option(metavar="URL")] = "",
    code_url: Annotated[str, typer.Option(metavar="URL")] = "",
    private: Annotated[
        bool, typer.Option("--private", help="Keep it off the board until you publish it.")
    ] = False,
    anonymous: Annotated[
        bool, typer.Option("--anonymous", help="Hide your name, links and file names.")
    ] = False,
    seeds: Seeds = False,
    reproduce: Annotated[
        bool, typer.Option("--reproduce", help="Have the site train the code's train_model.")
    ] = False,
    seed_count: Annotated[
        int, typer.Option(metavar="N", help="With --reproduce, the number of seeds to train.")
    ] = 1,
    server: common.Server = None,
    as_json: AsJson = False,
    all_metrics: AllMetrics = False,
) -> None:
    """Submit predictions, a checkpoint or code, and wait for the scores.

    Without --server they go to the site in MOTIONBOARD_HOME, and belong to the owner of
    MOTIONBOARD_TOKEN or else to its first admin.
    """
    from motionboard.client.api import Client, require_scored

    details: dict[str, Any] = {
        "method": method,
        "description": description,
        "paper_url": paper_url,
        "code_url": code_url,
        "private": private,
        "anonymous": anonymous,
        "seeds": seeds,
        "reproduce": reproduce,
        "seed_count": seed_count,
    }
    if server:
        report = Client(server).submit(benchmark, files, **details)
    else:
        report = require_scored(_submit_locally(benchmark, files, details))
    print_report(report, as_json, all_metrics)
    if not as_json:
        if cost := report.get("cost"):
            action = "Reproduced by training" if report.get("reproduced") else "Verified by running"
            print(f"{action} {cost['architecture']}: {format_cost(cost)}")
        print(f"Submission {report['id']} is done: {report['visibility']}, by {report['owner']}.")


def _submit_locally(name: str, files: list[Path], details: dict[str, Any]) -> dict[str, Any]:
    with common.open_local_site() as site:
        from motionboard.client.packages import open_upload
        from motionboard.store.boards.service import load_benchmark
        from motionboard.store.challenges import visibility
        from motionboard.store.submissions import reports
        from motionboard.store.submissions import service as submission_service
        from motionboard.store.validation import Details, parse_model
        from motionboard.worker.runner import run_job_inline

        owner = common.get_local_user(site)
        benchmark = load_benchmark(site, name)
        parsed = parse_model(Details, details)
        with open_upload(files, seeds=parsed.seeds, reproduce=parsed.reproduce) as (uploaded, _):
            submission = submission_service.submit_files(site, owner, benchmark, parsed, uploaded)
        accepted = visibility.get_submission(site, owner, submission.id)
        run_id = reports.build_report(site, accepted, viewer=owner).run_id
        with _follow_log(site, owner, run_id) if run_id else nullcontext():
            run_job_inline(site, submission)
        finished = visibility.get_submission(site, owner, submission.id)
        return reports.build_report(site, finished, viewer=owner).model_dump(mode="json")


@contextmanager
def _follow_log(site: Site, viewer: User, run_id: int) -> Iterator[None]:
    """Print the log of the run while the context is open, and the rest of it on exit."""
    from motionboard.client.api import print_run_log
    from motionboard.store.periodic import PeriodicTask
    from motionboard.store.training.logs import read_log
    from motionboard.store.training.service import get_run

    run, offset = get_run(site, viewer, run_id), 0

    def print_new_output() -> None:
        nonlocal offset
        offset = print_run_log(read_log(site, viewer, run, offset).model_dump())

    with PeriodicTask("Log output", print_new_output, interval_s=0.5) as task:
        yield
    task.thread.join()
    print_new_output()
