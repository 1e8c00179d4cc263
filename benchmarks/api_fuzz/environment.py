"""A running site with an object behind every kind of path, and valid values for each field."""

import itertools
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import httpx2
from aiosmtpd.controller import Controller
from aiosmtpd.handlers import Sink
from argon2 import PasswordHasher
from sqlalchemy import ColumnElement, delete, select, true, update

from benchmarks import small_data
from benchmarks.stack import Installation, find_free_port, start_postgres_and_redis
from motionboard.evaluator.multi_person.mi_motion import import_mi_motion
from motionboard.evaluator.registry import PRESETS
from motionboard.migrations import upgrade_schema
from motionboard.store.accounts import passwords, tokens, users
from motionboard.store.challenges import teams
from motionboard.store.evaluations.baselines import ensure_baseline_entries
from motionboard.store.settings import Settings
from motionboard.store.site import Site
from motionboard.store.tables import (
    Base,
    Board,
    DatasetImport,
    Evaluation,
    Job,
    RateLimitCounter,
    SiteSetting,
    Submission,
    Token,
    User,
    get_utc_now,
)
from motionboard.store.validation import TeamName

ROLES = "visitor", "user", "admin"
PASSWORD = "long enough"

# No generated value names the run's own accounts or tokens, so it cannot lock itself out.
_OWN_NAME, _OWN_TOKEN_IDS = "own-7f3a", 1_234_567
_BENCHMARKS = ["cup", "cup", "cup", "solo", "cup.private"]
_DEFAULT_RULES = {
    "opens_at": get_utc_now(),
    "closes_at": None,
    "required_level": "predictions",
    "inputs_hidden": False,
    "archived": False,
    "team_size": 10,
}
_NO_QUOTAS = {"scores_per_day": None, "scores_in_total": None}
# At the real cost, checking passwords would take most of the run.
_CHEAP_HASH = PasswordHasher(time_cost=1, memory_cost=8, parallelism=1).hash(PASSWORD)


