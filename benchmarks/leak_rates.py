"""Measures the leak screen's false-alarm and detection rates on an imported benchmark.

    python -m benchmarks.leak_rates BENCHMARK [FILE...]

Each FILE is a model's honest predictions as an .npz with one array per scene, as `motionboard
predict --centre` writes it. The simple extrapolations are always included. Each honest prediction
is screened as it is, and with a share of the answer blended in. docs/performance.md has the method.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from motionboard.evaluator.baselines import extrapolate_motion
from motionboard.evaluator.benchmark import Benchmark, get_default_home, open_benchmark
from motionboard.evaluator.leaks.screen import LeakScreen, get_reference
from motionboard.evaluator.multi_person.anchoring import check_anchoring
from motionboard.evaluator.protocol import Floats, Indices
from motionboard.evaluator.scenes import Scene

Predictions = dict[Scene, Floats]
_WINDOWS_PER_BATCH = 64


class Leak(NamedTuple):
    """A blend with answers. See `read_answers` for `source` and `select_part` for `part`."""

    source: str
    share: float = 0.25
    part: str = "all"


LEAKS = [
    Leak("inputs"),
    Leak("smoothed inputs"),
    Leak("smoothed next input"),
    Leak("dataset"),
    Leak("smoothed inputs", 1, "every second window"),
    Leak("smoothed inputs", 0.5, "every second window"),
    Leak("smoothed inputs", 1, "every third window"),
    Leak("smoothed inputs", 1, "every fourth window"),
    Leak("smoothed inputs", 1, "every fourth joint"),
    Leak("smoothed inputs", 0.25, "last frame"),
    Leak("dataset", 1, "every fourth window"),
]
MULTI_PERSON_LEAKS = [
    Leak("smoothed inputs", 0.75, "every third person"),
    Leak("smoothed inputs", 0.5, "trajectory"),
    Leak("smoothed inputs", 0.25, "trajectory"),
]
# Like a better model, this improves the controls as much as other windows, and adds no detail.
BETTER_MODEL = Leak("smoothed dataset", 0.5)


def list_extrapolations(benchmark: Benchmark) -> Iterator[tuple[str, Predictions]]:
    """Yield named predictions that need no training, with one sample per window."""
    frames = benchmark.protocol.future
    generator = np.random.default_rng(0)

    def damp(observed: Floats, factor: float) -> Floats:
        return extrapolate_motion(
            observed, root_damping=factor, limb_damping=factor, frames=frames, root=0
        )

    def fit_quadratic(observed: Floats) -> Floats:
        fit = np.vander(np.arange(1, frames + 1), 3) @ np.linalg.pinv(
            np.vander(np.arange(-4, 1), 3)
        )
        fitted: Floats = np.einsum("tf,wpfjc->wptjc", fit, observed[:, :, -5:])
        return fitted

    def add_jitter(motion: Floats) -> Floats:
        return motion + generator.normal(0, 0.003, motion.shape)

    rules: dict[str, Callable[[Floats], Floats]] = {
        "zero velocity": lambda observed: damp(observed, 0),
        "constant velocity": lambda observed: damp(observed, 1),
        "damped velocity": lambda observed: damp(observed, 0.9),
        "damped velocity with 3 mm jitter": lambda observed: add_jitter(damp(observed, 0.9)),
        "quadratic": fit_quadratic,
        "input repeated": lambda observed: observed.take(range(frames), axis=2, mode="wrap"),
    }
    for name, rule in rules.items():
        yield (
            name,
            {
                scene: rule(
                    scene.observed.reshape(len(scene), -1, *scene.observed.shape[-3:])
                ).astype("f4")
                for scene in benchmark.scenes.values()
            },
        )


@cache
def read_answers(scene: Scene, source: str) -> tuple[Floats, Floats]:
    """Return the answers that `source` gives, and a weight of 1 for the frames that it has.

    Both broadcast against predictions. "next input" has the first frames of an answer, "inputs"
    all that later inputs show, and "dataset" all. "smoothed" fits a cubic to each input's length.
    """
    protocol = scene.protocol
    answers = scene.future.reshape(len(scene), -1, *scene.future.shape[-3:]).copy()
    recordings, starts = np.array(scene.recordings), np.array(scene.starts)
    shown_counts = np.array([starts[recordings == name].max() for name in recordings]) - starts
    if "next input" in source:
        shown_counts = shown_counts.clip(max=protocol.observed)
    is_known = (np.arange(protocol.future) < shown_counts[:, None]) | ("dataset" in source)
    if "smoothed" in source:
        for first in range(0, protocol.future, protocol.observed):
            part = answers[:, :, first : first + protocol.observed]
            powers = np.vander(np.linspace(-1, 1, part.shape[2]), 4)
            part[:] = np.einsum("tf,wpfjc->wptjc", powers @ np.linalg.pinv(powers), part)
    return answers, is_known[:, None, :, None, None].astype(np.float32)


def select_part(correction: Floats, part: str, indices: Indices, observed_count: int) -> Floats:
    """Keep `part` of `correction`, (windows, persons, frames, joints, 3), for windows `indices`."""
    match part.split():
        case ["all"]:
            return correction
        case ["trajectory"]:
            centroids: Floats = correction.mean(axis=3, keepdims=True)
            return centroids
        case ["last", "frame"]:
            # Interpolates towards the last frame of the next input.
            ramp = (np.arange(1, correction.shape[2] + 1) / observed_count).clip(max=1)
            interpolated: Floats = correction[:, :, observed_count - 1, None] * ramp[:, None, None]
            return interpolated
        case ["every", ordinal, unit]:
            axis = {"window": 0, "person": 1, "joint": 3}[unit]
            positions = np.arange(correction.shape[axis]) if axis else indices
            is_kept = positions % {"second": 2, "third": 3, "fourth": 4}[ordinal] == 0
            kept: Floats = correction * is_kept.reshape(-1, *[1] * (4 - axis))
            return kept
    raise ValueError(f"Unknown part {part!r}")


def blend_answers(
    scene: Scene,
    predicted: Floats,
    source: str,
    share: float,
    part: str = "all",
    indices: Indices | None = None,
) -> Floats:
    """Move `part` of `predicted` by `share` towards the answers: all persons, or the first sample.

    `predicted` has the windows at `indices`, by default all those of `scene`.
    """
    indices = np.arange(len(scene)) if indices is None else indices
    answers, weights = (a[indices, :, : predicted.shape[2]] for a in read_answers(scene, source))
    blended = predicted.copy()
    leaking = blended[:, :1] if scene.protocol.family.has_sample_axis else blended
    correction = weights * (answers - leaking)
    leaking += share * select_part(correction, part, indices, scene.protocol.observed)
    return blended


def measure_margin(benchmark: Benchmark, predictions: Predictions) -> float:
    """Return the largest margin of any statistic. `predictions` has only the screened windows."""
    screen = LeakScreen(benchmark)
    for scene, predicted in predictions.items():
        indices = get_reference(scene).windows.indices
        for first in range(0, len(indices), _WINDOWS_PER_BATCH):
            batch = slice(first, first + _WINDOWS_PER_BATCH)
            screen.add(scene, indices[batch], predicted[batch])
    return max(statistic.margin for statistic in screen.compute_statistics())


def compute_relative_error(predictions: Predictions) -> float:
    """Return the joint error of every person, or of the first sample, over zero velocity's."""
    error = baseline = 0.0
    for scene, predicted in predictions.items():
        indices = get_reference(scene).windows.indices
        leaking = predicted[:, 0] if scene.protocol.family.has_sample_axis else predicted
        future = scene.future[indices, ..., : predicted.shape[2], :, :]
        error += np.linalg.norm(leaking - future, axis=-1).sum()
        baseline += np.linalg.norm(scene.observed[indices, ..., -1:, :, :] - future, axis=-1).sum()
    return float(error / baseline)


