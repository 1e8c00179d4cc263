"""Distinguishes checkpoints from prediction files without loading a model or importing torch."""

import math
import re
import sys
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Literal

from motionboard.evaluator.errors import SEEDS_ADVICE, Refusal, format_list
from motionboard.evaluator.formats import archives
from motionboard.evaluator.formats.archive_members import find_torch_directory, iter_zip_members
from motionboard.evaluator.formats.byte_sources import Region
from motionboard.evaluator.formats.npy import (
    NamedFile,
    format_size,
    is_array_file,
    is_metadata_file,
)
from motionboard.evaluator.formats.pickled_arrays import LEGACY_TORCH_MAGIC
from motionboard.evaluator.formats.signatures import detect_container

CheckpointFormat = Literal["safetensors", "torch", "pickle", "onnx"]

SIZE_LIMIT = 512_000_000

# A plain pickle refers to torch's tensor constructor before its first tensor's data.
_PICKLED_TENSOR = re.compile(rb"\x80[\x02-\x05].*?torch\._utils.{1,4}_rebuild_", re.DOTALL)
_SEARCHED_BYTES = 2**16
# An ONNX file starts with the field ir_version and the tag of a field that can follow it.
_ONNX_START = re.compile(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")
_SUFFIXES = (".onnx", ".safetensors", ".pt", ".pth", ".ckpt", ".model")


def detect_checkpoint_format(file: NamedFile) -> CheckpointFormat | None:
    """Return the format of the checkpoint `file`, or None if it holds predictions or other data."""
    if (file_format := detect_model_container(file)) in (None, "onnx"):
        return file_format
    return None if _holds_predictions(file, _read_prefix(file)) else file_format


def detect_model_container(file: NamedFile) -> CheckpointFormat | None:
    """Return the format of `file` without listing its tensors, which can need a temporary file."""
    suffix = PurePosixPath(file.name.lower()).suffix
    if suffix in (".npy", ".npz", ".data") or is_metadata_file(file.name):
        return None
    prefix = _read_prefix(file)
    head = prefix[:16]
    if head.startswith(b"\x93NUMPY"):
        return None
    if head.startswith(LEGACY_TORCH_MAGIC):
        return "torch"
    if detect_container(prefix) == "safetensors":
        return "safetensors"
    if _PICKLED_TENSOR.match(prefix):
        return "pickle"
    if _ONNX_START.match(head):
        return "onnx"
    if detect_container(prefix) == "zip" and _is_zipped_torch(file, prefix):
        return "torch"
    # An exporter may write protobuf's fields in another order.
    if suffix == ".onnx" and head.startswith((b"\x08", b"\x12", b"\x3a", b"\x42")):
        return "onnx"
    if suffix in _SUFFIXES and not (
        detect_container(prefix) in ("pickle", "compressed")
        and _holds_packed_predictions(file, prefix)
    ):
        raise Refusal.from_mismatch(
            f"{file.name} "
            + (f"is not a checkpoint: it starts with {head!r}" if head else "is empty"),
            expected="a file from torch.save, safetensors or an ONNX exporter",
            fix="Check that the copy or download is complete",
        )
    return None


def _read_prefix(file: NamedFile) -> bytes:
    with file.path.open("rb") as stream:
        return stream.read(_SEARCHED_BYTES)


def _holds_packed_predictions(file: NamedFile, prefix: bytes) -> bool:
    """Apply `_holds_predictions` to an archive, which may be too slow to unpack in a request."""
    try:
        return _holds_predictions(file, prefix, archives.HEADER_CHECK_TIMEOUT_S)
    except archives.ListingTimeoutError:
        # Scoring lists the arrays without a timeout, and refuses weights.
        return True


def _holds_predictions(file: NamedFile, prefix: bytes, timeout_s: float = math.inf) -> bool:
    """Return whether `file` holds motion rather than a state_dict.

    `prefix` is the file's first bytes, which identify most state_dicts without parsing them.
    """
    if re.search(rb"\.(weight|bias)", prefix):
        return False
    try:
        # No tensor is loaded here. Scoring applies the benchmark's size limit.
        with archives.open_arrays([file], sys.maxsize, timeout_s) as arrays:
            has_weights = any(array.name.endswith(("weight", "bias")) for array in arrays)
            return not has_weights and any(len(array.shape) >= 3 for array in arrays)
    except Refusal:
        return False


def _is_zipped_torch(file: NamedFile, prefix: bytes) -> bool:
    members = dict(iter_zip_members(file.name, Region.from_path(file.path)))
    if any(name.endswith(("/constants.pkl", "/archive_format")) for name in members):
        raise Refusal.from_mismatch(
            f"{file.name} is a TorchScript or torch.export program, and loading one can run code",
            expected="a state_dict of a built-in architecture, or an ONNX graph",
            fix="Write the module out with motionboard.export_onnx",
        )
    checkpoint_names = [name for name in members if name.lower().endswith(_SUFFIXES)]
    if checkpoint_names and not (
        any(map(is_array_file, members)) or _holds_packed_predictions(file, prefix)
    ):
        raise Refusal.from_mismatch(
            f"{file.name} is an archive that holds the checkpoint {format_list(checkpoint_names)}",
            expected="the checkpoint itself",
            fix="Unpack it, and upload what is inside",
        )
    return find_torch_directory(members) is not None


def check_checkpoint(files: Sequence[NamedFile]) -> CheckpointFormat | None:
    """Return the format of the single model in `files`, or None if they contain no model."""
    formats = {f: detect_checkpoint_format(f) for f in files if not is_metadata_file(f.name)}
    if not (models := [file for file, format_name in formats.items() if format_name]):
        return None
    graphs_only = all(formats[file] == "onnx" for file in models)
    extra = [f for f in formats if f not in models and (is_array_file(f.name) or not graphs_only)]
    if extra or not (graphs_only or len(models) == 1):
        raise Refusal.from_mismatch(
            f"These files are more than one model: {format_list(file.name for file in formats)}",
            expected="one weights file, or ONNX graphs with their data files, or predictions",
            fix=f"Submit each on its own. {SEEDS_ADVICE}",
        )
    if (size := sum(file.path.stat().st_size for file in files)) > SIZE_LIMIT:
        raise Refusal.from_mismatch(
            f"The checkpoint's size is {format_size(size)}",
            expected=f"at most {format_size(SIZE_LIMIT)}",
            fix="Leave out the optimizer's state",
        )
    return formats[models[0]]
