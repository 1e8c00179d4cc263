"""Challenge deadlines, quotas, teams, final entries and their administration."""

import hashlib
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from statistics import fmean
from threading import Event

import pytest
from sqlalchemy import select, update

from benchmarks.stack import wait_until
from motionboard.store.accounts import users
from motionboard.store.challenges.rules import RuleChanges
from motionboard.store.challenges.visibility import get_submission
from motionboard.store.errors import InvalidInput
from motionboard.store.files import submission_files
from motionboard.store.jobs import leases
from motionboard.store.jobs import queue as job_queue
from motionboard.store.leaderboard import final_ranking
from motionboard.store.submissions import actions
from motionboard.store.tables import Board, Job, Submission, Team, User, get_utc_now
from motionboard.store.validation import parse_model
from motionboard.worker import runner
from motionboard.worker.handlers.checkpoint_scoring import create_sandbox
from tests.support.challenges import (
    FAIR,
    GOOD,
    POOR,
    build_entry,
    create_team,
    post_action,
    set_rules,
)
from tests.support.predictions import encode_npz, predict_damped, score_predictions
from tests.support.servers import BACKENDS, create_empty_board, create_installation, run_in_process

on_postgres = pytest.mark.parametrize("site", ["postgres"], indirect=True)


@pytest.fixture(scope="module", params=BACKENDS)
def site(request, tmp_path_factory):
    """A site without a worker, so that each test controls when its jobs run."""
    with create_installation(
        request, request.param, tmp_path_factory.mktemp("challenge")
    ) as installation:
        installation.start_server("--no-worker")
        installation.admin = installation.create_account(admin=True)
        yield installation
        assert "Traceback" not in installation.log_path.read_text()


@pytest.fixture
def challenge(site, challenge_benchmark):
    yield create_empty_board(site, challenge_benchmark)
    with site.site.begin_transaction() as session:
        session.query(Job).delete()


@pytest.fixture
def park_npz(challenge):
    return encode_npz({"park": predict_damped(challenge.scenes["park"])})


def run_scoring_jobs(site):
    runner.drain_queue(site.site, "score")


def submit_and_score(site, account, challenge, *arguments, **fields):
    submission_id = account.enqueue_predictions(challenge, *arguments, **fields)
    run_scoring_jobs(site)
    assert account.get_report(submission_id)["status"] == "done"
    return submission_id


def get_quota(account, challenge):
    return account.call_api("GET", f"/benchmarks/{challenge.name}/quota").json()


def list_board_rows(account, benchmark):
    return [(row["method"], row["owner"]) for row in account.get_leaderboard(benchmark)["entries"]]


def list_logged_actions(site, subject):
    lines = site.admin.call_api("GET", "/audit", params={"find": subject}).json()
    return [line["action"] for line in reversed(lines) if line["subject"] == subject]


@pytest.mark.parametrize(
    "text",
    [
        "2030-06-01 23:59 AoE",
        "2030-06-02T11:59Z",
        "2030-06-02 11:59:00 utc",
        "2030-06-02 13:59 +02:00",
        "2030-06-02 13:59 UTC+2",
        "2030-06-02 6:29 GMT-5:30",
    ],
)
def test_time_with_a_zone_is_parsed(text):
    expected = datetime(2030, 6, 2, 11, 59, tzinfo=UTC)
    assert parse_model(RuleChanges, {"closes_at": text}).closes_at == expected


@pytest.mark.parametrize(
    "text",
    [
        "2030-06-01",
        "2030-06-01 AoE",
        "2030-06-01 UTC",
        "2030-06-01 23:59",
        "soon",
        5,
        "9999-12-31 23:59 AoE",
    ],
)
def test_ambiguous_time_is_refused(text):
    with pytest.raises(InvalidInput, match="closes_at: must be now, or a day, time and zone"):
        parse_model(RuleChanges, {"closes_at": text})


