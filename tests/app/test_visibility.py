"""Requests every route as each role, to detect leaks of private data.

Searching responses for a value would miss one that is rounded, ranked or plotted. Instead, each
private value is changed in storage, and every response to unauthorized roles must stay the same.
"""

import io
import itertools
import os
import re
import shutil

import numpy as np
import pytest
from fastapi.routing import iter_route_contexts
from sqlalchemy import select, update

from motionboard.app.application import create_app
from motionboard.evaluator.benchmark import get_benchmark_directory, open_benchmark
from motionboard.store.tables import Board, Evaluation, Submission, Team, User
from motionboard.worker import runner
from tests.support.challenges import (
    FAIR,
    POOR,
    build_entry,
    create_team,
    set_rules,
)
from tests.support.servers import create_installation

FORM_KEY = re.compile(rb'name="form.key" value="\w+"|request_key=\w+')
"""The random values that differ between two renderings of a form."""
UNRELATED_ROUTES = re.compile(
    r"/(runs|uploads|teams|imports)/|/oidc|\{(secret|token|user)\}|/static|^/(reset|confirm|setup)$"
)
"""Routes that are unrelated to results, and so need not return 200 to the admin here."""


@pytest.fixture(scope="module")
def scenario(request, challenge_benchmark, tmp_path_factory):
    with create_installation(request, "embedded", tmp_path_factory.mktemp("visibility")) as site:
        shutil.copytree(challenge_benchmark.directory, get_benchmark_directory(site.home, "cup"))
        site.start_server("--no-worker")
        yield Scenario(site, open_benchmark(site.home, "cup"))
        assert "Traceback" not in site.log_path.read_text()


