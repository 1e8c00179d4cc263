"""The JSON that the motion viewer reads: the list of windows, and the motion of one window."""

from typing import Any, TypedDict

import numpy as np

from motionboard.evaluator.benchmark import Benchmark, format_scene_title
from motionboard.evaluator.protocol import Floats
from motionboard.evaluator.scenes import Group
from motionboard.reporting.differences import build_labels
from motionboard.reporting.schema import describe_fields_by_docstrings
from motionboard.reporting.viewer import BaseWindowViewer

Frames = list[list[list[list[float]]]]


class NamedEntry(TypedDict):
    id: int
    label: str
    directions: int
    """The number of steering directions"""


class WindowName(TypedDict):
    index: int
    id: str


class SceneWindows(TypedDict):
    name: str
    title: str
    windows: list[WindowName]
    best: int
    median: int
    worst: int


class WindowKey(TypedDict):
    scene: str
    index: int


class Catalogue(TypedDict):
    frame_ms: float
    parents: list[int]
    root: int
    head: int
    ranking: str
    """The title of the metric that gives the errors and the best, median and worst windows"""
    horizon_ms: int | None
    unit: str
    decimals: int
    samples: int
    """If not zero, predictions are of one person's futures"""
    entries: list[NamedEntry]
    scenes: list[SceneWindows]
    overall: dict[str, WindowKey]
    """The `best`, `median` and `worst` window of all scenes"""


class Prediction(TypedDict):
    id: int
    motion: Frames
    """Persons or samples, frames, joints, xyz; metres"""
    error: float | None
    best_sample: int | None


class Window(TypedDict):
    observed: Frames
    """Persons, frames, joints, xyz; metres"""
    future: Frames | None
    predictions: list[Prediction]


describe_fields_by_docstrings(NamedEntry, Catalogue, Prediction, Window)


def build_catalogue(benchmark: Benchmark, windows: BaseWindowViewer[Any]) -> Catalogue:
    protocol, labels = benchmark.protocol, build_labels(windows.entries)
    metric, order = windows.column.metric, windows.sort_by_error()
    can_steer = not benchmark.is_private
    return Catalogue(
        frame_ms=protocol.frame_ms,
        parents=protocol.skeleton.drawn_parents,
        root=protocol.skeleton.root,
        head=protocol.skeleton.head,
        ranking=metric.title,
        horizon_ms=windows.column.horizon_ms,
        unit=metric.unit,
        decimals=len(metric.format_value(0).partition(".")[2]),
        samples=protocol.samples,
        entries=[
            NamedEntry(id=e.submission_id, label=label, directions=e.directions if can_steer else 0)
            for e, label in labels.items()
        ],
        scenes=[_build_scene_windows(order, *item) for item in windows.scenes.items()],
        overall={
            rank: WindowKey(scene=order[position][0], index=order[position][1])
            for rank, position in (("best", 0), ("median", len(order) // 2), ("worst", -1))
            if order
        },
    )


def build_window(windows: BaseWindowViewer[Any], scene: str, index: int) -> Window:
    motion = windows.load_motion(scene, index)
    return Window(
        observed=_serialize_frames(motion.observed),
        future=None if motion.future is None else _serialize_frames(motion.future),
        predictions=[
            Prediction(
                id=entry.submission_id,
                motion=_serialize_frames(predicted),
                error=error,
                best_sample=best,
            )
            for entry, predicted, error, best in zip(
                windows.entries,
                motion.predictions,
                motion.errors,
                motion.best_samples,
                strict=True,
            )
        ],
    )


def _build_scene_windows(by_error: list[tuple[str, int]], name: str, group: Group) -> SceneWindows:
    order = [index for scene_name, index in by_error if scene_name == name]
    return SceneWindows(
        name=name,
        title=format_scene_title(name),
        windows=[WindowName(index=index, id=group.scene.ids[index]) for index in sorted(order)],
        best=order[0],
        median=order[len(order) // 2],
        worst=order[-1],
    )


def _serialize_frames(motion: Floats) -> Frames:
    frames: Frames = motion.astype(np.float64).round(3).tolist()
    return frames
