"""The command line and the Python client."""

import json
import re
import signal
import threading

import numpy as np
import pytest

import motionboard
from benchmarks.stack import find_free_port, kill_process_group
from tests.support.forked_commands import ForkingInstallation
from tests.support.predictions import predict_damped, predict_each_scene, score_predictions
from tests.support.servers import PASSWORD, Account, run_in_process


def index_scores(scores):
    return {(s["scene"], s["metric"], s["horizon_ms"]): s["value"] for s in scores}


def assert_fails(run, cause):
    assert run.returncode != 0
    assert cause in run.stderr
    assert "Traceback" not in run.stderr
    assert run.stdout == ""


@pytest.fixture
def installation(tmp_path):
    with ForkingInstallation(tmp_path / "home") as forking_installation:
        yield forking_installation


def test_import_inputs_score_and_submit_work_without_a_server(
    installation, raw_directory, synthetic_benchmark, tmp_path
):
    imported = installation.run_command(
        "import", "mi-motion", raw_directory, "--name", "mine", "--no-sealed"
    )
    assert "100%" in imported.stderr
    assert synthetic_benchmark.data_hash in imported.stdout
    assert "Not sealed: " in imported.stdout
    run_in_process(
        installation, "inputs", "mine", "--split", "validation", "-o", tmp_path / "v.npz"
    )
    assert np.load(tmp_path / "v.npz")["park.future"].shape[1:] == (3, 25, 18, 3)

    expected = score_predictions(synthetic_benchmark, synthetic_benchmark.sample_path).scores
    printed = json.loads(
        installation.run_command("score", "mine", synthetic_benchmark.sample_path, "--json").stdout
    )
    assert index_scores(printed["scores"]) == pytest.approx(index_scores(expected))
    table = run_in_process(installation, "score", "mine", synthetic_benchmark.sample_path).stdout
    assert "Host's own data" in table
    assert re.search(rf"park +{expected[0]['value']:.1f} ", table)
    command = "score", "mine", synthetic_benchmark.sample_path, "--all"
    assert "ajpe (mm)" not in table
    assert "ajpe (mm)" in run_in_process(installation, *command).stdout

    assert_fails(
        run_in_process(
            installation, "submit", "mine", synthetic_benchmark.sample_path, "--method", "M"
        ),
        "no admin yet",
    )
    installation.run_command("user", "add", "host", "--admin")
    run = installation.run_command(
        "submit", "mine", synthetic_benchmark.sample_path, "--method", "M", "--json"
    )
    assert index_scores(json.loads(run.stdout)["scores"]) == pytest.approx(index_scores(expected))


def test_output_escapes_characters_that_the_pipe_cannot_encode(
    installation, tiny_benchmark, tmp_path
):
    installation.forks_commands = False
    installation.environment["PYTHONIOENCODING"] = "cp932"
    run = installation.run_command(
        "predict", "zero-velocity", tiny_benchmark.get_download_path(), "-o", tmp_path / "a·b.npz"
    )
    assert (run.returncode, run.stdout[-11:]) == (0, "a\\xb7b.npz\n")


def test_errors_state_their_cause(installation, raw_directory, synthetic_benchmark, tmp_path):
    imported = run_in_process(installation, "import", "mi-motion", raw_directory, "--name", "mine")
    assert "Sealed: no test input contains ground truth" in imported.stdout
    unreachable_url = f"http://127.0.0.1:{find_free_port()}"
    for arguments, cause in [
        (["score", "other", synthetic_benchmark.sample_path], "Benchmarks here: mine"),
        (["score", "mine", tmp_path / "absent.npy"], "no file"),
        (["score", "mine", synthetic_benchmark.sample_path], "number of windows"),
        (["inputs", "mine", "-o", tmp_path / "absent/x.npz"], "No such file"),
        (
            ["inputs", "mine", "-o", tmp_path / "x.npz", "--server", unreachable_url],
            "No answer from",
        ),
        (
            [
                "submit",
                "mine",
                synthetic_benchmark.sample_path,
                "--method",
                "M",
                "--server",
                "here",
            ],
            "http://",
        ),
        (["import", "mi-motion", raw_directory, "--name", "real", "--official"], "not the whole"),
        (["user", "allow", "nobody", "mine"], "no user named"),
    ]:
        assert_fails(run_in_process(installation, *arguments), cause)
    for name, value, cause in [
        ("SCORES_PER_DAY", "many", "MOTIONBOARD_SCORES_PER_DAY"),
        ("DATABASE_URL", f"postgresql://a:secret@127.0.0.1:{find_free_port()}/b", "The database"),
    ]:
        broken = ForkingInstallation(installation.home, **{name: value})
        assert_fails(run := broken.run_command("serve"), cause)
        assert "secret" not in run.stderr