class Scenario:
    def __init__(self, site, benchmark):
        self.site, self.benchmark = site, benchmark
        admin = site.create_account(admin=True)
        owner, other_user = site.create_account(), site.create_account()
        # The admin's requests come first, and fill every cache that could leak to the other roles.
        self.viewers = {
            "admin": admin,
            "owner": owner,
            "other_user": other_user,
            "visitor": site.visitor,
        }
        open_access = {"motion_open": True, "futures_open": True}
        admin.call_api("PUT", "/benchmarks/cup/access", json=open_access)
        set_rules(admin, benchmark, opens_at="now")
        create_team(benchmark, "Secret team", owner)
        self.other_user_entry = other_user.enqueue_predictions(
            benchmark, build_entry(benchmark, FAIR, POOR), "Rival"
        )
        self.anonymous = owner.enqueue_predictions(
            benchmark, build_entry(benchmark), "Masked", anonymous="true"
        )
        self.unpublished = owner.enqueue_predictions(
            benchmark, build_entry(benchmark, POOR), "Unpublished", private="true"
        )
        runner.drain_queue(site.site, "score")
        self.routes = list(iter_route_contexts(create_app(site.site).routes))

    def list_urls(self, ids):
        """Yield (route, URL) for each GET route, path parameter value and relevant query."""
        benchmark = self.benchmark
        with self.site.site.open_read_session() as session:
            results = list(
                session.scalars(select(Evaluation.id).where(Evaluation.submission_id.in_(ids)))
            )
        park = benchmark.scenes["park"]
        pairs = [f"id={self.other_user_entry}&id={submission_id}" for submission_id in ids]
        formats = ["", "download=true", "format=csv", "format=latex", "format=markdown"]
        for route in (item for item in self.routes if "GET" in (item.methods or ())):
            path = route.path
            values = {
                "name": ["cup", "cup.private"],
                "id": results if "/results/" in path else ids,
                "scene": ["park"],
                "index": [partition.partition_rows[park][0] for partition in benchmark.partitions],
                "code": ["unknown"],
            }
            options = [""]
            if path.endswith("/leaderboard"):
                options = formats
            elif path.endswith("/comparison"):
                options = [f"{p}&{f}" for p in pairs for f in formats if "download" not in f]
            elif "/windows" in path or path.endswith("/compare"):
                options = [*pairs, f"id={self.anonymous}"]
            elif path.endswith("/inputs"):
                options = ["", "futures=true", "split=train&futures=true"]
            elif "/submissions/{id}" in path:
                options = ["wait=1", "private=true"]
            names = re.findall(r"\{(\w+)", path)
            for arguments in itertools.product(*(values.get(name, ["1"]) for name in names)):
                url = re.sub(r":\w+\}", "}", path).format(
                    **dict(zip(names, arguments, strict=True))
                )
                yield from ((path, f"{url}?{option}") for option in options)

    def fetch(self, role, addresses):
        """Return {(route, URL): (status, body)} for `role`."""
        http = self.viewers[role].http
        return {
            (route, url): (
                (response := http.get(url)).status_code,
                FORM_KEY.sub(b"", response.content),
            )
            for route, url in addresses
        }

    def fetch_all(self):
        """Return each role's responses for all URLs."""
        addresses = list(self.list_urls([self.anonymous, self.unpublished]))
        return {role: self.fetch(role, addresses) for role in self.viewers}

    def find_changed_urls(self, before, change):
        """Apply `change`. Return each role's URLs that differ from `before`, and the responses."""
        with self.site.site.begin_transaction() as session:
            change(session)
            revision = session.scalar(
                update(Board).values(revision=Board.revision + 1).returning(Board.revision)
            )
            session.execute(update(Submission).values(revision=revision))
        after = {role: self.fetch(role, addresses) for role, addresses in before.items()}
        changed_urls = {
            role: {a[1] for a, response in responses.items() if response != before[role][a]}
            for role, responses in after.items()
        }
        return changed_urls, after

    def change_private_scores_and_truth(self, session):
        scale_scores(session, Evaluation.public_evaluation_id.is_not(None))
        for scene in self.benchmark.scenes.values():
            original = scene.file.stat()
            windows = np.load(scene.file, mmap_mode="r+")
            windows[..., self.benchmark.protocol.observed :, :, :] += 0.5
            windows.flush()
            # The mean plausibility of the public futures is published by design. An unchanged
            # modification time keeps the server from recomputing it.
            os.utime(scene.file, ns=(original.st_atime_ns, original.st_mtime_ns))
        with self.benchmark.get_download_path(futures=True).open("r+b") as futures:
            futures.seek(-1000, os.SEEK_END)
            futures.write(b"changed")

    def change_inputs_and_their_copies(self, session):
        """Change the test inputs, and each stored value in which a model could repeat them."""
        benchmark = self.benchmark
        for scene in benchmark.scenes.values():
            original = scene.file.stat()
            windows = np.load(scene.file, mmap_mode="r+")
            windows[..., : benchmark.protocol.observed, :, :] += 0.5
            windows.flush()
            os.utime(scene.file, ns=(original.st_atime_ns, original.st_mtime_ns))
        downloads = [benchmark.get_download_path(futures=futures) for futures in (False, True)]
        for path in *downloads, benchmark.sample_path:
            with path.open("r+b") as download:
                download.seek(1000)
                download.write(b"changed")
        for path in self.site.home.glob("motion/*/*.npy"):
            np.save(path, np.load(path) + 500)
        for row in session.scalars(select(Evaluation)):
            row.joint_errors = scale_values(row.joint_errors, 2)
            invert_window_errors(row)

    def change_author_and_unpublished_scores(self, session):
        scale_scores(session, Evaluation.submission_id == self.unpublished)
        session.execute(update(Team).values(name="Another name"))
        update_owner = update(User).where(User.name == self.viewers["owner"].name)
        session.execute(update_owner.values(name="renamed"))
        anonymous_entry = session.get_one(Submission, self.anonymous)
        anonymous_entry.files = [
            file | {"name": "renamed.npz", "size": 10**8, "sha256": "0"}
            for file in anonymous_entry.files
        ]
        anonymous_entry.paper_url = anonymous_entry.code_url = "https://example.org/renamed"
        update_evaluations = update(Evaluation).where(Evaluation.submission_id == self.anonymous)
        session.execute(
            update_evaluations.values(notes=["renamed.npz was put in order."], file_hash="0")
        )


def scale_scores(session, condition):
    """Scale the evaluations that match `condition` by different factors, so that ranks change."""
    for row in session.scalars(select(Evaluation).where(condition)):
        factor = 0.1 * (row.id % 7 + 1)
        for name in "scores", "plausibility", "joint_errors":
            setattr(row, name, scale_values(getattr(row, name), factor))
        row.recording_means = (np.frombuffer(row.recording_means) * factor).tobytes()
        invert_window_errors(row)


def scale_values(values, factor):
    return {scene: {k: v * factor for k, v in row.items()} for scene, row in values.items()}


def invert_window_errors(evaluation):
    arrays = dict(np.load(io.BytesIO(evaluation.window_errors)))
    np.savez(file := io.BytesIO(), **{k: a if "ids" in k else 1 / a for k, a in arrays.items()})
    evaluation.window_errors = file.getvalue()


