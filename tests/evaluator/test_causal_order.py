"""No process receives a pose of a window's future before it has answered that window."""

import numpy as np
import pytest

from motionboard.evaluator.importing.clips import Clip, import_clips
from motionboard.evaluator.leaks.causal_order import build_causal_batches, plan_processes
from motionboard.evaluator.registry import PROTOCOLS


def count_exposed_windows(processes):
    """Identify each pose by the distances from its first joint, which no translation changes."""

    def list_poses(motion):
        distances = np.linalg.norm(motion[..., -6:, :] - motion[..., :1, :], axis=-1)
        return set(map(tuple, (1e4 * distances).round().reshape(-1, 6).tolist()))

    count = 0
    for batches in processes:
        seen = set()
        for batch in batches:
            seen.update(*(list_poses(scene.observed[index]) for scene, index in batch))
            for scene, index in batch:
                # One person of a window may show the future of another, which no order prevents.
                answer = list_poses(scene.future[index]) - list_poses(scene.observed[index])
                count += not seen.isdisjoint(answer)
    return count


def assert_each_window_once(benchmark, processes):
    windows = [window for batches in processes for batch in batches for window in batch]
    assert len(windows) == len(set(windows)) == benchmark.window_counts["test"]


def generate_motion(frames, joints):
    return np.random.default_rng(0).normal(size=(frames, joints, 3)).astype(np.float32)


@pytest.mark.parametrize("name", ["tiny_benchmark", "sealed_benchmark", "stochastic_benchmark"])
def test_separate_recordings_need_one_process(request, name):
    processes = plan_processes(benchmark := request.getfixturevalue(name))
    assert len(processes) == 1
    assert_each_window_once(benchmark, processes)
    assert count_exposed_windows(processes) == 0


def test_repeated_and_unordered_windows_of_periodic_motion_need_one_process(tmp_path):
    motion = np.tile(generate_motion(120, 22), (2, 1, 1))
    clips = [Clip("a", "test", motion, starts=[40, 3, 40, 0, 3, 150])]
    benchmark = import_clips(PROTOCOLS["h36m-256"], clips, tmp_path, "repeats", sealed=False)
    [batches] = plan_processes(benchmark)
    starts = [[scene.starts[index] for scene, index in batch] for batch in batches]
    assert starts == [[0], [3, 3], [40, 40], [150]]


@pytest.mark.parametrize("is_one_recording", [True, False])
def test_persons_mixed_across_windows_and_scenes_are_isolated(tmp_path, is_one_recording):
    motion, generator = generate_motion(3000, 15), np.random.default_rng(1)
    clips = [
        Clip(
            scene if is_one_recording else f"{scene}/{index}",
            "test",
            np.stack(
                [motion[first : first + 75] for first in generator.integers(2925, size=count)]
            ),
            [0],
            scene,
            first_frame=75 * index,
        )
        for scene, count in (("pairs", 2), ("triples", 3))
        for index in range(12)
    ]
    benchmark = import_clips(PROTOCOLS["cmu-umpm"], clips, tmp_path, "mixed", sealed=False)
    assert count_exposed_windows([build_causal_batches(list(benchmark.scenes.values()))]) > 5
    processes = plan_processes(benchmark)
    assert_each_window_once(benchmark, processes)
    assert count_exposed_windows(processes) == 0
    assert len(processes) < 8
