"""A benchmark's description, late entries, archiving and deletion, and the final slots."""

import re
import shutil
import zipfile

import pytest
from sqlalchemy import func, select, update

from motionboard.app.markdown import render_markdown
from motionboard.store.accounts import users
from motionboard.store.boards.service import get_board
from motionboard.store.files import garbage_collection
from motionboard.store.jobs import leases
from motionboard.store.maintenance.backup import write_backup
from motionboard.store.maintenance.benchmark_deletion import finish_deletions
from motionboard.store.tables import Board, Job, get_utc_now
from motionboard.store.training.service import start_run
from motionboard.worker import runner
from motionboard.worker.executor import run_attempt
from tests.support.challenges import FAIR, GOOD, build_entry, create_team, post_action, set_rules
from tests.support.in_process_site import on_postgres, on_sqlite
from tests.support.servers import Account, create_empty_board


@pytest.fixture
def challenge(site, challenge_benchmark):
    site.admin = site.create_account(admin=True)
    return create_empty_board(site, challenge_benchmark)


def submit_entries(site, account, challenge, *entries):
    """Score each (method, root damping) of `entries`, and return the submission ids."""
    ids = [
        account.enqueue_predictions(challenge, build_entry(challenge, damping), method)
        for method, damping in entries
    ]
    runner.drain_queue(site.site, "score")
    return ids


def list_final_ids(account, challenge):
    return account.call_api("GET", f"/benchmarks/{challenge.name}/finals").json()


@pytest.mark.parametrize(
    ("text", "forbidden"),
    [
        ("<script>alert(1)</script>", "<script"),
        ("a <img src=x onerror=alert(1)>", "<img"),
        ("![logo](https://example.org/logo.png)", "<img"),
        ("[a](javascript:alert(1)) <JAVASCRIPT:alert(1)> [b](&#106;avascript:1)", "<a"),
        ("[a](data:image/png;base64,AA) [b](//example.org) [c][1]\n\n[1]: vbscript:1", "<a"),
        ('[a](/data "x\\" onclick=\\"y")', '" onclick'),
        ("# Title\n\n| a |\n| --: |\n| 1 |", "style="),
    ],
)
def test_markdown_cannot_run_or_load_anything(text, forbidden):
    assert forbidden not in render_markdown(text)


@on_sqlite
def test_title_description_and_archiving_reach_cached_pages(site, challenge):
    owner, path = site.create_account(), f"/benchmarks/{challenge.name}"
    visitor = Account(site).http
    assert "Duets" not in visitor.get(path).text
    changes = {"title": "Duets <2030>", "description": "# Task\n[Paper](https://example.org)"}
    assert owner.call_api("PATCH", path, json=changes).status_code == 403
    assert site.admin.call_api("PATCH", path, json=changes).json().items() > changes.items()
    [entry_id] = submit_entries(site, owner, challenge, ("A", GOOD))
    result_id = owner.get_report(entry_id)["provenance"]["evaluation_id"]
    for page in path, "/", f"/submissions/{entry_id}", f"/results/{result_id}":
        assert "<bdi>Duets &lt;2030&gt;</bdi>" in visitor.get(page).text, page
    assert "<title>Duets &lt;2030&gt; leaderboard" in visitor.get(path).text
    assert '<h2>Task</h2>\n<p><a href="https://example.org"' in visitor.get(f"{path}/data").text

    site.admin.call_api("PATCH", path, json={"archived": True})
    assert "Archived" in visitor.get(path).text
    assert f'href="{path}/data"' not in visitor.get("/").text
    for account in owner, site.admin:
        assert "is archived" in account.post_predictions(challenge, build_entry(challenge)).text
    site.admin.call_api("PATCH", path, json={"archived": False})
    assert owner.post_predictions(challenge, build_entry(challenge)).status_code == 202


@on_sqlite
def test_final_slots_follow_withdrawals_teams_and_late_entries(site, challenge):
    owner, teammate = site.create_account(), site.create_account()
    first, second = submit_entries(site, owner, challenge, ("A", GOOD), ("B", FAIR))
    [third] = submit_entries(site, teammate, challenge, ("C", GOOD))
    for id, action in (
        (first, "choose"),
        (first, "withdraw"),
        (second, "choose"),
        (first, "publish"),
    ):
        assert post_action(owner, id, action) < 300
    post_action(teammate, third, "choose")
    create_team(challenge, "Lab", owner, teammate)
    assert [owner.get_report(id)["final"] for id in (first, second, third)] == [False, True, False]

    set_rules(site.admin, challenge, closes_at="now", scores_in_total=3)
    assert owner.post_predictions(challenge, build_entry(challenge)).status_code == 403
    set_rules(site.admin, challenge, accepts_late_entries=True)
    [late] = submit_entries(site, owner, challenge, ("B", GOOD))
    assert owner.get_report(late)["late"]
    assert late in [row["submission_id"] for row in owner.get_leaderboard(challenge)["entries"]]
    final_rows = owner.get_leaderboard(challenge.private)["entries"]
    assert [row["submission_id"] for row in final_rows] == [second]
    assert list_final_ids(owner, challenge) == [second]
    post_action(owner, second, "withdraw")
    assert list_final_ids(owner, challenge) == []


