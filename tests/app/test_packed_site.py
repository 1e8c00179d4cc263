"""A single-person benchmark in the packed format, from its downloads to its pages."""

import io

import numpy as np
import pytest

from tests.support import checkpoints
from tests.support.exports import fetch_export
from tests.support.servers import create_empty_board


@pytest.mark.parametrize("server", ["embedded"], indirect=True)
def test_sample_and_checkpoint_are_scored_and_shown(server, single_person_benchmark):
    board, admin = create_empty_board(server, single_person_benchmark), server.create_account(True)
    scene, path = board.scenes["all"], f"/benchmarks/{board.name}"
    inputs = np.load(io.BytesIO(admin.call_api("GET", f"{path}/inputs").content))["all"]
    assert np.array_equal(inputs, scene.observed)
    sample = admin.call_api("GET", f"{path}/sample").content
    assert np.load(io.BytesIO(sample))["all"].shape == (len(scene), 25, 22, 3)
    assert admin.submit_predictions(board, sample, "Sample")["error"] is None

    graph = checkpoints.build_graph(
        [checkpoints.build_node("Gather", "x last", "y", axis=1)],
        [checkpoints.build_constant("last", [49] * 25)],
        ("windows", 50, 22, 3),
    )
    report = admin.upload_files(board, {"model.onnx": graph}, "Still")
    expected = admin.submit_predictions(board, {"all": inputs[:, [49] * 25]}, "File")
    assert report["ranking_score"] == expected["ranking_score"]

    admin.get_analysis(report["id"])
    query = {"id": report["id"]}
    parents = admin.call_api("GET", f"{path}/windows", params=query).json()["parents"]
    window = admin.call_api("GET", f"{path}/windows/walking/1", params=query).json()
    assert np.shape(window["predictions"][0]["motion"]) == (1, 25, len(parents), 3)
    assert np.allclose(np.array(window["future"])[0, :, :22], scene.future[1], atol=1e-3)
    for page in path, f"{path}/plots", f"{path}/data", f"/submissions/{report['id']}":
        assert admin.http.get(page).status_code == 200
    assert "Walking dog" in fetch_export(admin, board, format="latex")
