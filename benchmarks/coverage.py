"""Simulate the coverage of the confidence intervals and the false-alarm rate of the tie marks."""

import numpy as np

from benchmarks.measure import print_result
from motionboard.evaluator.protocol import Floats
from motionboard.evaluator.stats.intervals import Clusters, find_ties_with_leader

DESIGNS = {
    "5 equal recordings": Clusters(((7,) * 5,)),
    "5 unequal": Clusters(((3, 5, 9, 14, 30),)),
    "4, one with two thirds": Clusters(((2, 3, 5, 20),)),
    "5 scenes of 4 to 6": Clusters(
        ((5, 9, 4, 8, 9), (1, 2, 3, 8), (9, 7, 8, 6, 9), (3, 5, 9, 14, 30), (6,) * 6)
    ),
    "8 actions of 2": Clusters(((128, 128),) * 8),
    "15 actions of 2": Clusters(((128, 128),) * 15),
}
SKEW = 0.5


def simulate_recording_means(
    clusters: Clusters, correlation: float, shape: tuple[int, ...], seed: int = 0
) -> Floats:
    """Return recording means of standard normal windows with `correlation` within a recording."""
    window_counts = np.concatenate(clusters.strata)
    deviation = np.sqrt(correlation + (1 - correlation) / window_counts)
    means: Floats = (
        np.random.default_rng(seed).normal(size=(*shape, len(window_counts))) * deviation
    )
    return means


def simulate_coverage(
    clusters: Clusters, correlation: float, *, skewed: bool = False, trials: int
) -> float:
    means = simulate_recording_means(clusters, correlation, (trials,))
    if skewed:
        means = np.exp(SKEW * simulate_recording_means(clusters, 1, (trials,))) - np.exp(
            SKEW**2 / 2
        )
    estimate = clusters.estimate_mean(means)
    return float(np.mean(np.abs(estimate.value) <= estimate.compute_margin()))


def simulate_false_alarms(
    clusters: Clusters, equal_count: int, *, worse_count: int = 0, trials: int
) -> float:
    """Return the share of boards on which an equally good entry is not tied with the leader."""
    boards = simulate_recording_means(clusters, 0.5, (trials, equal_count + worse_count))
    boards[:, equal_count:] += np.linspace(0.5, 20, worse_count)[:, None]
    leaders = clusters.estimate_mean(boards).value.argmin(axis=1).tolist()
    p_values = clusters.estimate_mean(
        boards - boards[np.arange(trials), leaders, None]
    ).compute_p_value()
    ties = map(find_ties_with_leader, p_values, leaders, strict=True)
    return float(np.mean([not is_tied[:equal_count].all() for is_tied in ties]))


def measure_coverage() -> None:
    for name, clusters in DESIGNS.items():
        print(f"\n{name}")
        for correlation in 0.1, 0.9:
            rate = simulate_coverage(clusters, correlation, trials=20_000)
            print_result(f"Coverage, windows correlated by {correlation}", f"{rate:.1%}")
        skewed = simulate_coverage(clusters, 1, skewed=True, trials=20_000)
        print_result("Coverage, log-normal recordings", f"{skewed:.1%}")
        for equal_count, worse_count in (2, 0), (20, 0), (5, 45):
            rate = simulate_false_alarms(
                clusters, equal_count, worse_count=worse_count, trials=4000
            )
            print_result(
                f"False alarms, {equal_count} equal entries and {worse_count} worse", f"{rate:.1%}"
            )
