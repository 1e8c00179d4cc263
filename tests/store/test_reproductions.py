"""Runs of submitted code: scheduling, budget, visibility and files. No code is executed here."""

import io
import zipfile
from datetime import timedelta

import pytest
from sqlalchemy import update

from motionboard.evaluator.errors import MotionboardError
from motionboard.store.accounts import users
from motionboard.store.boards.service import get_board
from motionboard.store.challenges.training_budget import PERIOD, get_training_budget
from motionboard.store.files.garbage_collection import FinishedJobCleaner
from motionboard.store.jobs import leases
from motionboard.store.maintenance.account_deletion import delete_user
from motionboard.store.maintenance.file_inventory import build_inventory
from motionboard.store.submissions import service as submission_service
from motionboard.store.tables import TRAIN_QUEUE, Run, get_utc_now
from motionboard.store.training import logs, reproductions
from tests.support.challenges import post_action, set_rules
from tests.support.in_process_site import find_tables_containing, get_account_user, on_sqlite
from tests.support.reproductions import create_entrant, post_source, submit_source


def lease_next_run(site, minutes=1):
    lease = leases.acquire_next_lease(site.site, TRAIN_QUEUE)
    reproductions.record_training_time(site.site, lease, "cpu", 60 * minutes)
    return lease


def finish_seed(site, lease):
    (path := site.site.home / "trained.zip").write_bytes(b"trained")
    reproductions.finish_seed(site.site, lease, path)
    return lease.subject.id


def list_stored_keys(site, lease):
    return [
        key for key, _ in site.site.storage.list_files(f"submissions/{lease.subject.storage_key}/")
    ]


def test_participants_take_turns_after_each_seed(site, training_board):
    first, second = create_entrant(site), create_entrant(site)
    long = submit_source(first, training_board, seed_count=2)
    extra, other = submit_source(first, training_board), submit_source(second, training_board)
    positions = [first.get_report(entry["id"])["queue_position"] for entry in (long, extra, other)]
    assert positions == [1, 3, 2]
    order = [finish_seed(site, lease_next_run(site)) for _ in range(4)]
    assert order == [entry["run_id"] for entry in (long, other, long, extra)]
    report = first.get_report(long["id"])
    assert (report["status"], report["training"]) == ("queued", False)
    assert [file["name"] for file in report["files"]] == ["seed-0.zip", "seed-1.zip"]


def test_server_faults_use_no_budget_and_keep_finished_seeds(site, training_board):
    entrant, admin = create_entrant(site), site.create_account(admin=True)
    user, entry = (
        get_account_user(site, entrant),
        submit_source(entrant, training_board, seed_count=2),
    )

    def get_used_minutes():
        return get_training_budget(
            site.site, user, get_board(site.site, training_board)
        ).used_minutes

    finish_seed(site, lease_next_run(site, minutes=3))
    lost_lease = lease_next_run(site, minutes=5)
    assert get_used_minutes() == 8
    assert post_action(admin, entry["id"], "rescore") == 409
    leases.release_lease(site.site, lost_lease)
    assert get_used_minutes() == 3
    with pytest.raises(leases.LeaseLost):
        finish_seed(site, lost_lease)
    leases.record_failure(site.site, lease_next_run(site), MotionboardError("No sandbox."))
    FinishedJobCleaner(site.site).delete_files()
    assert entrant.get_report(entry["id"])["server_fault"] and get_used_minutes() == 0
    [key] = list_stored_keys(site, lost_lease)
    with site.site.engine.connect() as connection:
        required = build_inventory(connection).required
    assert [name for name in required if lost_lease.subject.storage_key in name] == [key]

    assert post_action(admin, entry["id"], "rescore") == 200
    lease = lease_next_run(site, minutes=4)
    assert reproductions.get_current_seed(lease.subject) == 1
    assert (
        entrant.call_api("POST", f"/runs/{entry['run_id']}/cancel").json()["status"] == "cancelled"
    )
    assert entrant.get_report(entry["id"])["status"] == "cancelled"
    assert get_used_minutes() == 7 and not list_stored_keys(site, lease)

    set_rules(admin, training_board, training_budget_minutes=7)
    refused = post_source(entrant, training_board)
    assert refused.status_code == 429 and "7 minutes" in refused.text
    with site.site.begin_transaction() as session:
        session.execute(update(Run).values(leased_at=get_utc_now() - PERIOD - timedelta(minutes=1)))
    submit_source(entrant, training_board)