@on_postgres
def test_a_board_opens_and_closes_by_the_clock(site, challenge, park_npz):
    owner, page = site.create_account(), f"/benchmarks/{challenge.name}"
    path = f"{page}/rules"
    assert owner.call_api("PATCH", path, json={"team_size": 2}).status_code == 403
    past = site.admin.call_api("PATCH", path, json={"closes_at": "2020-01-01 00:00 UTC"})
    assert "has passed" in past.json()["detail"]
    set_rules(site.admin, challenge, opens_at="2999-01-01 00:00 UTC")
    assert (
        "no entries until 2999-01-01 00:00 UTC"
        in owner.post_predictions(challenge, park_npz).json()["detail"]
    )
    assert site.admin.post_predictions(challenge, park_npz).status_code == 202
    early = site.admin.call_api("GET", "/submissions").json()[0]["id"]
    run_scoring_jobs(site)
    parts = "inputs", "sample", f"windows?id={early}", "inputs?split=train"
    assert [owner.call_api("GET", f"{page}/{part}").status_code for part in parts] == [403] * 3 + [
        200
    ]
    assert "once the benchmark opens" in owner.http.get(f"/submissions/{early}").text

    set_rules(site.admin, challenge, opens_at="now", closes_at="2999-01-01 00:00 UTC")
    waiting = owner.enqueue_predictions(challenge, park_npz)
    upload_request = {"method": "Late", "files": [{"name": "p.npz", "size": len(park_npz)}]}
    late = owner.call_api("POST", f"{page}/uploads", json=upload_request).json()["id"]
    owner.call_api("PUT", f"/uploads/{late}/files/0", content=park_npz)

    def cache_page_before_close():
        closes_at = get_utc_now() + timedelta(seconds=0.5)
        with site.site.begin_transaction() as session:
            schedule = update(Board).where(Board.name == challenge.name)
            session.execute(schedule.values(closes_at=closes_at, revision=Board.revision + 1))
        return "Open until" in site.visitor.http.get(page).text and closes_at

    closes_at = wait_until(cache_page_before_close)
    time.sleep(max(0, (closes_at - get_utc_now()).total_seconds()))
    assert "Closed at" in site.visitor.http.get(page).text
    assert owner.post_predictions(challenge, park_npz).status_code == 403
    assert owner.call_api("POST", f"/uploads/{late}/complete").status_code == 403
    assert post_action(owner, waiting, "cancel") == 403
    run_scoring_jobs(site)
    assert owner.get_report(waiting)["status"] == "done"
    assert list_logged_actions(site, challenge.name) == ["add benchmark", *["change rules"] * 2]


@on_postgres
def test_rules_command_works_locally_and_remotely(site, challenge):
    local_result = site.run_command(
        "rules", challenge.name, "--closes-at", "2999-06-01 23:59 AoE", "--verified-only"
    )
    assert ["closes_at", "2999-06-02T11:59:00Z"] in map(str.split, local_result.stdout.splitlines())
    change = (
        "rules",
        challenge.name,
        "--closes-at=none",
        "--scores-in-total=5",
        "--server",
        site.url,
    )
    assert "Only admins" in site.run_command(*change, token=site.create_account().token).stderr
    shown = dict(
        map(str.split, site.run_command(*change, token=site.admin.token).stdout.splitlines())
    )
    changed_rules = shown["verified_only"], shown["closes_at"], shown["scores_in_total"]
    assert changed_rules == ("true", "none", "5")


def test_concurrent_uploads_are_not_accepted_after_the_deadline(site, challenge, park_npz):
    set_rules(site.admin, challenge, scores_per_day=1000)
    owners, accepted = [site.create_account() for _ in range(6)], []

    def upload_until_refused(owner):
        while (response := owner.post_predictions(challenge, park_npz)).status_code == 202:
            accepted.append(response.json())
        return response.status_code

    with ThreadPoolExecutor(6) as pool:
        final_statuses = pool.map(upload_until_refused, owners)
        while len(accepted) < 6:
            time.sleep(0.01)
        closed_at = set_rules(site.admin, challenge, closes_at="now")["closes_at"]
    assert list(final_statuses) == [403] * 6
    times = [datetime.fromisoformat(item["created_at"]) for item in accepted]
    assert max(times) < datetime.fromisoformat(closed_at)
    assert sum(len(owner.call_api("GET", "/submissions").json()) for owner in owners) == len(
        accepted
    )


