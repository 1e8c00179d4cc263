"""Fixtures that run real server and worker processes, on each database and broker."""

import io
import itertools
import os
import shutil
import sys
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import cache
from subprocess import CompletedProcess
from unittest.mock import patch

import argon2
import httpx2
import psutil
import pytest
from sqlalchemy import delete, select, update

from benchmarks.stack import (
    Postgres,
    Redis,
    find_postgres_directory,
)
from motionboard import cli
from motionboard.evaluator.benchmark import get_benchmark_directory, open_benchmark
from motionboard.evaluator.leaks.screen import get_reference
from motionboard.migrations import upgrade_schema
from motionboard.store.accounts import tokens, users
from motionboard.store.evaluations import baselines
from motionboard.store.settings import Settings
from motionboard.store.site import Site
from motionboard.store.tables import Board, Evaluation, Job, Submission, get_utc_now
from tests.support.forked_commands import ForkingInstallation
from tests.support.predictions import encode_npz, predict_damped, predict_each_scene

PASSWORD = "long enough"
BACKENDS = ["embedded", "postgres"]

_name_counter = itertools.count(1)
_run_baseline_once = cache(baselines.run_parameter_free_baseline)
_shared_sites = ExitStack()
_FOLLOWS_SHARED_SITES = pytest.StashKey[bool]()


def pytest_collection_finish(session):
    for item in reversed(session.items):
        if "server_factory" in item.fixturenames:
            break
        item.stash[_FOLLOWS_SHARED_SITES] = True


def pytest_runtest_setup(item):
    """Stop the shared sites after the last test that uses one, since idle workers keep polling."""
    if _FOLLOWS_SHARED_SITES in item.stash:
        _shared_sites.close()


@pytest.fixture(scope="session", autouse=True)
def fast_password_hashing():
    """Hash cheaply in the test process. Only unforked commands use the real parameters."""
    cheap_hash = argon2.PasswordHasher(time_cost=1, memory_cost=8, parallelism=1).hash
    with patch.object(argon2.PasswordHasher, "hash", staticmethod(cheap_hash)):
        yield


def run_in_process(installation, *arguments, token="", stdin=""):
    """Run a command as `Installation.run_command` does, but in the test process."""
    output, errors, exit_code = io.StringIO(), io.StringIO(), 0
    with (
        patch.dict(os.environ, installation.environment | {"MOTIONBOARD_TOKEN": token}),
        patch.multiple(sys, argv=["motionboard", *map(str, arguments)], stdin=io.StringIO(stdin)),
        redirect_stdout(output),
        redirect_stderr(errors),
    ):
        try:
            cli.main()
        except SystemExit as error:
            if isinstance(exit_code := error.code or 0, str):
                errors.write(f"{exit_code}\n")
                exit_code = 1
    return CompletedProcess(arguments, exit_code, output.getvalue(), errors.getvalue())


def require_installed(result, program_name):
    if not result:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program_name} is not installed")
    return result


def find_descendants(process, module):
    """Return the descendants of `process` that have `module` in their command line."""
    descendants = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            descendants += [child] if module in child.cmdline() else []
    return descendants


