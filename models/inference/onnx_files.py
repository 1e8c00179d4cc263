"""Reads an untrusted ONNX file into a graph that refers to nothing outside itself."""

from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

import onnx
from google.protobuf.message import DecodeError, Message

from motionboard.evaluator.errors import Refusal, format_list
from motionboard.evaluator.formats.checkpoint_detection import SIZE_LIMIT
from motionboard.evaluator.formats.npy import NamedFile, format_size

_RANDOM = {"Bernoulli", "Multinomial"} | {
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
}


def read_graph(file: NamedFile, data_files: Sequence[NamedFile]) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(file.path.read_bytes())
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        raise _build_damaged_error(file)
    inlined_bytes = 0
    for part in walk_messages(model):
        if isinstance(part, onnx.NodeProto) and part.op_type in _RANDOM:
            raise Refusal.from_mismatch(
                f"{file.name} draws random numbers ({part.op_type})",
                expected="the same output for the same inputs",
                fix="Call .eval() before exporting. A stochastic model takes its noise as a "
                "second input, named noise",
            )
        if isinstance(part, onnx.TensorProto) and part.data_location == onnx.TensorProto.EXTERNAL:
            inlined_bytes += _inline_external_data(
                part, file, data_files, SIZE_LIMIT - inlined_bytes
            )
    return model


def walk_messages(message: Message) -> Iterator[Message]:
    """Yield every nested message, including those of subgraphs, functions and attributes."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            continue
        value = getattr(message, field.name)
        if isinstance(value, Message):
            value = [value] if message.HasField(field.name) else []
        for inner in value:
            yield from walk_messages(inner)


def _inline_external_data(
    tensor: onnx.TensorProto, graph: NamedFile, data_files: Sequence[NamedFile], max_bytes: int
) -> int:
    """Inline the tensor's data and return its size in bytes.

    Its untrusted `location` is only compared with the names of `data_files`, and never opened.
    """
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    matches = [file for file in data_files if PurePosixPath(file.name).name == location]
    if len(matches) != 1:
        raise Refusal.from_mismatch(
            f"{graph.name} keeps its weights in a separate file, {location!r:.200}",
            expected="that file with it, under that name, not "
            + (format_list(file.name for file in data_files) or "the graph alone"),
            fix="Send both, or export a single file with torch.onnx.export(..., "
            "external_data=False) or motionboard.export_onnx",
        )
    size = matches[0].path.stat().st_size
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
    except ValueError:
        raise _build_damaged_error(graph) from None
    if not 0 <= offset <= offset + length <= size:
        raise Refusal.from_mismatch(
            f"{matches[0].name} ends before the tensor {tensor.name!s:.100}",
            expected=f"the data file that was exported with {graph.name}",
            fix="Check that the copy is complete",
        )
    # Any number of tensors can name the same bytes.
    if length > max_bytes:
        raise Refusal.from_mismatch(
            f"The tensors of {graph.name} are too large together",
            expected=f"at most {format_size(SIZE_LIMIT)}",
            fix="Store a weight that layers share only once",
        )
    with matches[0].path.open("rb") as stream:
        stream.seek(offset)
        tensor.raw_data = stream.read(length)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    return length


def _build_damaged_error(file: NamedFile) -> Refusal:
    return Refusal.from_mismatch(
        f"{file.name} is damaged, or is no ONNX file",
        expected="a whole graph",
        fix="Check that the copy is complete",
    )
