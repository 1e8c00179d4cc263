"""Charts of a whole leaderboard: accuracy against diversity and cost, and the record over time."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from motionboard.evaluator.inference_cost import Cost, format_cost
from motionboard.reporting.cells import build_column_values, compute_sort_keys
from motionboard.reporting.charts.layout import (
    STYLE_COUNT,
    Axis,
    Chart,
    Point,
    Series,
    build_auto_axis,
    build_linear_axis,
    build_time_axis,
)
from motionboard.reporting.views import View
from motionboard.store.leaderboard.cache import Standings
from motionboard.store.leaderboard.entries import Entry
from motionboard.store.leaderboard.ranking import Ranking

_COST_LABELS = {
    "parameters": ("size", "Parameters"),
    "ms_per_window": ("speed", "Time per window (ms)"),
}
_MAX_OTHER_POINTS = 500

_EntryWithCost = tuple[Entry, Cost, float]


def build_cost_chart(
    ranking: Ranking, cost: Literal["parameters", "ms_per_window"]
) -> Chart | None:
    """Plot score against `cost` for the models that this site ran, naming the Pareto front."""
    front, others, min_cost = list[_EntryWithCost](), list[_EntryWithCost](), np.inf
    for entry, value in zip(ranking.list_top_entries(), ranking.values.tolist(), strict=True):
        if not entry.cost or (cost_value := entry.cost[cost]) is None:
            continue
        if len(front) < STYLE_COUNT and (cost_value < min_cost or not cost_value):
            front.append((entry, entry.cost, value))
        elif cost_value:
            others.append((entry, entry.cost, value))
        min_cost = min(min_cost, cost_value)

    def to_point(item: _EntryWithCost) -> Point:
        entry, entry_cost, value = item
        tooltip = f"{_format_tooltip(ranking.view, entry, value)} · {format_cost(entry_cost)}"
        return Point(entry_cost[cost] or 0, value, tooltip)

    series = _build_other_series(others, to_point)
    series += _build_named_series(ranking, {item[0]: to_point(item) for item in front})
    points = [point for line in series for point in line.points]
    if not any(point.x for point in points):
        return None
    subject, title = _COST_LABELS[cost]
    x = build_auto_axis(title, [point.x for point in points if point.x])
    return Chart(f"Accuracy against {subject}", x, _build_score_axis(ranking.view, points), series)


def build_trade_off_chart(ranking: Ranking) -> Chart | None:
    """Plot the protocol's two trade-off columns, with the ground truth's value of the first."""
    benchmark, scene = ranking.benchmark, ranking.view.scene
    if not (columns := benchmark.protocol.trade_off):
        return None
    entries = ranking.list_top_entries()
    xs, ys = (
        f.values for f in build_column_values(benchmark, entries, scene, columns, intervals=False)
    )
    scored = [
        (entry.method, x, y)
        for entry, x, y in zip(entries, xs, ys, strict=True)
        if x is not None and y is not None
    ]
    if not scored:
        return None

    def to_point(item: tuple[str, float, float]) -> Point:
        method, x, y = item
        x_text, y_text = columns[0].metric.format_value(x), columns[1].metric.format_value(y)
        return Point(x, y, f"{method}: {x_text}, {y_text}")

    x_title, y_title = (f"{column.title} ({column.metric.unit})" for column in columns)
    series = _build_other_series(scored[STYLE_COUNT:], to_point)
    series += [
        Series(p[0], [to_point(p)], style, "none") for style, p in enumerate(scored[:STYLE_COUNT])
    ]
    y_axis = build_auto_axis(y_title, (point.y for line in series for point in line.points))
    if (true_value := benchmark.get_ground_truth_value(scene, columns[0])) is not None:
        vertical_line = [Point(true_value, y_axis.low), Point(true_value, y_axis.high)]
        series.append(Series("True motion", vertical_line, "truth", markers=False))
    x_axis = build_linear_axis(x_title, [0, *(point.x for line in series for point in line.points)])
    return Chart(f"{columns[1].title} against {columns[0].title}", x_axis, y_axis, series)


def build_record_chart(standings: Standings, ranking: Ranking) -> Chart | None:
    """Plot each public result that was the best when submitted, including replaced results."""
    index, benchmark, view = standings.entry_index, ranking.benchmark, ranking.view
    rows = standings.get_history_rows(view.scene, view.min_level)
    values = index.get_values(view.scene, view.column)[rows]
    sort_keys = compute_sort_keys(benchmark, view.scene, view.column, values)
    is_record = sort_keys < np.fmin.accumulate(np.append(np.inf, sort_keys))[:-1]
    records = {}
    record_entries = index.get_entries(rows[is_record])
    for entry, value in zip(record_entries, values[is_record].tolist(), strict=True):
        tooltip = f"{_format_tooltip(view, entry, value)} · {entry.submitted_at.date()}"
        records[entry] = Point(entry.submitted_at.timestamp(), value, tooltip)
    if not (points := list(records.values())):
        return None
    steps = Series("Best so far", points, "other", "steps", markers=len(points) > STYLE_COUNT)
    series = [steps, *_build_named_series(ranking, dict(list(records.items())[-STYLE_COUNT:]))]
    time_range = [entry.submitted_at.timestamp() for entry in index.get_entries(rows[[0, -1]])]
    x = build_time_axis([*time_range, *(point.x for point in points)])
    return Chart("Best score over time", x, _build_score_axis(view, points), series)


def _build_other_series[Other](
    ranked: Sequence[Other], to_point: Callable[[Other], Point]
) -> list[Series]:
    """Return `ranked` as one series, subsampled evenly by rank if markers would overlap."""
    if not ranked:
        return []
    stride = -(-len(ranked) // _MAX_OTHER_POINTS)
    label = "Others" if stride == 1 else f"Others, 1 in {stride}"
    return [Series(label, list(map(to_point, ranked[::stride])), "other", "none")]


def _build_named_series(ranking: Ranking, points: dict[Entry, Point]) -> list[Series]:
    """Return one series per point. Top entries keep the styles they have in the other charts."""
    styles = {entry: style for style, entry in enumerate(ranking.list_top_entries(STYLE_COUNT))}
    series = []
    for position, (entry, point) in enumerate(points.items()):
        # A logarithmic axis cannot show zero, so a parameter-free model is a horizontal line.
        shape: Literal["none", "level"] = "none" if point.x else "level"
        style, is_uncoloured = styles.get(entry, position), entry not in styles
        series.append(Series(entry.method, [point], style, shape, point.x > 0, is_uncoloured))
    return series


def _build_score_axis(view: View, points: Sequence[Point]) -> Axis:
    metric = view.column.metric
    return build_auto_axis(f"{metric.title} ({metric.unit})", (point.y for point in points))


def _format_tooltip(view: View, entry: Entry, value: float) -> str:
    return f"{entry.method} ({entry.source}): {view.column.metric.format_value(value)}"
