"""Who may submit code, how it is accepted, and the levels and limits of a board."""

import html
import io
import socket
import tarfile
import zipfile

import numpy as np
import pytest
from sqlalchemy import delete, update

from motionboard import Client, Refusal
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.formats.code_package import ENTRY_FILE, open_package, pack_directory
from motionboard.store.boards.service import get_board, update_entries
from motionboard.store.challenges.visibility import get_submission
from motionboard.store.files.submission_files import list_stored_files
from motionboard.store.tables import Submission, WorkerRecord
from motionboard.worker import runner
from motionboard.worker.handlers.checkpoint_scoring import create_sandbox
from tests.support import checkpoints
from tests.support.challenges import set_rules
from tests.support.in_process_site import (
    create_logged_in_client,
    get_account_user,
    list_audit_actions,
    on_sqlite,
)
from tests.support.predictions import encode_npy
from tests.support.servers import create_empty_board, run_in_process

pytestmark = on_sqlite

ENTRY_SOURCE = """
def load_model(checkpoint_directory, device):
    return lambda observed: observed[:, :, [-1] * 25]
"""


@pytest.fixture
def board(site, tiny_benchmark):
    yield create_empty_board(site, tiny_benchmark)
    with site.site.begin_transaction() as session:
        session.execute(delete(WorkerRecord))


@pytest.fixture
def admin(site):
    return site.create_account(admin=True)


@pytest.fixture
def package(tmp_path):
    directory = tmp_path / "my-entry"
    for path, content in {
        ENTRY_FILE: ENTRY_SOURCE.encode(),
        "checkpoints/mean.npy": encode_npy(np.zeros((1, 18, 3))),
        f"modèles/{'long' * 30}.py": b"",
        ".env": b"TOKEN=secret",
        "venv/pyvenv.cfg": b"",
    }.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_bytes(content)
    return directory


PACKAGE_PATHS = ["checkpoints/mean.npy", f"modèles/{'long' * 30}.py", ENTRY_FILE]


def encode_tar(package):
    """Return a tar that starts with an array, like an archive of predictions."""
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for path in PACKAGE_PATHS:
            archive.add(package / path, path)
    return stream.getvalue()


def post_archive(account, board, content, name="entry.tar", **fields):
    path, files = f"/benchmarks/{board.name}/submissions", {"files": (name, content)}
    return account.call_api("POST", path, data={"method": "Code", **fields}, files=files)


def create_upload(account, board, size, **fields):
    request = {"method": "Code", "files": [{"name": "entry.tar", "size": size}], **fields}
    return account.call_api("POST", f"/benchmarks/{board.name}/uploads", json=request)


def load_submission(site, account, submission_id):
    return get_submission(site.site, get_account_user(site, account), submission_id)


def count_refusals(account, board):
    return account.call_api("GET", f"/benchmarks/{board.name}/quota").json()["refusals"]["used"]


def report_worker(site, name, **attributes):
    attributes |= {"device": "cpu", "version": "1", "free_disk_bytes": 1}
    with site.site.begin_transaction() as session:
        session.merge(WorkerRecord(name=name, queues=["infer"], attributes=attributes))


def test_code_needs_permission_and_its_refusal_uses_no_quota(site, board, admin, package):
    owner, content = site.create_account(), encode_tar(package)
    responses = (
        post_archive(owner, board, content),
        post_archive(owner, board, content, reproduce="true"),
        create_upload(owner, board, 10**8, code=True),
    )
    assert [(r.status_code, "an admin has allowed" in r.text) for r in responses] == [
        (403, True)
    ] * 3
    assert count_refusals(owner, board) == 0
    assert owner.call_api("PUT", f"/users/{owner.name}/code", json={"on": True}).status_code == 403

    run_in_process(site, "user", "allow-code", owner.name)
    accepted = post_archive(owner, board, content).json()
    assert (accepted["status"], accepted["reproduced"]) == ("queued", False)
    revocation = "user", "allow-code", owner.name, "--revoke", "--server", site.url
    run_in_process(site, *revocation, token=admin.token)
    assert post_archive(owner, board, content).status_code == 403
    assert list_audit_actions(site, owner.name)[1:] == [
        (None, "allow code"),
        (admin.name, "revoke code"),
    ]


def test_declared_code_is_refused_before_the_body_ends(site, board):
    head = (
        f"POST /api/v1/benchmarks/{board.name}/submissions HTTP/1.1\r\nHost: site\r\n"
        f"Authorization: Bearer {site.create_account().token}\r\nContent-Length: 400000000\r\n"
        "Content-Type: multipart/form-data; boundary=b\r\n\r\n"
        '--b\r\nContent-Disposition: form-data; name="code"\r\n\r\ntrue\r\n'
        '--b\r\nContent-Disposition: form-data; name="files"; filename="entry.zip"\r\n\r\n'
    )
    with socket.create_connection(("127.0.0.1", site.port), timeout=30) as connection:
        connection.sendall(head.encode() + bytes(3 * 2**20))
        assert connection.recv(12) == b"HTTP/1.1 403"


