"""Measures which frames of a recording are usable, and reports its gaps and its resampling."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from motionboard.evaluator.custom import gaps
from motionboard.evaluator.custom.recordings import Recording
from motionboard.evaluator.errors import format_list
from motionboard.evaluator.importing.notes import Note
from motionboard.evaluator.protocol import Flags, Floats, Indices, Protocol
from motionboard.evaluator.skeleton import Skeleton

_MAX_LISTED_FILES = 200


@dataclass(frozen=True, eq=False)
class Coverage:
    is_complete: Flags
    """Whether each frame at the benchmark's rate has every joint, after short gaps are filled."""
    is_causal: Flags
    """Whether each of those frames is computed only from positions before the next frame."""
    filled_gap_count: int
    worst_joint: str | None
    """The joint that is missing in the most frames, after short gaps are filled."""

    def describe_worst_joint(self) -> str:
        return f" (most often {self.worst_joint})" if self.worst_joint else ""


def measure_coverage(
    recording: Recording, motion: Floats, skeleton: Skeleton
) -> tuple[Coverage, Indices]:
    """Fill the stored frames `motion` in place. Return the coverage, and the complete frames."""
    step = recording.format.frame_step
    is_measured = gaps.find_complete_frames(motion)
    filled_gap_count = recording.fill_gaps(motion)
    is_complete = gaps.find_complete_frames(motion)
    missing_counts = np.isnan(motion).any(axis=3).sum(axis=(0, 1))
    before, after = gaps.get_neighbours(times := gaps.compute_sample_times(motion.shape[1], step))
    return Coverage(
        is_complete[before] & is_complete[after],
        is_measured[before] & is_measured[after] & (after < times + step - 1e-5),
        filled_gap_count,
        skeleton.joints[missing_counts.argmax()].name if missing_counts.any() else None,
    ), np.flatnonzero(is_complete)


def report_coverage(
    coverages: Mapping[Recording, Coverage], protocol: Protocol, note: Note
) -> None:
    """Send `note` what was interpolated, overridden or left out, and in which files."""

    def report_files(summary: str, details: list[str]) -> None:
        if details:
            note(f"{summary}: {format_list(sorted(details), _MAX_LISTED_FILES)}.")

    files = {recording.source.file.name: coverage for recording, coverage in coverages.items()}
    max_gap = f"{next(iter(coverages)).format.max_gap_ms:g} ms"
    report_files(
        f"Filled gaps of up to {max_gap} by linear interpolation",
        [f"{c.filled_gap_count:,} in {name}" for name, c in files.items() if c.filled_gap_count],
    )
    report_files(
        f"Left out the windows over gaps that exceed {max_gap} or are at either end",
        [
            f"{name} lacks {(~c.is_complete).sum():,} of {len(c.is_complete):,} frames"
            + c.describe_worst_joint()
            for name, c in files.items()
            if not c.is_complete.all()
        ],
    )
    report_files(
        "Left out the first frame, a calibration pose from which the motion jumps",
        [r.source.file.name for r in coverages if r.source.has_calibration_pose],
    )
    report_files(
        "recordings.frame_rate overrides the rate that these files state",
        [
            f"{r.source.file.name} ({r.source.frame_rate:g})"
            for r in coverages
            if r.source.frame_rate and abs(r.source.frame_rate / r.format.frame_rate - 1) > 1e-4
        ],
    )
    if rates := {r.format.frame_rate for r in coverages if not r.format.frame_step.is_integer()}:
        note(
            f"Resampled from {format_list(f'{rate:g}' for rate in sorted(rates))} to "
            f"{protocol.rate:g} frames a second by linear interpolation."
        )
