"""Analyses a result: its plausibility, and the error of each joint."""

from typing import NamedTuple

from motionboard.evaluator.plausibility import compute_plausibility
from motionboard.evaluator.protocol import Values
from motionboard.evaluator.results import Result
from motionboard.evaluator.scoring import get_scorer


class Analysis(NamedTuple):
    plausibility: Values
    joint_errors: Values
    """Maps each scene and joint name to the error in mm."""


def analyze_result(result: Result) -> Analysis:
    benchmark, protocol = result.benchmark, result.benchmark.protocol
    names = [joint.name for joint in protocol.skeleton.joints]
    plausibility, by_joint = {}, {}
    for scene, predicted in result.predictions.items():
        observed, future = benchmark.get_viewer_motion(scene)
        plausibility[scene] = compute_plausibility(protocol, observed, predicted, future)
        errors = get_scorer(benchmark).compute_joint_errors_mm(predicted, future, protocol)
        by_joint[scene] = dict(zip(names, errors.T, strict=True))
    return Analysis(
        benchmark.compute_viewer_means(plausibility), benchmark.compute_viewer_means(by_joint)
    )
