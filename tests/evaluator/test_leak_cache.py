"""The leak screen's reference data is cached on disk, and the cache never changes a result."""

import errno
import shutil
from dataclasses import replace

import numpy as np
import pytest

from motionboard.evaluator.benchmark import get_benchmark_directory, open_benchmark
from motionboard.evaluator.integrity import verify_all_files
from motionboard.evaluator.leaks import disk_cache, screen
from motionboard.evaluator.scoring import warm_caches
from motionboard.store.files.benchmark_sync import list_benchmark_files
from tests.support.predictions import generate_noise, predict_damped


@pytest.fixture
def copy(tiny_benchmark, tmp_path):
    ignore_cache = shutil.ignore_patterns(".*")
    directory = get_benchmark_directory(tmp_path, "copy")
    shutil.copytree(tiny_benchmark.directory, directory, ignore=ignore_cache)
    return open_benchmark(tmp_path, "copy")


@pytest.fixture
def built_scenes(monkeypatch):
    """List the name of each scene whose reference data is computed."""
    names, build_reference = [], screen._build_reference

    def record_build(scene, windows):
        names.append(scene.name)
        return build_reference(scene, windows)

    monkeypatch.setattr(screen, "_build_reference", record_build)
    return names


def compute_statistics(benchmark):
    """Screen one scene without the data that is cached in memory, as a new process does."""
    for scene in benchmark.scenes.values():
        screen._REFERENCES.pop(scene, None)
    leak_screen, scene = screen.LeakScreen(benchmark), benchmark.scenes["park"]
    leak_screen.add(scene, np.arange(len(scene)), predict_damped(scene))
    return [
        (s.name, s.effect.tolist(), s.z_score.tolist()) for s in leak_screen.compute_statistics()
    ]


def test_stored_data_gives_identical_statistics_without_a_rebuild(copy, built_scenes):
    assert compute_statistics(copy) == compute_statistics(copy) != []
    assert built_scenes == list(copy.scenes)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data.replace(b"<f4", b"<i4", 1),
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    ],
    ids=["empty", "truncated", "header", "one bit"],
)
def test_a_damaged_file_is_rebuilt(copy, built_scenes, damage):
    expected, path = compute_statistics(copy), screen.get_reference_path(copy.scenes["park"])
    path.write_bytes(damage(content := path.read_bytes()))
    verify_all_files(copy)
    assert compute_statistics(copy) == expected
    assert built_scenes == [*copy.scenes, "park"]
    assert path.read_bytes() == content


def test_a_read_only_directory_gives_identical_statistics(copy, monkeypatch):
    def fail_to_write(path, write, mode):
        raise OSError(errno.EROFS, "Read-only file system")

    with monkeypatch.context() as patch:
        patch.setattr(disk_cache, "write_atomically", fail_to_write)
        uncached = compute_statistics(copy)
    assert not screen.get_reference_path(copy.scenes["park"]).exists()
    assert uncached == compute_statistics(copy)


def test_other_motion_or_other_code_invalidates_the_file(copy, built_scenes, monkeypatch):
    screen.get_reference(scene := copy.scenes["park"])
    windows = np.array(scene.windows)
    # The first observed frame does not seed the selection of windows.
    windows[0, 0, 0] += generate_noise(windows.shape[-2:], 0.01)
    np.save(new_file := scene.file.with_name("new.npy"), windows)
    new_file.replace(scene.file)
    screen.get_reference(replace(scene))
    monkeypatch.setattr(screen, "_CODE_VERSION", [])
    screen.get_reference(replace(scene))
    assert built_scenes == ["park"] * 3


def test_the_files_are_private_and_neither_backed_up_nor_published(copy, tmp_path):
    expected = list_benchmark_files(tmp_path, "copy")
    warm_caches(copy)
    for scene in copy.scenes.values():
        assert screen.get_reference_path(scene).stat().st_mode & 0o777 == 0o600
    assert list_benchmark_files(tmp_path, "copy") == expected


def test_warming_succeeds_if_the_screen_refuses_every_prediction(copy, built_scenes, monkeypatch):
    monkeypatch.setattr(screen.Statistic, "margin", 2)
    warm_caches(copy)
    assert built_scenes == list(copy.scenes)