def test_concurrent_requests_cannot_exceed_team_size_or_quota(site, challenge, park_npz):
    set_rules(site.admin, challenge, scores_per_day=10, scores_in_total=3, team_size=3)
    founder, *others = accounts = [site.create_account() for _ in range(6)]
    code = create_team(challenge, "Lab", founder)
    with ThreadPoolExecutor(12) as pool:
        joins = list(pool.map(lambda a: a.call_api("POST", f"/teams/{code}").status_code, others))
        assert sorted(joins) == [200, 200, 409, 409, 409]
        members = [a for a, status in zip(accounts, [200, *joins], strict=True) if status == 200]
        site.admin.call_api(
            "POST",
            f"/benchmarks/{challenge.name}/attempts",
            json={"user": founder.name, "count": 2},
        )
        statuses = sorted(
            pool.map(lambda a: a.post_predictions(challenge, park_npz).status_code, members * 4)
        )
    assert statuses == [202] * 5 + [429] * 7
    assert (
        "Your team's quota of 3 scores in all"
        in members[1].post_predictions(challenge, park_npz).json()["detail"]
    )


def test_upload_retried_with_an_idempotency_key_is_charged_once(site, challenge, park_npz):
    set_rules(site.admin, challenge, scores_in_total=2)
    owner, rival = site.create_account(), site.create_account()
    for account in owner, rival:
        account.http.headers["Idempotency-Key"] = "once"
    stored_count = len(list(site.home.glob("submissions/*")))
    with ThreadPoolExecutor(4) as pool:
        [first] = set(pool.map(lambda _: owner.enqueue_predictions(challenge, park_npz), range(4)))
    assert (
        len(
            {
                first,
                owner.enqueue_predictions(challenge, park_npz, private="true"),
                rival.enqueue_predictions(challenge, park_npz),
            }
        )
        == 3
    )
    assert (
        owner.enqueue_predictions(challenge, park_npz),
        owner.post_predictions(challenge, park_npz, "Other").status_code,
    ) == (first, 429)
    set_rules(site.admin, challenge, closes_at="now")
    assert (
        owner.enqueue_predictions(challenge, park_npz),
        rival.post_predictions(challenge, park_npz, "Late").status_code,
    ) == (first, 403)
    assert len(list(site.home.glob("submissions/*"))) == stored_count + 3


@on_postgres
def test_quota_reports_remaining_scores_and_reset_time(site, challenge, park_npz):
    set_rules(site.admin, challenge, scores_per_day=2, scores_in_total=3)
    owner = site.create_account()
    assert owner.post_predictions(challenge, b"junk").status_code == 422
    first = owner.get_report(owner.enqueue_predictions(challenge, park_npz))
    owner.enqueue_predictions(challenge, park_npz)
    usage = get_quota(owner, challenge)
    assert (usage["left"], usage["total"]["left"], usage["refusals"]["used"]) == (0, 1, 3)
    next_at = datetime.fromisoformat(usage["scores"]["next_at"])
    delay = next_at - datetime.fromisoformat(first["created_at"])
    assert timedelta(hours=24) <= delay <= timedelta(hours=24, minutes=1)
    shown = f"{next_at:%Y-%m-%d %H:%M} UTC"
    assert shown in owner.post_predictions(challenge, park_npz).json()["detail"]
    assert shown in owner.http.get(f"/benchmarks/{challenge.name}/submit").text

    with site.site.begin_transaction() as session:
        yesterday = update(Submission).where(Submission.id >= first["id"])
        session.execute(yesterday.values(created_at=get_utc_now() - timedelta(hours=25)))
    assert [owner.post_predictions(challenge, park_npz).status_code for _ in range(2)] == [202, 429]
    grant = {"user": owner.name, "count": 1}
    assert (
        owner.call_api("POST", f"/benchmarks/{challenge.name}/attempts", json=grant).status_code
        == 403
    )
    site.admin.call_api("POST", f"/benchmarks/{challenge.name}/attempts", json=grant)
    assert (
        get_quota(owner, challenge)["left"],
        get_quota(owner, challenge)["refusals"]["used"],
    ) == (1, 0)
    post_action(owner, owner.enqueue_predictions(challenge, park_npz), "cancel")
    assert [owner.post_predictions(challenge, park_npz).status_code for _ in range(2)] == [202, 429]
    assert list_logged_actions(site, owner.name)[-1] == "grant attempts"


