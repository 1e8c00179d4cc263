"""Writes generated motion in the file formats of motion capture labs."""

from importlib import import_module
from pathlib import Path

import numpy as np

from motionboard.evaluator.mocap.capture import Capture

# Each chain hangs from the hips. An item is a name and an offset in centimetres, with y up.
_CHAINS = (
    (("Spine", 0, 12, 0), ("Neck", 0, 40, 0), ("Head", 0, 12, 2), ("", 0, 14, 0)),
    (("LeftUpLeg", 9, -4, 0), ("LeftLeg", 0, -43, 0), ("LeftFoot", 0, -42, 0), ("", 0, -5, 14)),
    (("RightUpLeg", -9, -4, 0), ("RightLeg", 0, -43, 0), ("RightFoot", 0, -42, 0), ("", 0, -5, 14)),
    (("LeftArm", 19, 48, 0), ("LeftForeArm", 2, -28, 0), ("", 0, -26, 4)),
    (("RightArm", -19, 48, 0), ("RightForeArm", -2, -28, 0), ("", 0, -26, 4)),
)
_ROTATIONS = "Zrotation Xrotation Yrotation"


def write_bvh(path: Path, seed: int, seconds: float = 8, frame_rate: float = 60) -> Path:
    """Write a walking figure of 19 joints to `path`, in centimetres with y up."""
    lines = ["HIERARCHY", "ROOT Hips", "{", "OFFSET 0 0 0"]
    lines.append(f"CHANNELS 6 Xposition Yposition Zposition {_ROTATIONS}")
    names = ["Hips"]
    for chain in _CHAINS:
        for name, x, y, z in chain:
            lines += [f"JOINT {name}" if name else "End Site", "{", f"OFFSET {x} {y} {z}"]
            if name:
                lines.append(f"CHANNELS 3 {_ROTATIONS}")
                names.append(name)
        lines += ["}"] * len(chain)
    random = np.random.default_rng(seed)
    times = np.arange(round(seconds * frame_rate))[:, None] / frame_rate
    frequencies, phases = random.uniform(1, 4, (2, 3 * len(names)))
    angles = 4 * np.sin(frequencies * times + 2 * phases)
    swing = np.sin(random.uniform(4, 6) * times[:, 0])
    for index, name in enumerate(names):
        side = name.startswith("Left") - name.startswith("Right")
        angles[:, 3 * index + 1] += 22 * side * swing * (-1 if "Arm" in name else 1)
    hips = times * (0, 0, random.uniform(80, 120)) + (0, 94, 0)
    lines += ["}", "MOTION", f"Frames: {len(times)}", f"Frame Time: {1 / frame_rate:.7f}"]
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, np.hstack([hips, angles]), "%.4f", header="\n".join(lines), comments="")
    return path


def format_table(capture: Capture) -> list[list[str]]:
    """Return the cells of a CSV file with a time column and one header row."""
    times = np.arange(len(capture.positions)) / (capture.frame_rate or 1)
    values = np.column_stack([times, capture.positions.reshape(len(times), -1)])
    header = ["time", *(f"{name}_{axis}" for name in capture.joints or () for axis in "xyz")]
    return [header, *([f"{v:.4f}".replace("nan", "") for v in row] for row in values.tolist())]


def write_capture(path: Path, capture: Capture) -> Path:
    """Write `capture`, in centimetres, in the format of the suffix of `path`."""
    names, positions = list(capture.joints or ()), capture.positions
    path.parent.mkdir(parents=True, exist_ok=True)
    match path.suffix:
        case ".csv":
            path.write_text("".join(",".join(row) + "\n" for row in format_table(capture)))
        case ".trc":
            rows = [
                ["PathFileType", "4", "(X/Y/Z)", path.name],
                ["DataRate", "CameraRate", "NumFrames", "NumMarkers", "Units"],
                [*[str(capture.frame_rate)] * 2, str(len(positions)), str(len(names)), "cm"],
                ["Frame#", "Time", *(cell for name in names for cell in (name, "", ""))],
                ["", "", *(f"{axis}{i + 1}" for i in range(len(names)) for axis in "XYZ")],
                [],
                *([str(i), *row] for i, row in enumerate(format_table(capture)[1:], 1)),
            ]
            path.write_text("".join("\t".join(row) + "\n" for row in rows))
        case ".c3d":
            content = import_module("ezc3d").c3d()
            for key, value in ("RATE", [capture.frame_rate]), ("LABELS", names), ("UNITS", ["cm"]):
                content["parameters"]["POINT"][key]["value"] = value
            content["data"]["points"] = np.insert(positions, 3, 1, axis=2).T
            content.write(str(path))
        case ".mat":
            trial = {"markers": positions.transpose(1, 2, 0), "rate": capture.frame_rate}
            import_module("scipy.io").savemat(path, {"trial": trial})
        case _:
            np.savez(path, markers=positions, forces=np.ones((9, 6)), rate=capture.frame_rate or 0)
    return path


def write_hdf5_matlab(path: Path, capture: Capture) -> Path:
    """Write `capture` as `write_capture` does for .mat, but in version 7.3."""
    with import_module("h5py").File(path, "w", userblock_size=512) as content:
        content["trial/markers"] = capture.positions.transpose(1, 2, 0).T
    with path.open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return path
