"""The files that users download. A packed benchmark's are expanded while they are sent."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np

from motionboard.evaluator.baselines import predict_sample
from motionboard.evaluator.benchmark import Benchmark, Split, report_read_errors
from motionboard.evaluator.errors import DamagedBenchmark
from motionboard.evaluator.formats.writing import ArrayBlocks, stream_npz
from motionboard.evaluator.integrity import is_valid_archive, verify_ground_truth
from motionboard.evaluator.protocol import Floats
from motionboard.evaluator.split_file import read_split_file

_BLOCK_VALUE_COUNT = 2**19


def expand_split_file(benchmark: Benchmark, path: Path) -> Iterator[bytes]:
    """Return the bytes of an .npz with every window of the packed file `path` of `benchmark`."""
    # The expanded file gets new checksums, which would hide any damage.
    with report_read_errors(benchmark.directory):
        if not is_valid_archive(path):
            raise DamagedBenchmark(benchmark.name, f"{path.name} fails its CRC-32 check")
    arrays = []
    for name, scene in read_split_file(path, benchmark.protocol).items():
        arrays.append(_split_into_blocks(name, scene.observed))
        if scene.future.shape[-3]:
            arrays.append(_split_into_blocks(f"{name}.future", scene.future))
        arrays.append(ArrayBlocks(f"{name}.ids", len(scene), [np.array(scene.ids)]))
    return stream_npz(arrays, comment=benchmark.protocol.spec)


def stream_sample(benchmark: Benchmark) -> Iterator[bytes]:
    """Return the bytes of the sample submission of a packed benchmark."""
    verify_ground_truth(benchmark)
    predict = partial(predict_sample, benchmark.protocol)
    scenes = benchmark.scenes.values()
    return stream_npz([_split_into_blocks(s.name, s.observed, predict) for s in scenes])


def compute_download_size(benchmark: Benchmark, split: Split) -> int:
    """Return the size in bytes of the download of `split`. If packed, that of its motion."""
    path = benchmark.get_download_path(split)
    return _count_bytes(benchmark, path) if benchmark.is_packed else path.stat().st_size


@cache
def _count_bytes(benchmark: Benchmark, path: Path) -> int:
    scenes = read_split_file(path, benchmark.protocol).values()
    return sum(4 * math.prod(a.shape) for scene in scenes for a in (scene.observed, scene.future))


def _split_into_blocks(
    key: str, windows: Floats, convert: Callable[[Floats], Floats] = np.asarray
) -> ArrayBlocks:
    step = max(1, _BLOCK_VALUE_COUNT // math.prod(windows.shape[1:]))
    blocks = (convert(windows[first : first + step]) for first in range(0, len(windows), step))
    return ArrayBlocks(key, len(windows), blocks)
