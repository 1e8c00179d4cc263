"""Exports and published results: their content, and where they may appear."""

import csv
import io
import json
import os
import random
import re
from pathlib import Path

import pytest

from benchmarks.speed import leaderboards
from motionboard.evaluator.published import load_papers
from motionboard.reporting.exports.latex_escape import escape_latex
from tests.support.exports import compile_latex, create_board_with_manifest, fetch_export
from tests.support.predictions import predict_each_scene, predict_zero_velocity

pytestmark = pytest.mark.parametrize("server", ["embedded"], indirect=True, scope="session")

SPECIAL_NAMES = [
    r'[*] =1+1,"<i>|\input{x}%_$&#^~`',
    "Müller–Ørsted β-VAE² ﬁ Čech ệ",
    "人体动作 Ж 🏃 \u202e",
    "a--b ''c'' !` ?`",
    "🏃" * 100,
]


def test_latex_compiles_with_special_method_names(server, board, owner, tmp_path):
    ids = [owner.submit_predictions(board, method=name)["id"] for name in SPECIAL_NAMES]
    owner.get_analysis(ids[-1])
    terms = "short", "long", "ultra-long", "plausibility"
    body = "\\clearpage".join(
        fetch_export(owner, board, route, format="latex", term=term, **selection)
        for route, selection in (("leaderboard", {}), ("comparison", {"id": ids}))
        for term in terms
    )
    assert body.isascii()
    text = compile_latex(tmp_path, body)
    for expected in "input{x}%", "β-VAE", "[U+4EBA]", "a--b", "Special locations":
        assert expected in text


def test_latex_escape_handles_all_character_classes(server, tmp_path):
    code_points = [*range(0x2C00), *random.Random(0).sample(range(0x2C00, 0x20000), 3000)]
    characters = [chr(point) for point in code_points if not 0xD800 <= point < 0xE000]
    lines = ["".join(characters[start : start + 8]) for start in range(0, len(characters), 8)]
    assert "ABCDEFG" in compile_latex(tmp_path, "\n\n".join(map(escape_latex, lines)))


def test_latex_layout_matches_paper(server, board, owner):
    best = owner.submit_predictions(board, method="Best")
    owner.submit_predictions(board, predict_each_scene(board, predict_zero_velocity), "Still")
    lines = fetch_export(owner, board, format="latex", term="long").splitlines()
    scene_titles = ["Park", "Street", "Indoor", "Special locations", "Complex crowd", "Overall"]
    assert re.findall(r"\{3\}\{c\}\{(.*?)\}", "".join(lines)) == scene_titles
    row = lines[lines.index(r"{\textit{AJPE (mm)}} \\") + 1]
    expected_scores = [s for s in best["scores"] if s["metric"] == "ajpe" and s["horizon_ms"] > 400]
    assert re.findall(r"[\d.]+", row) == [f"{score['value']:.1f}" for score in expected_scores]


def test_exports_distinguish_owners_and_state_filter_and_true_motion(server, board, owner, admin):
    ids = [account.submit_predictions(board)["id"] for account in (owner, admin)]
    owner.get_analysis(ids[0])
    latex = fetch_export(owner, board, format="latex")
    assert f"Method ({owner.name})" in latex and f"Method ({admin.name})" in latex

    query = {"term": "plausibility", "level": "verified"}
    [row] = csv.DictReader(io.StringIO(fetch_export(owner, board, format="csv", **query)))
    column = board.protocol.plausibility_columns[0]
    true_value = board.get_ground_truth_value("all", column)
    assert (row["source"], row["min_level"]) == ("truth", "verified")
    assert float(row[column.key]) == true_value
    markdown = fetch_export(owner, board, format="markdown", **query)
    assert f"True motion |  |  | – | {column.metric.format_value(true_value)} |" in markdown
    assert "below the level verified" in markdown


def test_export_includes_all_pages_of_leaderboard(server, board, owner, tmp_path):
    leaderboards.fill_board(board, server, 130)
    entries = json.loads(fetch_export(owner, board, download=True))["entries"]
    rows = list(csv.DictReader(io.StringIO(fetch_export(owner, board, format="csv"))))
    assert len(entries) == 130
    assert [(float(r["gjpe@mean.margin"]), r["like_leader"]) for r in rows] == [
        (entry["margin"], str(entry["like_leader"])) for entry in entries
    ]
    text = compile_latex(tmp_path, fetch_export(owner, board, format="latex"))
    assert len(re.findall(entries[-1]["method"] + r"\D", text)) == 4 + 1


