"""Local comparisons: agreement with the site, the command, and the self-contained page."""

import csv
import io
import json
from xml.etree import ElementTree

import numpy as np
import pytest
from typer.testing import CliRunner

import motionboard
from motionboard import MotionboardError, Refusal, cli
from tests.support.browsers import capture_canvas
from tests.support.exports import fetch_export
from tests.support.predictions import (
    predict_damped,
    predict_each_scene,
    predict_zero_velocity,
    score_predictions,
)

MARKUP_NAME = '=</script><b id="injected">&_%'
SVG = "{http://www.w3.org/2000/svg}"


def hold_last_pose(observed):
    return np.repeat(observed[..., -1:, :, :], 25, axis=-3)


@pytest.fixture(scope="module")
def predictions(synthetic_benchmark):
    models = {"ours": predict_damped, MARKUP_NAME: predict_zero_velocity}
    return {name: predict_each_scene(synthetic_benchmark, model) for name, model in models.items()}


@pytest.fixture(scope="module")
def results(synthetic_benchmark, predictions):
    return {name: score_predictions(synthetic_benchmark, p) for name, p in predictions.items()}


@pytest.fixture(scope="module")
def comparison(results):
    return motionboard.compare("generated", results)


@pytest.fixture
def open_report(browser, tmp_path):
    """Return a function that opens a comparison's page offline. Browser errors fail the test."""
    page, errors = browser.new_page(offline=True, color_scheme="dark", reduced_motion="reduce"), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))

    def open_page(comparison):
        comparison.write_html(path := tmp_path / "report.html")
        page.goto(path.as_uri())
        page.wait_for_selector("#viewer[data-window]")
        return page

    yield open_page
    page.close()
    assert errors == []


@pytest.mark.parametrize("server", ["postgres"], indirect=True)
def test_json_equals_the_sites(server, board, owner, predictions, comparison):
    ids = [owner.submit_predictions(board, p, name)["id"] for name, p in predictions.items()]
    remote = json.loads(fetch_export(owner, board, "comparison", id=ids))
    local = comparison.to_dict()
    assert local.keys() == remote.keys() - {"published"}
    positions = {"submission_id": 2, "baseline_id": 1}
    assert local["differences"] == [pytest.approx(d | positions) for d in remote["differences"]]
    assert len(local["differences"]) == 6
    for local_entry, remote_entry in zip(local["entries"], remote["entries"], strict=True):
        assert local_entry.keys() == remote_entry.keys()
        assert local_entry["scores"] == list(map(pytest.approx, remote_entry["scores"]))


def test_names_stay_text(comparison, results):
    assert MARKUP_NAME in str(comparison)
    assert "<b " not in comparison._repr_html_()
    assert "&lt;/script&gt;" in comparison._repr_html_()
    rows = list(csv.DictReader(io.StringIO(comparison.format_table("csv"))))
    assert rows[1]["method"] == f"'{MARKUP_NAME}"
    assert r"\&\_\%" in comparison.format_table("latex")
    renamed = dict(zip(["a\n|b", "caf\udce9"], results.values(), strict=True))
    markdown = motionboard.compare("generated", renamed).format_table("markdown")
    assert r"| a\\n\|b | " in markdown
    assert r"| caf\\udce9 | " in markdown


def test_invalid_entries_are_named(results, tiny_benchmark, shared_home):
    ours = results["ours"]
    with pytest.raises(MotionboardError, match="2 to 6 entries, not 1"):
        motionboard.compare("generated", {"ours": ours})
    with pytest.raises(MotionboardError, match=r"ours was scored on generated's test.*tiny's test"):
        motionboard.compare("tiny", results)
    with pytest.raises(MotionboardError, match="Expected generated's validation split"):
        motionboard.compare("generated", results, "validation")
    with pytest.raises(Refusal, match=r"^theirs: "):
        entries = {"ours": ours, "theirs": {"park": np.zeros(3)}}
        motionboard.compare("generated", entries, home=shared_home)


def test_command_names_entries_and_protects_its_inputs(tiny_benchmark, shared_home, tmp_path):
    paths = [tmp_path / run / "predictions.npz" for run in ("first", "second")]
    for path, model in zip(paths, (predict_damped, predict_zero_velocity), strict=True):
        path.parent.mkdir()
        np.savez(path, **predict_each_scene(tiny_benchmark, model))

    def run_compare(*arguments):
        command = ["compare", "tiny", *map(str, arguments)]
        return CliRunner().invoke(cli.app, command, env={"MOTIONBOARD_HOME": str(shared_home)})

    printed = json.loads(
        run_compare(*paths, "--json", "--metric", "AJPE", "--scene", "Park").stdout
    )
    assert [entry["method"] for entry in printed["entries"]] == list(map(str, paths))
    assert (printed["metric"], [d["scene"] for d in printed["differences"]]) == ("ajpe", ["park"])
    markdown = run_compare(paths[0], tiny_benchmark.sample_path, "--format", "markdown").stdout
    assert "| Overall | sample | predictions |" in markdown
    assert "ends in .html" in str(run_compare("--html", tmp_path / "other.npz", *paths).exception)
    assert "given twice" in str(run_compare(paths[0], paths[0]).exception)


def test_report_works_offline_and_downloads_plots(comparison, open_report):
    page = open_report(comparison)
    assert page.locator("#injected").count() == 0
    assert MARKUP_NAME in page.inner_text("#viewer-legend")
    park = capture_canvas(page)
    page.get_by_role("link", name="Street", exact=True).click()
    page.wait_for_selector("#viewer[data-window^='street/']")
    assert capture_canvas(page) != park
    assert page.locator("h2:visible", has_text="Short term").inner_text() == "Short term: street"
    link = page.locator(".data-table a:visible").first
    link.click()
    page.wait_for_selector(f"#viewer[data-window='{link.get_attribute('href').split('=')[1]}']")

    with page.expect_download() as download:
        page.get_by_label("Download as SVG: Park", exact=True).click()
    assert download.value.suggested_filename == "park.svg"
    svg = ElementTree.parse(download.value.path()).getroot()
    assert {"Park", "GJPE (mm)", "ours", MARKUP_NAME} <= {t.text for t in svg.iter(f"{SVG}text")}
    # The plot's and the legend's lines have the print colours, although the page is dark.
    lines = [path for path in svg.iter(f"{SVG}path") if path.get("class") == "line"]
    assert [(line.get("fill"), line.get("stroke")) for line in lines] == [
        ("none", "rgb(0, 114, 178)"),
        ("none", "rgb(213, 94, 0)"),
    ] * 2


def test_report_shows_validation_futures_that_end_early(tiny_benchmark, shared_home, open_report):
    result = motionboard.evaluate("tiny", hold_last_pose, home=shared_home)
    assert all(np.isnan(scene.future[-1]).any() for scene in result.benchmark.scenes.values())
    arrays = predict_each_scene(result.benchmark, predict_damped)
    page = open_report(motionboard.compare("tiny", {"a": result, "b": arrays}, home=shared_home))
    assert "validation split" in page.inner_text("h1")
    last = page.locator("#viewer-window option").last.get_attribute("value")
    page.select_option("#viewer-window", last)
    page.wait_for_selector(f"#viewer[data-window$='/{last}']")