def list_cases(benchmark: Benchmark, honest: Predictions) -> Iterator[tuple[str, Predictions]]:
    """Yield the screened windows of `honest` and of its blends, whole and scene by scene."""
    indices = {scene: get_reference(scene).windows.indices for scene in honest}
    honest = {scene: predicted[indices[scene]] for scene, predicted in honest.items()}
    leaks = LEAKS + MULTI_PERSON_LEAKS * benchmark.protocol.family.has_persons_axis
    cases = {"honest": Leak("dataset", 0), "honest, simulated better model": BETTER_MODEL} | {
        f"{leak.share:.0%} of {leak.source}, {leak.part}": leak
        for leak in leaks
        if leak.source == "dataset" or not benchmark.sealed
    }
    for name, leak in cases.items():
        blended = {
            scene: blend_answers(scene, predicted, *leak, indices[scene])
            for scene, predicted in honest.items()
        }
        yield name, blended
        for scene in blended if len(blended) > 1 else ():
            yield f"{name}, one scene", {scene: blended[scene]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark")
    parser.add_argument("files", nargs="*", type=Path)
    arguments = parser.parse_args()
    benchmark = open_benchmark(get_default_home(), arguments.benchmark)

    def list_honest() -> Iterator[tuple[str, Predictions]]:
        yield from list_extrapolations(benchmark)
        for path in arguments.files:
            with np.load(path) as arrays:
                yield path.stem, {s: arrays[s.name] for s in benchmark.scenes.values()}

    outcomes: defaultdict[str, list[float]] = defaultdict(list)
    for name, honest in list_honest():
        if benchmark.protocol.family.has_persons_axis:
            # A false alarm of this check ends the run with its refusal.
            check_anchoring(honest)
        for case, predictions in list_cases(benchmark, honest):
            margin, is_honest = measure_margin(benchmark, predictions), case.startswith("honest")
            is_useless = not is_honest and compute_relative_error(predictions) >= 1
            outcomes[case + ", worse than zero velocity" * is_useless].append(margin)
            if (margin > 1) == is_honest and not is_useless:
                scene = "all scenes" if len(predictions) > 1 else next(iter(predictions)).name
                print(f"Wrong: {name}; {case}; {scene}; margin {margin:.2f}", flush=True)
    for case, margins in sorted(outcomes.items()):
        print(
            f"{case}: {sum(margin > 1 for margin in margins)} of {len(margins)} refused; "
            f"margins {min(margins):.2f} to {max(margins):.2f}"
        )


if __name__ == "__main__":
    main()
