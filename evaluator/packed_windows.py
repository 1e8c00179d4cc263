"""Overlapping windows whose frames are stored once, and an array that gathers them on demand."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.lib.stride_tricks import sliding_window_view

from motionboard.evaluator.protocol import Floats, Indices

_BLOCK_WINDOWS = 256


@dataclass(frozen=True, eq=False)
class PackedWindows:
    """Window `i` is `frames[offsets[i] : offsets[i] + length]`."""

    frames: Floats
    """(frames, persons, joints, 3), or (frames, joints, 3) without a persons axis."""
    offsets: Indices
    length: int

    def select_frames(self, frames: slice, *, by_person: bool = False) -> Floats:
        """Return `frames` of every window as a lazy array, with the axes of the inputs.

        With `by_person`, it has a persons axis even if the inputs have none.
        """
        poses = self.frames[:, None] if by_person and self.frames.ndim == 3 else self.frames
        view = np.moveaxis(sliding_window_view(poses, self.length, axis=0), -1, -3)
        return cast(Floats, _LazyWindows(view[..., frames, :, :], self.offsets))


class _LazyWindows(NDArrayOperatorsMixin):
    """Behaves as the array `view[offsets]`. Indexing copies only the values that it selects."""

    def __init__(self, view: Floats, offsets: Indices) -> None:
        self._view, self._offsets = view, offsets
        self.shape, self.ndim, self.dtype = (len(offsets), *view.shape[1:]), view.ndim, view.dtype

    def __len__(self) -> int:
        return len(self._offsets)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return np.asarray(self._view[self._offsets], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
        arrays = (np.asarray(item) if isinstance(item, _LazyWindows) else item for item in inputs)
        return getattr(ufunc, method)(*arrays, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and key == slice(None):
            return self
        rows, *others = key if isinstance(key, tuple) else (key,)
        if rows is None:
            return np.asarray(self)[key]
        if rows is Ellipsis:
            rows, others = slice(None), [..., *others]
        offsets = self._offsets[rows]
        if not (isinstance(rows, slice) and any(isinstance(i, list | np.ndarray) for i in others)):
            return self._view[offsets, *others]
        # NumPy would broadcast `offsets` against the other index array.
        blocks = np.split(offsets, range(_BLOCK_WINDOWS, len(offsets), _BLOCK_WINDOWS))
        return np.concatenate([self._view[block][:, *others] for block in blocks])