def test_comparison_export_has_differences_in_every_format(server, board, owner):
    ids = [
        owner.submit_predictions(board)["id"],
        owner.submit_predictions(board, predict_each_scene(board, predict_zero_velocity))["id"],
    ]
    difference = json.loads(fetch_export(owner, board, "comparison", id=ids))["differences"][-1]
    rows = [
        *csv.DictReader(io.StringIO(fetch_export(owner, board, "comparison", id=ids, format="csv")))
    ]
    assert [row["method"] for row in rows] == [
        f"Method #{submission_id}" for submission_id in ids
    ] * 6
    actual = (float(rows[-1][f"minus_{ids[0]}{part}"]) for part in ("", ".p"))
    assert (*actual, rows[-1]["scene"]) == (difference["value"], difference["p"], "all")
    for name, sign in ("markdown", "±"), ("latex", r"$\pm$"):
        text = fetch_export(owner, board, "comparison", id=ids, format=name)
        assert f"{difference['value']:+.1f} {sign} {difference['margin']:.1f}" in text


def test_published_rows_appear_only_on_official_benchmark(
    server, synthetic_benchmark, owner, tmp_path
):
    for changes in {}, {"origin": "synthetic"}, {"origin": "official", "sealed": True}:
        board = create_board_with_manifest(server, synthetic_benchmark, **changes)
        owner.submit_predictions(board)
        content, _ = owner.http.get(f"/benchmarks/{board.name}").text.split("<footer")
        assert "TBIFormer" not in content
        response = owner.call_api("GET", f"/benchmarks/{board.name}/leaderboard?published=true")
        assert response.status_code == 422

    board = create_board_with_manifest(server, synthetic_benchmark, origin="official")
    owner.submit_predictions(board)
    page = owner.http.get(f"/benchmarks/{board.name}?scene=park").text
    assert page.count(">Published</span>") == 4
    assert owner.get_ranking(board, published=True) == [(1, "Method")]
    assert "TBIFormer" not in fetch_export(owner, board, format="csv")
    table = fetch_export(owner, board, format="csv", scene="park", published=True)
    row = list(csv.DictReader(io.StringIO(table)))[-1]
    assert (row["method"], row["rank"], row["source"]) == ("SocialTGCN", "", "published")
    assert (row["rfde_head@400"], "rfde@400" in row) == ("64", False)
    latex = fetch_export(owner, board, format="latex", published=True)
    assert re.findall(r"textit\{(.*?) \(mm", latex) == ["GJPE", "AJPE", "RFDE (head)"]
    assert "bold" not in latex and r"\textbf" not in latex
    assert "18 34 60 72 15 28 54 64" in compile_latex(tmp_path, latex)
    assert "non-commercial" in owner.http.get(f"/benchmarks/{board.name}/data").text


def test_published_values_match_paper_text(server):
    directory = os.environ.get("MOTIONBOARD_TEST_PAPERS")
    if not directory:
        pytest.skip("MOTIONBOARD_TEST_PAPERS is not set to a directory with the papers' text")
    text = Path(directory, "mi-motion.txt").read_text()
    paper_rows = [row.split() for row in re.findall(r"(?m)^[A-Z].*?((?: [\d.]+){2,})$", text)]
    stored_rows = []
    for table in next(paper for paper in load_papers() if paper.name == "mi-motion").tables:
        if table.rows:
            stored_rows.append(list(map(str, table.horizons_ms * 5)))
        stored_rows += [
            list(map(str, row)) for rows in table.rows.values() for row in rows.values()
        ]
        stored_rows += table.figures.values()
    assert len(stored_rows) == 2 * 13 + 4 + 2 * 10
    assert [row for row in paper_rows if row in stored_rows] == stored_rows
    page = server.visitor.http.get("/published").text
    page_values = re.findall(r"<td[^>]*>([\d.]+)</td>", page)
    assert page_values[: 240 + 180] == [
        cell for row in stored_rows[1:13] + stored_rows[14:26] for cell in row
    ]

    text = re.sub("</?u>", "", Path(directory, "sld-supplement.txt").read_text())
    dataset_tables = [
        next(p for p in load_papers() if p.protocol == key).tables for key in ("humaneva", "h36m")
    ]
    stored_rows = [
        left.figures[name] + right.figures[name]
        for left, right in zip(*dataset_tables, strict=True)
        for name in left.figures
    ]
    assert [row.split() for row in re.findall(r"(?m)((?:\t\d+\.\d{3})+)$", text)] == stored_rows
