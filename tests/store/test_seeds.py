"""Several seeds of one method as one entry."""

import json
import re
from statistics import fmean, stdev

import numpy as np
import pytest

import motionboard
from benchmarks.stack import wait_until
from motionboard.client import api
from motionboard.evaluator.baselines import extrapolate_motion
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.leaks.screen import LeakRefusal
from motionboard.evaluator.seeds import group_seeds
from tests.support import checkpoints
from tests.support.challenges import FAIR, GOOD, POOR, build_entry
from tests.support.predictions import (
    encode_npz,
    index_scores,
    predict_diverse_samples,
    predict_each_scene,
    score_predictions,
)
from tests.support.servers import run_in_process

embedded = pytest.mark.parametrize("server", ["embedded"], indirect=True)


@pytest.fixture
def board(server, tiny_benchmark):
    return server.add_benchmark(tiny_benchmark)


def predict_seed(benchmark, damping):
    return predict_each_scene(
        benchmark, lambda scene: extrapolate_motion(scene.observed, root_damping=damping)
    )


def score_seeds(benchmark, seeds):
    home = benchmark.directory.parent.parent
    return motionboard.score(benchmark.name, seeds, home=home, seeds=True)


def post_seeds(account, board, files, seeds=True):
    return account.call_api(
        "POST",
        f"/benchmarks/{board.name}/submissions",
        data={"method": "Seeded", "seeds": seeds},
        files=[("files", file) for file in files],
    )


def assert_mean_and_spread(scores, results):
    by_seed = [index_scores(result.scores) for result in results]
    assert index_scores(scores).keys() == by_seed[0].keys()
    assert scores[0]["spread"] > 0
    for score in scores:
        values = [seed[score["scene"], score["metric"], score["horizon_ms"]] for seed in by_seed]
        assert score["value"] == pytest.approx(fmean(values))
        assert "spread" not in score or score["spread"] == pytest.approx(stdev(values))


def test_files_are_grouped_by_directory_and_by_onnx_graph():
    names = "b.onnx.data", "run/park.npy", "a.onnx", ".DS_Store", "b.onnx", "run/x/street.npy"
    seeds = group_seeds([NamedFile(name, None) for name in names])
    assert {seed.label: [file.name for file in seed.files] for seed in seeds} == {
        "Seed 1 (run)": ["park.npy", "x/street.npy"],
        "Seed 2 (a.onnx)": ["a.onnx"],
        "Seed 3 (b.onnx)": ["b.onnx", "b.onnx.data"],
    }


def test_stochastic_seeds_have_mean_and_spread(stochastic_benchmark):
    samples = predict_each_scene(stochastic_benchmark, predict_diverse_samples)
    seeds = [samples, {name: array[:, [*range(25)] * 2] for name, array in samples.items()}]
    results = [score_predictions(stochastic_benchmark, seed) for seed in seeds]
    assert_mean_and_spread(score_seeds(stochastic_benchmark, seeds).scores, results)
    one_sample = {name: array[:, :1] for name, array in samples.items()}
    with pytest.raises(motionboard.Refusal, match="same scores or samples"):
        score_seeds(stochastic_benchmark, [samples, one_sample])


def test_invalid_seeds_are_refused_by_name(tiny_benchmark):
    first, second = predict_seed(tiny_benchmark, GOOD), predict_seed(tiny_benchmark, POOR)
    as_float64 = {name: array.astype(np.float64) for name, array in first.items()}
    for seeds, message in (
        ([first], "The number of seeds is 1"),
        ([first] * 11, "Expected 2 to 10"),
        ([first, as_float64], "Seed 1 (seed-1) and Seed 2 (seed-2) have the same predictions"),
        ([first, {"park": second["park"]}], "do not cover the same scores or samples in"),
        ([first, second | {"park": second["park"] * np.nan}], "Seed 2 (seed-2): predictions.npz"),
    ):
        with pytest.raises(motionboard.Refusal, match=re.escape(message)):
            score_seeds(tiny_benchmark, seeds)


def test_later_seed_is_screened_for_leaks(synthetic_benchmark):
    leaked = predict_each_scene(synthetic_benchmark, lambda scene: scene.future)
    with pytest.raises(LeakRefusal, match=r"^Seed 2 "):
        score_seeds(synthetic_benchmark, [predict_seed(synthetic_benchmark, GOOD), leaked])


