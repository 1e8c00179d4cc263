"""Writes a small code package that trains and predicts on one benchmark."""

from importlib.resources import files
from pathlib import Path
from string import Template

from motionboard.evaluator.errors import MotionboardError, format_alternatives
from motionboard.evaluator.formats.code_package import ENTRY_FILE
from motionboard.evaluator.protocol import Protocol

# A number of persons that no other axis has, to find that axis in a shape.
_PERSONS_PLACEHOLDER = -1


def write_starter(directory: Path, benchmark_name: str, protocol: Protocol) -> Path:
    """Write the entry file into `directory`, which may hold other files, and return its path."""
    template = Template(files("motionboard").joinpath("starter_entry.py.in").read_text("utf-8"))
    source = template.substitute(
        benchmark=benchmark_name,
        input_shape=_format_shape(protocol.get_input_shape(_PERSONS_PLACEHOLDER)),
        output_shapes=format_alternatives(
            map(_format_shape, protocol.list_output_shapes(_PERSONS_PLACEHOLDER))
        ),
        observed=protocol.observed,
        future=protocol.step,
        joints=protocol.joints,
        samples=protocol.samples if protocol.family.has_sample_axis else 0,
    )
    directory.mkdir(parents=True, exist_ok=True)
    if (path := directory / ENTRY_FILE).exists():
        raise MotionboardError(f"{path} already exists. Choose another directory.")
    path.write_text(source, encoding="utf-8")
    return path


def _format_shape(shape: tuple[int, ...]) -> str:
    lengths = ("persons" if length == _PERSONS_PLACEHOLDER else str(length) for length in shape)
    return f"(windows, {', '.join(lengths)})"
