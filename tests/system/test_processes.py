"""Several web processes on one port: their metrics, their logs, and how they and workers stop."""

import json
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import select

from benchmarks.stack import is_responding, wait_until
from motionboard.evaluator.errors import MotionboardError
from motionboard.store import audit
from motionboard.store.jobs import leases
from motionboard.store.tables import Job
from motionboard.worker import runner
from tests.support.documentation import list_undocumented, read_docs
from tests.support.predictions import encode_npz, predict_damped, predict_each_scene
from tests.support.recovery import block_submission_file, is_alive
from tests.support.servers import PASSWORD, create_installation, find_descendants

METRICS_TOKEN = "only-opens-the-metrics"


@pytest.fixture
def site(request, tmp_path):
    settings = {"log_format": "json", "metrics_token": METRICS_TOKEN}
    with create_installation(request, "embedded", tmp_path, **settings) as site:
        yield site


def read_metrics(site):
    response = httpx2.get(
        f"{site.url}/metrics", headers={"Authorization": f"Bearer {METRICS_TOKEN}"}
    )
    return {
        (sample.name.removeprefix("motionboard_"), *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(response.raise_for_status().text)
        for sample in family.samples
    }


def read_log(site):
    return [json.loads(line) for line in site.log_path.read_text().splitlines()]


@contextmanager
def suspend_process(process):
    """Suspend `process`, so that the other web process gets every new connection."""
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def test_two_web_processes_share_state_and_metrics(site, synthetic_benchmark):
    board, admin = site.add_benchmark(synthetic_benchmark), site.create_account(admin=True)
    parent = site.start_server("--processes", "2", "--no-worker")
    web_processes = find_descendants(parent, "--listener")
    assert len(web_processes) == 2
    path = f"/api/v1/benchmarks/{board.name}/leaderboard"

    def check_entry_visibility():
        for other in web_processes:
            with suspend_process(other):
                first, second = (httpx2.get(site.url + path, timeout=60).json() for _ in range(2))
            assert first == second
            yield any(row["method"] == "Method" for row in first["entries"])

    assert list(check_entry_visibility()) == [False, False]
    submission_id = admin.enqueue_predictions(board)
    runner.drain_queue(site.site, "score")
    assert list(check_entry_visibility()) == [True, True]
    admin.call_api("POST", f"/submissions/{submission_id}/withdraw")
    assert list(check_entry_visibility()) == [False, False]

    request_count_key = (
        "request_seconds_count",
        "/api/v1/benchmarks/{name}/leaderboard",
        "200",
        "GET",
    )
    wait_until(lambda: read_metrics(site)[request_count_key] == 12)
    web_processes[0].kill()
    wait_until(lambda: set(find_descendants(parent, "--listener")) - set(web_processes))
    assert read_metrics(site)[request_count_key] == 12

    metrics_directory = Path(web_processes[1].environ()["PROMETHEUS_MULTIPROC_DIR"])
    final_processes = find_descendants(parent, "--listener")
    parent.kill()
    wait_until(lambda: not any(is_alive(item.pid) for item in final_processes))
    assert not metrics_directory.exists()


def test_sigterm_completes_an_upload_and_a_long_poll(site, synthetic_benchmark):
    board, admin = site.add_benchmark(synthetic_benchmark), site.create_account(admin=True)
    parent = site.start_server("--processes", "2", "--no-worker")
    first = admin.enqueue_predictions(board)
    form = httpx2.Request(
        "POST",
        f"{site.url}/api/v1/benchmarks/{board.name}/submissions",
        data={"method": "Late"},
        files={"files": ("late.npz", encode_npz(predict_each_scene(board, predict_damped)))},
    )
    body, listener_closed = form.read(), threading.Event()

    def send_body_in_halves():
        yield body[: len(body) // 2]
        assert listener_closed.wait(60)
        yield body[len(body) // 2 :]

    with (
        socket.create_connection(("127.0.0.1", site.port), 30) as poll,
        ThreadPoolExecutor() as pool,
    ):
        head = f"Host: here\r\nAuthorization: Bearer {admin.token}\r\n\r\n"
        # The server starts on the second, pipelined request once it has answered the first.
        for query in "", "?wait=55":
            poll.sendall(f"GET /api/v1/submissions/{first}{query} HTTP/1.1\r\n{head}".encode())
        responses = poll.recv(2**16)
        upload = pool.submit(
            admin.http.post, form.url, content=send_body_in_halves(), headers=form.headers
        )
        wait_until(lambda: [file for file in site.home.glob("incoming/*/*") if file.stat().st_size])
        parent.send_signal(signal.SIGTERM)
        responses += poll.makefile("rb").read()
        assert responses.count(b"200 OK") == responses.count(b'"status":"queued"') == 2
        wait_until(lambda: not is_responding(f"{site.url}/healthz"))
        listener_closed.set()
        assert upload.result().status_code == 202
    assert parent.wait(30) == 0
    assert [line for line in read_log(site) if line["level"] != "INFO"] == []


def test_stopped_worker_releases_its_job_and_no_secret_is_logged(site, synthetic_benchmark):
    board, admin, user = (
        site.add_benchmark(synthetic_benchmark),
        site.create_account(admin=True),
        site.create_account(),
    )
    site.start_server("--no-worker")
    submission_id = admin.enqueue_predictions(board)
    assert "No worker serves the score queue" in admin.http.get("/admin/queue").text
    assert read_metrics(site)["jobs", "score", "waiting"] >= 1
    unblock = block_submission_file(site, submission_id)
    worker = site.start_worker("--queue", "score")

    def list_running_jobs():
        running_jobs = admin.call_api("GET", "/queue").json()["running"]
        return [job for job in running_jobs if job["submission_id"] == submission_id]

    [job] = wait_until(list_running_jobs)
    [registered_worker] = wait_until(lambda: admin.call_api("GET", "/queue").json()["workers"])
    assert job["worker"] == registered_worker["name"] == f"{socket.gethostname()}:{worker.pid}"
    assert (read_metrics(site)["workers", "score"], read_metrics(site)["workers", "train"]) == (
        1,
        0,
    )
    worker.terminate()

    secret = "not-for-the-log"
    site.visitor.http.post("/login", data={"name": user.name, "password": PASSWORD})
    site.visitor.http.post("/login", data={"name": secret, "password": secret})
    for path in f"/{secret}", f"/submissions/{secret}", f"/static/{secret}":
        site.visitor.http.request("PATCH", path, params={"code": secret})
    assert [item.http.get("/metrics").status_code for item in (site.visitor, user, admin)] == [
        401,
        403,
        200,
    ]
    assert user.call_api("GET", "/queue").status_code == 403
    assert secret not in str(read_metrics(site))

    assert worker.wait(30) == 0
    unblock()
    with site.site.open_read_session() as session:
        job_row = session.scalars(select(Job).where(Job.submission_id == submission_id)).one()
    assert (job_row.lease_token, job_row.attempts) == (None, 0)
    assert admin.call_api("GET", "/queue").json()["workers"] == []
    lines = read_log(site)
    assert [line["event"] for line in lines if line.get("submission") == submission_id] == [
        "job.claimed",
        "job.given_back",
    ]
    assert {"/login", "none"} <= {line.get("route") for line in lines}
    for sensitive_value in secret, PASSWORD, METRICS_TOKEN, admin.token, user.token:
        assert sensitive_value not in site.log_path.read_text()


@pytest.mark.parametrize("stopped_site", ["postgres"], indirect=True)
def test_admins_manage_the_queue_and_metrics_survive_a_database_outage(
    stopped_site, postgres, synthetic_benchmark
):
    stopped_site.environment["MOTIONBOARD_METRICS_TOKEN"] = METRICS_TOKEN
    stopped_site.start_server("--no-worker")
    board, admin = (
        stopped_site.add_benchmark(synthetic_benchmark),
        stopped_site.create_account(admin=True),
    )
    failed, running = admin.enqueue_predictions(board), admin.enqueue_predictions(board)
    leases.record_failure(
        stopped_site.site,
        leases.acquire_next_lease(stopped_site.site, "score"),
        MotionboardError("<Broken>"),
    )
    leases.acquire_next_lease(stopped_site.site, "score")
    before = read_metrics(stopped_site)
    assert before["server_faults",] == before["jobs", "running", "score"] == 1
    metric_names = {name[0] for name in before if not name[0].startswith("request_seconds")}
    assert list_undocumented([f"`{name}`" for name in metric_names], read_docs("operating")) == []

    page_html = admin.http.get("/admin/queue").text
    assert "&lt;Broken&gt;" in page_html
    actions = re.findall(r'action="(/submissions/[^"]+)"', page_html)
    assert actions == [f"/submissions/{running}/cancel", f"/submissions/{failed}/rescore"]
    assert [admin.http.post(action).status_code for action in actions] == [303, 303]
    assert [event.action for event in audit.list_events(stopped_site.site, limit=2)] == [
        "rescore",
        "cancel",
    ]
    after = read_metrics(stopped_site)
    assert after["server_faults",] == after["jobs", "running", "score"] == 0

    postgres.stop()
    try:
        assert (after["database_up",], read_metrics(stopped_site)["database_up",]) == (1, 0)
    finally:
        postgres.start()
