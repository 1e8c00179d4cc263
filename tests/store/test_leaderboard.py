import csv
import io
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from motionboard.evaluator.baselines import extrapolate_motion
from tests.support.predictions import (
    generate_noise,
    predict_constant_velocity,
    predict_damped,
    predict_each_scene,
    predict_zero_velocity,
)


def test_ranking_has_ties_highlights_sorting_and_pagination(server, board, owner):
    for method, model in (
        ("C", predict_zero_velocity),
        ("b", predict_damped),
        ("A", predict_damped),
        ("D", predict_constant_velocity),
    ):
        owner.submit_predictions(board, predict_each_scene(board, model), method)
    first_horizon = {"scene": "street", "metric": "gjpe", "horizon_ms": 80}
    assert owner.get_ranking(board, **first_horizon) == [(1, "D"), (2, "b"), (2, "A"), (4, "C")]
    assert owner.get_ranking(board, **first_horizon, page=2, page_size=2) == [(2, "A"), (4, "C")]
    assert owner.get_ranking(board, **first_horizon, reverse=True)[0] == (4, "C")
    assert owner.get_ranking(board, **first_horizon, sort="method") == [
        (2, "A"),
        (2, "b"),
        (4, "C"),
        (1, "D"),
    ]
    assert owner.get_ranking(board, **first_horizon, sort="submitted")[0] == (1, "D")
    assert owner.get_ranking(board, verified=True) == []

    page = server.visitor.http.get(f"/benchmarks/{board.name}", params=first_horizon).text
    assert re.findall(r'<td class="[^"]*ranked[^"]*">(<\w>)?', page) == ["<b>", "<u>", "<u>", ""]

    overall = owner.get_leaderboard(board, scene="", metric="", horizon_ms="")
    assert (overall["scene"], overall["total"]) == ("all", 4)
    means = [
        np.mean([item["value"] for item in entry["scores"] if item["metric"] == "gjpe"])
        for entry in overall["entries"]
    ]
    assert [entry["value"] for entry in overall["entries"]] == pytest.approx(sorted(means))


def test_each_scene_has_its_own_ranking(board, owner):
    good, poor = (
        predict_each_scene(board, predict_damped),
        predict_each_scene(board, lambda s: predict_damped(s) + 1),
    )
    owner.submit_predictions(board, poor | {"park": good["park"]}, "Park expert")
    owner.submit_predictions(board, good | {"park": poor["park"]}, "All-rounder")
    owner.submit_predictions(board, {"indoor": good["indoor"][:, :, :25]}, "Indoor, one second")
    assert owner.get_ranking(board, scene="park") == [(1, "Park expert"), (2, "All-rounder")]
    assert owner.get_ranking(board) == [(1, "All-rounder"), (2, "Park expert")]
    assert (1, "Indoor, one second") in owner.get_ranking(board, scene="indoor")
    assert len(owner.get_ranking(board, scene="indoor", metric="ps_kld")) == 2


def test_board_shows_the_latest_public_result_per_owner_and_method(server, board, owner):
    def list_visible_ids():
        return [
            entry["submission_id"] for entry in server.visitor.get_leaderboard(board)["entries"]
        ]

    better = owner.submit_predictions(board, method="Net")["id"]
    later = owner.submit_predictions(
        board, predict_each_scene(board, lambda s: predict_damped(s) + 1), " NET "
    )["id"]
    owner.submit_predictions(board, method="Net", private="true")
    rival_id = server.create_account().submit_predictions(board, method="Net")["id"]
    assert list_visible_ids() == [rival_id, later]
    owner.call_api("POST", f"/submissions/{later}/withdraw")
    assert list_visible_ids() == [better, rival_id]


def test_cached_response_is_current_and_per_role(server, board, owner):
    page, admin = f"/benchmarks/{board.name}", server.create_account(admin=True)
    links_by_account = {admin: ["admin", "account"], owner: ["account"], server.visitor: ["login"]}
    for _ in range(2):
        for account, expected_links in links_by_account.items():
            response = account.http.get(page)
            assert re.findall(r'href="/(admin|account|login)"', response.text) == expected_links
            assert owner.name not in response.text and admin.name not in response.text
            is_logged_in = account is not server.visitor
            assert (response.headers["cache-control"] == "no-store") == is_logged_in
        assert server.visitor.get_ranking(board) == []
    [token] = admin.call_api("GET", "/tokens").json()
    admin.call_api("DELETE", f"/tokens/{token['id']}")
    assert admin.http.get(page).headers["location"].startswith("/login")
    # Scored by another process, while readers keep the server's own lookups overlapping.
    with ThreadPoolExecutor(4) as pool:
        run = pool.submit(
            server.run_command,
            "submit",
            board.name,
            board.sample_path,
            "--method",
            "New",
            token=owner.token,
        )
        while not run.done():
            list(pool.map(server.visitor.get_ranking, [board] * 3))
    assert server.visitor.get_ranking(board) == [(1, "New")]
    assert all(">New<" in account.http.get(page).text for account in (server.visitor, owner))
    shutil.rmtree(board.directory)
    assert server.visitor.http.get(page).status_code == 404


