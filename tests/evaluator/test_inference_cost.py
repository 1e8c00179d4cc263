"""The summary of a model's cost."""

import pytest

from motionboard.evaluator.inference_cost import format_cost


@pytest.mark.parametrize(
    ("ms_per_window", "expected"), [(8.24, "8.2 ms"), (999, "1 s"), (70_300, "70 s")]
)
def test_time_has_two_digits_and_a_fitting_unit(ms_per_window, expected):
    cost = {"parameters": None, "multiply_accumulates": None, "device": "cpu"}
    assert format_cost(cost | {"ms_per_window": ms_per_window}) == f"{expected} a window on cpu"