@on_postgres
def test_team_members_share_entries_and_quota(site, challenge, park_npz):
    set_rules(site.admin, challenge, scores_in_total=3)
    ann, bob, eve = (site.create_account() for _ in range(3))
    team = f"/benchmarks/{challenge.name}/team"
    earlier = submit_and_score(site, bob, challenge, build_entry(challenge, POOR), "Net")
    code = create_team(challenge, "<Lab>", ann, bob)
    assert eve.call_api("POST", team, json={"name": "<lab>"}).status_code == 409
    assert (get_quota(ann, challenge)["left"], list_board_rows(eve, challenge)) == (
        2,
        [("Net", "<Lab> (team)")],
    )
    assert "&lt;Lab&gt; (team)" in eve.http.get(f"/benchmarks/{challenge.name}").text
    later = submit_and_score(site, ann, challenge, build_entry(challenge), "net")
    assert list_board_rows(eve, challenge) == [("net", "<Lab> (team)")]
    assert (post_action(eve, later, "withdraw"), post_action(bob, later, "withdraw")) == (403, 200)
    assert [item["id"] for item in bob.call_api("GET", "/submissions").json()] == [later, earlier]
    assert bob.call_api("DELETE", team).status_code == 409

    eve.enqueue_predictions(challenge, park_npz), eve.enqueue_predictions(challenge, park_npz)
    assert "have used 4 scores in all" in eve.call_api("POST", f"/teams/{code}").json()["detail"]
    assert (eve.call_api("GET", team).json(), get_quota(ann, challenge)["left"]) == (None, 1)
    site.admin.call_api("DELETE", f"{team}s/members/{bob.name}")
    assert (get_quota(ann, challenge)["left"], get_quota(bob, challenge)["left"]) == (1, 2)
    assert bob.call_api("POST", f"/teams/{code}").status_code == 404
    assert (post_action(bob, earlier, "withdraw"), bob.call_api("GET", "/submissions").json()) == (
        403,
        [],
    )
    create_team(challenge, "Alone", eve)
    assert (eve.call_api("DELETE", team).status_code, get_quota(eve, challenge)["left"]) == (204, 1)


@on_postgres
def test_the_final_ranking_is_fixed_at_the_close(site, challenge):
    overfit, chooser, private_user, partial = (site.create_account() for _ in range(4))
    best = submit_and_score(site, overfit, challenge, build_entry(challenge, GOOD, POOR), "Overfit")
    second_best = submit_and_score(
        site, overfit, challenge, build_entry(challenge, FAIR, GOOD), "Spare"
    )
    first = submit_and_score(
        site, chooser, challenge, build_entry(challenge, GOOD, POOR), "First choice"
    )
    chosen = submit_and_score(
        site, chooser, challenge, build_entry(challenge, POOR, FAIR), "Chosen"
    )
    unpublished = submit_and_score(
        site, private_user, challenge, build_entry(challenge), "Unpublished", private="true"
    )
    park = submit_and_score(
        site, partial, challenge, {"park": predict_damped(challenge.scenes["park"])}, "One scene"
    )
    assert (
        post_action(
            site.admin,
            submit_and_score(site, site.admin, challenge, build_entry(challenge), "Trial"),
            "choose",
        )
        == 409
    )
    assert [post_action(chooser, n, "choose") for n in (first, chosen, best)] == [200, 200, 403]
    assert (
        post_action(private_user, unpublished, "choose"),
        post_action(partial, park, "choose"),
    ) == (409, 409)
    finals = f"/benchmarks/{challenge.name}/finals"
    assert [a.call_api("GET", finals).json() for a in (overfit, chooser, private_user)] == [
        [best],
        [chosen],
        [],
    ]
    assert (
        "None of these will be"
        in private_user.http.get(f"/benchmarks/{challenge.name}/entries").text
    )
    assert (
        site.visitor.call_api(
            "GET", f"/benchmarks/{challenge.private.name}/leaderboard"
        ).status_code
        == 403
    )

    set_rules(site.admin, challenge, closes_at="now")
    assert site.visitor.get_ranking(challenge.private) == [(1, "Chosen"), (2, "Overfit")]
    (site.home.parent / "chosen.npz").write_bytes(build_entry(challenge, POOR, FAIR))
    expected = score_predictions(challenge, site.home.parent / "chosen.npz")
    assert (
        site.visitor.call_api("GET", f"/submissions/{chosen}?private=true").json()["scores"]
        == expected.private.scores
    )
    assert site.visitor.get_report(chosen)["scores"] == expected.scores
    assert (
        post_action(overfit, second_best, "choose"),
        post_action(chooser, chosen, "unchoose"),
    ) == (403, 403)
    assert (
        private_user.call_api(
            "POST", f"/benchmarks/{challenge.name}/team", json={"name": "Late"}
        ).status_code
        == 403
    )
    assert (
        post_action(overfit, best, "withdraw"),
        post_action(private_user, unpublished, "publish"),
    ) == (200, 200)
    submit_and_score(site, site.admin, challenge, build_entry(challenge), "After the close")
    assert site.visitor.get_ranking(challenge.private) == [(1, "Chosen")]

    set_rules(site.admin, challenge, closes_at=None, final_entries=2)
    assert (
        site.visitor.call_api(
            "GET", f"/benchmarks/{challenge.private.name}/leaderboard"
        ).status_code
        == 403
    )
    third = submit_and_score(site, chooser, challenge, build_entry(challenge, FAIR), "Third")
    assert [post_action(chooser, n, "choose") for n in (third, first)] == [200, 409]
    assert [a.call_api("GET", finals).json() for a in (overfit, chooser)] == [
        [second_best],
        [chosen, third],
    ]


