"""Training runs on a site, and from the command line."""

import signal
import statistics

import psutil
import pytest
from sqlalchemy import select

from benchmarks.stack import kill_process_group, wait_until
from motionboard import Client
from motionboard.store.tables import Job
from tests.support import checkpoints
from tests.support.recovery import is_alive
from tests.support.servers import find_descendants, run_in_process

embedded = pytest.mark.parametrize("server", ["embedded"], indirect=True)
on_postgres = pytest.mark.parametrize("server", ["postgres"], indirect=True)

MODEL = "socialtgcn.paper-no-social"
EPOCHS = 16


@pytest.fixture
def board(server, tiny_benchmark):
    return server.add_benchmark(tiny_benchmark)


def start_run(admin, board, seeds=(10,), model=MODEL, **settings):
    request = {"model": model, "seeds": seeds, "settings": {"batch_size": 2} | settings}
    response = admin.call_api("POST", f"/benchmarks/{board.name}/runs", json=request)
    assert response.status_code == 202, response.text
    return response.json()["id"]


def wait_for_run(admin, run_id, condition):
    def get_matching_run():
        run = admin.call_api("GET", f"/runs/{run_id}").json()
        return condition(run) and run

    return wait_until(get_matching_run, 120, interval_s=0.1)


def has_ended(run):
    return run["status"] not in ("queued", "running")


def has_finished_epoch(run):
    return run["progress"] and run["progress"][0]["history"]


def list_training_children(process):
    return find_descendants(process, "motionboard.worker.training.child")


@on_postgres
@pytest.mark.usefixtures("forked_children")
def test_finished_run_is_the_reference_until_a_better_one_finishes(
    server, board, admin, owner, tmp_path
):
    first = wait_for_run(admin, start_run(admin, board, (3, 4), epochs=1), has_ended)
    assert (first["status"], first["fraction_done"]) == ("done", 1)
    assert owner.get_reference_ids(board)[MODEL] == first["submission_id"]
    entry = server.visitor.get_report(first["submission_id"])
    assert (entry["verified"], entry["reference"], entry["run_id"]) == (True, True, first["id"])

    # Each seed's weights, submitted as any checkpoint, give the mean and its spread.
    path = f"/runs/{first['id']}/weights"
    assert owner.call_api("GET", path).status_code == 403
    assert admin.call_api("GET", path, params={"seed": 5}).status_code == 404
    files = [
        {"w.safetensors": admin.call_api("GET", path, params={"seed": s}).content} for s in (3, 4)
    ]
    by_seed = [owner.upload_files(board, file)["scores"][6]["value"] for file in files]
    assert entry["scores"][6]["value"] == pytest.approx(statistics.mean(by_seed))
    assert entry["scores"][6]["spread"] == pytest.approx(statistics.stdev(by_seed))
    assert entry["scores"][6]["spread"] > 0
    assert (
        "Standard deviation over seeds" in server.visitor.http.get(f"/benchmarks/{board.name}").text
    )

    diverged = wait_for_run(admin, start_run(admin, board, epochs=3, learning_rate=1e6), has_ended)
    assert (diverged["status"], "diverged" in diverged["error"]) == ("failed", True)
    assert owner.get_reference_ids(board)[MODEL] == first["submission_id"]
    assert owner.call_api("GET", f"/runs/{diverged['id']}").status_code == 404
    assert "is unchanged" in admin.http.get(f"/runs/{diverged['id']}").text

    output = tmp_path / "later.safetensors"
    command = "train", MODEL, board.name, "--epochs", 1, "-o", output, "--server", server.url
    assert "Only admins" in run_in_process(server, *command, token=owner.token).stderr
    assert "epoch 1: loss" in run_in_process(server, *command, token=admin.token).stderr
    later, _, earlier = (
        r for r in admin.call_api("GET", "/runs").json() if r["benchmark"] == board.name
    )
    reports = [admin.call_api("GET", f"/runs/{run['id']}").json() for run in (earlier, later)]
    best = min(reports, key=lambda report: report["validation_mm"])
    assert owner.get_reference_ids(board)[MODEL] == best["submission_id"]
    assert (earlier["seeds"], earlier["settings"]["epochs"]) == ([3, 4], 1)
    assert output.read_bytes() == admin.call_api("GET", f"/runs/{later['id']}/weights").content
    Client(server.url, admin.token, progress=False).weights(first["id"], output)
    assert output.read_bytes() == files[0]["w.safetensors"]
    assert not list(server.home.glob("submissions/*/*resume*"))