def test_private_data_does_not_affect_unauthorized_responses(scenario):
    first = scenario.fetch_all()
    for responses in first.values():
        assert [address for address, (status, _) in responses.items() if status >= 500] == []
    reached = {route for (route, _), (status, _) in first["admin"].items() if status == 200}
    unreached = {route for route, _ in first["admin"]} - reached
    assert [route for route in unreached if not UNRELATED_ROUTES.search(route)] == []

    changed_urls, second = scenario.find_changed_urls(
        first, scenario.change_private_scores_and_truth
    )
    assert (changed_urls["owner"], changed_urls["other_user"], changed_urls["visitor"]) == (
        set(),
        set(),
        set(),
    )
    anonymous_entry = scenario.anonymous
    assert changed_urls["admin"] >= {
        "/benchmarks/cup.private/plots?",
        "/api/v1/benchmarks/cup.private/leaderboard?format=latex",
        "/api/v1/benchmarks/cup/inputs?futures=true",
        f"/submissions/{anonymous_entry}?private=true",
    }
    assert any("/cup/windows/park" in address for address in changed_urls["admin"])

    set_rules(scenario.viewers["admin"], scenario.benchmark, closes_at="now")
    closed = scenario.fetch_all()
    revealed = {
        a for (r, a), (s, _) in closed["visitor"].items() if s == 200 != second["visitor"][r, a][0]
    }
    assert revealed >= {
        "/benchmarks/cup.private?",
        f"/submissions/{anonymous_entry}/badge.svg?private=true",
    }
    changed_urls, _ = scenario.find_changed_urls(
        closed, scenario.change_author_and_unpublished_scores
    )
    assert (changed_urls["other_user"], changed_urls["visitor"]) == (set(), set())
    assert changed_urls["owner"] >= {
        f"/submissions/{n}?wait=1" for n in (anonymous_entry, scenario.unpublished)
    }


def test_hidden_inputs_do_not_affect_the_responses_to_an_author(scenario):
    """After the close, with open futures, an entry's author has the most access of any entrant."""
    admin, owner = scenario.viewers["admin"], scenario.viewers["owner"]
    set_rules(admin, scenario.benchmark, closes_at="now", inputs_hidden=True)
    entry_id = scenario.anonymous
    addresses = list(scenario.list_urls([entry_id]))
    revealing_routes = "/inputs /sample /analysis /errors /compare /{index}".split()  # noqa: SIM905
    # For the admin, one URL of each of these routes shows that the change is detectable.
    controls = [next(a for a in addresses if a[0].endswith(route)) for route in revealing_routes]
    before = {
        "admin": scenario.fetch("admin", controls),
        "owner": scenario.fetch("owner", addresses),
    }
    changed_urls, _ = scenario.find_changed_urls(before, scenario.change_inputs_and_their_copies)
    assert changed_urls == {"admin": {url for _, url in controls}, "owner": set()}
    assert max(status for status, _ in before["owner"].values()) < 500

    # The manifest is unchanged above, and steering is no GET route.
    steering = {"scene": "park", "index": 0, "sample": 0, "offsets": []}
    for response in (
        owner.call_api("GET", "/benchmarks/cup/ground-truth"),
        owner.call_api("POST", f"/submissions/{entry_id}/steer", json=steering),
    ):
        assert (response.status_code, "are hidden" in response.text) == (403, True)
    assert owner.call_api("GET", "/benchmarks/cup/inputs?split=validation").status_code == 200
    set_rules(admin, scenario.benchmark, inputs_hidden=False)


def test_other_users_cannot_modify_entry(scenario):
    actions = "publish withdraw cancel anonymise reveal choose unchoose rescore".split()  # noqa: SIM905
    for route, role in itertools.product(scenario.routes, ("other_user", "visitor")):
        if not re.search(r"/(submissions|entries)/\{id\}", route.path):
            continue
        for method, submission_id in itertools.product(
            route.methods - {"GET"}, (scenario.anonymous, scenario.unpublished)
        ):
            for path in {route.path.format(id=submission_id, action=action) for action in actions}:
                response = scenario.viewers[role].http.request(method, path, json={})
                redirects_to_login = response.headers.get("location") == "/login"
                assert response.status_code in (401, 403, 404, 422) or redirects_to_login, (
                    method,
                    path,
                )
