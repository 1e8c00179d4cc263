"""Validates arrays of ready-cut windows, as SoMoF and CMU-Mocap (UMPM) are distributed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.geometry import rotate_y_up_to_z_up
from motionboard.evaluator.protocol import Floats

_VALID_SIZE_RANGE_M = 0.01, 10
_MAX_COORDINATE_M = 1e7
_FIX = "Import the file as it was released"


def check_window_shape(name: str, actual: tuple[int, ...], shape: tuple[int, int, int]) -> None:
    """Check that the array `name` has windows of `shape`, which is (persons, frames, joints)."""
    persons, frames, joints = shape
    if actual[1:] not in ((persons, frames, 3 * joints), (*shape, 3)) or not actual[0]:
        raise Refusal.from_mismatch(
            f"{name} has shape {actual}",
            expected=f"(windows, {persons}, {frames}, {3 * joints})",
            fix=_FIX,
        )


def convert_windows(
    name: str, values: NDArray[Any], shape: tuple[int, int, int], first_index: int = 0
) -> Floats:
    """Return `values`, which have y up, as float64 with z up: (windows, *`shape`, 3).

    `first_index` is the index of the first window in the file `name`.
    """
    check_window_shape(name, values.shape, shape)
    windows = rotate_y_up_to_z_up(np.asarray(values, np.float64).reshape(-1, *shape, 3))
    is_valid = (np.abs(windows) < _MAX_COORDINATE_M).all(axis=(1, 2, 3, 4))
    if not is_valid.all():
        raise Refusal.from_mismatch(
            f"{name} has NaN, infinity or a huge value, first in window "
            f"{first_index + is_valid.argmin()} (counted from 0)",
            expected="a position for every joint",
            fix=_FIX,
        )
    size = np.ptp(windows[:, :, -1], axis=-2).max()
    if not _VALID_SIZE_RANGE_M[0] < size < _VALID_SIZE_RANGE_M[1]:
        raise Refusal.from_mismatch(
            f"The people in {name} would be {size:.3g} m tall", expected="metres", fix=_FIX
        )
    return windows
