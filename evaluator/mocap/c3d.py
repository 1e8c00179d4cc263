"""Reads the markers of a C3D file, with ezc3d."""

import struct

import numpy as np

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.mocap.capture import Capture, check_frame_rate, import_extra, parse_units

_BLOCK_BYTES = 512
_SIGNATURE = 0x50
# These parameters list the points that are a model's outputs, and not positions.
_OUTPUT_PARAMETERS = "ANGLES", "FORCES", "MOMENTS", "POWERS", "SCALARS", "REACTIONS"


def read_c3d(file: NamedFile) -> Capture:
    """Return the markers of `file`. A negative residual or (0, 0, 0) becomes NaN."""
    ezc3d = import_extra("ezc3d", file)
    with file.path.open("rb") as stream:
        header = stream.read(_BLOCK_BYTES)
    if len(header) < _BLOCK_BYTES or header[1] != _SIGNATURE:
        raise Refusal(f"{file.name} does not begin as a C3D file does. Export it again.")
    try:
        content = ezc3d.c3d(str(file.path))
        parameters = content["parameters"]["POINT"]
        values = {key: list(item["value"]) for key, item in parameters.items() if "value" in item}
    except (OSError, RuntimeError, ValueError, LookupError, TypeError) as error:
        raise Refusal(f"{file.name} is not a readable C3D file: {error}") from None
    points = content["data"]["points"][:3].T
    first, last = struct.unpack_from("<HH", header, 6)
    if len(points) < last - first + 1 < 2**16 - 1:
        raise Refusal(
            f"{file.name} ends after {len(points):,} frames. Expected {last - first + 1:,}, as its "
            "header states. Copy or export it again."
        )
    keys = "LABELS", *(f"LABELS{number}" for number in range(2, 10))
    labels = [str(label) for key in keys for label in values.get(key, [])][: points.shape[1]]
    outputs = {name for key in _OUTPUT_PARAMETERS for name in values.get(key, [])}
    # Vicon names unlabelled markers *1, *2 and so on.
    kept = [i for i, name in enumerate(labels) if name not in outputs and name[:1] not in "*"]
    if not kept or not len(points):
        raise Refusal(
            f"{file.name} has no labelled markers, or no frames. Export the trajectories."
        )
    positions = points[:, kept]
    positions[(positions == 0).all(axis=2)] = np.nan
    check_frame_rate(file, frame_rate := round(content["header"]["points"]["frame_rate"], 3))
    units = parse_units("".join(map(str, values.get("UNITS", [])[:1])))
    return Capture(positions, tuple(labels[index] for index in kept), None, frame_rate, units)
