"""The parts of `python -m benchmarks gpu` that decide its exit status."""

import math
from types import MethodType

import pytest
import torch
from typer.testing import CliRunner

from benchmarks.gpu import command
from benchmarks.gpu.service import SCORE_TOLERANCE, compute_score_difference
from benchmarks.gpu.steps import measure_timing, record_replays


def build_scores(*values):
    return [
        {"scene": "park", "metric": "gjpe", "horizon_ms": 40 * index, "value": value}
        for index, value in enumerate(values)
    ]


def test_refuses_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = CliRunner().invoke(command.app, [])
    assert result.exit_code == 1
    assert "--device cpu" in result.output


def test_a_failed_check_sets_the_exit_status_and_later_checks_still_run():
    arguments = "--device cpu --part models --model unknown --model tandem"
    result = CliRunner().invoke(command.app, arguments)
    assert result.exit_code == 1
    assert "Failed checks: unknown.\n" in result.output
    assert "tandem, against the CPU" in result.output


@pytest.mark.parametrize(
    ("values", "is_equal"),
    [
        ((200.01, 0.00005), True),
        ((200.03, 0), False),
        ((200, 0.0002), False),
        ((200, math.nan), False),
    ],
)
def test_score_tolerance_is_relative_above_one_and_absolute_below(values, is_equal):
    difference = compute_score_difference(build_scores(*values), build_scores(200, 0))
    assert (difference <= SCORE_TOLERANCE) == is_equal


def test_missing_scores_are_an_error():
    with pytest.raises(ValueError, match="Expected the scores"):
        compute_score_difference(build_scores(200), build_scores(200, 0))


def test_only_an_operation_that_replays_a_graph_counts_as_captured(monkeypatch):
    replayed = []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replayed.append(graph))
    with record_replays() as replay:
        # Capture keeps the bound method. A real graph cannot be constructed without a GPU.
        bound_replay = MethodType(torch.cuda.CUDAGraph.replay, "graph")
        assert measure_timing(bound_replay, replay, repeats=1).is_captured
        assert not measure_timing(lambda: None, replay, repeats=1).is_captured
    assert replayed == ["graph"] * 3
