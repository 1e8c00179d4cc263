"""The library on a site's benchmark, the commands beside it, and the README's quick start."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import motionboard
from motionboard import MotionboardError
from motionboard.client.api import Client
from motionboard.client.retry import ServerUnreachable
from motionboard.evaluator.scoring import score_parameter_free
from tests.support.in_process_site import on_sqlite
from tests.support.servers import create_empty_board, run_in_process

on_embedded_server = pytest.mark.parametrize("server", ["embedded"], indirect=True)


@pytest.fixture(autouse=True)
def client_home(tmp_path, monkeypatch):
    monkeypatch.setenv("MOTIONBOARD_HOME", str(tmp_path))
    return tmp_path


def open_motion(admin, benchmark):
    access = {"motion_open": True, "futures_open": False}
    admin.call_api("PUT", f"/benchmarks/{benchmark.name}/access", json=access).raise_for_status()


@on_embedded_server
def test_quick_start_trains_validates_and_submits(server, board, admin, owner, monkeypatch, capsys):
    open_motion(admin, board)
    monkeypatch.setenv("MOTIONBOARD_TOKEN", owner.token)
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    code = re.search(r"(?s)```python\n(.*?)```", readme)[1]
    assert len(code.splitlines()) == 10
    torch.manual_seed(0)
    exec(code.replace("http://127.0.0.1:8000", server.url).replace("demo", board.name), {})
    assert "validation split" in capsys.readouterr().out
    [entry] = owner.get_leaderboard(board)["entries"]
    scores = owner.get_report(entry["submission_id"])["scores"]
    errors = [s["value"] for s in scores if (s["scene"], s["metric"]) == ("all", "gjpe")]
    assert np.mean(errors) < score_parameter_free(board, "zero-velocity").value("gjpe")


@on_embedded_server
@pytest.mark.parametrize("fixture_name", ["tiny_benchmark", "stochastic_benchmark"])
def test_test_futures_are_cached_only_while_the_site_gives_them(
    request, server, admin, owner, client_home, monkeypatch, fixture_name
):
    board = create_empty_board(server, request.getfixturevalue(fixture_name))
    open_motion(admin, board)
    monkeypatch.setenv("MOTIONBOARD_TOKEN", admin.token)

    def model(observed):
        return np.repeat(observed[..., -1:, :, :], board.protocol.step, axis=-3)

    for split in "test", "validation":
        local = motionboard.evaluate(board.name, model, split, home=server.home)
        remote = motionboard.evaluate(board.name, model, split, server=server.url)
        assert remote.scores == local.scores
    assert len(motionboard.load_dataset(board.name, "test", server=server.url)) > 0
    assert list(client_home.rglob("test-futures.npz"))

    monkeypatch.setenv("MOTIONBOARD_TOKEN", owner.token)
    predictions = motionboard.predict(board.name, model, server=server.url)
    with pytest.raises(MotionboardError, match="does not give its futures to this account"):
        motionboard.score(board.name, predictions, server=server.url)
    with pytest.raises(MotionboardError, match="does not give its futures to this account"):
        motionboard.load_dataset(board.name, "test", server=server.url)
    cached = {path.name.split("-")[0] for path in client_home.glob("cache/*/*/*/*")}
    assert cached == {"test.npz", "validation.npz", "validation"}
    path = f"/benchmarks/{board.name}/ground-truth"
    assert admin.call_api("GET", path, params={"file": "../../motionboard.db"}).status_code == 404


@on_sqlite
def test_cache_follows_the_data_hash_and_outlasts_an_outage(
    site, tiny_benchmark, synthetic_benchmark, monkeypatch
):
    monkeypatch.setenv("MOTIONBOARD_TOKEN", site.create_account(admin=True).token)
    board = site.add_benchmark(tiny_benchmark)
    first = motionboard.load_dataset(board.name, server=site.url)
    inode = first.path.stat().st_ino
    assert motionboard.load_dataset(board.name, server=site.url).path.stat().st_ino == inode
    shutil.rmtree(board.directory)
    site.add_benchmark(synthetic_benchmark).directory.rename(board.directory)
    second = motionboard.load_dataset(board.name, server=site.url)
    assert len(second) == synthetic_benchmark.window_counts["train"] != len(first)
    assert not first.path.exists()

    def fail_to_connect(*_arguments):
        raise ServerUnreachable("No answer.")

    monkeypatch.setattr(Client, "call", fail_to_connect)
    with pytest.warns(UserWarning, match="Only the cached splits"):
        assert motionboard.load_dataset(board.name, server=site.url).path == second.path


@on_embedded_server
def test_commands_list_benchmarks_and_score_validation(server, admin, tiny_benchmark, tmp_path):
    board = server.add_benchmark(tiny_benchmark)
    with np.load(board.get_download_path("validation")) as stored:
        np.save(file := tmp_path / "park.npy", stored["park.future"] + np.float32([0.003, 0, 0]))
    for options in [], ["--server", server.url]:
        listing = run_in_process(server, "benchmarks", *options).stdout
        assert re.search(rf"(?m)^{board.name} +multi-person; .* 4 validation, 10 test", listing)
        arguments = "score", board.name, file, "--split", "validation", "--json", *options
        report = json.loads(run_in_process(server, *arguments, token=admin.token).stdout)
        assert report["scores"][0]["value"] == pytest.approx(3, abs=1e-3)