@on_sqlite
def test_losing_the_code_permission_cancels_pending_code(site, training_board, monkeypatch):
    entrant, other = create_entrant(site), create_entrant(site)
    admin = site.create_account(admin=True)
    entries = [
        (account, submit_source(account, training_board, **fields))
        for account, fields in (
            (entrant, {}),
            (entrant, {}),
            (entrant, {"reproduce": "false"}),
            (admin, {}),
            (other, {}),
        )
    ]

    def list_statuses():
        return [account.get_report(entry["id"])["status"] for account, entry in entries]

    lease = lease_next_run(site)
    for account in entrant, admin:
        users.set_code_permission(site.site, get_account_user(site, account), False, actor=None)
    assert list_statuses() == ["cancelled"] * 3 + ["queued"] * 2
    assert not leases.renew_lease(site.site, lease)
    users.set_admin(site.site, get_account_user(site, admin), False, actor=None)
    assert list_statuses() == ["cancelled"] * 4 + ["queued"]

    def revoke_during_upload(*_):
        users.set_code_permission(site.site, get_account_user(site, other), False, actor=None)
        return "code"

    monkeypatch.setattr(submission_service, "validate_files", revoke_during_upload)
    response = post_source(other, training_board)
    assert (response.status_code, "has been revoked" in response.text) == (403, True)


@on_sqlite
def test_run_is_visible_like_its_entry(site, training_board):
    entrant, other = create_entrant(site), site.create_account()
    files = {"a b/<i>.py": "# <script>\n", ".env": "SECRET"}
    entry = submit_source(entrant, training_board, files=files, private="true", anonymous="true")
    path = f"/runs/{entry['run_id']}"
    logs.append_log(site.site, lease_next_run(site), "<b>0.25\n", max_bytes=1000)
    urls = [path, f"{path}/source"]
    urls += [
        f"/api/v1{path}{suffix}" for suffix in ("", "/source", "/source.zip", "/log", "/log.txt")
    ]

    def list_statuses(account):
        return [account.http.get(url).status_code for url in urls]

    assert list_statuses(entrant) == [200] * 7
    assert list_statuses(other) == list_statuses(site.visitor) == [404] * 7
    assert entry["run_id"] not in [run["id"] for run in other.call_api("GET", "/runs").json()]
    post_action(entrant, entry["id"], "publish")
    assert list_statuses(site.visitor) == [200] * 7
    assert not any(entrant.name in other.http.get(url).text for url in (*urls, "/api/v1/runs", "/"))
    assert other.call_api("POST", f"{path}/cancel").status_code == 403
    page = other.http.get(f"{path}/source", params={"path": "a b/<i>.py"}).text
    assert "# &lt;script&gt;" in page and "<i>" not in page
    assert "&lt;b&gt;0.25" in other.http.get(path).text
    archive = zipfile.ZipFile(io.BytesIO(other.call_api("GET", f"{path}/source.zip").content))
    assert archive.namelist() == ["a b/<i>.py", "motionboard_entry.py"]

    admin, access = site.create_account(admin=True), {"motion_open": False, "futures_open": False}
    admin.call_api("PUT", f"/benchmarks/{training_board.name}/access", json=access)
    assert list_statuses(entrant) == [200] * 5 + [403] * 2
    assert "0.25" not in entrant.http.get(path).text
    assert post_source(entrant, training_board).status_code == 403


def test_account_deletion_erases_source_log_and_seeds(site, training_board):
    entrant = create_entrant(site)
    submit_source(entrant, training_board, "# Marker\n", seed_count=2)
    finish_seed(site, lease_next_run(site))
    logs.append_log(site.site, lease := lease_next_run(site), "Marker", max_bytes=1000)
    assert find_tables_containing(site, "Marker") == {"runs", "log_chunks"}
    delete_user(site.site, users.get_user(site.site, entrant.name), actor=None)
    assert not find_tables_containing(site, "Marker") and not list_stored_keys(site, lease)
    assert not leases.renew_lease(site.site, lease)
