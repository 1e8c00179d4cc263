"""Known values for constant velocity on CMU motion in MI-Motion's layout.

They agree with the metric functions that MI-Motion's authors released. The data used in this
project was obtained from mocap.cs.cmu.edu. The database was created with funding from NSF
EIA-0196217.
"""

import io
import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.predictions import (
    predict_constant_velocity,
    predict_each_scene,
    score_predictions,
)
from tests.support.servers import run_in_process

EXPECTED = json.loads(Path(__file__).with_name("constant_velocity_on_cmu.json").read_text())


def assert_expected_scores(scores, scenes=EXPECTED):
    actual = {(s["scene"], s["metric"], s["horizon_ms"]): s["value"] for s in scores}
    expected = {
        (scene, metric, int(ms)): value
        for scene in scenes
        for metric, values in EXPECTED[scene]["scores"].items()
        for ms, value in values.items()
    }
    assert {key: actual[key] for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-7)


def test_window_counts_match_the_reference(real_benchmark):
    assert predict_each_scene(real_benchmark, len) == {
        scene: expected["windows"] for scene, expected in EXPECTED.items()
    }
    assert (
        real_benchmark.window_counts["train"] + real_benchmark.window_counts["validation"] == 2898
    )


def test_every_metric_matches_the_reference(real_benchmark):
    assert_expected_scores(
        score_predictions(
            real_benchmark, predict_each_scene(real_benchmark, predict_constant_velocity)
        ).scores
    )


@pytest.mark.parametrize("server", ["postgres"], indirect=True)
def test_imported_benchmark_ranks_uploads_in_each_scene(server, real_data_directory, owner):
    assert (
        server.run_command(
            "import", "mi-motion", real_data_directory, "--name", "cmu", "--no-sealed"
        ).returncode
        == 0
    )
    assert run_in_process(server, "user", "allow", owner.name, "cmu").returncode == 0
    inputs = np.load(io.BytesIO(owner.call_api("GET", "/benchmarks/cmu/inputs").content))
    for method, speed in ("Steady", 1), ("Too fast", 2):
        files = []
        for scene in EXPECTED:
            last = inputs[scene][:, :, -1:]
            step = last - inputs[scene][:, :, -2:-1]
            np.save(file := io.BytesIO(), last + speed * step * np.arange(1, 51)[:, None, None])
            files.append(("files", (f"{scene}.npy", file.getvalue())))
        response = owner.call_api(
            "POST", "/benchmarks/cmu/submissions", data={"method": method}, files=files
        )
        assert response.status_code == 202, response.text
        assert owner.get_report(response.json()["id"], wait=30)["status"] == "done"
    for scene in EXPECTED:
        entries = server.visitor.call_api(
            "GET", f"/benchmarks/cmu/leaderboard?scene={scene}"
        ).json()["entries"]
        by_method = {entry["method"]: entry for entry in entries}
        assert by_method["Steady"]["rank"] < by_method["Too fast"]["rank"] == 4
        for method in "Steady", "constant-velocity":
            assert_expected_scores(by_method[method]["scores"], [scene])
