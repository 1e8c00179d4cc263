"""Reads a few seconds of a recording as a description converts it, before any import."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from motionboard.evaluator.custom.config import Config
from motionboard.evaluator.custom.dataset import find_recordings, read_protocol_and_format
from motionboard.evaluator.custom.gaps import list_runs
from motionboard.evaluator.custom.recordings import build_recording
from motionboard.evaluator.custom.sources import read_source
from motionboard.evaluator.errors import NotFound, Refusal
from motionboard.evaluator.protocol import Floats
from motionboard.evaluator.skeleton import Skeleton

_MAX_SECONDS = 5


@dataclass(frozen=True, eq=False)
class Preview:
    positions: Floats
    """(persons, frames, joints, 3) in metres with z up, centred on the floor's origin."""
    frame_rate: float
    skeleton: Skeleton


def read_preview(directory: Path, description: Mapping[str, Any], recording: str) -> Preview:
    """Return the start of the longest part of `recording` that has no gap.

    Wrong units and a wrong up axis pass, so that the viewer shows them.
    """
    config = Config(description)
    files = find_recordings(config, directory, lambda text: None)
    if recording not in files:
        raise NotFound(f"There is no recording {recording[:100]!r}.")
    protocol, layout = read_protocol_and_format(config, files)
    source = read_source(recording, files[recording], layout.array, layout.axes)
    length = protocol.observed + protocol.step
    if not (built := build_recording(source, layout, protocol, length)):
        raise Refusal(f"{source.file.name} is shorter than a window of {length} frames.")
    motion = built.load_positions()
    if not (runs := list_runs(np.asarray(np.isfinite(motion).all(axis=(0, 2, 3))))):
        raise Refusal(f"{source.file.name} has no frame with every joint of skeleton.joints.")
    start, stop = max(runs, key=lambda run: run[1] - run[0])
    motion = motion[:, start : min(stop, start + round(_MAX_SECONDS * protocol.rate))]
    centre = motion.mean(axis=(0, 1, 2)) * (1, 1, 0)
    return Preview(motion - centre, protocol.rate, protocol.skeleton)
