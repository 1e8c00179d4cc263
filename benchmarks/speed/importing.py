"""Compare the CPU time of importing Human3.6M's exponential maps with parsing them in a loop."""

import time
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.measure import print_result
from motionboard.evaluator.registry import PRESETS
from motionboard.evaluator.synthetic.layouts import write_h36m

# The mean length of a real file.
_ROW_COUNT = 2250


def measure_import() -> None:
    takes = product((1, 5, 6, 7, 8, 9, 11), ("eating", "smoking", "walking"), (1, 2))
    row_counts = {f"S{subject}/{action}_{number}": _ROW_COUNT for subject, action, number in takes}
    with TemporaryDirectory() as directory:
        source, home = Path(directory, "source"), Path(directory, "home")
        write_h36m(source, row_counts)
        started_at = time.process_time()
        PRESETS["h36m-256"].import_dataset(source, home, "timed", sealed=False)
        import_s = time.process_time() - started_at
        for file in source.glob("*/*.txt"):
            np.array([list(map(float, line.split(","))) for line in file.read_text().splitlines()])
        loop_s = time.process_time() - started_at - import_s
    print_result(
        f"Import of h36m-256, {len(row_counts)} files",
        f"{import_s:.2f} s; only parsing them in a loop {loop_s:.2f} s; {loop_s / import_s:.1f}×",
    )