@embedded
def test_run_blocks_no_other_job_and_stops_when_cancelled(server, board, admin, owner):
    running_id, queued_id = (start_run(admin, board, epochs=10_000) for _ in range(2))
    running = wait_for_run(admin, running_id, has_finished_epoch)
    assert running["seconds_left"] > 60
    assert admin.call_api("GET", f"/runs/{queued_id}").json()["queue_position"] == 1
    # Its board's motion is not open.
    assert owner.call_api("GET", f"/runs/{running_id}").status_code == 404
    assert [f"/runs/{running_id}" in account.http.get("/").text for account in (owner, admin)] == [
        False,
        True,
    ]
    assert owner.submit_predictions(board)["status"] == "done"
    assert (
        owner.upload_files(board, {"model.onnx": checkpoints.build_zero_velocity_graph()})["status"]
        == "done"
    )

    assert owner.call_api("POST", f"/runs/{running_id}/cancel").status_code == 403
    for run_id in queued_id, running_id:
        assert admin.call_api("POST", f"/runs/{run_id}/cancel").json()["status"] == "cancelled"
    assert admin.call_api("POST", f"/runs/{running_id}/cancel").status_code == 409
    wait_until(lambda: not list_training_children(psutil.Process()), 20)
    assert MODEL not in owner.get_reference_ids(board)


@embedded
def test_invalid_request_starts_no_run(server, board, admin):
    path, before = f"/benchmarks/{board.name}/runs", admin.call_api("GET", "/runs").json()
    for request, cause in [
        ({"model": "unicycle"}, "There is no model"),
        ({"model": "hri", "settings": {"epochs": -1}}, "epochs must be"),
        ({"model": "hri", "epochs": 1}, "epochs: Extra inputs"),
    ]:
        response = admin.call_api("POST", path, json=request)
        assert (response.status_code, cause in response.json()["detail"]) == (422, True)
    assert admin.call_api("GET", "/runs").json() == before


@pytest.mark.parametrize("stopped_site", ["postgres"], indirect=True)
@pytest.mark.usefixtures("forked_children")
def test_run_resumes_after_its_worker_stops_or_dies(
    workerless_site, tiny_benchmark, fork_socket_link, fork_socket_path
):
    board = workerless_site.add_benchmark(tiny_benchmark)
    admin = workerless_site.create_account(admin=True)
    run_id = start_run(admin, board, epochs=EPOCHS)
    worker = workerless_site.start_worker("--queue", "train")
    wait_for_run(admin, run_id, has_finished_epoch)
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(timeout=20) == 0
    released = admin.call_api("GET", f"/runs/{run_id}").json()
    with workerless_site.site.open_read_session() as session:
        assert (released["status"], session.scalar(select(Job.attempts))) == ("queued", 0)

    # The child that must exit with its killed worker is a real descendant.
    fork_socket_link.unlink()
    worker, step = workerless_site.start_worker("--queue", "train"), released["progress"][0]["step"]

    def has_advanced(run):
        # During validation, both steps of an epoch are reported but not yet saved.
        [progress] = run["progress"]
        return step + 2 < progress["step"] < 2 * (len(progress["history"]) + 1)

    before = wait_for_run(admin, run_id, has_advanced)
    [child] = list_training_children(worker)
    kill_process_group(worker)
    wait_until(lambda: not is_alive(child.pid), 10)
    fork_socket_link.symlink_to(fork_socket_path)
    later = start_run(admin, board, epochs=10_000)
    workerless_site.start_worker()
    steps = []
    after = wait_for_run(
        admin, run_id, lambda run: steps.append(run["progress"][0]["step"]) or has_ended(run)
    )
    # It loses at most the step that it had taken since its last epoch.
    assert before["progress"][0]["step"] - 1 <= min(steps) < 2 * EPOCHS
    assert (after["status"], len(after["progress"][0]["history"])) == ("done", EPOCHS)
    assert admin.get_reference_ids(board)[MODEL] == after["submission_id"]
    assert admin.call_api("GET", f"/runs/{later}").json()["status"] == "running"


@pytest.mark.parametrize("stopped_site", ["embedded"], indirect=True)
@pytest.mark.usefixtures("forked_children")
def test_train_command_changes_site_only_with_reference_option(
    workerless_site, tiny_benchmark, tmp_path
):
    board, _ = (
        workerless_site.add_benchmark(tiny_benchmark),
        workerless_site.create_account(admin=True),
    )
    command = "train", MODEL, board.name, "--epochs", 1, "--set", "batch_size=2"
    assert "Specify a destination" in run_in_process(workerless_site, *command).stderr
    assert (
        "not a writable directory"
        in run_in_process(workerless_site, *command, "-o", tmp_path / "none" / "w").stderr
    )
    (directory := tmp_path / "out").mkdir()
    trained = run_in_process(
        workerless_site, *command, "--seed", 1, "--seed", 2, "-o", directory / "w.safetensors"
    )
    assert trained.returncode == 0, trained.stderr
    assert sorted(file.name for file in directory.iterdir()) == [
        f"w-seed-{n}.safetensors" for n in (1, 2)
    ]
    assert MODEL not in workerless_site.visitor.get_reference_ids(board)
    assert (
        "is now the reference entry"
        in run_in_process(workerless_site, *command, "--reference").stdout
    )
    assert MODEL in workerless_site.visitor.get_reference_ids(board)