class FuzzEnvironment:
    def __init__(self, installation: Installation) -> None:
        self.installation, home = installation, installation.home
        self.site = Site(Settings.model_validate(installation.settings))
        upgrade_schema(self.site.engine)
        raw_directory = small_data.write_raw_directory(home.parent, recordings=2)
        private = [min(scene.iterdir()).stem for scene in raw_directory.iterdir()]
        for number in range(2):
            small_data.save_recording(raw_directory, "S0", number)
        self.challenge_benchmark = import_mi_motion(
            raw_directory, home, "cup", sealed=True, private=private
        )
        self.stochastic_benchmark = PRESETS["humaneva"].import_dataset(
            small_data.write_small_archive(home.parent), home, "solo", sealed=False
        )
        self.headers: dict[str, dict[str, str]] = {"visitor": {}}
        for role in ROLES[1:]:
            name = f"{_OWN_NAME}-{role}"
            with self.site.begin_transaction() as session:
                user = users.insert_user(session, name, _CHEAP_HASH, admin=role == "admin")
            token = tokens.create_api_token(self.site, user, _OWN_NAME)
            self.headers[role] = {"Authorization": f"Bearer {token}"}
        with self.site.begin_transaction() as session:
            session.execute(update(Token).values(id=Token.id + _OWN_TOKEN_IDS))
            self._role_tokens = session.scalars(select(Token)).all()
        self.http = httpx2.Client(base_url=installation.url, trust_env=False, timeout=60)
        self._spare_names = (f"spare{number}" for number in itertools.count())
        self._spare_name = ""
        self._import_id: int | None = None

    def call_api(self, role: str, method: str, path: str, **request: Any) -> Any:
        response = self.http.request(
            method, f"/api/v1{path}", headers=self.headers[role], **request
        )
        return response.raise_for_status().json() if response.content else None

    def populate(self) -> None:
        self.call_api("admin", "PATCH", "/benchmarks/cup/rules", json={"opens_at": "now"})
        for benchmark in self.challenge_benchmark, self.stochastic_benchmark:
            path = f"/benchmarks/{benchmark.name}"
            self.call_api(
                "admin", "PUT", f"{path}/access", json={"motion_open": True, "futures_open": False}
            )
            for role, flag in itertools.product(ROLES[1:], ("anonymous", "private")):
                files = {"files": ("sample.npz", benchmark.sample_path.read_bytes())}
                data = {"method": flag, flag: "true"}
                self.call_api(role, "POST", f"{path}/submissions", data=data, files=files)
        self.installation.wait_until_idle()

    def reset_state(self, role: str, operation: str) -> dict[str, list[Any]]:
        """Undo changes that would make `operation` always fail. Return valid values by field."""
        self._update_rows(
            Board, true(), **_DEFAULT_RULES, **_NO_QUOTAS, revision=Board.revision + 1
        )
        self._update_rows(User, User.password_hash != _CHEAP_HASH, password_hash=_CHEAP_HASH)
        with self.site.begin_transaction() as session:
            # A password change revokes the account's tokens, and the run keeps sending them.
            stored_digests = set(session.scalars(select(Token.digest)))
            for token in self._role_tokens:
                if token.digest not in stored_digests:
                    session.merge(token)
            session.execute(delete(RateLimitCounter))
            session.execute(delete(SiteSetting))
            spare = session.scalar(
                select(User).where(User.name == self._spare_name, ~User.suspended)
            )
            spare = spare or users.insert_user(session, next(self._spare_names), _CHEAP_HASH)
        self._spare_name, path = spare.name, operation.split()[1]
        owner = "user" if role == "visitor" else role
        names = [self._spare_name, self._spare_name, next(self._spare_names)]
        if operation in ("POST /api/v1/users", "POST /signup"):
            names.reverse()
        scenes = [*self.challenge_benchmark.scenes, *self.stochastic_benchmark.scenes]
        sample = self.challenge_benchmark.sample_path.read_bytes()
        values: dict[str, list[Any]] = {
            "name": names if path.startswith("/api/v1/users") else _BENCHMARKS,
            "id": self._prepare_ids(owner, path),
            "benchmark": ["cup", "solo"],
            "scene": [scenes[0], scenes[-1]],
            "index": [0, 1],
            "offset": [0],
            "metric": ["gjpe", "ade"],
            "horizon_ms": [400, 1000],
            "page": [1],
            "user": [self._spare_name],
            "username": names,
            "who": [self._spare_name],
            "password": [PASSWORD],
            "current": [PASSWORD],
            "email": ["someone@example.org"],
            "method": ["Fuzz"],
            "paper_url": ["https://example.org/paper"],
            "code_url": [""],
            "files": [[{"name": "a.npz", "size": len(sample)}] if "/uploads" in path else [sample]],
            "count": [1],
            "model": ["mrt", "mrt", "sld", "zero-velocity"],
            "seeds": ["1" if path.startswith("/admin") else [1]],
            "settings": [{"epochs": 1}],
            "opens_at": ["2001-01-01 00:00 UTC"],
            "closes_at": ["now", "2999-01-01 23:59 AoE"],
        }
        if "import" in path or operation == "POST /api/v1/benchmarks":
            values |= {"name": [next(self._spare_names)], "dataset": ["mi-motion", "custom"]}
        if "team" in path:
            values["code"] = [self._prepare_team_code(owner, spare, operation)]
        if path == "/reset":
            link = passwords.create_reset_link(self.site, spare, actor=None)
            values["code"] = [link.rpartition("=")[2]]
        return values

    def _update_rows(
        self,
        table: type[Board | Submission | User],
        condition: ColumnElement[bool],
        **values: object,
    ) -> None:
        """Update one row at a time, so that the update cannot deadlock with the worker."""
        with self.site.engine.connect() as connection:
            connection.execution_options(isolation_level="AUTOCOMMIT")
            for row_id in connection.scalars(select(table.id).where(condition)).all():
                connection.execute(update(table).where(table.id == row_id).values(values))

    def _prepare_team_code(self, owner: str, spare: User, operation: str) -> str:
        """Return the spare account's team code. `owner` joins it unless `operation` would."""
        user = users.get_user(self.site, f"{_OWN_NAME}-{owner}")
        board = ensure_baseline_entries(self.site, self.challenge_benchmark)
        self._update_rows(Submission, Submission.team_id.is_not(None), team_id=None)
        for member in user, spare:
            if teams.find_user_team(self.site, member, board):
                teams.leave_team(self.site, member, board, actor=member)
        teams.create_team(self.site, spare, board, TeamName(name=next(self._spare_names)))
        code = next(t.code for t in teams.list_teams(self.site, board) if spare.name in t.members)
        if not re.fullmatch(r"POST .*(/team|\{code\})", operation):
            teams.join_team(self.site, user, code)
        return code

    def _prepare_import(self) -> int:
        """Return the id of a failed import, which can be read, started again and cancelled.

        The row is reused, since the worker starts a process for each new import.
        """
        if self._import_id is None:
            fields = {"dataset": "mi-motion", "name": next(self._spare_names)}
            report = self.call_api(
                "admin", "POST", "/benchmarks", data=fields, files={"files": ("a.npy", b"")}
            )
            self._import_id = int(report["id"])
        with self.site.begin_transaction() as session:
            session.execute(delete(Job).where(Job.import_id == self._import_id))
            fail = update(DatasetImport).where(DatasetImport.id == self._import_id)
            session.execute(fail.values(status="failed", error="The fuzzer reset this import."))
        return self._import_id

    def _prepare_ids(self, owner: str, path: str) -> list[Any]:
        table: type[Base] = Evaluation if "/results/" in path else Submission
        if "/imports/{" in path:
            return [self._prepare_import()]
        if "/uploads/" in path:
            for upload in self.call_api(owner, "GET", "/uploads"):
                self.call_api(owner, "DELETE", f"/uploads/{upload['id']}")
            sample = self.challenge_benchmark.sample_path.read_bytes()
            upload_request = {"method": "Parts", "files": [{"name": "a.npz", "size": len(sample)}]}
            upload_ids = [
                self.call_api(owner, "POST", "/benchmarks/cup/uploads", json=upload_request)["id"]
                for _ in "ab"
            ]
            self.call_api(owner, "PUT", f"/uploads/{upload_ids[0]}/files/0", content=sample)
            return upload_ids[::-1] if "/files/" in path else upload_ids
        if "/tokens" in path:
            # The number of tokens per account is limited.
            with self.site.begin_transaction() as session:
                session.execute(delete(Token).where(Token.name != _OWN_NAME))
            self.call_api(owner, "POST", "/tokens", json={"name": "spare"})
            return [t["id"] for t in self.call_api(owner, "GET", "/tokens") if t["name"] == "spare"]
        if "/invitations/" in path:
            return [self.call_api("admin", "POST", "/invitations", json={})["id"]]
        if "/runs/" in path:
            return [
                self.call_api("admin", "POST", "/benchmarks/cup/runs", json={"model": "mrt"})["id"]
            ]
        with self.site.open_read_session() as session:
            return list(session.scalars(select(table.__table__.c.id).order_by("id").limit(16)))


@contextmanager
def start_environment(directory: Path, *, embedded: bool) -> Iterator[FuzzEnvironment]:
    """Start the site. Its worker serves only the score queue, so no request starts training."""
    with ExitStack() as stack:
        smtp_server = Controller(
            Sink(), hostname="127.0.0.1", port=find_free_port(), ready_timeout=60
        )
        smtp_server.start()
        stack.callback(smtp_server.stop)
        settings: dict[str, object] = {
            "smtp_url": f"smtp+plain://127.0.0.1:{smtp_server.port}",
            "mail_from": "board@example.org",
            "public_url": f"http://127.0.0.1:{(port := find_free_port())}",
            "scores_per_day": 10**6,
            "refusals_per_day": 10**6,
        }
        settings |= {} if embedded else stack.enter_context(start_postgres_and_redis(fsync=False))
        installation = stack.enter_context(Installation(directory / "home", **settings))
        installation.port, installation.url = port, str(settings["public_url"])
        environment = FuzzEnvironment(installation)
        stack.callback(environment.site.engine.dispose)
        installation.start_worker("--queue", "score")
        installation.start_server("--no-worker")
        environment.populate()
        yield environment