@on_postgres
def test_hiding_names_the_replacement_and_is_found_in_the_audit_log(site, challenge):
    owner, admin = site.create_account(), site.admin
    ids = submit_entries(site, owner, challenge, ("Äb", FAIR), ("äb", GOOD), ("Other", GOOD))
    path, reason = f"/submissions/{ids[1]}", {"reason": "Leak"}
    admin.call_api("PUT", f"{path}/hidden", json=reason)
    assert f'an earlier upload: <a href="/submissions/{ids[0]}"' in owner.http.get(path).text
    for scope, expected_count in ("method", 1), ("participant", 0):
        admin.call_api("PUT", f"{path}/hidden", json=reason, params={"scope": scope})
        assert len(owner.get_leaderboard(challenge)["entries"]) == expected_count
    admin.call_api("DELETE", f"{path}/hidden", params={"scope": "participant"})
    assert len(owner.get_leaderboard(challenge)["entries"]) == 2

    link = f'href="/submissions/{ids[2]}">'
    for words in f"Hide submission {ids[2]}", f"{challenge.name} other":
        page = admin.http.get("/admin/audit", params={"find": words}).text
        assert f"{link}submission {ids[2]}</a> (<bdi>Other on {challenge.name}</bdi>)" in page
    assert link in admin.http.get("/admin/entries", params={"find": f"#{ids[2]}"}).text


def test_deletion_leaves_no_job_file_or_page(site, challenge, challenge_benchmark, tmp_path):
    owner, admin, path = site.create_account(), site.admin, f"/benchmarks/{challenge.name}"
    create_team(challenge, "Lab", owner)
    stored_before = dict(site.site.storage.list_files("submissions/"))
    [scored] = submit_entries(site, owner, challenge, ("A", GOOD))
    result_id = owner.get_report(scored)["provenance"]["evaluation_id"]
    owner.enqueue_predictions(challenge, build_entry(challenge))
    lease = leases.acquire_next_lease(site.site, "score")
    run = start_run(site.site, users.get_user(site.site, admin.name), challenge, "hri", {}, [1])
    assert owner.get_leaderboard(challenge)["entries"]
    write_backup(site.site, tmp_path / "site.zip")
    summary = admin.call_api("GET", f"{path}/deletion").json()
    assert (summary["run_count"], summary["team_count"], summary["job_count"]) == (1, 1, 2)

    confirmation = {"confirm": challenge.name}
    assert owner.call_api("DELETE", path, params=confirmation).status_code == 403
    assert admin.call_api("DELETE", path, params={"confirm": "yes"}).status_code == 422
    assert admin.call_api("DELETE", path, params=confirmation).status_code == 204
    assert run_attempt(site.site, lease) == "dropped"
    for page in path, f"/submissions/{scored}", f"/results/{result_id}", f"/runs/{run.id}":
        assert (admin.http.get(page).status_code, admin.call_api("GET", page).status_code) == (
            404,
            404,
        )
    assert owner.call_api("GET", "/submissions").json() == []
    assert dict(site.site.storage.list_files("submissions/")) == stored_before
    assert not list(site.site.storage.list_files(f"motion/{scored}/"))
    with site.site.open_read_session() as session:
        assert session.scalar(select(func.count(Job.id))) == 0
    assert write_backup(site.site, tmp_path / "site.zip").problems == []

    shutil.copytree(challenge_benchmark.directory, challenge.directory)
    assert {row["owner"] for row in owner.get_leaderboard(challenge)["entries"]} == {"Motionboard"}


@on_sqlite
def test_interrupted_deletion_is_finished_after_a_backup(site, challenge, tmp_path):
    mark = update(Board).where(Board.id == get_board(site.site, challenge).id)
    with garbage_collection.hold_file_lease(site.site, key := "backup/test/"):
        path, confirmation = f"/benchmarks/{challenge.name}", {"confirm": challenge.name}
        assert site.admin.call_api("DELETE", path, params=confirmation).status_code == 409
        with site.site.begin_transaction() as session:
            session.execute(mark.values(deleted_at=get_utc_now()))
        finish_deletions(site.site)
        assert challenge.directory.exists()
    garbage_collection.revoke_file_leases(site.site, key)
    with zipfile.ZipFile(write_backup(site.site, tmp_path / "site.zip").path) as archive:
        assert f"benchmarks/{challenge.name}/benchmark.json" not in archive.namelist()
    finish_deletions(site.site)
    assert not challenge.directory.exists()


@on_postgres
def test_admin_sets_the_signup_mode_and_adds_an_account(site, challenge):
    visitor, page = Account(site), f"/benchmarks/{challenge.name}"
    assert 'href="/signup"' in visitor.http.get(page).text
    assert visitor.call_api("PUT", "/signup-mode", json={"mode": "closed"}).status_code == 401
    site.admin.call_api("PUT", "/signup-mode", json={"mode": "closed"})
    assert 'href="/signup"' not in visitor.http.get(page).text
    credentials = {"username": "ada", "password": "a long password"}
    assert visitor.http.post("/signup", data=credentials).status_code == 403
    assert (
        "will not work until" in site.admin.http.post("/admin/invitations", data={"uses": 1}).text
    )
    added = site.admin.http.post("/admin/users", data={"name": "ada"}).text
    assert "ada was added" in added
    link, owner = re.search(r"http\S+code=\w+", added)[0], Account(site).http
    for response in owner.get(link), owner.post(link, data={"password": "short"}):
        assert "Choose a password for ada" in response.text and "revokes" not in response.text
    response = owner.post(link, data=credentials, follow_redirects=True)
    assert "your account is ready" in response.text
    link = site.admin.call_api("POST", "/users/ada/reset-link").json()["link"]
    assert "A new password for ada" in owner.get(link).text
    site.admin.http.post("/admin/signup-mode", data={"mode": "open"})
    assert visitor.call_api("GET", "/signup-mode").json() == {"mode": "open"}
