"""A protocol: the shapes of its windows, its metrics, and the tables that show them."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from statistics import fmean
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.family import ProtocolFamily
from motionboard.evaluator.skeleton import Skeleton

Floats = NDArray[np.floating[Any]]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool]

Values = dict[str, dict[str, float]]
"""Maps a scene and a `Column.key` to a value. Evaluations are stored in this form."""

ProgressCallback = Callable[[int, int], None]
"""Receives the number of completed items and their total."""

OVERALL = "all"


@dataclass(frozen=True, eq=False)
class Metric:
    name: str
    title: str
    description: str
    unit: str
    horizons_ms: tuple[int, ...] = ()
    better: Literal["lower", "nearer the true motion's"] = "lower"
    number_format: str = ".1f"
    per_window: bool = False
    """Whether it is a mean over windows, and so has an interval."""
    is_rankable: bool = True
    since_version: int = 1
    """The protocol version that added it. Its horizons never change: add a metric instead."""

    def format_value(self, value: float | None) -> str:
        if value is None:
            return "–"
        # A diverged model's error can have forty digits.
        return format(value, self.number_format if abs(value) < 1e6 else ".1e")

    @property
    def has_horizon_headings(self) -> bool:
        """Whether tables show horizons. A plausibility metric of the whole future has none."""
        return len(self.horizons_ms) > (0 if self.is_rankable else 1)

    def list_columns(self) -> tuple[Column, ...]:
        return self._columns

    @cached_property
    def _columns(self) -> tuple[Column, ...]:
        return tuple(Column(self, horizon) for horizon in self.horizons_ms or [None])


@dataclass(frozen=True)
class Column:
    """A metric at one horizon or, with no horizon, its mean over all of them."""

    metric: Metric
    horizon_ms: int | None = None

    @cached_property
    def key(self) -> str:
        return f"{self.metric.name}@{self.horizon_ms or 'mean'}"

    @property
    def parts(self) -> tuple[Column, ...]:
        """The stored columns that this column averages."""
        return self.metric.list_columns() if self.horizon_ms is None else (self,)

    @property
    def time_range(self) -> str:
        """The interval in seconds from the previous horizon to this one."""
        ends = self.metric.horizons_ms
        start = (0, *ends)[ends.index(self.horizon_ms)]
        return f"{start / 1000:g}–{(self.horizon_ms or 0) / 1000:g}"

    def get_value(self, row: dict[str, float]) -> float | None:
        if self.horizon_ms is not None:
            return row.get(self.key)
        values = [row[part.key] for part in self.parts if part.key in row]
        return fmean(values) if len(values) == len(self.parts) else None

    @property
    def title(self) -> str:
        if not self.metric.horizons_ms:
            return self.metric.title
        if self.horizon_ms is None:
            return f"{self.metric.title}, mean of {len(self.metric.horizons_ms)} horizons"
        return f"{self.metric.title} at {self.horizon_ms} ms"


def group_by_metric(columns: Iterable[Column]) -> list[tuple[Metric, list[Column]]]:
    """Return each run of adjacent columns that share a metric."""
    return [(metric, list(run)) for metric, run in groupby(columns, attrgetter("metric"))]


@dataclass(frozen=True, eq=False)
class Term:
    """Columns that are shown together, as in one table of a paper."""

    name: str
    title: str
    columns: tuple[Column, ...]
    ranking: Column
    caveat: str = ""

    @property
    def groups(self) -> dict[Metric, list[Column]]:
        return dict(group_by_metric(self.columns))


@dataclass(frozen=True, eq=False)
class Protocol:
    family: ProtocolFamily
    key: str
    """Identifies the protocol within its family, whose datasets differ in skeleton and windows."""
    dataset: str
    version: int
    summary: str
    metrics: tuple[Metric, ...]
    plausibility: tuple[Metric, ...]
    """The metrics that are computed after scoring and never ranked."""
    terms: tuple[Term, ...]
    skeleton: Skeleton
    frame_ms: float
    observed: int
    future: int
    step: int
    """The number of future frames that a model trains on. It may be run again for the rest."""
    reference_methods: tuple[str, ...]
    """Method names reserved for the site's own entries, with or without a `.variant` suffix."""
    samples: int = 0
    """The number of futures to predict for each window, if the family has a sample axis."""
    stored_per_frame: int = 1
    """The number of a recording's stored frames for each frame. Window ids count stored frames."""
    viewer_window_count: int | None = None
    """The number of windows that the viewer stores of an entry, or None for all."""
    caveat: str = ""
    scene_notes: Mapping[str, str] = field(default_factory=dict)
    upload_note: str = ""
    trade_off: tuple[Column, Column] | None = None
    """Two columns to plot against each other."""
    definition: str = ""
    """The JSON from which a custom protocol is built again. Empty for a built-in one."""
    person_counts: tuple[int, ...] = (1,)
    """The numbers of persons in the scenes of the published dataset."""
    frame_by_horizon: Mapping[int, int] = field(default_factory=dict)
    """The future frame, counted from 1, of each horizon in ms that is only a label."""
    chosen_metric_names: tuple[str, ...] = ()
    """The names from which the metrics were built, if the protocol chose them by name."""
    advice_by_joint_count: Mapping[int, str] = field(default_factory=dict)
    """How to correct a prediction that has another well-known number of joints."""

    @property
    def name(self) -> str:
        return self.family.name

    @property
    def spec(self) -> str:
        """The string from which `get_protocol` returns this protocol in any process."""
        return self.definition or self.key

    @property
    def rate(self) -> float:
        """The number of frames per second."""
        return round(1000 / self.frame_ms, 6)

    @property
    def frame_counts(self) -> list[int]:
        """The lengths that a prediction may have."""
        return sorted({self.step, self.future})

    @cached_property
    def horizon_frames(self) -> list[int]:
        """The ranking metric's horizons, as indices of future frames."""
        return [self.get_frame_index(ms) for ms in self.ranking.metric.horizons_ms]

    def get_frame_index(self, horizon_ms: int) -> int:
        """Return the index of the future frame at which a pose metric has `horizon_ms`."""
        return self.frame_by_horizon.get(horizon_ms, round(horizon_ms / self.frame_ms)) - 1

    @property
    def joints(self) -> int:
        """The number of joints in the protocol's arrays."""
        return len(self.skeleton.joints) - self.family.is_root_relative

    def get_input_shape(self, persons: int) -> tuple[int, ...]:
        """Return the shape of one input window."""
        shape = self.observed, self.joints, 3
        return (persons, *shape) if self.family.has_persons_axis else shape

    def count_persons(self, observed: Floats) -> int:
        """Return the number of persons in each of the input windows `observed`."""
        return observed.shape[1] if self.family.has_persons_axis else 1

    def list_output_shapes(self, persons: int) -> list[tuple[int, ...]]:
        """Return the shapes that a model may output for one window, the largest first."""
        return self.family.list_output_shapes(self, persons)

    def count_predicted_bodies(self, persons: int) -> int:
        """Return the number of persons or samples in the largest prediction of one window."""
        return math.prod(self.list_output_shapes(persons)[0][:-3])

    def compute_centre(self, observed: Floats) -> Floats:
        """Return the float32 offset of each window from the coordinates in which models run.

        That is the mean position on the floor, or zero for arrays of one person. It broadcasts
        against both `observed` and a prediction.
        """
        if not self.family.has_persons_axis:
            return np.zeros(3, np.float32)
        axes = tuple(range(1, observed.ndim - 1))
        centre: Floats = observed.mean(axis=axes, keepdims=True, dtype=np.float64)
        centre[..., 2] = 0
        return centre.astype(np.float32)

    def average_samples(self, predicted: Floats) -> Floats:
        """Return a copy of `predicted` with the axes of the inputs, averaged over any samples."""
        if not self.family.has_sample_axis:
            return self.to_output_axes(predicted).copy()
        mean: Floats = predicted.mean(axis=1, dtype=np.float64)
        return mean

    def to_output_axes(self, predicted: Floats) -> Floats:
        """Return (windows, persons or samples, frames, joints, 3) with the axes that users see."""
        has_axis = self.family.has_persons_axis or self.family.has_sample_axis
        return predicted if has_axis else predicted[:, 0]

    def to_full_skeleton(self, motion: Floats) -> Floats:
        """Return `motion` as (windows, persons or samples, frames, joints, 3), with the root."""
        motion = motion.reshape(len(motion), -1, *motion.shape[-3:])
        if self.family.is_root_relative:
            return np.insert(motion, self.skeleton.root, 0, axis=3)
        return motion

    def to_drawn_skeleton(self, motion: Floats) -> Floats:
        """Like `to_full_skeleton`, but with the joints of `Skeleton.drawn_parents`."""
        motion = self.to_full_skeleton(motion)
        fixed = np.reshape([joint.position for joint in self.skeleton.fixed_joints], (-1, 3))
        return np.concatenate([motion, np.broadcast_to(fixed, motion.shape[:3] + fixed.shape)], 3)

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        return tuple(column for metric in self.metrics for column in metric.list_columns())

    @cached_property
    def plausibility_columns(self) -> tuple[Column, ...]:
        return tuple(column for metric in self.plausibility for column in metric.list_columns())

    @cached_property
    def window_columns(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if column.metric.per_window)

    def get_stored_rows(self, version: int) -> list[int]:
        """Return the indices in `window_columns` of the columns that protocol `version` has."""
        columns = enumerate(self.window_columns)
        return [index for index, column in columns if column.metric.since_version <= version]

    def get_window_column_slice(self, column: Column) -> slice:
        """Return the slice of `window_columns` that holds the parts of `column`."""
        first = self.window_columns.index(column.parts[0])
        return slice(first, first + len(column.parts))

    @property
    def ranking(self) -> Column:
        return self.terms[0].ranking
