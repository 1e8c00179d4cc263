"""Stochastic benchmarks on the pages, in the REST API, in the sandbox and in jobs."""

import csv
import io
import pickle
import re

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from sqlalchemy import insert, select

import motionboard
from benchmarks.stack import wait_until
from motionboard.store.challenges.data_access import set_open_access
from motionboard.store.evaluations import baselines
from motionboard.store.evaluations.baselines import ensure_baseline_entries
from motionboard.store.tables import Steering
from tests.support import checkpoints
from tests.support.browsers import capture_canvas
from tests.support.checkpoints import build_constant, build_node
from tests.support.exports import compile_latex, create_board_with_manifest, fetch_export
from tests.support.in_process_site import get_account_user
from tests.support.predictions import generate_noise, predict_diverse_samples, score_predictions
from tests.support.servers import create_empty_board, run_in_process

pytestmark = pytest.mark.parametrize("server", ["embedded"], indirect=True, scope="session")


def test_leaderboard_ranks_by_ade_and_does_not_reward_noise(
    server, stochastic_benchmark, admin, tmp_path
):
    board = server.add_benchmark(stochastic_benchmark)
    scene = board.scenes["all"]
    accurate = predict_diverse_samples(scene)
    noisy = accurate + generate_noise(scene.prediction_shape, 0.5)
    reports = [
        admin.submit_predictions(board, {"all": p}, name)
        for name, p in (("Fan", accurate), ("Noise", noisy))
    ]
    assert reports[0]["scores"] == score_predictions(board, {"all": accurate}).scores
    assert {item["horizon_ms"] for item in reports[0]["scores"]} == {None}
    for query in {}, {"metric": "apd"}, {"scene": "multimodal"}, {"scene": "walking"}:
        names = [name for _, name in admin.get_ranking(board, **query)]
        assert (names[0], names[-1]) == ("Fan", "Noise")
    rows = admin.get_leaderboard(board)["entries"]
    assert (rows[0]["margin"] > 0, rows[-1]["like_leader"]) == (True, False)

    ids = [report["id"] for report in reports]
    assert [admin.get_analysis(submission_id)["status"] for submission_id in ids] == ["done"] * 2
    board_path, id_query = f"/benchmarks/{board.name}", f"id={ids[0]}&id={ids[1]}"
    links = set()
    for path in (
        board_path,
        f"{board_path}/plots",
        f"{board_path}/compare?{id_query}",
        f"/submissions/{ids[0]}",
    ):
        page = admin.http.get(path).text.replace("&amp;", "&")
        assert "APD alone is no merit" in page
        page_links = re.findall(r'(?:href|src)="([?/][^"]*)"', page)
        links |= {path.partition("?")[0] + link if link[0] == "?" else link for link in page_links}
    for link in links:
        assert admin.http.get(link).status_code == 200, link
    text = compile_latex(tmp_path, fetch_export(admin, board, format="latex"))
    assert re.search(rf"Fan†\s*{rows[0]['value']:.3f}", text)

    scene_listing = admin.call_api("GET", f"{board_path}/windows?{id_query}").json()["scenes"][2]
    index = scene_listing["worst"]
    window = admin.call_api(
        "GET", f"{board_path}/windows/{scene_listing['name']}/{index}?{id_query}"
    ).json()
    prediction = window["predictions"][0]
    np.testing.assert_allclose(np.array(prediction["motion"])[:, :, 1:], accurate[index], atol=6e-4)
    errors = np.linalg.norm((accurate[index] - scene.future[index]).reshape(50, 60, -1), axis=-1)
    assert prediction["best_sample"] == errors.mean(axis=1).argmin()
    admin.call_api("PUT", f"{board_path}/access", json={"motion_open": True, "futures_open": False})
    sampled = server.visitor.call_api("GET", f"{board_path}/windows?{id_query}").json()["scenes"]
    assert 0 < sum(len(item["windows"]) for item in sampled) <= len(scene) / 5
    path = f"{board_path}/windows/{sampled[0]['name']}/{sampled[0]['worst']}?{id_query}"
    hidden = server.visitor.call_api("GET", path).json()
    assert (hidden["future"], hidden["predictions"][0]["best_sample"]) == (None, None)


