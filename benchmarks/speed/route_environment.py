"""A running site with an object behind every kind of path, which times each request to it."""

import html
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import httpx2
from aiosmtpd.controller import Controller
from aiosmtpd.handlers import Sink
from sqlalchemy import insert, select

from benchmarks.speed import datasets
from benchmarks.speed.leaderboards import fill_board
from benchmarks.stack import Installation, find_free_port, kill_process_group, wait_until
from motionboard.app.forms.posts import CONFIRMED_FIELD, KEY_FIELD, PAGE_FIELD
from motionboard.evaluator.multi_person.mi_motion import import_mi_motion
from motionboard.migrations import upgrade_schema
from motionboard.starter import write_starter
from motionboard.store.accounts import first_admin, tokens, users
from motionboard.store.boards.service import mark_changed
from motionboard.store.evaluations.baselines import ensure_baseline_entries
from motionboard.store.settings import Settings
from motionboard.store.site import Site
from motionboard.store.tables import AuditEvent, Membership, Submission, Team, User

ENTRY_COUNT = 1_000
PASSWORD = "long enough"
_PRIVATE_RECORDINGS = ["S0_2[78]", "S1_3", "S2_4*", "S3_7", "S4_1"]
_QUESTION = re.compile(rf'name="{re.escape(CONFIRMED_FIELD)}" value="([^"]*)"')


class Timing(NamedTuple):
    ms: float
    status: int
    size: int


