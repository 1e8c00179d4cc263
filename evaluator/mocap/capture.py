"""The result of reading a motion capture file, and the steps that several readers share."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TextIO

import numpy as np

from motionboard.evaluator.errors import MotionboardError, Refusal
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.protocol import Floats

METRES_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "in": 0.0254}

# The byte order marks of UTF-32 begin with those of UTF-16, so they come first.
_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


@dataclass(frozen=True, eq=False)
class Capture:
    """The motion in one file. A field is None if the file does not state it."""

    positions: Floats
    """(frames, joints, 3) in the file's units and axes, with NaN for a missing position."""
    joints: tuple[str, ...] | None = None
    """The names of the joints or markers. `PERSON:NAME` distinguishes several persons."""
    parents: tuple[int, ...] | None = None
    frame_rate: float | None = None
    units: str | None = None
    """A key of `METRES_PER_UNIT`."""


def import_extra(module: str, file: NamedFile) -> Any:
    """Import `module` of the `mocap` extra, which is needed to read `file`."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MotionboardError(
            f"Reading {file.name} needs the package {error.name}. Install `motionboard[mocap]`."
        ) from None


@contextmanager
def open_text(file: NamedFile) -> Iterator[TextIO]:
    """Open `file` in the encoding of its byte order mark, or as UTF-8 with bad bytes replaced."""
    with file.path.open("rb") as stream:
        start = stream.read(4)
    marked = (name for name, marks in _ENCODINGS.items() if start.startswith(marks))
    with file.path.open(encoding=next(marked, "utf-8-sig"), errors="replace") as text:
        yield text


def parse_units(text: str) -> str | None:
    units = text.strip().lower()
    return units if units in METRES_PER_UNIT else None


def compute_frame_rate(interval_s: float, tolerance_s: float) -> float:
    """Return the rate of `interval_s`, as an integer if that is within `tolerance_s` of it."""
    nearest = max(1, round(1 / interval_s))
    return float(nearest) if abs(1 / nearest - interval_s) < tolerance_s else 1 / interval_s


def mask_zeros(positions: Floats) -> Floats:
    """Set each (0, 0, 0) in `positions`, (frames, joints, 3), to NaN, as trackers mean it.

    A joint that is zero in every frame is kept, since it may be a root that is fixed there.
    """
    is_zero = (positions == 0).all(axis=2)
    positions[is_zero & ~is_zero.all(axis=0)] = np.nan
    return positions


def check_frame_rate(file: NamedFile, frame_rate: float) -> None:
    if not 0.1 <= frame_rate <= 100_000:
        raise Refusal(
            f"{file.name} states {frame_rate:g} frames a second. Expected 0.1 to 100,000. A time "
            'column is in seconds, unless its name ends in "ms".'
        )
