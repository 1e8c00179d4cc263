import ctypes
import gc
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from motionboard.evaluator.multi_person.mi_motion import import_mi_motion
from motionboard.evaluator.multi_person.presets import MI_MOTION
from motionboard.evaluator.registry import PRESETS
from motionboard.evaluator.synthetic.archive import write_archive
from motionboard.evaluator.synthetic.dataset import write_raw_dataset

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

# With the default threshold, ONNX exports spend much of their time in garbage collection.
gc.set_threshold(50_000)
# Otherwise glibc unmaps each large array, and the next one page-faults the memory in again.
for mallopt_parameter in _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD:
    ctypes.CDLL(None).mallopt(mallopt_parameter, 2**28)
# No test compiles a kernel. torch imports Triton if it can, and Triton prints leak notices at exit.
sys.modules.setdefault("triton", None)

pytest.register_assert_rewrite("tests.support.predictions")
pytest_plugins = [
    "tests.support.servers",
    "tests.support.browsers",
    "tests.support.challenges",
    "tests.support.child_fixtures",
    "tests.support.buckets",
    "tests.support.in_process_site",
    "tests.support.packed_benchmarks",
    "tests.support.onnx_tables",
    "tests.support.reproductions",
]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# A developer's own settings must not point the tests at a real site.
for variable in [name for name in os.environ if name.startswith("MOTIONBOARD_")]:
    if not variable.startswith("MOTIONBOARD_TEST_"):
        del os.environ[variable]

_PASSED_DIRECTORY = pytest.StashKey[Path]()

SLOWEST_MODULES = [
    *("test_browser", "test_recovery", "test_export", "test_trainer", "test_fuzz", "test_chaos"),
    *("test_packaging", "test_visibility", "test_runs", "test_api_fuzz", "test_leak_screen"),
    *("test_leaks", "test_challenge", "test_uploads", "test_s3", "test_tandem", "test_files"),
    *("test_static_steps", "test_stochastic_site", "test_backup", "test_cli", "test_processes"),
    *("test_custom_site", "test_import", "test_code", "test_device_faults", "test_docs"),
    *("test_protocol_versions", "test_release_formats", "test_proxy", "test_compose"),
    *("test_sandbox", "test_models", "test_stochastic_files"),
]


def pytest_collection_modifyitems(items):
    """Order the files so that the workers finish together and the shared sites run briefly.

    The slowest files that need no shared site come first, then all that need one, then the rest.
    """
    shared_site_paths = {item.path for item in items if "server_factory" in item.fixturenames}
    own_site_paths = {item.path for item in items if "stopped_site" in item.fixturenames}
    module_order = {name: index for index, name in enumerate(SLOWEST_MODULES)}

    def get_sort_key(item):
        index = module_order.get(item.path.stem, len(module_order))
        phase = 1 if item.path in shared_site_paths else 0 if item.path.stem in module_order else 2
        return phase, index, item.path not in own_site_paths, item.path

    items.sort(key=get_sort_key)


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Empty a passed test's `tmp_path`, since writing to recycled page cache takes less CPU time.

    pytest's own retention policy also removes the directory, and then gives its path to another
    test. Caches that are keyed by path could then return an earlier test's data.
    """
    report = yield
    if call.when == "call" and report.passed and "tmp_path" in item.fixturenames:
        item.stash[_PASSED_DIRECTORY] = item.funcargs["tmp_path"]
    elif call.when == "teardown" and report.passed and _PASSED_DIRECTORY in item.stash:
        shutil.rmtree(directory := item.stash[_PASSED_DIRECTORY], ignore_errors=True)
        directory.mkdir(exist_ok=True)
    return report


@pytest.fixture(scope="session")
def raw_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("raw")
    write_raw_dataset(directory, test_frames=530, training_recordings=2, seed=1)
    return directory


@pytest.fixture(scope="session")
def real_data_directory():
    directory = os.environ.get("MOTIONBOARD_TEST_DATA")
    if not directory:
        pytest.skip("MOTIONBOARD_TEST_DATA is not set")
    return Path(directory, "cmu-scenes")


@pytest.fixture(scope="session")
def shared_home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="session")
def synthetic_benchmark(raw_directory, shared_home):
    return import_mi_motion(raw_directory, shared_home, "generated", sealed=False)


@pytest.fixture(scope="session")
def sealed_benchmark(raw_directory, shared_home):
    return import_mi_motion(raw_directory, shared_home, "sealed", sealed=True)


@pytest.fixture(scope="session")
def tiny_directory(raw_directory, tmp_path_factory):
    """A raw dataset with two test windows per scene, and four training and validation windows."""
    directory = tmp_path_factory.mktemp("tiny")
    lengths = {f"{code}_{numbers[0]}": 301 for code, numbers in MI_MOTION.test_numbers.items()}
    for name, frames in (lengths | {"S4_0": 301, "S0_0": 190, "S0_1": 190}).items():
        (directory / name[:2]).mkdir(exist_ok=True)
        file = Path(name[:2], f"{name}.npy")
        np.save(directory / file, np.load(raw_directory / file)[:, :frames])
    return directory


@pytest.fixture(scope="session")
def tiny_benchmark(tiny_directory, shared_home):
    return import_mi_motion(tiny_directory, shared_home, "tiny", sealed=False)


@pytest.fixture(scope="session")
def real_benchmark(real_data_directory, shared_home):
    return import_mi_motion(real_data_directory, shared_home, "real", sealed=False)


@pytest.fixture(scope="session")
def humaneva_archive(tmp_path_factory):
    """Generated motion in HumanEva-I's layout."""
    write_archive(path := tmp_path_factory.mktemp("archive") / "takes.npz", "humaneva", seed=1)
    return path


@pytest.fixture(scope="session")
def stochastic_benchmark(humaneva_archive, shared_home):
    return PRESETS["humaneva"].import_dataset(humaneva_archive, shared_home, "solo", sealed=False)


@pytest.fixture(scope="session")
def real_stochastic_benchmark(real_data_directory, shared_home):
    return PRESETS["humaneva"].import_dataset(
        real_data_directory.with_name("cmu-solo"),
        shared_home,
        "real-solo",
        sealed=False,
    )


@pytest.fixture(params=["synthetic_benchmark", "real_benchmark"])
def benchmark(request):
    return request.getfixturevalue(request.param)
