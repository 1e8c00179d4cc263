"""Resumable uploads and retention, through real servers, the client and Chromium."""

import hashlib
import os
import shutil
import socket
import time
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import httpx2
import numpy as np
import pytest
from playwright.sync_api import expect

from benchmarks.stack import kill_process_group, wait_until
from motionboard import Client, MotionboardError
from motionboard.client import upload as client_upload
from motionboard.client.retry import ServerUnavailable
from motionboard.evaluator.registry import PRESETS
from motionboard.evaluator.synthetic.archive import write_archive
from motionboard.store.accounts import tokens
from motionboard.store.errors import Conflict, Forbidden, InsufficientStorage, QuotaExceeded
from motionboard.store.files import submission_files
from motionboard.store.jobs import leases
from motionboard.store.jobs import queue as job_queue
from motionboard.store.maintenance.retention import Retention
from motionboard.store.site import Site
from motionboard.store.submissions import staging
from motionboard.store.tables import Evaluation, Job, Submission
from motionboard.store.uploads import cleanup as upload_cleanup
from motionboard.store.uploads import service as upload_service
from motionboard.store.uploads.parts import PartWriter
from motionboard.store.uploads.state import get_uploads_directory, read_state
from motionboard.worker.runner import drain_queue
from tests.support.predictions import encode_npy, encode_npz, predict_damped, predict_each_scene
from tests.support.servers import BACKENDS, PASSWORD, create_installation

MIB = 2**20
both_backends = pytest.mark.parametrize("installation", BACKENDS, indirect=True)


@pytest.fixture(scope="module")
def installation_factory(request, tmp_path_factory):
    with ExitStack() as stack:

        @cache
        def get_installation(backend):
            directory = tmp_path_factory.mktemp("idle")
            started = stack.enter_context(create_installation(request, backend, directory))
            started.process = started.start_server("--no-worker")
            return started

        yield get_installation


@pytest.fixture
def installation(request, installation_factory):
    """A site with no worker and an empty queue, whose server a test may restart."""
    yield (started := installation_factory(getattr(request, "param", "embedded")))
    while lease := leases.acquire_next_lease(started.site, "score"):
        job_queue.cancel_job(started.site, lease.subject)


def restart_server(started):
    kill_process_group(started.process)
    started.process = started.start_server("--no-worker")


@pytest.fixture(scope="module")
def large_benchmark(tmp_path_factory):
    """A benchmark whose predictions are large enough for clients to send them in parts."""
    directory = tmp_path_factory.mktemp("wide")
    write_archive(directory / "takes.npz", "h36m", test_frames=300)
    return PRESETS["h36m"].import_dataset(directory / "takes.npz", directory, "wide", sealed=False)


@pytest.fixture
def large_file(large_benchmark, tmp_path):
    shape = large_benchmark.scenes["all"].prediction_shape
    np.save(path := tmp_path / "p.npy", np.random.default_rng(0).random(shape, np.float32))
    assert 32e6 < path.stat().st_size < 60e6
    yield path
    path.unlink()


@pytest.fixture
def owner(installation):
    return installation.create_account()


@pytest.fixture
def board(installation, tiny_benchmark):
    return installation.add_benchmark(tiny_benchmark)


@pytest.fixture
def content(tiny_benchmark):
    return encode_npz(predict_each_scene(tiny_benchmark, predict_damped))


def post_upload(account, benchmark, size, name="p.npz", sha256=None, **fields):
    request = {"method": "Parts", "files": [{"name": name, "size": size, "sha256": sha256}]}
    return account.call_api("POST", f"/benchmarks/{benchmark.name}/uploads", json=request | fields)


def create_upload(*arguments, **fields):
    response = post_upload(*arguments, **fields)
    assert response.status_code == 201, response.text
    return f"/uploads/{response.json()['id']}"


def put_part(account, upload, data, offset=0, **query):
    return account.call_api(
        "PUT", f"{upload}/files/0", params={"offset": offset, **query}, content=data
    )


def list_received_bytes(account):
    return [upload["files"][0]["received"] for upload in account.call_api("GET", "/uploads").json()]


def get_upload_directory(started, upload):
    return get_uploads_directory(started.site) / upload.rpartition("/")[2]