def test_code_is_refused_while_no_worker_has_a_sandbox(site, board, admin, package):
    report_worker(site, "first", sandbox_error="Landlock is missing.")
    response = post_archive(admin, board, encode_tar(package))
    assert (response.status_code, "Landlock is missing." in response.text) == (403, True)
    report_worker(site, "second")
    assert post_archive(admin, board, encode_tar(package)).status_code == 202


def test_resumable_upload_recognises_an_undeclared_package(site, board, admin, package):
    content = encode_tar(package)
    path = f"/uploads/{create_upload(admin, board, len(content)).json()['id']}"
    assert admin.call_api("PUT", f"{path}/files/0", content=content).status_code == 200
    assert load_submission(
        site, admin, admin.call_api("POST", f"{path}/complete").json()["id"]
    ).is_code


def test_zip_of_code_is_not_validated_as_predictions(site, board, admin, package, monkeypatch):
    monkeypatch.setattr(Benchmark, "size_limit", 100)
    pack_directory(package, stream := io.BytesIO())
    content = stream.getvalue()
    assert post_archive(admin, board, content, "entry.zip").status_code == 202

    files = [{"name": "entry.zip", "size": len(content)}]
    path = f"/uploads/{create_upload(admin, board, len(content), files=files).json()['id']}"
    assert admin.call_api("PUT", f"{path}/files/0", content=content).status_code == 200
    assert admin.call_api("POST", f"{path}/complete").is_success


def test_client_packs_a_directory_without_its_hidden_files(site, board, admin, package, tmp_path):
    client = Client(site.url, admin.token, progress=False)
    report = client.submit(board.name, package, method="Code", wait=False)
    [file] = list_stored_files(site.site, load_submission(site, admin, report["id"]))
    assert (file.name, zipfile.ZipFile(file.path).namelist()) == ("my-entry.zip", PACKAGE_PATHS)

    other = package.copy(tmp_path / "other") / ENTRY_FILE
    other.write_text(f"{ENTRY_SOURCE}\n")
    report = client.submit(
        board.name, [package, other.parent], method="Code", seeds=True, wait=False
    )
    assert [file["seed"] for file in report["files"]] == [1, 2]

    with pytest.raises(Refusal, match=f"There is no {ENTRY_FILE}"):
        client.submit(board.name, package / "checkpoints", method="Code", reproduce=True)
    with pytest.raises(MotionboardError, match="seed_count: needs `reproduce`"):
        client.submit(board.name, package, method="Code", seed_count=2)


def test_reproduction_refuses_an_archive_with_checkpoints(board, admin, package):
    response = post_archive(admin, board, encode_tar(package), reproduce="true")
    assert (response.status_code, "Expected source text only" in response.text) == (422, True)


def test_form_packs_a_chosen_directory(site, board, admin, package, browser):
    with browser.new_context(base_url=site.url) as context:
        cookies = create_logged_in_client(site, admin.name).http.cookies.items()
        context.add_cookies([{"name": n, "value": v, "url": site.url} for n, v in cookies])
        page = context.new_page()
        page.goto(f"/benchmarks/{board.name}/submit")
        page.locator("#directory").set_input_files(package)
        page.get_by_label("Method name").fill("Code")
        page.get_by_role("button", name="Upload and score").click()
        page.wait_for_url("/submissions/*")
        submission = load_submission(site, admin, int(page.url.rpartition("/")[2]))
    [file] = list_stored_files(site.site, submission)
    with tarfile.open(file.path) as archive, open_package([file]) as stored:
        assert archive.getnames() == PACKAGE_PATHS
        assert [bytes(source.read_all()) for source in stored.files.values()] == [
            (package / path).read_bytes() for path in PACKAGE_PATHS
        ]


@pytest.mark.usefixtures("forked_children")
def test_traceback_has_licensed_motion_only_for_an_account_with_access(site, board, admin, package):
    source = "def load_model(*_):\n    return lambda observed: {}[float(observed.sum())]\n"
    (package / ENTRY_FILE).write_text(source)
    owner = site.create_account()
    admin.call_api("PUT", f"/users/{owner.name}/code", json={"on": True})
    errors = []
    for account in admin, owner:
        submission_id = post_archive(account, board, encode_tar(package)).json()["id"]
        runner.drain_queue(site.site, "infer", device="cpu")
        errors.append(account.get_report(submission_id)["error"].rpartition("KeyError: ")[2])
    assert float(errors[0]) != float(errors[1])


