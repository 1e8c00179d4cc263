from functools import cache

import pytest

from motionboard.evaluator.registry import PRESETS
from motionboard.evaluator.synthetic import layouts

H36M_ROWS = {"S5/walking_1": 340, "S5/walking_2": 340, "S1/walking_1": 400, "S6/eating_1": 300}
H36M_ROWS |= {"S11/walking_1": 160, "S11/eating_1": 152}
AMASS_FRAMES = {"BMLrub/1/jog": 300, "CMU/1/run": 600, "SFU/1/hop": 320}
WRITERS = {
    "h36m": lambda path: layouts.write_h36m(path, H36M_ROWS),
    "amass": lambda path: layouts.write_amass(path, AMASS_FRAMES),
    "3dpw": lambda path: layouts.write_3dpw(path, {"test/a": 150, "train/b": 150, "train/c": 150}),
    "somof": layouts.write_somof,
    "cmu": layouts.write_cmu_umpm,
}


@pytest.fixture(scope="session")
def import_preset(tmp_path_factory):
    """Return a function that imports a preset from generated files, once."""

    @cache
    def import_generated_files(preset):
        directory = tmp_path_factory.mktemp(preset)
        WRITERS[preset.split("-")[0]](directory / "data")
        return PRESETS[preset].import_dataset(directory / "data", directory, preset, sealed=False)

    return import_generated_files


@pytest.fixture(scope="session")
def single_person_benchmark(import_preset):
    return import_preset("h36m-8")
