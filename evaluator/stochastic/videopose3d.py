"""Reads VideoPose3D's archives, whose one entry is a pickle, without running anything in it."""

import io
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path

from numpy.lib import format as npy

from motionboard.evaluator.errors import NotFound, Refusal
from motionboard.evaluator.formats.pickle_validation import check_pickle
from motionboard.evaluator.formats.pickled_arrays import RecordedCall, reconstruct_array
from motionboard.evaluator.protocol import Floats

_ENTRY = "positions_3d.npy"
_MAX_BYTES = 4 * 10**9
# About twenty for each recording.
_MAX_OPCODES = 10**6
_EXPECTED = "VideoPose3D's archive, whose positions_3d maps subjects to titles to float arrays"
_FIX = "Make it with VideoPose3D's data/prepare_data scripts, and check that the copy is complete"


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., object]:
        if module.partition(".")[0] == "numpy" and name in ("ndarray", "dtype", "_reconstruct"):
            # NumPy's own classes could be made to read any memory.
            return RecordedCall
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        raise Refusal.from_mismatch(
            f"The archive's pickle asks for {f'{module}.{name}':.100}, which could run code",
            expected=_EXPECTED,
            fix=_FIX,
        )


def read_archive(path: Path) -> dict[str, dict[str, Floats]]:
    """Return the positions in the archive, by subject and recording title."""
    if not path.is_file():
        raise NotFound(f"There is no file {path}.")
    try:
        with zipfile.ZipFile(path) as archive, archive.open(_ENTRY) as stream:
            if archive.getinfo(_ENTRY).file_size > _MAX_BYTES:
                raise Refusal(f"{path.name} unpacks to over 4 GB, twenty times Human3.6M's size.")
            npy.read_magic(stream)
            npy.read_array_header_1_0(stream)
            content = stream.read()
        check_pickle(io.BytesIO(content), _MAX_OPCODES)
        [subjects] = _Unpickler(io.BytesIO(content)).load().state[-1]
        return {
            str(subject): {str(name): _build_positions(call) for name, call in recordings.items()}
            for subject, recordings in subjects.items()
        }
    except Refusal:
        raise
    # A damaged pickle can raise any type of exception.
    except Exception:
        problem = f"{path.name} is damaged, or is another kind of file"
        raise Refusal.from_mismatch(problem, expected=_EXPECTED, fix=_FIX) from None


def _build_positions(record: RecordedCall) -> Floats:
    positions = reconstruct_array(record)
    if positions.dtype.kind != "f" or positions.itemsize > 8:
        raise ValueError(f"unsupported dtype {positions.dtype}")
    return positions
