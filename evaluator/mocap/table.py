"""Reads positions from a CSV or TRC file, as trackers and spreadsheets save them."""

import csv
from collections.abc import Iterator, Sequence
from itertools import batched, chain, islice
from typing import TextIO

import numpy as np

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.mocap.capture import (
    Capture,
    check_frame_rate,
    compute_frame_rate,
    mask_zeros,
    open_text,
)
from motionboard.evaluator.mocap.table_header import TableHeader, parse_header, parse_number
from motionboard.evaluator.protocol import Floats, Indices

_HEAD_ROWS = 100
_BLOCK_ROWS = 1024
_MISSING = frozenset({"", "NA", "N/A", "#N/A", "null", "NULL", "None", "-"})
_MAX_FRAMES_PER_ROW = 10

_Row = tuple[int, list[str]]
"""A line number, and the cells in that line."""


def read_table(file: NamedFile) -> Capture:
    """Return the positions in `file`. Skipped frames, blank cells and (0, 0, 0) become NaN."""
    with open_text(file) as stream:
        rows = _iter_rows(file, stream)
        head = list(islice(rows, _HEAD_ROWS))
        header = parse_header(file.name, [cells for _, cells in head])
        clocks = [c for c in (header.frame_column, header.time_column) if c is not None]
        parser = _RowParser(file, header.width, [*clocks, *header.coordinate_columns])
        blocks = [
            np.array([parser.parse_row(*row) for row in block], float)
            for block in batched(chain(head[header.row_count :], rows), _BLOCK_ROWS, strict=False)
        ]
    if not blocks:
        raise Refusal(f"{file.name} has a header but no frames. Export it again.")
    values = np.concatenate(blocks)
    blocks.clear()
    positions = mask_zeros(values[:, len(clocks) :].reshape(len(values), -1, 3))
    frame_rate = header.frame_rate
    if clocks and len(values) > 1:
        indices = _compute_frame_indices(file, header, values[:, 0])
        if not frame_rate and header.time_column is not None:
            times = values[[0, -1], len(clocks) - 1].tolist()
            duration_s = (times[1] - times[0]) * header.seconds_per_time_unit
            interval_s = duration_s / int(indices[-1])
            check_frame_rate(file, 1 / interval_s if interval_s else 0)
            # Times are often rounded to milliseconds.
            frame_rate = compute_frame_rate(interval_s, 1e-3 / int(indices[-1]))
        if indices[-1] >= len(values):
            stored, positions = positions, np.full((indices[-1] + 1, *positions.shape[1:]), np.nan)
            positions[indices] = stored
    if frame_rate:
        check_frame_rate(file, frame_rate)
    return Capture(positions, header.joints, None, frame_rate, header.units)


def _iter_rows(file: NamedFile, stream: TextIO) -> Iterator[_Row]:
    """Yield the rows that are not blank, without their trailing blank cells."""
    head = list(islice(stream, _HEAD_ROWS))
    if head and (head[0].startswith("PK\x03\x04") or "\0" in head[0]):
        raise Refusal.from_mismatch(
            f"{file.name} is a workbook, a binary file, or UTF-16 without a byte order mark",
            expected="text",
            fix="Save it as CSV UTF-8",
        )
    last_line = next((line for line in reversed(head) if line.strip()), "")
    delimiter = next((character for character in "\t;" if character in last_line), ",")
    reader = csv.reader(chain(head, stream), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = row[0].split() if len(row) == 1 else [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise Refusal(
            f"{file.name} is not a table at line {reader.line_num}: {error}. Check for a quotation "
            "mark that is not closed."
        ) from None


class _RowParser:
    """Converts the cells in `columns` to numbers, which must all have the same decimal mark."""

    def __init__(self, file: NamedFile, width: int, columns: Sequence[int]) -> None:
        self._file, self._width, self._columns = file, width, columns
        self._decimal_marks: set[str] = set()

    def parse_row(self, line: int, cells: list[str]) -> Floats:
        if len(cells) > self._width:
            raise Refusal.from_mismatch(
                f"{self._file.name} has {len(cells)} cells in line {line}",
                expected=f"at most {self._width}, as in its first rows",
                fix="If numbers have decimal commas, separate the cells with semicolons",
            )
        cells += [""] * (self._width - len(cells))
        selected = [cells[column] for column in self._columns]
        text = "".join(selected)
        self._decimal_marks.update(mark for mark in ".," if mark in text)
        if len(self._decimal_marks) > 1:
            raise Refusal.from_mismatch(
                f"{self._file.name} has both points and commas in its numbers, by line {line}",
                expected="one decimal mark",
                fix="Save it without thousands separators, and check for cells that became dates",
            )
        numbers = [np.nan if cell in _MISSING else parse_number(cell) for cell in selected]
        if None in numbers:
            column = self._columns[numbers.index(None)]
            raise Refusal(
                f"{self._file.name} has {cells[column][:40]!r} in line {line}, column "
                f"{column + 1}. Expected a number, or a blank cell for a missing position."
            )
        return np.array(numbers)


@np.errstate(all="ignore")
def _compute_frame_indices(file: NamedFile, header: TableHeader, clock: Floats) -> Indices:
    """Return each row's frame from `clock`, its frame number or time, which may skip frames."""
    intervals = np.diff(clock)
    steps = np.rint(intervals / np.sort(intervals)[(len(intervals) - 1) // 2])
    is_valid = (intervals > 0) & (steps >= 1) & (steps.cumsum() < _MAX_FRAMES_PER_ROW * len(clock))
    if not is_valid.all():
        row = int(is_valid.argmin())
        column = header.time_column if header.frame_column is None else header.frame_column
        raise Refusal.from_mismatch(
            f"{file.name} has {clock[row + 1]:.10g} after {clock[row]:.10g} in column "
            f"{(column or 0) + 1}, which is read as the frame or time",
            expected="one row for each frame, in order and evenly spaced",
            fix="Save each recording and person in its own file, with three columns for a joint",
        )
    return np.concatenate([[0], steps.cumsum()]).astype(np.intp)
