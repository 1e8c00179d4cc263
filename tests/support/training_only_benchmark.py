"""A copy of a benchmark on which a trainer cannot read the test split."""

import shutil

import numpy as np

from motionboard.evaluator.benchmark import get_benchmark_directory, open_benchmark


def copy_without_test_split(benchmark, home, validation_windows):
    directory = shutil.copytree(benchmark.directory, get_benchmark_directory(home, benchmark.name))
    copy = open_benchmark(home, benchmark.name)
    shutil.rmtree(directory / "windows")
    for file in [*directory.glob("test*"), directory / "sample.npz"]:
        file.unlink()
    with np.load(directory / "validation.npz") as arrays:
        subset = {key: array[:validation_windows] for key, array in arrays.items()}
    np.savez(directory / "validation.npz", **subset)
    return copy