def test_published_rows_appear_in_matching_scene(server, stochastic_benchmark, owner):
    board = create_board_with_manifest(server, stochastic_benchmark, origin="official")
    owner.submit_predictions(board, {"all": predict_diverse_samples(board.scenes["all"])[:, 0]})

    def get_published_rows(scene):
        table = fetch_export(owner, board, format="csv", scene=scene, published=True)
        rows = csv.DictReader(io.StringIO(table))
        return {
            r["method"]: (r["ade@mean"], r["cmd@mean"]) for r in rows if r["source"] == "published"
        }

    assert get_published_rows("all") == {"BeLFusion": ("0.288", "")}
    assert list(get_published_rows("multimodal")) == ["GSPS", "STARS", "SLD"]
    page = owner.http.get(f"/benchmarks/{board.name}?scene=Walking").text
    assert "Published<" not in page.partition("<main")[2]


class Scatter(torch.nn.Module):
    def forward(self, observed, noise):
        steps = torch.linspace(0, 0.1, 60)[:, None, None]
        return observed[:, None, -1:] + noise[:, :, None] * steps


@pytest.mark.usefixtures("cached_onnx_tables")
def test_onnx_graph_gets_seeded_noise_and_predict_reproduces_scores(
    server, stochastic_benchmark, owner, tmp_path
):
    board = create_empty_board(server, stochastic_benchmark)
    with pytest.raises(motionboard.MotionboardError, match="h36m, humaneva"):
        motionboard.export_onnx(Scatter(), tmp_path / "a.onnx", noise=(50, 14, 3))
    [graph] = motionboard.export_onnx(
        Scatter(), tmp_path / "a.onnx", dataset="humaneva", noise=(50, 14, 3)
    )
    report = owner.upload_files(board, {"a.onnx": graph.read_bytes()})
    assert (report["verified"], report["provenance"]["seed"]) == (True, 0), report["error"]

    def predict_and_score(*options):
        run = run_in_process(
            server, "predict", graph, board.get_download_path(), "-o", tmp_path / "p.npz", *options
        )
        assert run.returncode == 0, run.stderr
        return score_predictions(board, tmp_path / "p.npz").scores

    assert predict_and_score() == report["scores"] != predict_and_score("--seed", 1)
    with np.load(tmp_path / "p.npz") as saved:
        recovered_noise = (saved["all"][:, :, -1] - board.scenes["all"].observed[:, None, -1]) / 0.1
    assert (
        recovered_noise.mean(),
        recovered_noise.std(),
        recovered_noise.std(axis=0).mean(),
    ) == pytest.approx((0, 1, 1), abs=0.02)


def test_single_sample_graphs_are_scored_and_wrong_protocol_is_rejected(
    server, stochastic_benchmark, owner
):
    board, window = create_empty_board(server, stochastic_benchmark), ("n", 15, 14, 3)
    static_graph = (
        [build_node("Gather", "x last", "y", axis=1)],
        [build_constant("last", [14] * 60)],
    )
    report = owner.upload_files(
        board, {"still.onnx": checkpoints.build_graph(*static_graph, window)}
    )
    assert [s["value"] for s in report["scores"] if s["metric"] == "apd"] == [0] * 5

    nodes = [build_node("Gather", "x last", "still", axis=1), build_node("Add", "still noise", "y")]
    sampling_graph = checkpoints.build_graph(nodes, static_graph[1], window, noise=("n", 1, 14, 3))
    report = owner.upload_files(board, {"one.onnx": sampling_graph})
    assert min(s["value"] for s in report["scores"] if s["metric"] == "apd") > 50
    rejected = owner.upload_files(board, {"group.onnx": checkpoints.build_zero_velocity_graph()})
    assert "(windows, 15, 14, 3)" in rejected["error"]