def test_seeds_are_one_entry_that_survives_rescoring(server, board, owner, admin):
    seeds = [predict_seed(board, damping) for damping in (GOOD, FAIR, POOR)]
    files = [("predictions.npz", encode_npz(seed)) for seed in seeds]
    report = owner.get_report(post_seeds(owner, board, files).json()["id"], wait=30)
    assert_mean_and_spread(report["scores"], [score_predictions(board, seed) for seed in seeds])
    assert (report["seed_count"], [file["seed"] for file in report["files"]]) == (3, [1, 2, 3])
    quota = owner.call_api("GET", f"/benchmarks/{board.name}/quota").json()
    assert quota["scores"]["used"] == 1
    assert owner.get_analysis(report["id"])["status"] == "done"
    assert "means over 3 seeds" in owner.http.get(f"/submissions/{report['id']}").text

    path = f"/submissions/{report['id']}"
    assert admin.call_api("POST", f"{path}/rescore").status_code == 200
    wait_until(lambda: len(owner.call_api("GET", f"{path}/evaluations").json()) == 2)
    assert owner.get_report(report["id"])["scores"] == report["scores"]


@embedded
def test_upload_refusals_name_the_seed_or_the_option(server, board, owner):
    first, second = (encode_npz(predict_seed(board, damping)) for damping in (GOOD, POOR))
    weights = checkpoints.encode_torch({"layer.weight": [1]})
    for content, seeds, message in (
        (second, False, "use --seeds"),
        (weights, False, "use --seeds"),
        (first, True, "Seed 1 (a.npz) and Seed 2 (b) have the same content"),
        (b"junk", True, "Seed 2 (b): b is not a NumPy file"),
        (weights, True, "mix checkpoints, in Seed 2 (b), with predictions"),
    ):
        response = post_seeds(owner, board, [("a.npz", first), ("b", content)], seeds)
        assert response.status_code == 422
        assert message in response.json()["detail"]


@embedded
def test_directories_are_seeds_in_a_resumable_upload(server, board, owner, tmp_path, monkeypatch):
    monkeypatch.setattr(api, "_RESUMABLE_THRESHOLD_BYTES", 0)
    # The directory names must not be taken for scene names.
    directories = tmp_path / "park", tmp_path / "street"
    for directory, damping in zip(directories, (GOOD, POOR), strict=True):
        directory.mkdir()
        for name, array in predict_seed(board, damping).items():
            np.save(directory / name, array)
    arguments = board.name, *directories, "--seeds", "--json"
    submit_options = "--method", "Seeded", "--server", server.url
    submitted = run_in_process(server, "submit", *arguments, *submit_options, token=owner.token)
    scores = json.loads(submitted.stdout)["scores"]
    assert_mean_and_spread(scores, [score_predictions(board, path) for path in directories])
    assert json.loads(run_in_process(server, "score", *arguments).stdout)["scores"] == scores


@embedded
def test_size_limit_applies_to_each_seed(server, board, owner):
    def create_upload(names, seeds):
        files = [{"name": name, "size": board.size_limit} for name in names]
        request = {"method": "Seeded", "seeds": seeds, "files": files}
        return owner.call_api("POST", f"/benchmarks/{board.name}/uploads", json=request)

    assert create_upload(["a.npy", "b.npy"], seeds=False).status_code == 413
    assert create_upload(["a/1.npy", "a/2.npy", "b.npy"], seeds=True).status_code == 413
    upload = create_upload(["a.npy", "b.npy"], seeds=True).json()
    assert owner.call_api("DELETE", f"/uploads/{upload['id']}").status_code == 204


@embedded
def test_checkpoint_seeds_are_verified(server, board, owner):
    graphs = (
        checkpoints.build_zero_velocity_graph(),
        checkpoints.build_graph(
            [checkpoints.build_node("Gather", "x frames", "y", axis=2)],
            [checkpoints.build_constant("frames", [24] + [23] * 24)],
        ),
    )
    response = post_seeds(owner, board, [("model.onnx", graph) for graph in graphs])
    report = owner.get_report(response.json()["id"], wait=55)
    assert (report["status"], report["verified"], report["seed_count"]) == ("done", True, 2)
    assert max(score.get("spread", 0) for score in report["scores"]) > 0


def test_private_partition_has_its_own_mean_and_spread(challenge_benchmark, tmp_path):
    paths = tmp_path / "a.npz", tmp_path / "b.npz"
    paths[0].write_bytes(build_entry(challenge_benchmark))
    paths[1].write_bytes(build_entry(challenge_benchmark, FAIR, POOR))
    results = [score_predictions(challenge_benchmark, path).private for path in paths]
    assert_mean_and_spread(score_seeds(challenge_benchmark, paths).private.scores, results)