class Account:
    def __init__(self, installation, name=None, token=None):
        self.installation, self.name, self.token = installation, name, token
        self.http = httpx2.Client(
            base_url=installation.url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            verify=False,
            timeout=60,
            # The server closes an idle connection after 5 s, and a request must not race with that.
            limits=httpx2.Limits(keepalive_expiry=2),
        )

    def call_api(self, http_method, path, **request):
        return self.http.request(http_method, f"/api/v1{path}", **request)

    def post_predictions(self, benchmark, predictions=None, method="Method", **fields):
        if predictions is None:
            predictions = predict_each_scene(benchmark, predict_damped)
        content = predictions if isinstance(predictions, bytes) else encode_npz(predictions)
        return self.call_api(
            "POST",
            f"/benchmarks/{benchmark.name}/submissions",
            data={"method": method, **fields},
            files={"files": ("predictions.npz", content)},
        )

    def upload_files(self, benchmark, files, method="Method"):
        """Upload `files`, a dict of bytes by name, and return the final report."""
        path, parts = f"/benchmarks/{benchmark.name}/submissions", files.items()
        response = self.call_api(
            "POST", path, data={"method": method}, files=[("files", p) for p in parts]
        )
        assert response.status_code == 202, response.text
        return self.get_report(response.json()["id"], wait=55)

    def enqueue_predictions(self, *arguments, **fields):
        response = self.post_predictions(*arguments, **fields)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def get_report(self, submission_id, wait=0):
        return self.call_api("GET", f"/submissions/{submission_id}", params={"wait": wait}).json()

    def get_analysis(self, submission_id):
        return self.call_api("GET", f"/submissions/{submission_id}/analysis?wait=55").json()

    def submit_predictions(self, *arguments, **fields):
        return self.get_report(self.enqueue_predictions(*arguments, **fields), wait=30)

    def get_leaderboard(self, benchmark, **query):
        response = self.call_api("GET", f"/benchmarks/{benchmark.name}/leaderboard", params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def get_ranking(self, benchmark, **query):
        return [
            (row["rank"], row["method"])
            for row in self.get_leaderboard(benchmark, **query)["entries"]
        ]

    def get_reference_ids(self, benchmark):
        rows = self.get_leaderboard(benchmark)["entries"]
        return {row["method"]: row["submission_id"] for row in rows if row["reference"]}


class SiteInstallation(ForkingInstallation):
    def __init__(self, home, **settings):
        super().__init__(home, **settings)
        self.site = Site(Settings(**self.settings))
        upgrade_schema(self.site.engine)
        self.visitor = Account(self)

    def start(self):
        """Fork a server and a worker. `start_server()` has `serve` start its own worker."""
        self.start_server("--no-worker")
        self.start_worker()
        return self

    def create_account(self, admin=False):
        user = users.add_user(self.site, f"user{next(_name_counter)}", PASSWORD, admin=admin)
        return Account(self, user.name, tokens.create_api_token(self.site, user, "test"))

    def add_benchmark(self, benchmark):
        """Copy `benchmark` into the home under a new name, which gives it a new board."""
        name = f"board{next(_name_counter)}"
        # The copy then has the leak screen's cache files, and no worker has to compute them.
        for scene in benchmark.scenes.values():
            get_reference(scene)
        shutil.copytree(
            benchmark.directory, get_benchmark_directory(self.home, name), copy_function=os.link
        )
        return open_benchmark(self.home, name)


@pytest.fixture(scope="session")
def postgres():
    require_installed(find_postgres_directory(), "Postgres")
    with Postgres(fsync=False) as server:
        yield server


def _create_migrated_database(**settings):
    site = Site(Settings(**settings))
    upgrade_schema(site.engine)
    site.engine.dispose()
    return site.engine.url.database


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    """The path of an empty database with the latest schema. Copying is faster than migrating."""
    return _create_migrated_database(home=tmp_path_factory.mktemp("template"))


@pytest.fixture(scope="session")
def postgres_template(postgres, tmp_path_factory):
    """The name of an empty database with the latest schema."""
    home = tmp_path_factory.mktemp("template")
    return _create_migrated_database(home=home, database_url=postgres.create_database())


@contextmanager
def create_installation(request, backend, directory, **settings):
    with ExitStack() as stack:
        redis = None
        if backend == "postgres":
            require_installed(shutil.which("redis-server"), "Redis")
            redis = stack.enter_context(Redis())
            template = request.getfixturevalue("postgres_template")
            database_url = request.getfixturevalue("postgres").create_database(template)
            settings |= {"database_url": database_url, "broker_url": redis.url}
        elif "database_url" not in settings:
            (directory / "home").mkdir(mode=0o700, parents=True, exist_ok=True)
            shutil.copy(request.getfixturevalue("sqlite_template"), directory / "home")
        installation = stack.enter_context(SiteInstallation(directory / "home", **settings))
        installation.redis = redis
        stack.callback(installation.site.engine.dispose)
        yield installation


@pytest.fixture(scope="session")
def server_factory(request, tmp_path_factory):
    """Start each backend's site once; pytest would restart it whenever the parameter changes."""

    @cache
    def get_started_site(backend):
        directory = tmp_path_factory.mktemp("site")
        site = _shared_sites.enter_context(
            create_installation(request, backend, directory, contact="host@example.org")
        )
        request.addfinalizer(_shared_sites.close)
        return site.start()

    return get_started_site


@pytest.fixture(scope="session", params=BACKENDS)
def server(request, server_factory):
    """A running site with a worker, shared by the tests that do not stop its processes."""
    installation = server_factory(request.param)
    log_offset = len(installation.log_path.read_text())
    yield installation
    assert "Traceback" not in installation.log_path.read_text()[log_offset:]


@pytest.fixture(params=BACKENDS)
def stopped_site(request, tmp_path):
    """A new site with a small quota and no running process."""
    with create_installation(
        request, request.param, tmp_path, scores_per_day=3, refusals_per_day=5
    ) as site:
        yield site


@pytest.fixture
def board(server, synthetic_benchmark):
    return create_empty_board(server, synthetic_benchmark)


def create_empty_board(server, benchmark):
    """Return a copy of `benchmark` that is open to all, with its reference entries withdrawn."""
    original, benchmark = benchmark, server.add_benchmark(benchmark)

    def run_baseline(target, name):
        return _run_baseline_once(original if target is benchmark else target, name)

    with patch.object(baselines, "run_parameter_free_baseline", run_baseline):
        board_id = baselines.ensure_baseline_entries(server.site, benchmark).id
    is_on_board = Submission.board_id == board_id
    with server.site.begin_transaction() as session:
        session.execute(update(Submission).where(is_on_board).values(visibility="withdrawn"))
        if benchmark.private:
            update_board = update(Board).where(Board.name == benchmark.name)
            session.execute(update_board.values(opens_at=get_utc_now(), motion_open=True))
        # Skip their analyses, which no test reads.
        evaluation_ids = select(Evaluation.id).join(Evaluation.submission).where(is_on_board)
        session.execute(
            delete(Job).where(Job.evaluation_id.in_(evaluation_ids), Job.lease_token.is_(None))
        )
    return benchmark


@pytest.fixture
def owner(server):
    return server.create_account()


@pytest.fixture
def admin(server):
    return server.create_account(admin=True)