@pytest.mark.usefixtures("forked_children")
def test_hidden_inputs_withhold_the_format_mistake_of_a_graph(site, board, admin):
    nodes, constants = checkpoints.build_zero_velocity_nodes("still")
    graph = checkpoints.build_graph(
        [*nodes, checkpoints.build_node("Gather", "still order", "y", axis=3)],
        [*constants, checkpoints.build_constant("order", np.roll(np.arange(18), 5))],
    )
    for is_hidden, expected in (False, "Use p[..., "), (True, "The details are withheld"):
        set_rules(admin, board, inputs_hidden=is_hidden)
        submission_id = post_archive(admin, board, graph, name="model.onnx").json()["id"]
        runner.drain_queue(site.site, "infer", device="cpu")
        assert expected in admin.get_report(submission_id)["error"]


def test_traceback_is_shown_as_text(site, board, admin, package):
    submission_id = post_archive(admin, board, encode_tar(package)).json()["id"]
    traceback = '  File "model.py", line 3, in <module>\nValueError: <b>'
    failure = {"status": "failed", "error": f"The code failed.\n{traceback}"}
    with site.site.begin_transaction() as session:
        session.execute(update(Submission).filter_by(id=submission_id).values(failure))
    block = admin.http.get(f"/submissions/{submission_id}").text.partition('"Traceback">')[2]
    assert html.unescape(block.partition("<")[0]) == traceback


def test_level_filter_applies_before_the_latest_result_is_selected(site, board, admin):
    owner = site.create_account()
    reproduced, verified, latest = (owner.enqueue_predictions(board) for _ in range(3))
    runner.drain_queue(site.site, "score")
    board_id = get_board(site.site, board).id
    with site.site.begin_transaction() as session:
        is_model = Submission.id.in_([reproduced, verified])
        is_reproduced = Submission.id == reproduced
        update_entries(session, board_id, is_model, verified=True, reproduced=is_reproduced)

    def list_rows(**query):
        entries = owner.get_leaderboard(board, **query)["entries"]
        return [(entry["submission_id"], entry["level"]) for entry in entries]

    assert list_rows() == [(latest, "predictions")]
    assert list_rows(level="verified") == list_rows(verified=True) == [(verified, "verified")]
    assert list_rows(level="reproduced") == [(reproduced, "reproduced")]
    assert list_rows(level="reference") == []
    assert [owner.get_report(n)["reproduced"] for n in (reproduced, verified)] == [True, False]
    export = owner.call_api(
        "GET", f"/benchmarks/{board.name}/leaderboard?level=reproduced&format=csv"
    )
    assert [",reproduced," in line for line in export.text.splitlines()] == [False, True]
    assert "Reproduced and Reference entries" in owner.http.get(f"/benchmarks/{board.name}").text

    set_rules(admin, board, inputs_hidden=True)
    assert list_rows() == [(verified, "verified")]
    assert "Expected a checkpoint or a code package" in owner.post_predictions(board).text
    set_rules(admin, board, required_level="reproduced")
    assert set_rules(admin, board, verified_only=True)["required_level"] == "reproduced"
    assert list_rows(level="verified") == [(reproduced, "reproduced")]
    assert "the site trains itself" in create_upload(owner, board, 10**8).text
    assert count_refusals(owner, board) == 0


def test_board_limits_reach_the_sandbox_and_the_page(site, board, admin, package):
    options = "--memory-mb=1234", "--seconds-per-window=0.5", "--disk-mb=7"
    assert run_in_process(site, "rules", board.name, *options).returncode == 0
    assert "memory_mb" in run_in_process(site, "rules", board.name, "--memory-mb=5").stderr
    set_rules(admin, board, seconds_per_window=None)
    submission_id = post_archive(admin, board, encode_tar(package)).json()["id"]
    submission = load_submission(site, admin, submission_id)
    limits = create_sandbox(site.site, board, submission, "cpu", None).limits
    default_s = site.site.settings.code_limits.seconds_per_window
    assert (limits.memory_mb, limits.disk_mb, limits.seconds_per_window) == (1234, 7, default_s)

    report_worker(site, "first", libraries={"numpy": "2.1", "einops": "0.8"})
    report_worker(site, "second", libraries={"numpy": "2.2"})
    runtime = site.visitor.call_api("GET", f"/benchmarks/{board.name}/runtime").json()
    assert runtime["libraries"] == {"numpy": ["2.1", "2.2"]}
    assert runtime["checkpoint_limits"]["device_memory_mb"] == 1234
    page = site.visitor.http.get(f"/benchmarks/{board.name}/data").text
    assert ("1,234" in page, "2.1 or 2.2" in page) == (True, True)