@pytest.mark.usefixtures("forked_children")
def test_steering_works_in_client_and_viewer(server, stochastic_benchmark, admin, owner, browser):
    board = create_empty_board(server, stochastic_benchmark)
    weights = checkpoints.build_seeded_weights("sld.small", board.protocol)
    report = admin.upload_files(
        board, {"0500.p": pickle.dumps({"model_dict": weights, "meta": {}})}
    )
    submission_id, board_path = report["id"], f"/benchmarks/{board.name}"
    assert report["verified"], report["error"]
    assert admin.get_analysis(submission_id)["status"] == "done"
    client = motionboard.Client(server.url, admin.token)
    scene_listing = client.windows(board.name, [submission_id])["scenes"][0]
    window_key = {"scene": scene_listing["name"], "index": scene_listing["median"], "sample": 7}
    window = admin.call_api(
        "GET",
        f"{board_path}/windows/{scene_listing['name']}/{scene_listing['median']}?id={submission_id}",
    )
    [prediction] = window.json()["predictions"]
    unsteered, steered = (
        client.steer(submission_id, **window_key, offsets=item) for item in ([], [0, 3])
    )
    np.testing.assert_allclose(unsteered, prediction["motion"][7], atol=6e-4)
    assert np.abs(steered - unsteered).max() > 0.002

    def get_steer_status(account, submission=submission_id, **changes):
        request = window_key | {"offsets": [1]} | changes
        return account.call_api(
            "POST", f"/submissions/{submission}/steer", json=request
        ).status_code

    uploaded = admin.submit_predictions(
        board, {"all": predict_diverse_samples(board.scenes["all"])[:, 0]}, "File"
    )["id"]
    assert [
        get_steer_status(server.visitor),
        get_steer_status(owner),
        get_steer_status(admin, uploaded),
    ] == [401, 403, 422]
    assert [get_steer_status(admin, sample=50), get_steer_status(admin, offsets=[0] * 31)] == [
        422,
        422,
    ]
    assert get_steer_status(admin, index=10**30) == 404

    headers = {"Authorization": f"Bearer {admin.token}"}
    with browser.new_context(base_url=server.url, extra_http_headers=headers) as context:
        page, page_errors = context.new_page(), []
        page.on("pageerror", page_errors.append)
        page.emulate_media(reduced_motion="reduce")
        page.goto(f"/submissions/{submission_id}")
        expect(page.get_by_label("Future", exact=True)).to_have_value(
            str(prediction["best_sample"])
        )
        page.get_by_role("button", name="Next future").click()
        frames = {capture_canvas(page)}
        page.get_by_label("Direction 2", exact=True).fill("3")
        expect(page.locator("#viewer")).to_have_attribute("data-steered", re.compile("^0,3,0,"))
        frames.add(capture_canvas(page))
        page.get_by_role("button", name="All futures").click()
        assert (len(frames | {capture_canvas(page)}), page_errors) == (3, [])
        set_open_access(server.site, board, motion=True, actor=get_account_user(server, admin))
        context.set_extra_http_headers({})
        page.reload()
        expect(page.get_by_text("to steer this future")).to_be_visible()
        expect(page.get_by_label("Direction")).to_have_count(0)

    with server.site.begin_transaction() as session:
        last_request = session.scalars(select(Steering).order_by(Steering.id.desc())).first()
        request_row = {
            "user_id": last_request.user_id,
            "submission_id": submission_id,
            "request": {},
            "status": "done",
        }
        session.execute(insert(Steering), [request_row] * server.site.settings.steers_per_minute)
    assert get_steer_status(admin) == 429


def test_baselines_of_large_benchmark_are_scored_by_worker(
    server, stochastic_benchmark, monkeypatch
):
    monkeypatch.setattr(baselines, "_MAX_INLINE_WINDOWS", 10)
    monkeypatch.setattr(baselines, "run_parameter_free_baseline", None)
    ensure_baseline_entries(server.site, board := server.add_benchmark(stochastic_benchmark))
    wait_until(lambda: len(server.visitor.get_reference_ids(board)) == 2)
    report = server.visitor.get_report(server.visitor.get_reference_ids(board)["constant-velocity"])
    assert (report["verified"], report["scores"]) == (
        True,
        score_predictions(board, board.sample_path).scores,
    )
