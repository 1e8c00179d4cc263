"""Deleting an account."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from sqlalchemy import select, update

from motionboard.store.accounts import users
from motionboard.store.errors import Conflict
from motionboard.store.files import garbage_collection
from motionboard.store.jobs import leases
from motionboard.store.maintenance import account_deletion
from motionboard.store.tables import PendingErasure, Submission, User, get_utc_now
from motionboard.worker import runner
from tests.support.challenges import (
    FAIR,
    build_entry,
    create_team,
    post_action,
    set_rules,
)
from tests.support.in_process_site import (
    create_account_with_address,
    create_logged_in_client,
    find_tables_containing,
    get_user_name,
    log_in,
    on_sqlite,
)
from tests.support.predictions import encode_npz, predict_damped, predict_each_scene
from tests.support.servers import PASSWORD, Account, create_empty_board


def delete_account(account):
    response = account.call_api("POST", "/me/deletion", json={"confirmation": PASSWORD})
    assert response.status_code == 204


def list_files(site, *submission_ids):
    with site.site.open_read_session() as session:
        storage_keys = session.scalars(
            select(Submission.storage_key).where(Submission.id.in_(submission_ids))
        ).all()
    keys = [f"submissions/{storage_key}/" for storage_key in storage_keys] + [
        f"motion/{n}/" for n in submission_ids
    ]
    return [file for key in keys for file in site.site.storage.list_files(key)]


def process_erasures_now(site):
    with site.site.begin_transaction() as session:
        session.execute(update(PendingErasure).values(due_at=get_utc_now()))
    account_deletion.process_pending_erasures(site.site)


def get_quota(account, board):
    return account.call_api("GET", f"/benchmarks/{board.name}/quota").json()


def test_deletion_erases_all_personal_data(site, inbox, tiny_benchmark):
    board = create_empty_board(site, tiny_benchmark)
    owner, rival = create_account_with_address(site, inbox), site.create_account()
    admin, path = site.create_account(admin=True), f"/benchmarks/{board.name}"
    owner.http.post("/account/mail", data={"results": "true"})
    texts = {"method": "Personal", "description": "Personal", "code_url": "https://a.org/Personal"}
    upload = {"Personal.npz": encode_npz(predict_each_scene(board, predict_damped))}
    scored = owner.call_api(
        "POST", f"{path}/submissions", data=texts, files=[("files", *upload.items())]
    )
    rival_id = rival.enqueue_predictions(board, method="Kept")
    runner.drain_queue(site.site, "score")
    submission_ids = (
        scored.json()["id"],
        owner.enqueue_predictions(board, **texts),
        owner.enqueue_predictions(board, **texts),
    )
    lease = leases.acquire_next_lease(site.site, "score")
    unfinished = {"method": "Personal", "files": [{"name": "Personal.npz", "size": 10}]}
    assert owner.call_api("POST", f"{path}/uploads", json=unfinished).status_code == 201
    assert len(rival.get_ranking(board)) == 2
    assert len(list_files(site, *submission_ids)) > 3

    browser = create_logged_in_client(site, owner.name)
    assert browser.http.post("/account/delete", data={"confirmation": "no"}).status_code == 401
    browser.http.post("/account/delete", data={"confirmation": PASSWORD})
    assert not leases.renew_lease(site.site, lease)
    assert (
        get_user_name(owner),
        get_user_name(browser),
        log_in(browser, owner.name).status_code,
    ) == (None, None, 401)
    assert rival.get_ranking(board) == [(1, "Kept")]
    assert (list_files(site, *submission_ids), list(site.home.glob("uploads/*/"))) == ([], [])
    assert list_files(site, rival_id)
    assert (
        find_tables_containing(site, "Personal") | find_tables_containing(site, owner.address)
        == set()
    )
    assert find_tables_containing(site, f"'{owner.name}'") == {"audit_events"}
    assert admin.call_api("POST", f"{path}/rescore").json()["without_files"] == 1
    for submission_id in submission_ids:
        assert admin.http.get(f"/submissions/{submission_id}").status_code == 200
    browser.http.post("/signup", data={"username": owner.name, "password": PASSWORD})
    assert browser.call_api("GET", "/submissions").json() == []
    assert {browser.call_api("GET", f"/submissions/{n}").status_code for n in submission_ids} == {
        404
    }


@on_sqlite
def test_deletion_of_files_waits_for_a_backup(site, tiny_benchmark):
    board, owner = create_empty_board(site, tiny_benchmark), site.create_account()
    submission_id = owner.enqueue_predictions(board)
    runner.drain_queue(site.site, "score")
    before = list_files(site, submission_id)
    with garbage_collection.hold_file_lease(site.site, f"{garbage_collection.BACKUP_PREFIX}one"):
        delete_account(owner)
        process_erasures_now(site)
        assert list_files(site, submission_id) == before
    garbage_collection.revoke_file_leases(site.site, garbage_collection.BACKUP_PREFIX)
    process_erasures_now(site)
    with site.site.open_read_session() as session:
        assert (list_files(site, submission_id), session.scalars(select(PendingErasure)).all()) == (
            [],
            [],
        )


def test_team_retains_entries_and_used_quota_of_deleted_member(site, challenge_benchmark):
    board, admin = create_empty_board(site, challenge_benchmark), site.create_account(admin=True)
    departing, teammate, new_member, solo = (site.create_account() for _ in range(4))
    set_rules(admin, board, scores_in_total=1)
    earlier_code = create_team(board, "Stayers", departing, teammate)
    grant = {"user": departing.name, "count": 1}
    assert admin.call_api("POST", f"/benchmarks/{board.name}/attempts", json=grant).is_success
    assert departing.post_predictions(board, b"no arrays").status_code == 422
    chosen, _ = (
        departing.enqueue_predictions(board, build_entry(board, FAIR), "Chosen"),
        departing.enqueue_predictions(board, build_entry(board), "Best"),
    )
    solo.enqueue_predictions(board, build_entry(board), "Solo")
    runner.drain_queue(site.site, "score")
    assert post_action(departing, chosen, "choose") == 200
    before = get_quota(teammate, board)
    assert (before["left"], before["refusals"]["used"], before["extra"]["used"]) == (0, 1, 1)

    delete_account(departing)
    assert get_quota(teammate, board) == before
    assert new_member.call_api("POST", f"/teams/{earlier_code}").status_code == 404
    code = teammate.call_api("GET", f"/benchmarks/{board.name}/team").json()["code"]
    assert new_member.call_api("POST", f"/teams/{code}").status_code == 200
    assert new_member.post_predictions(board, build_entry(board)).status_code == 429
    assert departing.name not in site.visitor.http.get(f"/submissions/{chosen}").text

    def get_final_methods():
        rows = site.visitor.call_api("GET", f"/benchmarks/{board.name}.private/leaderboard").json()
        return {row["method"] for row in rows["entries"]}

    set_rules(admin, board, closes_at="now")
    assert get_final_methods() == {"Chosen", "Solo"}
    delete_account(solo)
    delete_account(teammate)
    assert get_final_methods() == {"Chosen"}
    delete_account(new_member)
    assert (get_final_methods(), list_files(site, chosen)) == (set(), [])
    assert find_tables_containing(site, "Stayers") == set()


def test_former_members_entries_remain_after_last_member_is_deleted(site, tiny_benchmark):
    board, admin = create_empty_board(site, tiny_benchmark), site.create_account(admin=True)
    create_team(board, "Parted", last := site.create_account(), former := site.create_account())
    submission_id = former.enqueue_predictions(board)
    runner.drain_queue(site.site, "score")
    assert admin.call_api(
        "DELETE", f"/benchmarks/{board.name}/teams/members/{former.name}"
    ).is_success
    delete_account(last)
    assert site.visitor.get_ranking(board) == [(1, "Method")]
    delete_account(former)
    assert (site.visitor.get_ranking(board), list_files(site, submission_id)) == ([], [])


def test_last_admin_cannot_be_deleted(site):
    with site.site.begin_transaction() as session:
        session.execute(update(User).values(is_admin=False))
    admins = [site.create_account(admin=True) for _ in range(4)]

    def try_delete(admin):
        with suppress(Conflict):
            account_deletion.delete_user(
                site.site, users.get_user(site.site, admin.name), actor=None
            )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(try_delete, admins))
    (last,) = filter(get_user_name, admins)
    response = last.http.post("/account/delete", data={"confirmation": PASSWORD})
    assert (response.status_code, "is the last admin" in response.text) == (409, True)
    assert last.call_api("DELETE", f"/users/{last.name}").status_code == 403
    assert Account(site).call_api("DELETE", f"/users/{last.name}").status_code == 401


def test_new_account_with_same_name_inherits_the_used_quota(site, tiny_benchmark):
    board = create_empty_board(site, tiny_benchmark)
    admin, owner = site.create_account(admin=True), site.create_account()
    set_rules(admin, board, scores_in_total=2)
    for used_count in 1, 2:
        owner.enqueue_predictions(board)
        assert owner.post_predictions(board, b"no arrays").status_code == (
            422 if used_count == 1 else 429
        )
        runner.drain_queue(site.site, "score")
        delete_account(owner)
        form = {"username": owner.name.upper(), "password": PASSWORD}
        (owner := Account(site, owner.name)).http.post("/signup", data=form)
        usage = get_quota(owner, board)
        assert (usage["total"]["used"], usage["refusals"]["used"]) == (used_count, 1)
    assert owner.post_predictions(board).status_code == 429
    assert get_quota(site.create_account(), board)["left"] == 2
