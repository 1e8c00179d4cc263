"""The neighbours, diversity and speeds of the test windows, computed once at import."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from motionboard.evaluator.protocol import Flags, Floats, Indices
from motionboard.evaluator.stochastic import NEIGHBOUR_DISTANCE
from motionboard.evaluator.stochastic.metrics import (
    compute_joint_speeds,
    compute_pairwise_distances,
)

_BLOCK_ROWS = 512


@dataclass(frozen=True)
class References:
    neighbours: Flags
    """Flags of shape (windows, windows) for similar last observed poses, the diagonal included."""
    diversity: Floats
    """The APD of each window's neighbours' futures; NaN for a singleton."""
    speeds: dict[str, float]
    """The mean joint displacement per frame, by action name plus partition suffix."""


def find_references(observed: Floats, future: Floats, actions: Mapping[str, Indices]) -> References:
    """Compute references from (windows, frames, joints, 3) arrays and each action's indices."""
    last_poses = observed[:, -1].reshape(len(observed), -1).astype(np.float64)
    futures = future.reshape(len(future), -1).astype(np.float64)
    blocks = [slice(row, row + _BLOCK_ROWS) for row in range(0, len(future), _BLOCK_ROWS)]
    neighbours = np.vstack(
        [
            compute_pairwise_distances(last_poses[rows], last_poses) < NEIGHBOUR_DISTANCE
            for rows in blocks
        ]
    )
    # Sums over pairs of neighbours are products with this matrix. Its upper triangle suffices.
    members, totals = neighbours.astype(np.float32), np.zeros(len(future))
    for rows in blocks:
        distances = np.triu(compute_pairwise_distances(futures[rows], futures[rows.start :]), 1)
        sums = members[:, rows.start :] @ distances.T.astype(np.float32)
        totals += (sums * members[:, rows]).sum(axis=1, dtype=np.float64)
    counts = neighbours.sum(axis=1)
    diversity = totals / np.where(counts > 1, counts * (counts - 1) / 2, np.nan)
    speeds = {
        name: float(
            compute_joint_speeds(futures[rows].reshape(len(rows), future.shape[1], -1)).mean()
        )
        for name, rows in actions.items()
    }
    return References(neighbours, diversity, speeds)


def merge_references(partitions: Mapping[str, tuple[Indices, References]]) -> References:
    """Merge the window indices and references of each partition. No neighbours cross partitions."""
    count = sum(len(rows) for rows, _ in partitions.values())
    merged = References(np.zeros((count, count), bool), np.empty(count), {})
    for suffix, (rows, references) in partitions.items():
        merged.neighbours[np.ix_(rows, rows)] = references.neighbours
        merged.diversity[rows] = references.diversity
        merged.speeds.update(
            {action + suffix: speed for action, speed in references.speeds.items()}
        )
    return merged


def get_references_path(windows_file: Path) -> Path:
    return windows_file.with_suffix(".references.npz")


def save_references(windows_file: Path, references: References) -> None:
    np.savez(
        get_references_path(windows_file),
        neighbours=np.packbits(references.neighbours, axis=1),
        diversity=references.diversity,
        actions=list(references.speeds),
        speeds=list(references.speeds.values()),
    )


def load_references(windows_file: Path) -> References:
    with np.load(get_references_path(windows_file)) as stored:
        packed = stored["neighbours"]
        return References(
            np.unpackbits(packed, axis=1, count=len(packed)).view(bool),
            stored["diversity"],
            dict(zip(stored["actions"].tolist(), stored["speeds"].tolist(), strict=True)),
        )