class RouteEnvironment:
    """An open board and a closed challenge, each with its own accounts and teams."""

    def __init__(self, installation: Installation, scale: int) -> None:
        self.installation, self.scale, home = installation, scale, installation.home
        self.timings = defaultdict[tuple[str, str], list[Timing]](list)
        """The keys are a route, such as `GET /runs/{id}`, and a variant of its request."""
        self.site = Site(Settings.model_validate(installation.settings))
        upgrade_schema(self.site.engine)
        raw_directory = datasets.ensure_mi_motion_files(scale)
        self.benchmarks = {
            "open": datasets.import_benchmark(home, "open", scale),
            "cup": import_mi_motion(
                raw_directory, home, "cup", sealed=True, private=_PRIVATE_RECORDINGS
            ),
        }
        for benchmark in self.benchmarks.values():
            fill_board(benchmark, installation, ENTRY_COUNT * scale)
        self._add_teams_and_audit_log(ENTRY_COUNT * scale)
        self.spare_user = users.add_user(self.site, "spare", PASSWORD)
        self.entry_file = write_starter(home.with_name("entry"), "open", benchmark.protocol)
        self.http = httpx2.Client(base_url=installation.url, timeout=120)
        self.token = ""
        installation.start_server("--no-worker")
        self._create_admin()
        self._run_jobs()
        self.send("PATCH /api/v1/benchmarks/{name}/rules", name="cup", json={"closes_at": "now"})

    def send(self, route: str, variant: str = "", token: str | None = None, **options: Any) -> Any:
        """Request `route` with `token`, by default the admin's. Return its JSON, if it has any.

        `options` has the path's parameters and the arguments of `httpx2.request`. A `form` among
        them is posted as a browser does, and again if the site asks for confirmation.
        """
        method, template = route.split()
        path = template.format_map({"name": "open"} | options)
        request = {k: value for k, value in options.items() if f"{{{k}}}" not in template}
        if token := self.token if token is None else token:
            request["headers"] = {"Authorization": f"Bearer {token}"}
        if (form := request.pop("form", None)) is not None:
            request["data"] = {KEY_FIELD: secrets.token_hex(16), PAGE_FIELD: "/", **form}
        self.http.cookies.clear()
        started_at = time.perf_counter()
        response = self.http.request(method, path, **request)
        elapsed_ms = 1000 * (time.perf_counter() - started_at)
        if response.is_server_error:
            raise RuntimeError(f"{response.url} failed: {response.text}")
        if form is not None and (question := _QUESTION.search(response.text)):
            confirmed = form | {CONFIRMED_FIELD: html.unescape(question[1])}
            return self.send(route, variant, token, **options | {"form": confirmed})
        timing = Timing(elapsed_ms, response.status_code, len(response.content))
        self.timings[route, variant].append(timing)
        is_json = response.headers.get("content-type") == "application/json"
        return response.json() if is_json and response.content else None

    def submit_file(self, path: Path, variant: str = "", name: str = "open", **fields: str) -> Any:
        with path.open("rb") as file:
            route, files = "POST /api/v1/benchmarks/{name}/submissions", {"files": file}
            data = {"method": "Bench"} | fields
            return self.send(route, variant, name=name, data=data, files=files)

    def upload_dataset(self, name: str, **fields: str) -> int:
        """Queue an import of custom recordings, and return its id."""
        directory = datasets.ensure_custom_files(self.scale)
        files = [("files", (path.name, path.read_bytes())) for path in directory.iterdir()]
        data = {"dataset": "custom", "name": name} | fields
        return int(self.send("POST /api/v1/benchmarks", data=data, files=files)["id"])

    def issue_token(self, user_name: str) -> str:
        return tokens.create_api_token(self.site, users.get_user(self.site, user_name), "Bench")

    def issue_address_code(self) -> str:
        with self.site.begin_transaction() as session:
            user = session.get_one(User, self.spare_user.id)
            return tokens.issue_token(session, user, "address", None, "spare@example.org")

    def change_boards(self) -> None:
        with self.site.begin_transaction() as session:
            for ids in self.submission_ids.values():
                mark_changed(session, session.get_one(Submission, ids[-1]))

    def _create_admin(self) -> None:
        query = httpx2.URL(first_admin.issue_setup_path(self.site) or "").params
        self.send("GET /setup", params=query)
        self.send("POST /setup", params=query, form={"username": "bench", "password": PASSWORD})
        self.token = self.issue_token("bench")

    def _run_jobs(self) -> None:
        """Create the objects that need a worker. It then stops, so that later jobs stay queued."""
        worker = self.installation.start_worker("--queue", "score")
        self.submission_ids = {
            name: [self.submit_file(benchmark.sample_path, name=name)["id"] for _ in range(6)]
            for name, benchmark in self.benchmarks.items()
        }
        self.draft_ids = [self.upload_dataset(name, preview="true") for name in ("api", "page")]
        self.installation.wait_until_idle()
        started_at = time.perf_counter()
        path = f"/api/v1/imports/{self.upload_dataset('own')}"
        headers = {"Authorization": f"Bearer {self.token}"}
        wait_until(
            lambda: self.http.get(path, headers=headers).json()["status"] == "done", 300, 0.1
        )
        timing = Timing(1000 * (time.perf_counter() - started_at), 200, 0)
        self.timings["POST /api/v1/benchmarks", "until it is imported"].append(timing)
        kill_process_group(worker)

    def _add_teams_and_audit_log(self, count: int) -> None:
        event = {"admin": "bench", "action": "allow motion", "subject": "spare", "detail": "open"}
        board = {"board_id": ensure_baseline_entries(self.site, self.benchmarks["open"]).id}
        teams = [
            board | dict.fromkeys(("name", "name_key", "code"), f"team{number}")
            for number in range(count // 10)
        ]
        with self.site.begin_transaction() as session:
            session.execute(insert(AuditEvent), [event] * count)
            team_ids = session.scalars(insert(Team).returning(Team.id), teams).all()
            user_ids = session.scalars(select(User.id).where(User.name.startswith("cup-")))
            memberships = zip([*team_ids] * 3, user_ids, strict=False)
            members = [board | {"team_id": team, "user_id": user} for team, user in memberships]
            session.execute(insert(Membership), members)


@contextmanager
def start_route_environment(scale: int) -> Iterator[RouteEnvironment]:
    with ExitStack() as stack:
        smtp_server = Controller(Sink(), "127.0.0.1", find_free_port(), ready_timeout=60)
        smtp_server.start()
        stack.callback(smtp_server.stop)
        url = f"http://127.0.0.1:{(port := find_free_port())}"
        installation = Installation(
            Path(stack.enter_context(TemporaryDirectory()), "home"),
            smtp_url=f"smtp+plain://127.0.0.1:{smtp_server.port}",
            mail_from="board@example.org",
            public_url=url,
            datasets_directory=datasets.ensure_custom_files(scale).parent,
        )
        installation.port, installation.url = port, url
        environment = RouteEnvironment(stack.enter_context(installation), scale)
        stack.callback(environment.site.engine.dispose)
        yield environment
