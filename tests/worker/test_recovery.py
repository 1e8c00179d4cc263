"""An accepted submission is never lost or stuck, and is scored exactly once."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import redis
from sqlalchemy import select, update

from benchmarks.stack import Installation, kill_process_group, wait_until
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.store.accounts import users
from motionboard.store.evaluations.service import build_evaluation, commit_evaluation
from motionboard.store.jobs import leases
from motionboard.store.jobs import queue as job_queue
from motionboard.store.storage.temporary_directories import remove_stale_directories
from motionboard.store.submissions import service as submission_service
from motionboard.store.tables import Evaluation, Job, Submission, User, get_utc_now
from motionboard.store.validation import Details
from motionboard.worker import runner
from tests.support.in_process_site import serve_in_thread
from tests.support.predictions import predict_damped, predict_each_scene, score_predictions
from tests.support.recovery import block_submission_file, get_stored_path, is_alive

on_postgres = pytest.mark.parametrize("stopped_site", ["postgres"], indirect=True)
embedded = pytest.mark.parametrize("stopped_site", ["embedded"], indirect=True)


@pytest.fixture
def board(stopped_site, tiny_benchmark):
    return stopped_site.add_benchmark(tiny_benchmark)


@pytest.fixture
def owner(stopped_site):
    return stopped_site.create_account(admin=True)


@pytest.fixture
def shared_board(site, tiny_benchmark):
    return site.add_benchmark(tiny_benchmark)


@pytest.fixture
def shared_owner(site):
    return site.create_account(admin=True)


def list_evaluated_ids(installation, owner):
    """Return the submission ID of each evaluation of the uploads of `owner`."""
    query = select(Evaluation.submission_id).join(Submission).join(Submission.owner)
    with installation.site.open_read_session() as session:
        return sorted(session.scalars(query.where(User.name == owner.name)))


def list_child_pids(process):
    return [child.pid for child in psutil.Process(process.pid).children()]


def assert_scored_once(installation, board, owner, submission_id):
    report = owner.get_report(submission_id, wait=30)
    assert report["status"] == "done"
    expected = score_predictions(board, predict_each_scene(board, predict_damped)).scores
    assert [s["value"] for s in report["scores"]] == pytest.approx([s["value"] for s in expected])
    assert list_evaluated_ids(installation, owner) == [submission_id]


def expire_leases(installation):
    with installation.site.begin_transaction() as session:
        renewal = update(Job).where(Job.lease_token.is_not(None))
        session.execute(
            renewal.values(
                heartbeat_at=get_utc_now() - leases.LEASE_DURATION - timedelta(seconds=1)
            )
        )
    leases.recover_expired_leases(installation.site)


def acquire_without_delay(installation, queue="score"):
    with installation.site.begin_transaction() as session:
        session.execute(update(Job).where(Job.lease_token.is_(None)).values(heartbeat_at=None))
    return leases.acquire_next_lease(installation.site, queue)


def test_job_survives_kill_of_all_processes(stopped_site, board, owner):
    web = stopped_site.start_server("--no-worker")
    submission_id = owner.enqueue_predictions(board)
    unblock = block_submission_file(stopped_site, submission_id)
    worker = stopped_site.start_worker()
    wait_until(lambda: owner.get_report(submission_id)["status"] == "running")
    kill_process_group(worker)
    kill_process_group(web)
    unblock()
    stopped_site.start()
    assert_scored_once(stopped_site, board, owner, submission_id)


def test_analysis_waits_behind_scoring_and_survives_lease_expiry(site, shared_board, shared_owner):
    board, owner = shared_board, shared_owner
    first, second = owner.enqueue_predictions(board), owner.enqueue_predictions(board)
    runner.run_attempt(site.site, leases.acquire_next_lease(site.site, "score"))
    assert owner.call_api("GET", f"/submissions/{first}/analysis").json()["status"] == "queued"
    assert owner.get_report(second)["queue_position"] == 1
    assert (
        owner.call_api("GET", f"/benchmarks/{board.name}/windows/park/0?id={first}").status_code
        == 409
    )

    lease = leases.acquire_next_lease(site.site, "score")
    evaluation = build_evaluation(lease.subject, [score_predictions(board, board.sample_path)])
    assert commit_evaluation(site.site, lease, evaluation)
    expire_leases(site)
    runner.drain_queue(site.site, "score")
    assert [owner.get_analysis(submission_id)["status"] for submission_id in (first, second)] == [
        "done"
    ] * 2


@embedded
def test_serve_restarts_its_worker_and_leaves_no_orphan(stopped_site, board, owner):
    with serve_in_thread(stopped_site):
        submission_id = owner.enqueue_predictions(board)
    unblock = block_submission_file(stopped_site, submission_id)
    web = stopped_site.start_server()
    wait_until(lambda: owner.get_report(submission_id)["status"] == "running")
    os.kill(list_child_pids(web)[0], signal.SIGKILL)
    unblock()
    assert_scored_once(stopped_site, board, owner, submission_id)
    [replacement] = list_child_pids(web)
    web.kill()
    wait_until(lambda: not is_alive(replacement))


@embedded
def test_slow_job_keeps_its_lease_and_blocks_no_other_job(workerless_site, board, owner):
    slow_id = owner.enqueue_predictions(board)
    block_submission_file(workerless_site, slow_id)
    workerless_site.start_worker()
    assert owner.submit_predictions(board)["status"] == "done"

    def get_heartbeat_time():
        with workerless_site.site.open_read_session() as session:
            return session.scalar(
                select(Job.heartbeat_at).filter_by(submission_id=slow_id, attempts=1)
            )

    first = wait_until(get_heartbeat_time)
    wait_until(lambda: get_heartbeat_time() > first, leases.LEASE_DURATION.total_seconds())


@embedded
def test_long_jobs_leave_a_thread_for_short_jobs(workerless_site, board, owner, monkeypatch):
    monkeypatch.setattr(submission_service, "_SHORT_JOB_MAX_BYTES", board.size_limit - 1)
    user = users.get_user(workerless_site.site, owner.name)
    arguments = user, board, Details(method="Long"), [NamedFile("p.npz", board.sample_path)]
    long_ids = [
        submission_service.submit_files(workerless_site.site, *arguments).id for _ in range(2)
    ]
    monkeypatch.undo()
    for submission_id in long_ids:
        block_submission_file(workerless_site, submission_id)
    workerless_site.start_worker()
    wait_until(lambda: owner.get_report(long_ids[0])["status"] == "running")
    assert owner.submit_predictions(board)["status"] == "done"
    assert owner.get_report(long_ids[1])["status"] == "queued"


def test_broker_wakes_worker_without_polling(workerless_site, board, owner):
    disable_polling = (
        "from motionboard.worker.service import Worker; Worker._poll_jobs = lambda _: 0"
    )
    workerless_site.spawn_process(
        [
            sys.executable,
            "-c",
            f"{disable_polling}; from motionboard.cli import main; main()",
            "worker",
        ]
    )
    for _ in range(2):
        assert owner.submit_predictions(board)["status"] == "done"
        workerless_site.wait_until_idle()


@on_postgres
def test_scoring_survives_redis_outage_and_notifications_resume(stopped_site, board, owner):
    stopped_site.redis.stop()
    stopped_site.start_server()
    worker = stopped_site.start_worker()
    submission_ids = [owner.submit_predictions(board)["id"]]
    with redis.Redis(port=stopped_site.redis.port) as broker:
        for _ in range(2):
            stopped_site.redis.start()
            wait_until(lambda: broker.info("clients")["blocked_clients"])
            broker.config_resetstat()
            submission_ids.append(owner.submit_predictions(board)["id"])
            wait_until(lambda: "cmdstat_lpush" in broker.info("commandstats"))
            wait_until(lambda: not broker.llen("motionboard:score"))
            stopped_site.redis.freeze()
            # Shorter than the broker's timeout, so an upload that blocks on the broker fails.
            owner.http.timeout = 8
            submission_ids.append(owner.enqueue_predictions(board))
            wait_until(lambda: list_evaluated_ids(stopped_site, owner) == submission_ids)
            stopped_site.redis.stop()
    worker.terminate()
    assert worker.wait(timeout=20) == 0


@on_postgres
def test_site_survives_postgres_restart(stopped_site, postgres, board, owner):
    stopped_site.start()
    assert owner.submit_predictions(board)["status"] == "done"
    postgres.stop()
    try:
        assert owner.http.get("/healthz").status_code == 503
        assert "database is unavailable" in owner.post_predictions(board).json()["detail"]
    finally:
        postgres.start()
    assert owner.submit_predictions(board)["status"] == "done"


@on_postgres
def test_misconfigured_processes_exit_without_damage(workerless_site, board, owner, tmp_path):
    assert (
        "DATABASE_URL is not set"
        in Installation(workerless_site.home).run_command("user", "add", "lab").stderr
    )
    submission_id = owner.enqueue_predictions(board)
    with Installation(
        **workerless_site.settings | {"home": tmp_path / "unmounted"}
    ) as misconfigured:
        assert misconfigured.start_worker().wait(timeout=30) == 1
        assert "MOTIONBOARD_HOME must be" in misconfigured.log_path.read_text()
        assert owner.get_report(submission_id)["status"] == "queued"
        workerless_site.start_worker()
        assert_scored_once(workerless_site, board, owner, submission_id)


def test_competing_workers_score_each_uncancelled_job_once(site, shared_board, shared_owner):
    board, owner = shared_board, shared_owner
    earlier_directories = set(site.home.glob("submissions/*"))
    submission_ids = [owner.enqueue_predictions(board) for _ in range(8)]
    assert (
        owner.call_api("POST", f"/submissions/{submission_ids.pop(1)}/cancel").json()["status"]
        == "cancelled"
    )
    assert [
        owner.get_report(submission_id)["queue_position"] for submission_id in submission_ids
    ] == [*range(1, 8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: runner.drain_queue(site.site, "score"), range(4)))
    assert list_evaluated_ids(site, owner) == submission_ids
    assert len(set(site.home.glob("submissions/*")) - earlier_directories) == 7


def test_lost_lease_records_nothing(site, shared_board, shared_owner):
    board, owner = shared_board, shared_owner
    submission_id = owner.enqueue_predictions(board)
    stale = leases.acquire_next_lease(site.site, "score")
    expire_leases(site)
    fresh = leases.acquire_next_lease(site.site, "score")
    assert runner.run_attempt(site.site, stale) == "dropped"
    assert (owner.get_report(submission_id)["status"], list_evaluated_ids(site, owner)) == (
        "running",
        [],
    )
    runner.run_attempt(site.site, fresh)
    runner.run_attempt(site.site, fresh)
    assert_scored_once(site, board, owner, submission_id)

    cancelled = owner.enqueue_predictions(board)
    lease = leases.acquire_next_lease(site.site, "score")
    owner.call_api("POST", f"/submissions/{cancelled}/cancel")
    runner.run_attempt(site.site, lease)
    assert (owner.get_report(cancelled)["status"], list_evaluated_ids(site, owner)) == (
        "cancelled",
        [submission_id],
    )


def test_status_and_scores_commit_together(site, shared_board, shared_owner):
    board, owner = shared_board, shared_owner
    submission_id = owner.enqueue_predictions(board)
    lease = leases.acquire_next_lease(site.site, "score")
    with pytest.raises(Exception, match=r"(?i)not.null"):
        commit_evaluation(site.site, lease, Evaluation(submission_id=submission_id))
    assert owner.get_report(submission_id)["status"] == "running"


def test_job_fails_with_reason_after_max_attempts(site, shared_board, shared_owner):
    board, owner = shared_board, shared_owner
    submission_id = owner.enqueue_predictions(board)
    get_stored_path(site, submission_id).unlink()
    for _ in range(job_queue.MAX_ATTEMPTS):
        assert owner.get_report(submission_id)["status"] == "queued"
        runner.run_attempt(site.site, acquire_without_delay(site))
    report = owner.get_report(submission_id)
    assert (report["status"], "fault on the server" in report["error"]) == ("failed", True)
    assert str(site.home) not in report["error"]


def test_cleanup_removes_only_stale_upload_directories(tmp_path):
    for name, age_hours in ("old", 7), ("recent", 0):
        (directory := tmp_path / "incoming" / name).mkdir(parents=True)
        os.utime(directory, (0, time.time() - 3600 * age_hours))
    remove_stale_directories(tmp_path)
    assert [path.name for path in tmp_path.glob("incoming/*")] == ["recent"]