def test_noise_ranks_last_on_entropy(board, owner):
    owner.submit_predictions(
        board, predict_each_scene(board, lambda s: generate_noise(s.future.shape, 1)), "Noise"
    )
    owner.submit_predictions(
        board, predict_each_scene(board, lambda s: extrapolate_motion(s.observed)), "Moving"
    )
    owner.submit_predictions(board, predict_each_scene(board, predict_zero_velocity), "Frozen")
    assert owner.get_ranking(board, metric="ps_entropy") == [
        (1, "Moving"),
        (2, "Frozen"),
        (3, "Noise"),
    ]


def test_the_ultra_long_term_ranks_by_pose_error_at_2000_ms(board, owner):
    valid = predict_each_scene(board, predict_damped)
    invalid_tail = {name: predicted.copy() for name, predicted in valid.items()}
    for name, scene in board.scenes.items():
        invalid_tail[name][:, :, 25:] = -0.001 * np.roll(scene.observed, 7, axis=0)
    owner.submit_predictions(board, valid, "Honest")
    owner.submit_predictions(board, invalid_tail, "Nonsense")
    assert owner.get_ranking(board) == [(1, "Honest"), (1, "Nonsense")]
    assert owner.get_ranking(board, metric="ps_kld") == [(1, "Nonsense"), (2, "Honest")]
    for query in {"term": "ultra-long"}, {"metric": "gjpe", "horizon_ms": 2000}:
        assert owner.get_ranking(board, **query) == [(1, "Honest"), (2, "Nonsense")]
    offsets = valid["park"][:, :, 49] - board.scenes["park"].future[:, :, 49]
    entries = owner.get_leaderboard(board, scene="park", term="ultra-long")["entries"]
    [entry] = [entry for entry in entries if entry["method"] == "Honest"]
    assert entry["value"] == pytest.approx(1000 * np.linalg.norm(offsets, axis=-1).mean())
    assert entry["margin"] > 0


def test_every_link_of_every_view_works(server, board, owner):
    owner.submit_predictions(board, method="Whole")
    owner.submit_predictions(
        board,
        predict_each_scene(board, lambda s: generate_noise(s.observed.shape, 1e30)),
        "Diverged",
    )
    base = f"/benchmarks/{board.name}"
    links = set()
    for term in "short", "long", "ultra-long":
        page = server.visitor.http.get(base, params={"term": term}).text
        links |= set(re.findall(r'href="([?/][^"]*)"', page.replace("&amp;", "&")))
    assert len(links) > 60
    for link in links:
        response = owner.http.get(base + link if link[0] == "?" else link)
        assert response.status_code == 200, link


@pytest.mark.parametrize(
    ("query", "hint"),
    [
        ("scene=garden", "complex_crowd"),
        ("metric=mpjpe", "rfde_head"),
        ("horizon_ms=81", "80, 160"),
        ("page=0", "page"),
        ("format=pdf", "csv"),
    ],
)
def test_invalid_parameter_error_lists_the_choices(server, board, query, hint):
    response = server.visitor.call_api("GET", f"/benchmarks/{board.name}/leaderboard?{query}")
    assert (response.status_code, hint in response.json()["detail"]) == (422, True)


def test_user_text_is_escaped_in_pages_and_exports(server, board, owner):
    method = r'=1+1,"<i>|\input{x}%_'
    submission_id = owner.submit_predictions(
        board, method=method, description="<i>", paper_url='https://a.b/"><i>'
    )["id"]
    for path in "/", f"/benchmarks/{board.name}", f"/submissions/{submission_id}", "/account":
        page = owner.http.get(path).text
        assert "&lt;i&gt;" in page
        assert "<i>" not in page

    def export_board(name):
        return owner.call_api("GET", f"/benchmarks/{board.name}/leaderboard?format={name}").text

    [row] = csv.DictReader(io.StringIO(export_board("csv")))
    assert (row["method"], row["data"]) == (f"'{method}", "Host's own data")
    assert float(row["gjpe@mean"]) == owner.get_leaderboard(board)["entries"][0]["value"]
    assert r"\textless{}i\textgreater{}\textbar{}\textbackslash{}input\{x\}\%\_$" in export_board(
        "latex"
    )
    assert r'"\<i\>\|\\input\{x\}%\_ |' in export_board("markdown")
