"""Computes chart axes and coordinates, which `macros/charts.html` renders as SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import ClassVar, Literal, NamedTuple

STYLE_COUNT = 6
_DAY_S = 86400


class Point(NamedTuple):
    x: float
    y: float
    tooltip: str = ""
    margin: float = 0
    is_highlighted: bool = False


@dataclass(frozen=True)
class Series:
    label: str
    points: Sequence[Point]
    style: int | Literal["truth", "other"]
    """An integer selects a colour, a dash pattern and a marker."""
    shape: Literal["line", "steps", "level", "none"] = "line"
    markers: bool = True
    is_uncoloured: bool = False
    """If True, use the style's dash and marker but not its colour, which another entry has."""


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: dict[float, str]
    logarithmic: bool = False

    def normalize(self, value: float) -> float:
        low, value, high = (
            math.log(number) if self.logarithmic else number
            for number in (self.low, min(max(value, self.low), self.high), self.high)
        )
        return (value - low) / (high - low)


@dataclass(frozen=True)
class Chart:
    WIDTH: ClassVar = 400
    HEIGHT: ClassVar = 260
    LEFT: ClassVar = 64
    RIGHT: ClassVar = 380
    TOP: ClassVar = 12
    BOTTOM: ClassVar = 218

    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]

    def scale_x(self, value: float) -> float:
        return round(self.LEFT + self.x.normalize(value) * (self.RIGHT - self.LEFT), 1)

    def scale_y(self, value: float) -> float:
        return round(self.BOTTOM - self.y.normalize(value) * (self.BOTTOM - self.TOP), 1)

    def build_path(self, series: Series) -> str:
        first, *rest = [(self.scale_x(point.x), self.scale_y(point.y)) for point in series.points]
        if series.shape == "level":
            return f"M{self.LEFT} {first[1]}H{self.RIGHT}"
        step, end = ("H{}V{}", f"H{self.RIGHT}") if series.shape == "steps" else ("L{} {}", "")
        return "M{} {}".format(*first) + "".join(step.format(*point) for point in rest) + end

    def build_band(self, series: Series) -> str:
        """Return the polygon that covers each point's margin above and below the line."""
        edges = [(p.x, p.y + p.margin) for p in series.points]
        edges += [(p.x, p.y - p.margin) for p in reversed(series.points)]
        return " ".join(f"{self.scale_x(x)},{self.scale_y(y)}" for x, y in edges)


def build_linear_axis(title: str, values: Iterable[float]) -> Axis:
    """Return an axis that encloses `values` with about five round steps."""
    low, *_, high = sorted(values) * 2
    if high - low <= 1e-9 * abs(high):
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if high else (0, 1)
    min_step = (high - low) / 5
    step = min(s for s in _list_round_steps([math.floor(math.log10(min_step))]) if s >= min_step)
    ticks = [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]
    return Axis(title, ticks[0], ticks[-1], {tick: _format_tick(tick) for tick in ticks})


def build_auto_axis(title: str, values: Iterable[float]) -> Axis:
    """Return a logarithmic axis if `values` span more than a factor of five, else a linear one."""
    low, *_, high = sorted(values) * 2
    if not 0 < 5 * low < high:
        return build_linear_axis(title, (low, high))
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    if len(powers) < 5:
        ticks = sorted(set(_list_round_steps(powers)))
        ticks = ticks[sum(t <= low for t in ticks) - 1 : sum(t < high for t in ticks) + 1]
    else:
        stride = -(-len(powers) // 6)
        ticks = [10.0**power for power in range(powers[0], powers[-1] + stride, stride)]
    return Axis(title, ticks[0], ticks[-1], {t: _format_tick(t) for t in ticks}, logarithmic=True)


def build_count_axis(title: str, maximum: float) -> Axis:
    ticks = build_linear_axis(title, (0, maximum)).ticks
    labels = {tick: text for tick, text in ticks.items() if tick.is_integer() and tick <= maximum}
    return Axis(title, 0, maximum, labels)


def build_time_axis(timestamps: Sequence[float]) -> Axis:
    span = max(max(timestamps) - min(timestamps), 600)
    low, high = min(timestamps) - span / 20, min(timestamps) + span * 1.05
    pattern = "%Y-%m-%d" if span > 3 * _DAY_S else "%m-%d %H:%M"
    ticks = [low + (high - low) * fraction for fraction in (0.1, 0.5, 0.9)]
    labels = {tick: datetime.fromtimestamp(tick, UTC).strftime(pattern) for tick in ticks}
    return Axis("Submitted (UTC)", low, high, labels)


def _format_tick(value: float) -> str:
    for size, suffix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if max(size, 1e4) <= value < 1000 * size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def _list_round_steps(powers: Iterable[int]) -> list[float]:
    return [float(f"{factor}e{power}") for power in powers for factor in (1, 2, 5, 10)]
