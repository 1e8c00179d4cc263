"""Reads 3DPW's sequenceFiles, which are Python 2 pickles, without running anything in them."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from motionboard.evaluator.benchmark import Split
from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.npy import SAVE_PLAIN_ADVICE, NamedFile
from motionboard.evaluator.formats.pickled_arrays import PickleReader
from motionboard.evaluator.importing.clip_preset import ImportContext
from motionboard.evaluator.importing.clips import Clip
from motionboard.evaluator.importing.source_files import find_source_files
from motionboard.evaluator.protocol import Floats
from motionboard.evaluator.single_person import smpl

_OFFICIAL_COUNTS: dict[Split, int] = {"test": 24, "train": 24, "validation": 12}
_SPLIT_BY_DIRECTORY: dict[str, Split] = {split: split for split in _OFFICIAL_COUNTS}
_SPLIT_BY_DIRECTORY |= {"val": "validation", "valid": "validation"}
_FRAME_RATE = 60
_FILE_NAME = re.compile(r"/([^/]+)/([^/]+)\.(?:pkl|pickle)$", re.IGNORECASE)
_EXPECTED_LAYOUT = "3DPW's sequenceFiles, with files such as test/downtown_arguing_00.pkl"
_FIX = "Import the files as they were released"


def read_clips(directory: Path, context: ImportContext) -> Iterator[Clip]:
    """Yield one clip for each person of each sequence, which is named SPLIT/SEQUENCE/PERSON."""
    files = find_source_files(directory, _parse_name, expected=_EXPECTED_LAYOUT, note=context.note)
    counts = Counter(split for split, _ in files)
    context.check_completeness(
        [
            f"{split} has {counts[split]} of {count} sequences"
            for split, count in _OFFICIAL_COUNTS.items()
            if counts[split] != count
        ]
    )
    recordings = {"/".join(key): (key[0], file) for key, file in sorted(files.items())}
    yield from smpl.cut_recordings(recordings, _read_sequence, context, test_stride=1)


def _parse_name(path: str) -> tuple[Split, str] | None:
    if (match := _FILE_NAME.search(path)) and (split := _SPLIT_BY_DIRECTORY.get(match[1].lower())):
        return split, match[2]
    return None


def _read_sequence(file: NamedFile) -> dict[str, Floats]:
    try:
        arrays = PickleReader().list_arrays(file.name, file.path.read_bytes())
    except Refusal as error:
        raise Refusal(str(error).replace(SAVE_PLAIN_ADVICE, _FIX)) from None
    persons = [array for array in arrays if array.name.startswith(f"{file.name}/poses_60Hz/")]
    if not persons:
        raise Refusal.from_mismatch(
            f"{file.name} has no poses_60Hz", expected="a list with each person's poses", fix=_FIX
        )
    return {f"/{i}": smpl.read_positions(poses, _FRAME_RATE) for i, poses in enumerate(persons)}
