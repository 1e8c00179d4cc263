"""Finds the orders in which an array's axes give an accepted shape."""

from collections.abc import Iterable
from itertools import permutations

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.npy import StoredArray

Shape = tuple[int, ...]


def squeeze_shape(shape: Shape) -> Shape:
    """Drop the axes of length one, such as a batch axis, which do not change the data's order."""
    return tuple(length for length in shape if length != 1)


def list_axis_orders(shape: Shape, expected_shapes: Iterable[Shape]) -> list[Shape]:
    """Return each argument of `numpy.transpose` that turns `shape` into an expected shape.

    Axes of length one are ignored, and come last in each order.
    """
    lengths = sorted(squeeze_shape(shape))
    targets = {s for s in map(squeeze_shape, expected_shapes) if sorted(s) == lengths}
    if not targets:
        return []
    unit_axes = tuple(axis for axis, length in enumerate(shape) if length == 1)
    orders = permutations(axis for axis, length in enumerate(shape) if length != 1)
    pairs = zip(orders, permutations(squeeze_shape(shape)), strict=True)
    return [(*order, *unit_axes) for order, transposed in pairs if transposed in targets]


def prefer_trailing_pose_axes(shape: Shape, orders: list[Shape]) -> list[Shape]:
    """Return the `orders` that keep the last two axes of `shape` last, or all if none does."""
    axes = tuple(axis for axis, length in enumerate(shape) if length != 1)
    return [order for order in orders if order[: len(axes)][-2:] == axes[-2:]] or orders


def build_ambiguous_axes_error(array: StoredArray, orders: list[Shape], expected: str) -> Refusal:
    first, second = next(pair for pair in zip(*orders[:2], strict=True) if pair[0] != pair[1])
    return Refusal.from_mismatch(
        f"{array.name} has shape {array.shape}, whose axis order is ambiguous: axes "
        f"{min(first, second)} and {max(first, second)} (counted from 0) are interchangeable",
        expected=expected,
        fix="Put the axes in that order with numpy.transpose",
    )