def get_stored_path(started, report):
    with started.site.open_read_session() as session:
        [file] = submission_files.list_stored_files(
            started.site, session.get_one(Submission, report["id"])
        )
    return file.path


def assert_stored(started, report, content):
    digest = hashlib.sha256(content).hexdigest()
    assert [file["sha256"] for file in report["files"]] == [digest]
    assert hashlib.sha256(get_stored_path(started, report).read_bytes()).hexdigest() == digest


def zero_four_bytes(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(4))


@both_backends
def test_repeated_completion_creates_one_submission(installation, board, owner, content):
    admin = installation.create_account(admin=True)
    upload = create_upload(owner, board, len(content), sha256=hashlib.sha256(content).hexdigest())
    head, rest = content[:1000], content[1000:]
    assert put_part(owner, upload, head, crc32=zlib.crc32(head)).status_code == 200
    for verb, path in ("GET", ""), ("PUT", "/files/0"), ("POST", "/complete"), ("DELETE", ""):
        assert admin.call_api(verb, upload + path).status_code == 404
        assert installation.visitor.call_api(verb, upload + path).status_code == 401
    assert "from offset 1000" in put_part(owner, upload, head).text
    assert "damaged" in put_part(owner, upload, rest[::-1], 1000, crc32=zlib.crc32(content)).text
    assert put_part(owner, upload, rest + b"!", 1000, crc32=0).status_code == 413
    assert "is incomplete" in owner.call_api("POST", f"{upload}/complete").text
    assert list_received_bytes(owner) == [1000]

    # This process acts as a second web process.
    user = tokens.authenticate_api_token(installation.site, owner.token)
    part = PartWriter(
        installation.site, user, get_upload_directory(installation, upload).name, 0, 1000, None
    )
    part.write([content[1000:5000]])
    assert put_part(owner, upload, content[5000:], 5000).status_code == 200
    state = get_upload_directory(installation, upload) / "state.json"
    before_completing = state.read_bytes()
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(lambda _: owner.call_api("POST", f"{upload}/complete"), range(4)))
    # As if the server had died just after its commit.
    state.write_bytes(before_completing)
    responses.append(owner.call_api("POST", f"{upload}/complete"))
    [submission] = owner.call_api("GET", "/submissions").json()
    assert [response.json()["id"] for response in responses] == 5 * [submission["id"]]
    drain_queue(installation.site, "score")
    report = owner.get_report(submission["id"])
    assert report["status"] == "done"
    assert_stored(installation, report, content)


