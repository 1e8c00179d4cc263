"""Parses text files of comma-separated numbers, as Human3.6M's exponential maps are stored."""

import codecs
import re
from itertools import filterfalse

import numpy as np

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.protocol import Floats, Indices

_NUMBER = re.compile(rb"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?\s*")
_MAX_VALUE = 1e100
_ASCII_ZEROS = 0x3030303030303030
_MERGE_STEPS = (8, 10, 0x00FF00FF00FF00FF), (16, 100, 0x0000FFFF0000FFFF), (32, 10000, 0xFFFFFFFF)


def read_columns(file: NamedFile, column_count: int, columns: Indices, row_step: int) -> Floats:
    """Return `columns` of every `row_step`-th row of `file`, with shape (columns, rows)."""
    with file.path.open("rb") as stream:
        lines = [stream.readline().removeprefix(codecs.BOM_UTF8), *stream]
    rows = list(filterfalse(bytes.isspace, filter(None, lines)))
    values = None
    # The last row shows whether the file is truncated, even if it is not selected.
    if rows and rows[-1].count(b",") == column_count - 1:
        values = _parse_fixed_point(rows[::row_step], column_count, columns)
        if values is None:
            values = _parse_floats(rows[::row_step], column_count, columns)
    if values is None:
        raise Refusal.from_mismatch(
            f"{file.name} {_describe_invalid_line(lines, column_count)}",
            expected=f"{column_count} finite, comma-separated numbers on each line",
            fix="Download the file again",
        )
    return values


def _parse_floats(rows: list[bytes], column_count: int, columns: Indices) -> Floats | None:
    """Parse `columns` in any notation, or return None if a row is invalid."""
    try:
        table = np.loadtxt(rows, delimiter=",", comments=None, ndmin=2)
    except ValueError:
        return None
    is_valid = table.shape[1] == column_count and (np.abs(table) < _MAX_VALUE).all()
    return table.T[columns] if is_valid else None


def _parse_fixed_point(rows: list[bytes], column_count: int, columns: Indices) -> Floats | None:
    """Parse `columns` if they all have the form 0.1234567 or -0.1234567, or else return None.

    The released files do. The eight digits of a number are converted as one 64-bit integer, which
    gives the same values as `numpy.loadtxt` several times as fast.
    """
    # The padding lets eight bytes be read on either side of any decimal point.
    text = b",".join([bytes(8), *rows, bytes(8)])
    characters = np.frombuffer(text, np.uint8)
    points = np.flatnonzero(characters == ord("."))
    if np.count_nonzero(characters == ord(",")) != len(points) + 1:
        return None
    row_ends = 8 + np.cumsum(np.fromiter(map(len, rows), int) + 1)
    if not np.array_equal(
        points.searchsorted(row_ends), column_count * np.arange(1, len(rows) + 1)
    ):
        return None
    # A record has the 7 bytes before a point, the point, 7 decimal places and the separator.
    all_records = np.ndarray(len(text) - 15, "V16", text, strides=(1,))
    records = all_records[points.reshape(-1, column_count).take(columns, axis=1).ravel() - 7]
    fields = records.view(np.uint8).reshape(-1, 16)
    before_sign, sign, separator = (fields[:, index].copy() for index in (4, 5, 15))
    is_negative = (sign == ord("-")) & (before_sign == ord(","))
    # The units digit overwrites the point, so that all eight digits are adjacent.
    fields[:, 7] = fields[:, 6]
    digits = np.ndarray(len(records), "<u8", records, offset=7, strides=(16,)) ^ _ASCII_ZEROS
    if not (
        digits.view(np.uint8).max() <= 9
        and (is_negative | (sign == ord(","))).all()
        and ((separator == ord(",")) | (separator == ord("\n")) | (separator == ord("\r"))).all()
    ):
        return None
    # Each step merges adjacent groups of digits: into pairs, fours, and all eight.
    for bits, factor, mask in _MERGE_STEPS:
        digits *= factor << bits | 1
        digits >>= bits
        digits &= mask
    integers = digits.astype(np.int32) * (1 - 2 * is_negative.view(np.int8))
    values: Floats = np.divide(integers.reshape(len(rows), -1).T, 1e7, order="C")
    return values


def _describe_invalid_line(lines: list[bytes], column_count: int) -> str:
    for number, line in enumerate(lines, 1):
        fields = line.split(b",") if line.strip() else []
        if fields and len(fields) != column_count:
            return f"has {len(fields)} values on line {number}"
        for field in fields:
            if not _NUMBER.fullmatch(field):
                return f"has {field.strip().decode('latin-1')[:20]!r} on line {number}"
    return "has a huge value" if any(map(bytes.strip, lines)) else "is empty"
