"""Fills short gaps in motion, resamples it, and selects the windows that avoid longer gaps."""

from bisect import bisect_left

import numpy as np

from motionboard.evaluator.protocol import Flags, Floats, Indices


def list_runs(flags: Flags) -> list[tuple[int, int]]:
    """Return the start and stop index of each run of true values in `flags`."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def find_complete_frames(motion: Floats) -> Flags:
    """Return whether each frame of `motion`, (persons, frames, joints, 3), is free of NaN."""
    return np.asarray(~np.isnan(motion).any(axis=(0, 2, 3)))


@np.errstate(all="ignore")
def fill_gaps(motion: Floats, max_frames: int) -> int:
    """Interpolate each joint's gaps of up to `max_frames` in place, and return their number.

    `motion` is (persons, frames, joints, 3). A gap at either end stays, as do longer ones.
    """
    is_missing, gap_count = np.isnan(motion).any(axis=3), 0
    for person, joint in np.argwhere(is_missing.any(axis=1)):
        track = motion[person, :, joint]
        for start, stop in list_runs(is_missing[person, :, joint]):
            if start > 0 and stop < len(track) and stop - start <= max_frames:
                line = np.linspace(track[start - 1], track[stop], stop - start + 2)
                track[start:stop] = line[1:-1]
                gap_count += 1
    return gap_count


def count_samples(stored_frames: int, step: float) -> int:
    """Return the number of resampled frames, each of which is `step` stored frames long."""
    return int((stored_frames - 1) / step + 1e-9) + 1 if stored_frames else 0


def compute_sample_times(stored_frames: int, step: float) -> Floats:
    """Return the time of each resampled frame, in stored frames, of which `step` make one."""
    times = np.arange(count_samples(stored_frames, step)) * step
    return times.round(6).clip(max=stored_frames - 1)


def get_neighbours(times: Floats) -> tuple[Indices, Indices]:
    """Return the stored frames before and after each of `times`, which may be the same."""
    return np.floor(times).astype(np.intp), np.ceil(times).astype(np.intp)


@np.errstate(all="ignore")
def resample_motion(motion: Floats, step: float) -> Floats:
    """Return every `step`th frame of `motion`, (persons, frames, joints, 3), interpolated."""
    if step.is_integer():
        return np.ascontiguousarray(motion[:, :: int(step)])
    before, after = get_neighbours(times := compute_sample_times(motion.shape[1], step))
    weights = (times - before)[:, None, None]
    return np.ascontiguousarray((1 - weights) * motion[:, before] + weights * motion[:, after])


def select_starts(is_complete: Flags, length: int, stride: int, is_allowed: Flags) -> list[int]:
    """Return the earliest starts, at least `stride` apart, of `length` complete frames each.

    `is_allowed` says for each frame whether a window may start there.
    """
    candidates = [
        start + index
        for start, stop in list_runs(is_complete)
        for index in np.flatnonzero(is_allowed[start : max(start, stop - length + 1)]).tolist()
    ]
    starts, index = [], 0
    while index < len(candidates):
        starts.append(candidates[index])
        index = bisect_left(candidates, starts[-1] + stride, index)
    return starts