def test_invalid_upload_is_refused_at_creation(installation, board, owner, monkeypatch):
    assert post_upload(installation.visitor, board, 10).status_code == 401
    assert post_upload(owner, board, board.size_limit + 1).status_code == 413
    for invalid_fields in (
        {"method": "SocialTGCN"},
        {"privat": True},
        {"code_url": "x"},
        {"files": []},
    ):
        assert post_upload(owner, board, 10, **invalid_fields).status_code == 422
    first, second, *_ = [
        create_upload(owner, board, 10**7) for _ in range(upload_service.MAX_OPEN_UPLOADS)
    ]
    assert post_upload(owner, board, 10).status_code == 429
    assert owner.call_api("DELETE", first).status_code == 204
    create_upload(owner, board, 10**7)

    stale = read_state(get_upload_directory(installation, second))
    (stale.directory / "state.json").write_text(
        stale.model_copy(update={"saved_at": 0}).model_dump_json()
    )
    create_upload(owner, board, 10**7)
    assert owner.call_api("GET", second).status_code == 404

    # This would fit without the space reserved for the other uploads.
    usage = shutil.disk_usage(installation.home)._replace(free=150_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    request = upload_service.NewUpload(method="M", files=[{"name": "p.npz", "size": 10}])
    with pytest.raises(InsufficientStorage):
        upload_service.create_upload(
            installation.site,
            tokens.authenticate_api_token(installation.site, installation.create_account().token),
            board,
            request,
        )


@pytest.mark.parametrize("name", ["park.npy", "predictions.npz"])
def test_wrong_shape_is_refused_from_the_header(board, owner, name):
    park = np.zeros((1000, 3, 50, 17, 3), np.float32)
    invalid = encode_npy(park) if name == "park.npy" else encode_npz({"park": park})
    upload = create_upload(owner, board, len(invalid), name)
    for response in (
        put_part(owner, upload, invalid[:4096]),
        owner.call_api("POST", f"{upload}/complete"),
    ):
        assert response.status_code == 422
        assert "(1000, 3, 50, 17, 3)" in response.text
    assert list_received_bytes(owner) == []


def test_sha256_mismatch_creates_no_submission(board, owner, content):
    upload = create_upload(owner, board, len(content), sha256=64 * "0")
    put_part(owner, upload, content)
    assert "checksum" in owner.call_api("POST", f"{upload}/complete").text
    assert owner.call_api("GET", "/submissions").json() == []


def test_stalled_request_is_superseded_without_corruption(
    installation, large_benchmark, owner, large_file
):
    content = large_file.read_bytes()
    upload = create_upload(
        owner, installation.add_benchmark(large_benchmark), len(content), "p.npy"
    )
    with socket.create_connection(("127.0.0.1", installation.port), timeout=20) as stalled:
        head = f"PUT /api/v1{upload}/files/0 HTTP/1.1\r\nHost: x\r\nContent-Length: {9 * MIB}\r\n"
        stalled.sendall(f"{head}Authorization: Bearer {owner.token}\r\n\r\n".encode())
        stalled.sendall(content[: 5 * MIB])
        wait_until(lambda: list_received_bytes(owner)[0] > 3 * MIB)

        def send_the_rest():
            [offset] = list_received_bytes(owner)
            return put_part(owner, upload, content[offset:], offset).is_success

        wait_until(send_the_rest)
        stalled.sendall(bytes(4 * MIB))
        assert stalled.recv(12) == b"HTTP/1.1 409"
    assert (get_upload_directory(installation, upload) / "0").read_bytes() == content
    owner.call_api("DELETE", upload)


def test_cleanup_removes_only_abandoned_uploads(installation, board, owner):
    abandoned, fresh = (
        get_upload_directory(installation, create_upload(owner, board, 10)) for _ in range(2)
    )
    os.utime(abandoned, (0, 0))
    (stateless := fresh.with_name(32 * "0")).mkdir()
    (temporary_path := fresh / "state.json.part").touch()
    for directory in stateless, fresh:
        os.utime(directory, (0, time.time() - 60))
    upload_cleanup.remove_abandoned_uploads(Site(installation.site.settings))
    assert [path.exists() for path in (abandoned, stateless, temporary_path)] == [False] * 3
    assert (fresh / "0").exists()


def test_upload_rejected_by_rules_stays_open(installation, board, owner, content, monkeypatch):
    upload = create_upload(owner, board, len(content))
    put_part(owner, upload, content)
    user = tokens.authenticate_api_token(installation.site, owner.token)
    stored_before = set(installation.home.glob("submissions/*"))
    store_files = staging.Upload.store_files
    for error in QuotaExceeded, Forbidden, Conflict:

        def store_and_raise(self, error=error):
            store_files(self)
            raise error("Not now.")

        monkeypatch.setattr(staging.Upload, "store_files", store_and_raise)
        with pytest.raises(error):
            upload_service.complete_upload(
                installation.site, user, get_upload_directory(installation, upload).name
            )
        assert set(installation.home.glob("submissions/*")) == stored_before
    state = get_upload_directory(installation, upload) / "state.json"
    before_completing = state.read_bytes()
    report = owner.call_api("POST", f"{upload}/complete").json()

    # As if the server had died just after its commit, and the client had never come back.
    state.write_bytes(before_completing)
    os.link(get_stored_path(installation, report), state.with_name("0"))
    os.utime(state.parent, (0, time.time() - 60))
    upload_cleanup.remove_abandoned_uploads(Site(installation.site.settings))
    assert (list_received_bytes(owner), state.with_name("0").exists()) == ([], False)
    assert_stored(installation, report, content)


class HookedClient(Client):
    """Calls `hook` after each response."""

    def __init__(self, account, hook):
        super().__init__(account.installation.url, account.token, progress=False)
        self.hook, self.offsets = hook, []

    def call(self, verb, path, **request):
        response = super().call(verb, path, **request)
        if verb == "PUT":
            self.offsets.append(request["params"]["offset"])
        self.hook(self, path)
        return response


def test_client_retries_after_a_lost_response(installation, board, owner):
    posts = []

    def drop_first_response(_client, path):
        posts.append(path)
        if len(posts) == 1:
            raise ServerUnavailable("No answer.")

    report = HookedClient(owner, drop_first_response).submit(
        board.name, board.sample_path, method="M", wait=False
    )
    submission_ids = [item["id"] for item in owner.call_api("GET", "/submissions").json()]
    assert (len(posts), submission_ids) == (2, [report["id"]])


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(client_upload, "_PART_BYTES", 12 * MIB)


@both_backends
def test_client_resumes_after_server_is_killed_mid_write(
    installation, large_benchmark, large_file, small_parts
):
    owner, board = installation.create_account(), installation.add_benchmark(large_benchmark)
    content, offsets = large_file.read_bytes(), []

    def is_half_written():
        [upload] = owner.call_api("GET", "/uploads").json()
        return any(
            np.fromfile(
                get_upload_directory(installation, upload["id"]) / "0", np.uint8, 8, offset=14 * MIB
            )
        )

    def restart_midway(blocks):
        for number, block in enumerate(blocks):
            if number == 9:
                wait_until(is_half_written)
                restart_server(installation)
            yield block

    class InterruptedClient(Client):
        def call(self, verb, path, **request):
            if verb == "PUT":
                offsets.append(request["params"]["offset"] // MIB)
                request["content"] = (restart_midway if len(offsets) == 3 else iter)(
                    request["content"]
                )
            return super().call(verb, path, **request)

    report = InterruptedClient(installation.url, owner.token).submit(
        board.name, large_file, method="M", wait=False
    )
    assert offsets[:4] == [0, 1, 13, 13]
    assert_stored(installation, report, content)


def test_client_resumes_unless_the_file_changed(
    installation, large_benchmark, large_file, small_parts
):
    owner, board = (
        installation.create_account(admin=True),
        installation.add_benchmark(large_benchmark),
    )

    def submit(hook=lambda client, path: None, predictions=large_file):
        with HookedClient(owner, hook) as client:
            return client.submit(board.name, predictions, method="M", wait=False), client.offsets

    def interrupt(condition):
        def hook(client, path):
            if condition(client, path):
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            submit(hook)

    interrupt(lambda client, path: len(client.offsets) == 2)
    report, offsets = submit()
    assert offsets[0] == 13 * MIB
    assert_stored(installation, report, large_file.read_bytes())

    interrupt(lambda client, path: len(client.offsets) == 2)
    zero_four_bytes(large_file, 5 * MIB)
    report, offsets = submit()
    assert offsets[0] == 0
    assert_stored(installation, report, large_file.read_bytes())

    interrupt(lambda client, path: path.endswith("/complete"))
    assert submit()[1] == []
    assert len(owner.call_api("GET", "/submissions").json()) == 3
    assert list_received_bytes(owner) == []

    with pytest.raises(MotionboardError, match="changed while"):
        submit(
            lambda client, path: len(client.offsets) == 2 and zero_four_bytes(large_file, 6 * MIB)
        )

    arrays = {"all": np.load(large_file)}
    tracemalloc.start()
    submit(predictions=arrays)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * arrays["all"].nbytes


def test_full_disk_and_power_failure_corrupt_no_submission(installation, tiny_benchmark, content):
    owner, board = installation.create_account(), installation.add_benchmark(tiny_benchmark)
    intact, damaged = (create_upload(owner, board, len(content)) for _ in range(2))
    put_part(owner, intact, content[:1000])
    file = get_upload_directory(installation, intact) / "0"
    backup = file.rename(file.with_name("aside"))
    file.symlink_to("/dev/full")
    assert put_part(owner, intact, content[1000:], 1000).status_code == 507
    backup.replace(file)
    for upload, offset in (intact, 1000), (damaged, 0):
        assert put_part(owner, upload, content[offset:], offset).status_code == 200

    restart_server(installation)
    zero_four_bytes(get_upload_directory(installation, damaged) / "0", 10_000)
    assert "checksum" in owner.call_api("POST", f"{damaged}/complete").text
    assert_stored(installation, owner.call_api("POST", f"{intact}/complete").json(), content)


def test_browser_resumes_after_an_outage_and_a_reload(
    installation, browser, large_benchmark, large_file
):
    owner, board, offsets = (
        installation.create_account(),
        installation.add_benchmark(large_benchmark),
        [],
    )

    def record_offset(request):
        if request.method == "PUT":
            offsets.append(int(httpx2.URL(request.url).params["offset"]))

    def submit_form(method):
        page.goto(f"/benchmarks/{board.name}/submit")
        offsets.clear()
        page.set_input_files("[name=files]", large_file)
        page.get_by_label("Method name").fill(method)
        page.get_by_role("button", name="Upload and score").click()
        expect(page.locator("#progress-text")).to_contain_text(
            "Waiting for the server", timeout=20_000
        )

    with browser.new_context(base_url=installation.url) as context:
        context.request.post("/login", form={"username": owner.name, "password": PASSWORD})
        page = context.new_page()
        page.set_default_timeout(10_000)
        page.on("request", record_offset)
        network = context.new_cdp_session(page)
        network.send("Network.enable")
        network.send("Network.setBlockedURLs", {"urls": [f"*offset={9 * MIB}*"]})
        submit_form("First")
        zero_four_bytes(large_file, MIB + 4)
        submit_form("Changed")
        assert offsets[0] == 0
        submit_form("Resumed")
        assert offsets[0] == 9 * MIB
        network.send("Network.setBlockedURLs", {"urls": []})
        expect(page.locator("#status-text")).to_have_text("Number 1 in the queue", timeout=30_000)
        lease = leases.acquire_next_lease(installation.site, "score")
        leases.renew_lease(installation.site, lease, 0.25)
        expect(page.locator("#status-text")).to_have_text("Being scored: 25%")
    report = owner.get_report(lease.subject.id)
    assert report["method"] == "Resumed"
    assert_stored(installation, report, large_file.read_bytes())
    leases.release_lease(installation.site, lease)


def test_client_shows_scoring_progress(installation, owner, board, capsys):
    number = owner.enqueue_predictions(board)
    leases.renew_lease(
        installation.site, lease := leases.acquire_next_lease(installation.site, "score"), 0.25
    )
    with (
        Client(installation.url, owner.token) as client,
        pytest.raises(MotionboardError, match="still"),
    ):
        client.wait(number, timeout=0.1)
    leases.release_lease(installation.site, lease)
    assert "25%" in capsys.readouterr().err


@both_backends
def test_retention_deletes_only_large_expired_analysed_files(installation, tiny_benchmark):
    owner, board = (
        installation.create_account(admin=True),
        installation.add_benchmark(tiny_benchmark),
    )
    arrays = predict_each_scene(board, predict_damped)
    small, due, checkpoint, analysing = (
        owner.enqueue_predictions(board, predictions)
        for predictions in ({"park": arrays["park"]}, arrays, arrays, arrays)
    )
    drain_queue(installation.site, "score")
    reports = {number: owner.get_report(number) for number in (small, due, checkpoint, analysing)}
    evaluations = {number: r["provenance"]["evaluation_id"] for number, r in reports.items()}
    with installation.site.begin_transaction() as session:
        session.add(Job(evaluation_id=evaluations[analysing], queue="score"))
        session.get_one(Evaluation, evaluations[checkpoint]).cost = {"architecture": "onnx"}

    def create_retention(days):
        change = {
            "large_file_days": days,
            "large_file_mb": reports[due]["files"][0]["size"] / 1.1e6,
        }
        return Retention(Site(installation.site.settings.model_copy(update=change)))

    def run_and_list_deleted(retention):
        retention.delete_expired_files()
        return [
            number
            for number in reports
            if not get_stored_path(installation, reports[number]).exists()
        ]

    assert (
        run_and_list_deleted(create_retention(None))
        == run_and_list_deleted(create_retention(1))
        == []
    )
    assert run_and_list_deleted(immediate := create_retention(0)) == [due]
    drain_queue(installation.site, "score")
    with installation.site.begin_transaction() as session:
        session.add(Job(submission_id=analysing, queue="score", is_rescore=True))
    assert run_and_list_deleted(immediate) == [due]
    drain_queue(installation.site, "score")
    assert run_and_list_deleted(immediate) == [due, analysing]

    after = owner.get_report(due)
    assert after["files"][0].pop("deleted_at")
    assert after == reports[due]
    assert "deleted on" in owner.http.get(f"/submissions/{due}").text
    assert (
        owner.call_api("GET", f"/benchmarks/{board.name}/windows/park/0?id={due}").status_code
        == 200
    )
