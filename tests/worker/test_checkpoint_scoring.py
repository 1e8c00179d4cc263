"""Checkpoints and reference entries on a running site."""

import csv
import errno
import io
import json
import os
import sys

import numpy as np
import pytest

from benchmarks.stack import MOTIONBOARD_EXECUTABLE, wait_until
from tests.support import checkpoints
from tests.support.predictions import (
    predict_constant_velocity,
    predict_each_scene,
    predict_zero_velocity,
    score_predictions,
)
from tests.support.servers import run_in_process

embedded = pytest.mark.parametrize("server", ["embedded"], indirect=True)


@pytest.fixture
def board(server, tiny_benchmark):
    return server.add_benchmark(tiny_benchmark)


def get_values(scores):
    return [score["value"] for score in scores]


def test_new_board_has_two_parameter_free_references(server, board):
    references = server.visitor.get_reference_ids(board)
    assert references.keys() == {"zero-velocity", "constant-velocity"}
    for name, predict in (
        ("zero-velocity", predict_zero_velocity),
        ("constant-velocity", predict_constant_velocity),
    ):
        report = server.visitor.get_report(references[name])
        expected = score_predictions(board, predict_each_scene(board, predict)).scores
        assert get_values(report["scores"]) == pytest.approx(get_values(expected))
        assert (report["verified"], report["cost"]["parameters"]) == (True, 0)
        assert "Reference" in server.visitor.http.get(f"/submissions/{report['id']}").text


@embedded
def test_reference_names_are_reserved_and_only_admins_withdraw_them(server, board, owner, admin):
    for name in "socialtgcn", "SocialTGCN.paper", "H\u200bRI", "\uff2d\uff32\uff34":
        assert "is reserved" in admin.post_predictions(board, method=name).json()["detail"]
    suggested_name = "SocialTGCN.paper (our weights)"
    refusal = owner.post_predictions(board, method="SocialTGCN.paper").json()["detail"]
    assert f'"{suggested_name}"' in refusal
    assert owner.submit_predictions(board, method=suggested_name)["status"] == "done"
    path = f"/submissions/{owner.get_reference_ids(board)['zero-velocity']}"
    assert owner.call_api("POST", f"{path}/withdraw").status_code == 403
    admin.call_api("POST", f"{path}/withdraw")
    assert list(owner.get_reference_ids(board)) == ["constant-velocity"]
    admin.call_api("POST", f"{path}/publish")
    assert len(owner.get_reference_ids(board)) == 2


def test_graph_is_verified_and_cannot_read_futures_from_its_batch(server, board, owner):
    report = owner.upload_files(board, {"model.onnx": checkpoints.build_leaking_graph()}, "Peeking")
    assert (report["status"], report["verified"], report["reference"]) == ("done", True, False)
    park = board.scenes["park"]
    expected_errors = np.linalg.norm(park.observed[:, :, 24] - park.future[:, :, 24], axis=-1)
    [score] = (s for s in report["scores"][:7] if s["horizon_ms"] == 1000)
    assert score["value"] == pytest.approx(1000 * expected_errors.mean(), rel=1e-5)

    owner.submit_predictions(board, method="Uploaded")
    rows = {row["method"]: row for row in owner.get_leaderboard(board, verified=True)["entries"]}
    assert rows.keys() == {"Peeking", "zero-velocity", "constant-velocity"}
    assert rows["Peeking"]["cost"] == report["cost"]
    assert report["cost"]["ms_per_window"] > 0


@embedded
def test_torch_checkpoint_scores_match_predict_command(request, server, board, owner, tmp_path):
    file, output = tmp_path / "best_epoch.model", tmp_path / "out.npz"
    file.write_bytes(
        checkpoints.encode_torch({"model": checkpoints.build_seeded_weights("mrt"), "epoch": 3})
    )
    submit = "submit", board.name, file, "--method", "Mine", "--json", "--server", server.url
    report = json.loads(run_in_process(server, *submit, token=owner.token).stdout)
    cost = {"architecture": "mrt", "parameters": 7_275_830, "device": report["cost"]["device"]}
    assert report["verified"]
    assert report["cost"].items() >= cost.items()

    request.getfixturevalue("forked_children")
    assert (
        run_in_process(
            server, "predict", file, board.get_download_path(), "-o", output, "--centre"
        ).returncode
        == 0
    )
    with np.load(output) as predicted:
        assert predicted["park.ids"].tolist() == board.scenes["park"].ids
        errors = np.linalg.norm(predicted["park"] - board.scenes["park"].future, axis=-1)
    assert report["scores"][6]["value"] == pytest.approx(1000 * errors[:, :, 24].mean(), rel=1e-4)

    page = owner.http.get(f"/benchmarks/{board.name}").text
    assert "7.28M params · 0.267 GMAC" in page
    export = owner.call_api("GET", f"/benchmarks/{board.name}/leaderboard?format=csv").text
    rows = {row["method"]: row for row in csv.DictReader(io.StringIO(export))}
    assert (rows["Mine"]["parameters"], rows["Mine"]["reference"]) == ("7275830", "False")