@on_postgres
def test_viewer_does_not_reveal_which_windows_are_private(site, challenge):
    owner, path = site.create_account(), f"/benchmarks/{challenge.name}"
    site.admin.call_api("PUT", f"{path}/access", json={"motion_open": True, "futures_open": False})
    submission_id, park = (
        submit_and_score(site, owner, challenge, build_entry(challenge)),
        challenge.scenes["park"],
    )
    public = challenge.partition_rows[park].tolist()

    def request_windows():
        responses = (
            owner.call_api("GET", f"{path}/windows/park/{n}?id={submission_id}")
            for n in range(len(park))
        )
        return [a.is_success or a.text.replace(f"window {n} ", "") for n, a in enumerate(responses)]

    before = request_windows()
    assert (before.count(True), len(set(before)), len(public) > 1) == (1, 2, True)
    set_rules(site.admin, challenge, closes_at="now")
    assert [n for n, response in enumerate(request_windows()) if response is True] == public


@on_postgres
def test_verified_only_rule_excludes_prediction_files(site, challenge):
    owner = site.create_account()
    submit_and_score(site, owner, challenge, build_entry(challenge))
    set_rules(site.admin, challenge, verified_only=True)
    response = owner.post_predictions(challenge, build_entry(challenge))
    assert (response.status_code, "Expected a checkpoint" in response.json()["detail"]) == (
        422,
        True,
    )
    assert (list_board_rows(owner, challenge), list_board_rows(site.admin, challenge.private)) == (
        [],
        [],
    )
    assert get_quota(owner, challenge)["refusals"]["used"] == 0
    set_rules(site.admin, challenge, verified_only=False)
    assert list_board_rows(owner, challenge) == [("Method", owner.name)]


@on_postgres
def test_an_anonymous_entry_replaces_no_named_one(site, challenge):
    owner = site.create_account()
    submit_and_score(site, owner, challenge, build_entry(challenge, POOR))
    submission_id = submit_and_score(
        site, owner, challenge, build_entry(challenge), anonymous="true"
    )
    assert list_board_rows(owner, challenge) == [("Method", "Anonymous"), ("Method", owner.name)]
    assert (
        post_action(site.admin, submission_id, "reveal"),
        post_action(owner, submission_id, "reveal"),
    ) == (403, 200)
    assert list_board_rows(owner, challenge) == [("Method", owner.name)]


