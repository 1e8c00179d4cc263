"""Charts that compare a few entries: error by horizon, and per-joint heatmaps."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from motionboard.evaluator.benchmark import Benchmark, format_scene_title
from motionboard.evaluator.protocol import Metric
from motionboard.reporting.cells import Cell, build_cells
from motionboard.reporting.charts.layout import Chart, Point, Series, build_linear_axis
from motionboard.reporting.differences import compute_differences
from motionboard.reporting.entries import BaseEntry

Labels = Mapping[BaseEntry, str]


class JointHeatmap(NamedTuple):
    label: str
    style: int
    errors: dict[str, float]
    shades: dict[str, float]
    """Each joint's error normalized to [0, 1], on a scale shared by all heatmaps of a page."""


@dataclass(frozen=True)
class EntryCharts:
    """Builds charts in which each entry's style is its index in `labels`."""

    benchmark: Benchmark
    labels: Labels

    @property
    def legend(self) -> list[Series]:
        return [Series(label, [], style) for style, label in enumerate(self.labels.values())]

    @property
    def error_metrics(self) -> list[Metric]:
        return [m for m in self.benchmark.protocol.metrics if m.per_window and m.horizons_ms[1:]]

    def build_error_charts(self, metric: Metric, *, band: bool = False) -> list[Chart]:
        """Return one chart per scene. If `band`, draw the first entry's confidence interval."""
        charts = []
        for scene in self.benchmark.board_scenes:
            if series := self._build_series(scene, metric, band):
                points = [point for line in series for point in line.points]
                x = build_linear_axis("Horizon (ms)", [0, *metric.horizons_ms])
                y = build_linear_axis(_format_title(metric), [0, *(p.y + p.margin for p in points)])
                charts.append(Chart(format_scene_title(scene), x, y, series))
        return charts

    def build_curve_charts(self, scene: str) -> list[Chart]:
        """Return a chart for each scene-level metric, including the ground truth's values."""
        charts = []
        for metric in self.benchmark.protocol.metrics:
            if metric.per_window or not metric.horizons_ms[1:]:
                continue
            if series := self._build_series(scene, metric, band=False):
                true_cells = (
                    Cell(c, self.benchmark.get_ground_truth_value(scene, c))
                    for c in metric.list_columns()
                )
                true_points = _build_points("True motion", true_cells)
                series.append(Series("True motion", true_points, "truth"))
                x = build_linear_axis("End of the segment (ms)", metric.horizons_ms)
                y = build_linear_axis(metric.unit, [0, *(p.y for s in series for p in s.points)])
                charts.append(Chart(metric.title, x, y, series))
        return charts

    def build_difference_chart(self, scene: str, metric: Metric) -> Chart | None:
        """Plot each entry minus the first by horizon, with paired confidence intervals."""
        entries = list(self.labels)
        points: dict[BaseEntry, list[Point]] = {}
        for column in metric.list_columns():
            for difference in compute_differences(self.benchmark, entries, scene, column):
                if difference.baseline is entries[0]:
                    label, ms = self.labels[difference.entry], column.horizon_ms
                    tooltip = f"{label}: {difference.text} at {ms} ms"
                    point = Point(ms or 0, difference.value, tooltip, difference.margin or 0)
                    points.setdefault(difference.entry, []).append(point)
        if not points or not metric.horizons_ms[1:]:
            return None
        series = [Series(self.labels[entries[0]], [Point(0, 0)], 0, "level", markers=False)]
        series += [Series(self.labels[e], line, entries.index(e)) for e, line in points.items()]
        y_values = [p.y + sign * p.margin for s in series for p in s.points for sign in (-1, 1)]
        x = build_linear_axis("Horizon (ms)", metric.horizons_ms)
        y = build_linear_axis(f"Difference in {_format_title(metric)}", y_values)
        return Chart(f"{format_scene_title(scene)}, by horizon", x, y, series)

    def _build_series(self, scene: str, metric: Metric, band: bool) -> list[Series]:
        rows = build_cells(self.benchmark, list(self.labels), scene, metric.list_columns())
        return [
            Series(label, points, style)
            for style, (label, cells) in enumerate(zip(self.labels.values(), rows, strict=True))
            if (points := _build_points(label, cells, band=band and style == 0))
        ]


def build_joint_heatmaps(
    labels: Labels, joint_errors: Sequence[dict[str, float] | None]
) -> list[JointHeatmap]:
    all_errors = [error for errors in joint_errors if errors for error in errors.values()]
    low = min(all_errors, default=0)
    span = (max(all_errors, default=0) - low) or 1
    return [
        JointHeatmap(label, style, errors, {name: (e - low) / span for name, e in errors.items()})
        for style, (label, errors) in enumerate(zip(labels.values(), joint_errors, strict=True))
        if errors
    ]


def _build_points(label: str, cells: Iterable[Cell], *, band: bool = False) -> list[Point]:
    points = []
    for cell in cells:
        if cell.value is not None and (ms := cell.column.horizon_ms):
            margin = (cell.margin or 0) if band else 0
            points.append(Point(ms, cell.value, f"{label}: {cell.text} at {ms} ms", margin))
    return points


def _format_title(metric: Metric) -> str:
    return f"{metric.title} ({metric.unit})"
