"""Finds the joints, the units and the frame rate in the header rows of a CSV or TRC file."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.mocap.capture import parse_units

Rows = Sequence[Sequence[str]]

_AXIS_LAST = re.compile(r"(?i)(?P<name>.*?)[ _.:-]?(?P<axis>[xyz])(?P<number>[ _]?\d*)")
_AXIS_FIRST = re.compile(r"(?i)(?P<axis>[xyz])[ _.:-](?P<name>.+)(?P<number>)")
_UNIT_SUFFIX = re.compile(r" ?[\[(](\w+)[\])]$")
_POSITION_SUFFIX = re.compile(r"(?i)[ _.]pos(ition)?$")
# OptiTrack's bone markers are a model's copies of the measured markers, under the same names.
_NOT_POSITION = re.compile(
    r"(?i)(.*[ _.])?(rot|rotation|orientation|velocity|acceleration)|(bone|rigid body) marker"
)
_FRAME = re.compile(r"(?i)frames?[ _]?(#|no\.?|number|index|id)?")
_TIME = re.compile(r"(?i)(t|time|timestamp|seconds)([ _]?[\[(]?(s|sec|seconds|ms)[\])]?)?")
_RATE_LABELS = "export frame rate", "frequency", "frame rate", "fps"
_LENGTH_UNITS = {"meters": "m", "centimeters": "cm", "millimeters": "mm"}
_MAX_LABEL_LENGTH = 200


@dataclass(frozen=True)
class TableHeader:
    row_count: int
    """The number of rows before the first frame."""
    width: int
    """The number of columns."""
    coordinate_columns: list[int]
    """The x, y and z column of each joint in turn."""
    joints: tuple[str, ...] | None = None
    frame_column: int | None = None
    time_column: int | None = None
    seconds_per_time_unit: float = 1
    frame_rate: float | None = None
    units: str | None = None


def parse_number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


def parse_header(file_name: str, rows: Rows) -> TableHeader:
    """Interpret `rows`, the first rows of a table, which have no blank row or trailing cell."""
    for index, row in enumerate(rows):
        matches = [_match_axis(cell) for cell in row]
        axes = Counter(match["axis"].lower() for match in matches if match)
        if min(axes["x"], axes["y"]) > 0 and 4 * axes.total() > len(row):
            return _parse_named_columns(file_name, rows, index, matches)
    return _parse_plain_columns(file_name, rows)


def _match_axis(cell: str) -> re.Match[str] | None:
    label = _UNIT_SUFFIX.sub("", cell[:_MAX_LABEL_LENGTH])
    return _AXIS_FIRST.fullmatch(label) or _AXIS_LAST.fullmatch(label)


def _get_cell(row: Sequence[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _parse_named_columns(
    file_name: str, rows: Rows, axis_row: int, matches: Sequence[re.Match[str] | None]
) -> TableHeader:
    """Interpret a header whose row `axis_row` has the axis labels `matches`."""
    row_count = axis_row + 1
    while row_count < len(rows) and all(parse_number(cell) is None for cell in rows[row_count]):
        row_count += 1
    header = rows[:row_count]
    groups: dict[tuple[str, int], dict[str, int]] = {}
    counts = Counter[tuple[str, str]]()
    for column, match in enumerate(matches):
        if not match:
            continue
        stem = match["name"] + match["number"] if match["name"].strip("0123456789") else ""
        labels = [stem, *(_get_cell(row, column) for row in header[:axis_row])]
        if not any(_NOT_POSITION.fullmatch(label[:_MAX_LABEL_LENGTH]) for label in labels):
            counts[stem, axis := match["axis"].lower()] += 1
            groups.setdefault((stem, counts[stem, axis]), {})[axis] = column
    for (stem, _), group in groups.items():
        if len(group) == 2:
            raise Refusal(
                f"{file_name} has only the columns {' and '.join(group)} for {stem or 'a joint'}. "
                "Expected 3D positions, with x, y and z."
            )
    joints = {key: group for key, group in groups.items() if len(group) == 3}
    if len(joints) < 2:
        raise Refusal.from_mismatch(
            f"{file_name} has the position columns x, y and z {len(joints)} times",
            expected="a row for each frame, and three columns for each of 2 or more joints",
            fix="If it has a row for each joint, pivot it",
        )
    names = [_POSITION_SUFFIX.sub("", stem) for stem, _ in joints]
    if not any(names):
        name_rows = [row for row in header[:axis_row] if "Name" in row[:2]] or header[:axis_row]
        candidates = ([_get_cell(row, g["x"]) for g in joints.values()] for row in name_rows)
        names = max(filter(all, candidates), key=lambda row: len(set(row)), default=[])
    columns = [group[axis] for group in joints.values() for axis in "xyz"]
    # Labels may be in any row of the header, but the rows of metadata are narrower than the table.
    label_rows = [row for row in reversed(header) if len(row) > columns[-3]]
    labels_by_column = [
        (column, cell) for row in label_rows for column, cell in enumerate(row[: min(columns)])
    ]
    time_column, time_label = next(
        (item for item in labels_by_column if _TIME.fullmatch(item[1])), (None, "")
    )
    frame_rate, units = _parse_metadata(header, columns[0])
    return TableHeader(
        row_count,
        max(map(len, header)),
        columns,
        tuple(names) if len(set(names)) > 1 else None,
        next((column for column, cell in labels_by_column if _FRAME.fullmatch(cell)), None),
        time_column,
        0.001 if "ms" in time_label.lower() else 1,
        frame_rate,
        units,
    )


def _parse_metadata(header: Rows, column: int) -> tuple[float | None, str | None]:
    """Return the frame rate and the units, as TRC, Vicon, OptiTrack and Qualisys state them."""
    beside = {label.lower(): value for row in header for label, value in pairwise(row)}
    below = {
        label.lower(): value
        for upper, lower in pairwise(header)
        for label, value in zip(upper, lower, strict=False)
    }
    rates = [below.get("datarate"), below.get("trajectories"), *map(beside.get, _RATE_LABELS)]
    units = [below.get("units", ""), _LENGTH_UNITS.get(beside.get("length units", "").lower(), "")]
    for cell in (_get_cell(row, column) for row in header):
        units.append(match[1] if (match := _UNIT_SUFFIX.search(cell)) else cell)
    numbers = (parse_number(text) for text in rates if text)
    return next(filter(None, numbers), None), next(filter(None, map(parse_units, units)), None)


def _parse_plain_columns(file_name: str, rows: Rows) -> TableHeader:
    """Interpret a table without axis labels. Columns beyond a multiple of 3 come first."""

    def is_frame(row: Sequence[str]) -> bool:
        cells = [cell for cell in row if cell]
        is_column_numbers = cells == [str(index) for index in range(len(cells))]
        return not is_column_numbers and 2 * sum(parse_number(c) is not None for c in cells) > max(
            len(cells), 5
        )

    row_count = next((index for index, row in enumerate(rows) if is_frame(row)), None)
    if row_count is None or (width := max(map(len, rows[row_count:]))) < 6:
        raise Refusal(
            f"{file_name} has no row of numbers among its first {len(rows)} rows. Expected a row "
            "for each frame, with x, y and z of each joint, between commas, semicolons or tabs."
        )
    columns = list(range(width % 3, width))
    return TableHeader(row_count, width, columns, frame_column=0 if width % 3 else None)