def test_final_ranking_does_not_reveal_anonymous_authors_by_omission(site, challenge):
    mixed, anonymous_user = site.create_account(), site.create_account()
    submit_and_score(
        site,
        anonymous_user,
        challenge,
        build_entry(challenge, FAIR, FAIR),
        "Masked",
        anonymous="true",
    )
    better = submit_and_score(
        site, mixed, challenge, build_entry(challenge), "Better", anonymous="true"
    )
    assert post_action(mixed, better, "choose") == 200
    assert "Chosen as final" in mixed.http.get(f"/submissions/{better}").text
    named = submit_and_score(site, mixed, challenge, build_entry(challenge, POOR, POOR), "Named")
    assert "Chosen, but not final" in mixed.http.get(f"/submissions/{better}").text
    assert mixed.call_api("GET", f"/benchmarks/{challenge.name}/finals").json() == [named]
    assert (
        "named entries take priority"
        in mixed.http.get(f"/benchmarks/{challenge.name}/entries").text
    )
    refusal = mixed.call_api("POST", f"/submissions/{better}/choose")
    assert (refusal.status_code, f"every place: {named}." in refusal.text) == (409, True)

    set_rules(site.admin, challenge, closes_at="now")
    assert list_board_rows(site.visitor, challenge.private) == [
        ("Masked", "Anonymous"),
        ("Named", mixed.name),
    ]
    # After the private scores are published, changing anonymity must not change the final entry.
    for submission_id, action in (better, "reveal"), (named, "anonymise"), (named, "reveal"):
        assert post_action(mixed, submission_id, action) == 200
        assert site.visitor.get_ranking(challenge.private) == [(1, "Masked"), (2, "Named")]
    set_rules(site.admin, challenge, closes_at=None)
    assert site.admin.get_ranking(challenge.private) == [(1, "Better"), (2, "Masked")]


@on_postgres
def test_a_hidden_entry_stays_hidden(site, challenge):
    owner = site.create_account()
    submission_id = submit_and_score(site, owner, challenge, build_entry(challenge))
    path, body = f"/submissions/{submission_id}/hidden", {"reason": "Trained on the <test> split"}
    assert owner.call_api("PUT", path, json=body).status_code == 403
    site.admin.call_api("PUT", path, json=body)
    assert (
        post_action(owner, submission_id, "publish"),
        owner.call_api("DELETE", path).status_code,
    ) == (200, 403)
    assert (list_board_rows(owner, challenge), list_board_rows(site.admin, challenge.private)) == (
        [],
        [],
    )
    assert site.visitor.call_api("GET", f"/submissions/{submission_id}").status_code == 404
    assert (
        "Trained on the &lt;test&gt; split" in owner.http.get(f"/submissions/{submission_id}").text
    )
    assert f"/submissions/{submission_id}" in site.admin.http.get("/admin/entries?find=hidden").text
    site.admin.call_api("DELETE", path)
    assert list_board_rows(owner, challenge) == [("Method", owner.name)]
    assert list_logged_actions(site, f"submission {submission_id}") == ["hide", "unhide"]


def replace_stored_file(site, submission_id, content):
    """Replace the submission's only file and its recorded hash, and return the file's path."""
    with site.site.begin_transaction() as session:
        submission = session.get_one(Submission, submission_id)
        [file] = submission_files.list_stored_files(site.site, submission)
        file.path.write_bytes(content)
        changes = {"sha256": hashlib.sha256(content).hexdigest(), "size": len(content)}
        submission.files = [submission.files[0] | changes]
    return file.path


def test_rescoring_keeps_earlier_results_and_has_lower_priority(site, challenge):
    owner = site.create_account()
    changed_id, invalid_id = (
        submit_and_score(site, owner, challenge, build_entry(challenge), name)
        for name in ("Changed", "Invalid")
    )
    replace_stored_file(site, changed_id, build_entry(challenge, POOR, POOR))
    invalid_path = replace_stored_file(site, invalid_id, b"junk")
    before = owner.get_report(changed_id)
    assert post_action(owner, changed_id, "rescore") == 403
    rescore = f"/benchmarks/{challenge.name}/rescore"
    assert site.admin.call_api("POST", rescore).json() == {
        "queued": 4,
        "pending": 0,
        "without_files": 0,
    }
    assert (
        site.admin.call_api("POST", rescore).json()["pending"],
        post_action(owner, changed_id, "cancel"),
    ) == (4, 409)
    new_id = owner.enqueue_predictions(challenge, build_entry(challenge, FAIR), "New")
    assert (owner.get_report(new_id)["queue_position"], owner.get_report(changed_id)) == (1, before)
    runner.run_attempt(site.site, leases.acquire_next_lease(site.site, "score"))
    assert owner.get_report(new_id)["status"] == "done"

    run_scoring_jobs(site)
    assert [method for method, _ in list_board_rows(owner, challenge)] == [
        "Invalid",
        "New",
        "Changed",
    ]
    history = owner.call_api("GET", f"/submissions/{changed_id}/evaluations").json()
    assert history[1:] == [before["provenance"]]
    assert owner.call_api("GET", f"/results/{history[1]['evaluation_id']}").json() == before
    assert "not a NumPy file" in owner.get_report(invalid_id)["rescoring_error"]
    assert (invalid_path.exists(), get_quota(owner, challenge)["scores"]["used"]) == (True, 3)


