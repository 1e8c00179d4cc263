"""The ranking figure, the tables and the name lookup of a result."""

import re
from dataclasses import replace

import numpy as np
import pytest

import motionboard
from motionboard import score
from motionboard.evaluator import score_tables
from motionboard.evaluator.names import resolve_name
from motionboard.evaluator.results import build_ranking_score, build_score_list


@pytest.fixture(scope="module")
def result(synthetic_benchmark, shared_home):
    return score(synthetic_benchmark.name, synthetic_benchmark.sample_path, home=shared_home)


def test_ranking_margin_is_that_of_each_windows_mean_over_horizons(result):
    assert result.value() == result.ranking_score["value"] == result.value("gjpe")
    averaged = {
        key: np.broadcast_to(errors.mean(axis=1, keepdims=True), errors.shape)
        for key, errors in result.window_errors.items()
    }
    scores = replace(result, window_errors=averaged).scores
    expected = next(s["margin"] for s in scores if (s["scene"], s["metric"]) == ("all", "gjpe"))
    assert result.margin == pytest.approx(expected)


def test_text_has_ranking_figure_then_one_table(result):
    headline, table, _ = str(result).split("\n\n")
    assert headline == (
        f"GJPE, mean of 7 horizons: {result.value():.1f} ± {result.margin:.1f} mm (95% interval)"
    )
    assert re.search(rf"(?m)^all +{result.value('gjpe', 80):.1f} ", table)
    assert max(map(len, table.splitlines())) <= 80
    everything = result.format_text(all_metrics=True)
    assert all(metric.name in everything for metric in result.benchmark.protocol.metrics)


def test_metrics_without_horizons_share_the_table(stochastic_benchmark, shared_home):
    result = score(stochastic_benchmark.name, stochastic_benchmark.sample_path, home=shared_home)
    headline, table, _ = str(result).split("\n\n")
    assert headline.startswith(f"ADE: {result.value('ade'):.3f} ")
    assert all(metric.name in table for metric in stochastic_benchmark.protocol.metrics)


def test_spread_over_seeds_is_in_headline_and_table(result):
    seeds = [
        {scene: {key: v + offset for key, v in row.items()} for scene, row in result.values.items()}
        for offset in (-2, 0, 2)
    ]
    report = result.build_report() | {
        "ranking_score": build_ranking_score(result.benchmark, result.values, seeds),
        "scores": build_score_list(result.benchmark, result.values, seeds),
    }
    headline, table = score_tables.format_text(report).split("\n\n")
    assert headline.endswith("mm (too few recordings for an interval), SD over seeds 2.0")
    assert table.splitlines()[-1].split() == ["SD", "over", "seeds", *["2.0"] * 7]


def test_result_of_some_scenes_has_no_ranking_figure(result):
    partial = replace(result, values={"park": result.values["park"]})
    assert str(partial).startswith("No overall score. Scored scenes: park.\n\ngjpe (mm)")
    assert partial.margin is None
    with pytest.raises(KeyError, match="Scenes that have it: park"):
        partial.value()


def test_html_escapes_notes_and_scene_names(result):
    report = replace(result, notes=["<script>.npy"]).build_report()
    report["scores"][0]["scene"] = "<img>"
    html = score_tables.format_html(report)
    assert re.findall(r"&lt;(\w+)&gt;", html) == ["img", "script"]
    assert f"<td>{result.value('gjpe', 1000):.1f}</td>" in result._repr_html_()
    assert html.count("<table>") == 1


def test_names_match_in_any_case(result):
    assert result.value("GJPE", 80, "Complex Crowd") == result.values["complex_crowd"]["gjpe@80"]
    assert [resolve_name("scene", name, ["a_b", "ab"]) for name in ("ab", "a_b")] == ["ab", "a_b"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mpjpe"], "^'mpjpe' is no metric here. Choose from gjpe, ajpe, "),
        (["ajpe", 100], "^100 is no horizon of ajpe here. Choose from 80, 160, "),
        (["gjpe", 80, "beach"], "^'beach' is no scene here. Choose from all, park, "),
    ],
)
def test_unknown_name_lists_valid_names(result, arguments, message):
    with pytest.raises(KeyError, match=message) as raised:
        result.value(*arguments)
    assert isinstance(raised.value, motionboard.MotionboardError)
