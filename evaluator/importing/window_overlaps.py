"""Finds how ready-cut windows overlap or follow each other, from their poses alone."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from motionboard.evaluator.protocol import Flags, Floats, Indices
from motionboard.evaluator.stochastic.metrics import compute_pairwise_distances

STATIC_RUN = 0
"""The hash of a run whose poses are all equal. Unrelated recordings may hold the same pose."""
_RUN_FACTORS = 0x2545F4914F6CDD1D, 0x1B873593CC9E2D51
_BLOCK_ROWS = 256

Link = tuple[int, int, int]
"""Two windows, and the number of frames by which the second starts after the first."""


def hash_runs(pose_hashes: Indices) -> Indices:
    """Hash each run of three frames of `pose_hashes`, (..., frames), to (..., frames - 2)."""
    first, second, third = pose_hashes[..., :-2], pose_hashes[..., 1:-1], pose_hashes[..., 2:]
    hashes = first + _RUN_FACTORS[0] * second + _RUN_FACTORS[1] * third
    return np.where((first == second) & (second == third), STATIC_RUN, hashes)


def find_overlaps(run_hashes: Indices) -> list[Link]:
    """Link the windows that share a run. `run_hashes` has shape (windows, runs)."""
    windows, frames = np.nonzero(run_hashes != STATIC_RUN)
    _, firsts, inverse = np.unique(run_hashes[windows, frames], True, True)
    sources = firsts[inverse]
    _, rows = np.unique(windows[sources] * len(run_hashes) + windows, return_index=True)
    links = windows[sources[rows]], windows[rows], frames[sources[rows]] - frames[rows]
    return list(zip(*(column.tolist() for column in links), strict=True))


def chain_windows(window_count: int, links: Iterable[Link]) -> tuple[Indices, Indices]:
    """Return each window's chain of `links`, named by its lowest index, and its start in that."""
    neighbours = defaultdict[int, list[tuple[int, int]]](list)
    for first, second, offset in links:
        neighbours[first].append((second, offset))
        neighbours[second].append((first, -offset))
    chains, starts = np.full(window_count, -1), np.zeros(window_count, np.intp)
    for origin in (index for index in range(window_count) if chains[index] < 0):
        offsets, members = {origin: 0}, [origin]
        for member in members:
            for other, offset in neighbours[member]:
                if other not in offsets:
                    offsets[other] = offsets[member] + offset
                    members.append(other)
        chains[members], starts[members] = origin, [*offsets.values()]
        starts[members] -= min(offsets.values())
    return chains, starts


def find_continuations(last_poses: Floats, first_poses: Floats, limits: Floats) -> Indices:
    """Return pairs of indices of a chain and the one that continues it, with shape (pairs, 2).

    Poses are rows of coordinates, one for each chain. A last pose and another chain's first pose
    are a pair if each is the other's nearest, and their distance is under the former's limit.
    """
    (successors, distances), (predecessors, _) = (
        _find_nearest(*poses) for poses in ((last_poses, first_poses), (first_poses, last_poses))
    )
    indices = np.arange(len(limits))
    is_pair = (predecessors[successors] == indices) & (distances < limits)
    return np.stack([indices, successors], axis=1)[is_pair]


def _find_nearest(rows: Floats, candidates: Floats) -> tuple[Indices, Floats]:
    """Return the index and distance of each row's nearest candidate that has another index."""
    indices, minima = [], []
    for first in range(0, len(rows), _BLOCK_ROWS):
        distances = compute_pairwise_distances(rows[first : first + _BLOCK_ROWS], candidates)
        np.fill_diagonal(distances[:, first:], np.inf)
        indices.append(distances.argmin(axis=1))
        minima.append(distances.min(axis=1))
    return np.concatenate(indices), np.concatenate(minima)


def select_disjoint_windows(
    hashes: dict[str, Indices], is_candidate: dict[str, Flags], gap_frames: dict[str, int]
) -> dict[str, Flags]:
    """Select windows that share no pose, and of which none begins within a gap after another.

    The files do not say where a person's motion is from, so equal poses link the windows. Each
    argument has an item for each file, and `hashes` are (windows, persons, frames).
    """
    unique_hashes = np.unique(np.concatenate([values.ravel() for values in hashes.values()]))
    pose_ids = {name: np.searchsorted(unique_hashes, values) for name, values in hashes.items()}
    successors = np.arange(len(unique_hashes))
    for ids in pose_ids.values():
        successors[ids[..., :-1]] = ids[..., 1:]
    for name, ids in pose_ids.items():
        following = [ids[..., -1]]
        for _ in range(gap_frames[name]):
            following.append(successors[following[-1]])
        pose_ids[name] = np.concatenate([ids, np.stack(following, axis=-1)], axis=-1)
    is_used = np.zeros(len(unique_hashes), bool)
    selected = {name: np.zeros(len(values), bool) for name, values in hashes.items()}
    # The files take turns, so that the first does not use all of the motion that they share.
    for index in range(max(map(len, hashes.values()))):
        for name, ids in pose_ids.items():
            if index < len(ids) and is_candidate[name][index] and not is_used[ids[index]].any():
                is_used[ids[index]] = selected[name][index] = True
    return selected