@on_postgres
def test_server_error_uses_no_quota_and_can_be_retried_after_the_close(site, challenge):
    owner = site.create_account()
    submission_id = owner.enqueue_predictions(challenge, build_entry(challenge))
    with site.site.begin_transaction() as session:
        job_id = session.scalar(select(Job.id).where(Job.submission_id == submission_id))
        job_queue.close_job(session, Job.id == job_id, "failed", "A fault.", server_fault=True)
    usage = get_quota(owner, challenge)
    assert (usage["scores"]["used"], usage["refusals"]["used"]) == (0, 0)
    set_rules(site.admin, challenge, closes_at="now")
    assert post_action(site.admin, submission_id, "rescore") == 200
    run_scoring_jobs(site)
    assert site.visitor.get_ranking(challenge.private) == [(1, "Method")]


def test_a_new_challenge_needs_an_opening_and_motion_access(site, challenge_benchmark):
    challenge, owner = site.add_benchmark(challenge_benchmark), site.create_account()
    path, content = f"/benchmarks/{challenge.name}", build_entry(challenge)
    upload_request = {"method": "Parts", "files": [{"name": "p.npz", "size": len(content)}]}

    def assert_refused(reason):
        form = {"data": {"method": "Form"}, "files": {"files": ("p.npz", content)}}
        for response in (
            owner.post_predictions(challenge, content),
            owner.call_api("POST", f"{path}/uploads", json=upload_request),
            owner.http.post(f"{path}/submit", **form),
        ):
            assert (response.status_code, reason in response.text) == (403, True)
        arguments = "submit", challenge.name, challenge.sample_path, "--method", "Local"
        assert reason in run_in_process(site, *arguments, token=owner.token).stderr
        assert "disabled>Upload" in owner.http.get(f"{path}/submit").text

    assert_refused(f"motionboard rules {challenge.name} --opens-at now")
    set_rules(site.admin, challenge, opens_at="now")
    assert_refused("only from accounts that may have its motion")
    site.admin.call_api("PUT", f"{path}/access/{owner.name}")
    upload_id = owner.call_api("POST", f"{path}/uploads", json=upload_request).json()["id"]
    owner.call_api("PUT", f"/uploads/{upload_id}/files/0", content=content)
    site.admin.call_api("DELETE", f"{path}/access/{owner.name}")
    assert owner.call_api("POST", f"/uploads/{upload_id}/complete").status_code == 403
    site.admin.call_api("PUT", f"{path}/access/{owner.name}")
    assert owner.call_api("POST", f"/uploads/{upload_id}/complete").status_code == 202
    run_scoring_jobs(site)


