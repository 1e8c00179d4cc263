"""Naive stochastic metrics: the speed baseline of the benchmarks and the oracle of the tests."""

from itertools import combinations

import numpy as np

from motionboard.evaluator.protocol import Floats


def compute_best_errors(samples: Floats, future: Floats) -> tuple[float, float]:
    """Return the ADE and FDE of (samples, frames, joints, 3) against (frames, joints, 3)."""
    distances = np.linalg.norm((samples - future).reshape(*samples.shape[:2], -1), axis=-1)
    return distances.mean(axis=1).min(), distances[:, -1].min()


def compute_diversity(futures: Floats) -> float:
    pairs = [np.linalg.norm(first - second) for first, second in combinations(futures, 2)]
    return float(np.mean(pairs)) if pairs else 0


def compute_speeds(samples: Floats) -> Floats:
    by_step: Floats = np.linalg.norm(np.diff(samples, axis=1), axis=-1).mean(axis=(0, 2))
    return by_step


def score_window(samples: Floats, future: Floats, neighbours: Floats) -> dict[str, float]:
    ade, fde = compute_best_errors(samples, future)
    mmade, mmfde = np.mean(
        [compute_best_errors(samples, neighbour) for neighbour in neighbours], axis=0
    )
    return {
        "ade": ade,
        "fde": fde,
        "mmade": mmade,
        "mmfde": mmfde,
        "apd": compute_diversity(samples),
    }
