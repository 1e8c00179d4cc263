"""Seed the demo through the real importer, queue and scorer. Each step is idempotent."""

import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from motionboard.cli import demo_entries
from motionboard.cli.common import generate_password
from motionboard.evaluator.benchmark import Benchmark, list_benchmark_names, open_benchmark
from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.formats.prediction_sources import open_as_files
from motionboard.evaluator.multi_person.mi_motion import import_mi_motion
from motionboard.evaluator.registry import PRESETS
from motionboard.evaluator.synthetic.archive import write_archive
from motionboard.evaluator.synthetic.dataset import write_raw_dataset
from motionboard.models.run_config import parse_run_config
from motionboard.store.accounts import users
from motionboard.store.errors import Unauthenticated
from motionboard.store.site import Site
from motionboard.store.submissions import service as submission_service
from motionboard.store.submissions.queries import list_user_submissions
from motionboard.store.tables import MAX_ID, User
from motionboard.store.training import service as training_service
from motionboard.store.validation import Details
from motionboard.worker.processes.spawn import has_models_extra
from motionboard.worker.runner import run_job_inline

BENCHMARK_NAME = "demo"
ADMIN_NAME = "admin"

# This run takes under 90 seconds on two cores.
_DEMO_RUN_CONFIG = parse_run_config(
    "tandem", {"epochs": 20, "windows_per_epoch": 800, "batch_size": 16}, []
)


def seed_demo(site: Site) -> str | None:
    """Seed `site`, and return the admin's generated password, or None if it was changed."""
    boards = [
        (
            _get_or_create_benchmark(site, BENCHMARK_NAME, _import_multi_person),
            demo_entries.MULTI_PERSON,
        ),
        (
            _get_or_create_benchmark(
                site, f"{BENCHMARK_NAME}-stochastic", _import_stochastic_recordings
            ),
            demo_entries.STOCHASTIC,
        ),
    ]
    admin, password = _get_or_create_admin(site)
    submissions = list_user_submissions(site, admin, limit=MAX_ID)
    seeded = {(submission.board.name, submission.method) for submission in submissions}
    for benchmark, entries in boards:
        for method, (predict, description) in entries.items():
            if (benchmark.name, method) in seeded:
                continue
            details = Details(method=method, description=description)
            with open_as_files(predict(benchmark)) as files:
                run_job_inline(
                    site, submission_service.submit_files(site, admin, benchmark, details, files)
                )
    _start_training(site, admin, boards[0][0])
    return password


def get_sample_path(site: Site) -> Path:
    return open_benchmark(site.home, BENCHMARK_NAME).sample_path


def _start_training(site: Site, admin: User, benchmark: Benchmark) -> None:
    if has_models_extra() and not training_service.list_runs(site, admin, limit=1):
        model = _DEMO_RUN_CONFIG.model
        hyperparameters = _DEMO_RUN_CONFIG.get_hyperparameters(benchmark)
        training_service.start_run(
            site, admin, benchmark, model, hyperparameters, _DEMO_RUN_CONFIG.seeds
        )


def _get_or_create_benchmark(
    site: Site, name: str, import_benchmark: Callable[[Path, Path, str], Benchmark]
) -> Benchmark:
    if name in list_benchmark_names(site.home):
        benchmark = open_benchmark(site.home, name)
        if benchmark.origin != "synthetic":
            raise MotionboardError(_describe_conflict(site, f"a benchmark named {name}"))
        return benchmark
    print(f"Generating the motion of {name}", file=sys.stderr)
    with TemporaryDirectory() as raw_directory:
        return import_benchmark(Path(raw_directory), site.home, name)


def _import_multi_person(raw_directory: Path, home: Path, name: str) -> Benchmark:
    write_raw_dataset(raw_directory, test_frames=1000)
    return import_mi_motion(raw_directory, home, name, origin="synthetic")


def _import_stochastic_recordings(raw_directory: Path, home: Path, name: str) -> Benchmark:
    write_archive(
        archive := raw_directory / "takes.npz", "humaneva", recordings_per_action=2, test_frames=350
    )
    return PRESETS["humaneva"].import_dataset(archive, home, name, origin="synthetic")


def _get_or_create_admin(site: Site) -> tuple[User, str | None]:
    # The password is stored so that a later run can print it again.
    password_path = site.home / "demo-password"
    admin = users.find_user(site, ADMIN_NAME)
    if admin is None:
        password_path.touch(mode=0o600)
        password_path.write_text(generate_password())
        admin = users.add_user(site, ADMIN_NAME, password_path.read_text(), admin=True)
    if not admin.is_admin:
        raise MotionboardError(_describe_conflict(site, f"an ordinary account named {ADMIN_NAME}"))
    try:
        return users.verify_credentials(
            site, ADMIN_NAME, password := password_path.read_text()
        ), password
    except FileNotFoundError, Unauthenticated:
        return admin, None


def _describe_conflict(site: Site, conflict: str) -> str:
    return f"{site.home} already has {conflict}. Run the demo with another MOTIONBOARD_HOME."
