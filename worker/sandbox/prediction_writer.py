"""Runs a model on an inputs file without centring, for `motionboard predict`."""

import zipfile
from collections.abc import Callable, Iterator
from typing import BinaryIO

from motionboard.evaluator.formats.inputs import Inputs
from motionboard.evaluator.formats.writing import write_array
from motionboard.evaluator.protocol import Floats, ProgressCallback

Predict = Callable[[Floats, range], Floats]
"""Maps a batch of a scene's windows and their indices in the scene to predicted futures."""

DEFAULT_BATCH_SIZE = 64


def write_predictions(
    inputs: Inputs,
    scenes: list[str],
    predict: Predict,
    progress: ProgressCallback,
    stream: BinaryIO,
    batch_size: int = DEFAULT_BATCH_SIZE,
) -> None:
    """Write an .npz to `stream` batch by batch, since the predictions may not fit in memory."""
    total, done = sum(len(inputs.scenes[key]) for key in scenes), 0

    def predict_batches(observed: Floats) -> Iterator[Floats]:
        nonlocal done
        for start in range(0, len(observed), batch_size):
            progress(done, total)
            batch = observed[start : start + batch_size]
            yield inputs.protocol.to_output_axes(predict(batch, range(start, start + len(batch))))
            done += len(batch)

    with zipfile.ZipFile(stream, "w") as archive:
        for key in scenes:
            write_array(archive, key, len(inputs.scenes[key]), predict_batches(inputs.scenes[key]))
            if (ids := inputs.ids.get(f"{key}.ids")) is not None and ids.ndim:
                write_array(archive, f"{key}.ids", len(ids), [ids])
    progress(total, total)