@embedded
def test_graph_is_scored_on_scenes_with_its_person_count(server, board, owner):
    graph_for_3, graph_for_6 = (
        checkpoints.build_zero_velocity_graph((2, n, 25, 18, 3), frames=50) for n in (3, 6)
    )
    partial = owner.upload_files(board, {"p3.onnx": graph_for_3})
    assert "no overall score" in partial["notes"][0]
    assert "No graph takes 6 persons" in partial["notes"][1]
    complete = owner.upload_files(board, {"p3.onnx": graph_for_3, "p6.onnx": graph_for_6})
    zero_velocity = owner.get_report(owner.get_reference_ids(board)["zero-velocity"])
    assert get_values(complete["scores"]) == pytest.approx(
        get_values(zero_velocity["scores"]), rel=1e-4, abs=1e-6
    )
    other = owner.upload_files(
        board, {"p2.onnx": checkpoints.build_zero_velocity_graph((1, 2, 25, 18, 3))}
    )
    assert "Expected a graph for 3 and one for 6" in other["error"]


@embedded
@pytest.mark.usefixtures("forked_children")
def test_unsafe_pickle_is_refused_and_deleted(server, board, owner, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    earlier_directories = set(server.home.glob("submissions/*"))
    report = owner.upload_files(board, {"model.pt": checkpoints.encode_torch({"model": Payload()})})
    assert (report["status"], report["verified"]) == ("failed", False)
    assert "could run code" in report["error"]
    assert not (tmp_path / "ran").exists()
    # The files are deleted after the refusal is committed.
    wait_until(lambda: set(server.home.glob("submissions/*")) <= earlier_directories)


# Runs a command with Landlock unavailable, as on an old kernel.
WITHOUT_LANDLOCK = f"""
import os, sys, pyseccomp
calls = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
calls.add_rule(pyseccomp.ERRNO({errno.ENOSYS}), "landlock_create_ruleset")
calls.load()
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.mark.parametrize("stopped_site", ["embedded"], indirect=True)
def test_only_admin_checkpoints_run_without_sandbox(workerless_site, tiny_benchmark):
    board, files = (
        workerless_site.add_benchmark(tiny_benchmark),
        {"model.onnx": checkpoints.build_zero_velocity_graph()},
    )
    workerless_site.spawn_process(
        [sys.executable, "-c", WITHOUT_LANDLOCK, MOTIONBOARD_EXECUTABLE, "worker"]
    )
    assert (
        "only its admins' checkpoints"
        in workerless_site.create_account().upload_files(board, files)["error"]
    )
    assert workerless_site.create_account(admin=True).upload_files(board, files)["verified"]


@embedded
def test_predict_does_not_centre_inputs(server, tmp_path):
    observed = checkpoints.build_seeded_windows(2) + 5
    np.savez(inputs := tmp_path / "in.npz", anything=observed)
    (graph := tmp_path / "origin.onnx").write_bytes(checkpoints.build_zero_output_graph())
    output = tmp_path / "out"
    assert (
        run_in_process(server, "predict", graph, inputs, "-o", output, "--frames", 25).returncode
        == 0
    )
    assert np.array_equal(np.load(output)["anything"], np.zeros_like(observed))
    assert run_in_process(server, "predict", "zero-velocity", inputs, "-o", output).returncode == 0
    assert np.array_equal(np.load(output)["anything"], observed[:, :, [24] * 50])

    np.savez(invalid := tmp_path / "wrong.npz", park=observed[:, :, 1:])
    os.mkfifo(pipe := tmp_path / "pipe")
    for arguments, cause in [
        ((graph, inputs, "-o", pipe), "not a regular file"),
        ((inputs, graph, "-o", output), "checkpoint first"),
        ((invalid, inputs, "-o", output), "is not a checkpoint"),
        ((graph, invalid, "-o", output), "of shape (2, 2, 24, 18, 3)"),
        ((graph, inputs, "-o", inputs), "also read by this command"),
    ]:
        failed = run_in_process(server, "predict", *arguments)
        assert (failed.returncode, cause in failed.stderr) == (1, True), failed.stderr
