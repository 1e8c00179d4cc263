"""Intervals, marks, comparisons, the viewer's windows, badges and permanent links."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks.leak_rates import read_answers
from motionboard import Client
from motionboard.evaluator.stats.intervals import Clusters
from tests.support.predictions import (
    generate_noise,
    predict_damped,
    predict_each_scene,
    predict_zero_velocity,
    score_predictions,
    shuffle_rows,
)
from tests.support.servers import create_empty_board

on_postgres = pytest.mark.parametrize("server", ["postgres"], indirect=True)


def predict_consistently_worse(scene):
    """Return predictions with every joint 1% further from the ground truth."""
    return predict_damped(scene) + (predict_damped(scene) - scene.future) / 100


def predict_erratic(scene):
    """Return predictions that are much better in one recording and worse in the others."""
    first = np.equal(scene.recordings, scene.recordings[0])[:, None, None, None, None]
    factor = np.where(first, -0.3, 0.2)
    return predict_damped(scene) + (predict_damped(scene) - scene.future) * factor


def get_windows(account, board, ids, path=""):
    return account.call_api("GET", f"/benchmarks/{board.name}/windows{path}", params={"id": ids})


def test_tie_marks_are_recomputed_for_new_leader(server, board, owner):
    def predict_lucky(scene):
        first = np.equal(scene.recordings, scene.recordings[0])[:, None, None, None, None]
        # Smoothed, because leak detection rejects the high-frequency detail of the ground truth.
        answers, _ = read_answers(scene, "smoothed dataset")
        return predict_damped(scene) - (predict_damped(scene) - answers) * first / 2

    def get_tie_marks():
        return {
            row["method"]: row["like_leader"] for row in owner.get_leaderboard(board)["entries"]
        }

    for name, model in ("damped", predict_damped), ("steadily_worse", predict_consistently_worse):
        owner.submit_predictions(board, predict_each_scene(board, model), name)
    assert get_tie_marks() == {"damped": True, "steadily_worse": False}
    submission_id = owner.submit_predictions(
        board, predict_each_scene(board, predict_lucky), "lucky"
    )["id"]
    assert get_tie_marks() == {"lucky": True, "damped": True, "steadily_worse": True}
    owner.call_api("POST", f"/submissions/{submission_id}/withdraw")
    assert get_tie_marks() == {"damped": True, "steadily_worse": False}


def test_tie_marks_and_paired_differences_match_statistics(server, board, owner):
    models = {
        "Leader": predict_damped,
        "Steady": predict_consistently_worse,
        "Erratic": predict_erratic,
    }
    ids = [
        owner.submit_predictions(board, predict_each_scene(board, m), name)["id"]
        for name, m in models.items()
    ]
    rows = {row["method"]: row for row in server.visitor.get_leaderboard(board)["entries"]}
    assert [(name, row["like_leader"]) for name, row in rows.items()] == [
        ("Leader", True),
        ("Steady", False),
        ("Erratic", True),
    ]
    assert rows["Steady"]["value"] - rows["Leader"]["value"] < rows["Leader"]["margin"]
    page = server.visitor.http.get(f"/benchmarks/{board.name}").text
    assert re.findall(r"(\d)<abbr", page) == ["3"]

    client = Client(server.url)
    [difference] = client.compare(board.name, ids[::2], scene="park", horizon_ms=1000)[
        "differences"
    ]
    erratic_errors, damped_errors = (
        score_predictions(board, predict_each_scene(board, m)).window_errors
        for m in (predict_erratic, predict_damped)
    )
    by_recording = (
        (erratic_errors["park.gjpe"] - damped_errors["park.gjpe"])[:, -1]
        .reshape(5, -1)
        .mean(axis=1)
    )
    expected = Clusters(((1,) * 5,)).estimate_mean(by_recording)
    assert (difference["submission_id"], difference["baseline_id"]) == (ids[2], ids[0])
    actual = difference["value"], difference["margin"], difference["p"]
    assert actual == pytest.approx(
        (float(expected.value), expected.compute_margin(), expected.compute_p_value())
    )

    three_way_differences = client.compare(board.name, ids, horizon_ms=1000)["differences"]
    assert len(three_way_differences) == 3 * 6
    assert three_way_differences[1]["margin"] == pytest.approx(expected.compute_margin(3))
    spectral = client.compare(board.name, ids, metric="ps_kld")["differences"][0]
    assert (spectral["margin"], "no interval" in spectral["why_no_interval"]) == (None, True)


@on_postgres
def test_too_few_recordings_give_explanation_instead_of_interval(server, tiny_benchmark, owner):
    board = server.add_benchmark(tiny_benchmark)
    report = owner.submit_predictions(board)
    assert not any("margin" in item for item in report["scores"])
    leaderboard = owner.get_leaderboard(board)
    assert "Too few test recordings" in leaderboard["why_no_interval"]
    assert {(row["margin"], row["like_leader"]) for row in leaderboard["entries"]} == {(None, None)}
    id_query = f"id={report['id']}&id={owner.get_reference_ids(board)['zero-velocity']}"
    board_path = f"/benchmarks/{board.name}"
    for path in board_path, f"{board_path}/compare?{id_query}", f"/submissions/{report['id']}":
        page = owner.http.get(path).text
        assert "Too few test recordings" in page
        assert "±" not in page


@on_postgres
def test_queries_match_names_in_any_case(server, board, admin):
    submission_id = admin.submit_predictions(board)["id"]
    admin.get_analysis(submission_id)
    ranking = admin.get_leaderboard(board, scene="Complex Crowd", metric="AJPE")
    assert (ranking["scene"], ranking["metric"]) == ("complex_crowd", "ajpe")
    page = admin.http.get(f"/submissions/{submission_id}?scene=STREET").text
    assert 'data-initial-scene="street"' in page
    board_path = f"/benchmarks/{board.name}"
    assert admin.call_api("GET", f"{board_path}/windows/PARK/0?id={submission_id}").is_success
    response = admin.call_api("GET", f"{board_path}/leaderboard?scene=beach")
    assert (response.status_code, "Choose from all, park" in response.text) == (422, True)


@on_postgres
def test_plausibility_is_shown_but_not_ranked(server, board, owner):
    submission_id = owner.submit_predictions(
        board, predict_each_scene(board, predict_zero_velocity), "Statue"
    )["id"]
    analysis = owner.get_analysis(submission_id)
    frozen = [s for s in analysis["plausibility"] if s["metric"] == "frozen"]
    assert (analysis["status"], len(frozen)) == ("done", 6 * 2)
    assert all(item["value"] == 100 > item["true_motion"] for item in frozen)
    assert owner.get_leaderboard(board, term="plausibility")["metric"] == "gjpe"
    page = owner.http.get(f"/benchmarks/{board.name}?term=plausibility").text
    assert ("True motion" in page, page.count(">100.0<")) == (True, 2)
    response = owner.call_api("GET", f"/benchmarks/{board.name}/leaderboard?metric=jitter")
    assert (response.status_code, "never ranked" in response.text) == (422, True)


@on_postgres
def test_window_matches_scored_prediction_and_follows_access_rules(server, board, owner, admin):
    predicted = predict_each_scene(board, predict_damped)
    scene = board.scenes["street"]
    saved = {"street": shuffle_rows(predicted["street"]) + 1}
    saved["street.observed"] = shuffle_rows(scene.observed) + 1
    submission_id = owner.submit_predictions(board, predicted | saved)["id"]
    owner.get_analysis(submission_id)
    for path in "", "/street/3":
        assert get_windows(server.visitor, board, [submission_id], path).status_code == 401
        assert get_windows(owner, board, [submission_id], path).status_code == 403
    assert 'id="viewer"' not in owner.http.get(f"/submissions/{submission_id}").text

    admin.call_api("PUT", f"/benchmarks/{board.name}/access/{owner.name}")
    window = get_windows(owner, board, [submission_id], "/street/3").json()
    assert (window["future"], window["predictions"][0]["error"]) == (None, None)
    np.testing.assert_allclose(window["observed"], scene.observed[3], atol=6e-4)
    served_motion = window["predictions"][0]["motion"]
    np.testing.assert_allclose(served_motion, predicted["street"][3], atol=6e-4)

    errors = score_predictions(board, predicted).window_errors["street.gjpe"].mean(axis=1)
    scene_listing = get_windows(owner, board, [submission_id]).json()["scenes"][1]
    assert [item["id"] for item in scene_listing["windows"]] == scene.ids
    actual = [errors[scene_listing[rank]] for rank in ("best", "median", "worst")]
    assert actual == [errors.min(), np.median(errors), errors.max()]
    window = get_windows(admin, board, [submission_id], "/street/3").json()
    np.testing.assert_allclose(window["future"], scene.future[3], atol=6e-4)
    assert window["predictions"][0]["error"] == pytest.approx(errors[3], rel=1e-4)
    for path in f"/street/{len(scene)}", "/street/-1", "/all/0":
        assert get_windows(admin, board, [submission_id], path).status_code == 404


@on_postgres
def test_other_user_cannot_copy_sealed_predictions(server, sealed_benchmark, owner, admin):
    board, other_user = create_empty_board(server, sealed_benchmark), server.create_account()
    open_access = {"motion_open": True, "futures_open": False}
    admin.call_api("PUT", f"/benchmarks/{board.name}/access", json=open_access)
    other_id = owner.submit_predictions(board)["id"]
    own_id = other_user.submit_predictions(board, predict_each_scene(board, predict_zero_velocity))[
        "id"
    ]
    owner.get_analysis(other_id), other_user.get_analysis(own_id)
    for account, ids, status in (owner, [other_id], 200), (other_user, [own_id, other_id], 403):
        assert get_windows(account, board, ids, "/park/1").status_code == status
    response = get_windows(other_user, board, [own_id, other_id])
    assert {item["index"] for s in response.json()["scenes"] for item in s["windows"]} == {0}
    assert get_windows(other_user, board, [own_id, other_id], "/park/0").status_code == 200

    page = other_user.http.get(f"/benchmarks/{board.name}/compare?id={own_id}&id={other_id}").text
    assert set(re.findall(r"#window=\w+/(\d+)", page)) == {"0"}
    assert "&nbsp;mm" not in page
    data_page = other_user.http.get(f"/benchmarks/{board.name}/data").text
    assert "S0_27" not in page + data_page + response.text


@on_postgres
def test_private_result_is_hidden_from_other_users(
    server, board, owner, admin, synthetic_benchmark
):
    public = owner.submit_predictions(board)["id"]
    report = owner.submit_predictions(board, method="Secret", private="true")
    submission_id, board_path = report["id"], f"/benchmarks/{board.name}"
    owner.get_analysis(submission_id)
    open_access = {"motion_open": True, "futures_open": True}
    admin.call_api("PUT", f"{board_path}/access", json=open_access)
    other_user, id_query = server.create_account(), f"id={public}&id={submission_id}"
    for path in (
        f"{board_path}/compare?{id_query}",
        f"/api/v1{board_path}/comparison?{id_query}&format=latex",
        f"/api/v1{board_path}/windows?{id_query}",
        f"/api/v1{board_path}/windows/park/0?{id_query}",
        f"/api/v1/submissions/{submission_id}/analysis",
        f"/results/{report['provenance']['evaluation_id']}",
    ):
        assert [item.http.get(path).status_code for item in (owner, other_user)] == [200, 404], path
    assert owner.http.get(f"/submissions/{submission_id}/badge.svg").status_code == 404
    for path in f"{board_path}/plots", f"{board_path}/compare", f"/submissions/{public}":
        assert "Secret" not in other_user.http.get(path).text

    other_board_id = owner.get_reference_ids(server.add_benchmark(synthetic_benchmark))[
        "zero-velocity"
    ]
    for ids, status in ([public], 422), ([public] * 2, 422), ([public, other_board_id], 404):
        assert (
            owner.call_api("GET", f"{board_path}/comparison", params={"id": ids}).status_code
            == status
        )
    assert (
        owner.call_api("GET", f"{board_path}/comparison", params={"id": [*range(7)]}).status_code
        == 422
    )


@on_postgres
def test_badge_updates_while_result_page_stays_constant(server, board, owner):
    def get_badge_label():
        response = server.visitor.http.get(f"/submissions/{first['id']}/badge.svg")
        return ElementTree.fromstring(response.text).get("aria-label")

    first = owner.submit_predictions(
        board, predict_each_scene(board, predict_consistently_worse), "Net"
    )
    owner.get_analysis(first["id"])
    result_path = f"/results/{first['provenance']['evaluation_id']}"
    result_page = server.visitor.http.get(result_path).text
    assert first["provenance"]["file_hash"] in result_page
    value = owner.get_leaderboard(board)["entries"][0]["value"]
    assert f"<b>{value:.1f} " in result_page
    assert (
        get_badge_label()
        == f"{board.name} (host's own data): GJPE {value:.1f} mm · #1 of 1 · predictions"
    )
    owner.submit_predictions(board, method="Rival")
    assert "#2 of 2" in get_badge_label()
    owner.submit_predictions(board, method="Net")
    assert "#" not in get_badge_label()
    assert server.visitor.http.get(result_path).text == result_page


@on_postgres
def test_pages_and_exports_render_edge_case_entries(server, board, admin):
    edge_cases = [
        predict_each_scene(board, predict_damped),
        predict_each_scene(board, predict_damped),
        predict_each_scene(board, lambda scene: generate_noise(scene.observed.shape, 1e30)),
        {"park": predict_zero_velocity(board.scenes["park"])},
        {"street": predict_damped(board.scenes["street"])[:, :, :25]},
    ]
    ids = [admin.submit_predictions(board, item, "Same <name>")["id"] for item in edge_cases]
    assert {admin.get_analysis(submission_id)["status"] for submission_id in ids} == {"done"}
    board_path = f"/benchmarks/{board.name}"
    queries = ["", "scene=park&term=ultra-long", "scene=all&term=plausibility", "metric=ps_entropy"]
    for query in queries:
        paths = [f"/submissions/{submission_id}?{query}" for submission_id in ids[2:]] + [
            f"{board_path}/plots?{query}"
        ]
        for selected_ids in ids[:2], ids[:4]:
            full_query = query + "".join(f"&id={submission_id}" for submission_id in selected_ids)
            paths += [f"{board_path}/compare?{full_query}"]
            paths += [
                f"/api/v1{board_path}/comparison?{full_query}&format={f}"
                for f in ("csv", "markdown")
            ]
            paths += [
                f"/api/v1{board_path}/comparison?{full_query}&format={f}" for f in ("json", "latex")
            ]
        for path in paths:
            response = admin.http.get(path)
            assert response.status_code == 200, path
            assert not re.search(r"\b(nan|NaN|inf)\b", response.text), path
            assert path.startswith("/api") or "<name>" not in response.text
    assert (
        "no scene in common" in admin.http.get(f"{board_path}/compare", params={"id": ids[3:]}).text
    )
    response = admin.call_api("GET", f"{board_path}/comparison", params={"id": ids[3:]})
    assert (response.status_code, "no scene in common" in response.text) == (422, True)