@pytest.mark.parametrize("server", ["postgres"], indirect=True)
def test_commands_work_against_a_server(server, board, admin, tmp_path):
    def run_remote_command(*arguments, token, text="", run=run_in_process):
        client_installation = ForkingInstallation(tmp_path / "unused")
        return run(client_installation, *arguments, "--server", server.url, token=token, stdin=text)

    name = f"lab-{board.name}"
    token = run_remote_command("user", "add", name, token=admin.token).stdout.splitlines()[-1]
    assert_fails(
        run_remote_command("inputs", board.name, "-o", tmp_path / "i.npz", token=token), "licensed"
    )
    run_remote_command("user", "allow", name, board.name, token=admin.token)
    run_remote_command("inputs", board.name, "-o", tmp_path / "i.npz", token=token)
    assert (tmp_path / "i.npz").read_bytes() == board.get_download_path().read_bytes()

    submit = "submit", board.name, board.sample_path, "--method", "From a shell"
    run = run_remote_command(*submit, token=token, run=ForkingInstallation.run_command)
    assert ("Uploading" in run.stderr, "gjpe (mm)" in run.stdout) == (True, True)
    assert run.stdout.startswith(
        score_predictions(board, board.sample_path).format_text().split("\n\nScored")[0]
    )
    assert server.visitor.get_ranking(board) == [(1, "From a shell")]
    assert_fails(
        run_remote_command("submit", board.name, tmp_path / "i.npz", "--method", "M", token=token),
        "holds the inputs",
    )
    assert_fails(
        run_remote_command("submit", board.name, board.sample_path, "--method", "M", token=""),
        "API token",
    )

    run_remote_command(
        "user", "password", name, "--password-stdin", token=admin.token, text=f"{PASSWORD}\n"
    )
    form = {"username": name, "password": PASSWORD}
    assert Account(server).http.post("/login", data=form).status_code == 303
    assert not (tmp_path / "unused").exists()


@pytest.mark.parametrize("server", ["embedded"], indirect=True)
def test_client_submits_arrays_and_raises_refusals(server, board, owner):
    predictions = predict_each_scene(board, predict_damped)
    with motionboard.Client(server.url, owner.token, progress=False) as client:
        submission = client.submit(board.name, predictions, method="From Python")
        assert index_scores(submission["scores"]) == pytest.approx(
            index_scores(score_predictions(board, predictions).scores)
        )
        assert client.leaderboard(board.name, scene="park")["entries"][0]["method"] == "From Python"
        for broken, cause in (
            (predictions["park"][1:], "shape"),
            (predictions["park"] * 1000, "milli"),
        ):
            with pytest.raises(motionboard.Refusal, match=cause):
                client.submit(board.name, {"park": broken}, method="Broken")


@pytest.mark.parametrize("stopped_site", ["embedded"], indirect=True)
def test_client_waits_through_the_queue_and_a_restart(stopped_site, synthetic_benchmark, capsys):
    web_server = stopped_site.start_server("--no-worker")
    client = motionboard.Client(stopped_site.url, stopped_site.create_account().token)
    submission_id = client.submit(
        stopped_site.add_benchmark(synthetic_benchmark).name,
        synthetic_benchmark.sample_path,
        method="M",
        wait=False,
    )["id"]
    with pytest.raises(motionboard.MotionboardError, match="still number 1 in the queue"):
        client.wait(submission_id, timeout=0.5)
    kill_process_group(web_server)
    threading.Thread(target=stopped_site.start_server).start()
    assert client.wait(submission_id, timeout=60)["status"] == "done"
    assert "waiting for the server" in capsys.readouterr().err


def test_demo_seeds_once_and_stops_cleanly(installation):
    visitor = Account(installation)
    passwords = []
    for _ in range(2):
        process = installation.start_server(command="demo")
        passwords.append(re.findall(r"Password: +(\S+)", installation.log_path.read_text())[-1])
        board = visitor.call_api("GET", "/benchmarks/demo/leaderboard").json()
        assert (board["data_label"], board["total"]) == ("Synthetic data, sealed", 5)
        assert {entry["submission_id"] for entry in board["entries"]} == {1, 2, 3, 4, 5}
        assert visitor.call_api("GET", "/benchmarks/demo/sample").status_code == 200
        [run] = visitor.call_api("GET", "/runs").json()
        assert (run["model"], run["status"] in ("queued", "running")) == ("tandem", True)
        assert 'href="/runs/1"' in visitor.http.get("/").text
        assert "Cancel" not in visitor.http.get("/runs/1").text
        form = {"username": "admin", "password": passwords[-1]}
        assert Account(installation).http.post("/login", data=form).status_code == 303
        assert_fails(
            installation.run_command("serve", "--port", installation.port), "Cannot listen"
        )
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=15) == 0
    assert passwords[0] == passwords[1]
    assert f"{installation.url}/runs/1" in installation.log_path.read_text()
    assert not re.search("Traceback|WARNING|ERROR", installation.log_path.read_text())