@on_postgres
def test_a_rival_gets_at_most_a_fifth_of_any_scene_until_the_close(
    site, synthetic_benchmark, tiny_benchmark
):
    owner, rival = site.create_account(), site.create_account()

    def get_shown_share(account, board, submission_id):
        path = f"/benchmarks/{board.name}/windows/park/{{}}?id={submission_id}"
        indices = range(len(board.scenes["park"]))
        return fmean(account.call_api("GET", path.format(index)).is_success for index in indices)

    for benchmark, min_share, max_share in (synthetic_benchmark, 0.1, 0.2), (tiny_benchmark, 0, 0):
        board = create_empty_board(site, benchmark)
        access_path = f"/benchmarks/{board.name}/access"
        submission_id = submit_and_score(site, owner, board)
        site.admin.call_api("PUT", access_path, json={"motion_open": True, "futures_open": False})
        assert min_share <= get_shown_share(rival, board, submission_id) <= max_share
        assert rival.http.get(f"/submissions/{submission_id}").status_code == 200
        assert get_shown_share(owner, board, submission_id) == 1
        site.admin.call_api("PUT", access_path, json={"motion_open": True, "futures_open": True})
        set_rules(site.admin, board, closes_at="2999-01-01 00:00 UTC")
        assert min_share <= get_shown_share(rival, board, submission_id) <= max_share
        set_rules(site.admin, board, closes_at="now")
        assert get_shown_share(rival, board, submission_id) == 1


@on_postgres
def test_the_submit_form_keeps_private_and_anonymous_after_a_refusal(site, challenge):
    owner, path = site.create_account(), f"/benchmarks/{challenge.name}/submit"
    fields = {"method": 'A "B"', "private": "true", "anonymous": "true"}
    expected = ['name="private" value="true" checked', 'name="anonymous" value="true" checked']
    expected.append('value="A &#34;B&#34;"')
    refused = owner.http.post(path, data=fields, files={"files": ("p.npz", b"junk")})
    assert refused.status_code == 422
    failed_id = owner.enqueue_predictions(
        challenge, {"park": challenge.scenes["park"].future * float("nan")}, **fields
    )
    run_scoring_jobs(site)
    pages = [refused.text, owner.http.get(path).text]
    owner.enqueue_predictions(challenge, build_entry(challenge))
    assert '"true" checked' not in owner.http.get(path).text
    link = re.search(r'href="(\S+)">Submit again', owner.http.get(f"/submissions/{failed_id}").text)
    for page in *pages, owner.http.get(link[1]).text:
        assert [text for text in expected if text not in page] == []
    assert site.create_account().http.get(link[1]).status_code == 404


@on_postgres
def test_authors_are_warned_of_a_named_duplicate_of_an_anonymous_entry(site, challenge, park_npz):
    owner, rival = site.create_account(), site.create_account()
    named_id = submit_and_score(site, owner, challenge, park_npz)
    submit_and_score(site, rival, challenge, park_npz)
    page = f"/submissions/{submit_and_score(site, owner, challenge, park_npz, anonymous='true')}"
    shown = [("can identify you" in item.http.get(page).text) for item in (owner, rival)]
    assert shown == [True, False]
    post_action(owner, named_id, "withdraw")
    assert "can identify you" not in owner.http.get(page).text


@on_postgres
@pytest.mark.parametrize("in_team", [False, True])
def test_choosing_as_an_admin_locks_the_authors(site, challenge, in_team, monkeypatch):
    owner = site.create_account()
    if in_team:
        create_team(challenge, "Lab", owner)
    submission_id, find_replaced_finals = (
        submit_and_score(site, owner, challenge, build_entry(challenge)),
        final_ranking.find_replaced_finals,
    )

    def assert_locked_and_find_finals(session, submission):
        table, row_id = (Team, submission.team_id) if in_team else (User, submission.owner_id)
        with site.site.begin_transaction() as other_session:
            query = select(table.id).where(table.id == row_id).with_for_update(skip_locked=True)
            assert other_session.scalar(query) is None
        return find_replaced_finals(session, submission)

    monkeypatch.setattr(final_ranking, "find_replaced_finals", assert_locked_and_find_finals)
    actions.apply_action(
        site.site, users.get_user(site.site, site.admin.name), submission_id, "choose"
    )
    assert owner.get_report(submission_id)["final"]


@on_postgres
def test_a_checkpoint_is_trusted_by_its_authors_role_at_upload(site, challenge, park_npz):
    owner = site.create_account()
    earlier_id = owner.enqueue_predictions(challenge, park_npz)
    site.admin.call_api("PUT", f"/users/{owner.name}/admin", json={"on": True})
    for submission_id, expected in (
        (earlier_id, False),
        (owner.enqueue_predictions(challenge, park_npz), True),
    ):
        submission = get_submission(site.site, None, submission_id)
        assert create_sandbox(site.site, challenge, submission, "cpu", Event()).trusted is expected
