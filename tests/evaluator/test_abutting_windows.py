"""SoMoF's abutting windows: the next-frame statistic, and predictions that are saved as JSON."""

import json

import numpy as np
import pytest

import motionboard
from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.importing.clips import Clip, import_clips
from motionboard.evaluator.leaks.screen import LeakRefusal, LeakScreen
from motionboard.evaluator.multi_person.protocols import SOMOF_RC
from tests.support.predictions import score_predictions

RECORDING_COUNT, WINDOWS_PER_RECORDING = 4, 15


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("abutting")


@pytest.fixture(scope="module")
def abutting_benchmark(home):
    """Periodic motion with noise. Each window has its own drift, so none joins the next one."""
    generator, clips = np.random.default_rng(0), []
    frames = np.arange(30 * WINDOWS_PER_RECORDING)[:, None, None]
    for number in range(RECORDING_COUNT):
        pose, phases = generator.uniform(0, 1, (2, 2, 1, 13, 3))
        motion = pose + 0.1 * np.sin(frames * generator.uniform(0.1, 0.5, pose.shape) + 6 * phases)
        motion += generator.normal(0, 0.004, motion.shape).cumsum(axis=1)
        for index, window in enumerate(np.split(motion, WINDOWS_PER_RECORDING, axis=1)):
            shifted = (window + frames[:30] * generator.normal(0, 0.02, 3)).astype(np.float32)
            clips.append(
                Clip(f"take{number}", "test", shifted, [0], "3dpw", first_frame=30 * index)
            )
    return import_clips(SOMOF_RC, clips, home, "abutting", sealed=False)


def predict_well(scene):
    """Simulate a strong model: 70% of the way from zero velocity to the smoothed truth."""
    powers = np.vander(np.linspace(-1, 1, 14), 4)
    smoothed = np.einsum("tf,wpfjc->wptjc", powers @ np.linalg.pinv(powers), scene.future[:])
    return (0.3 * scene.observed[:, :, -1:] + 0.7 * smoothed).astype(np.float32)


def measure_next_frame_margin(benchmark, predicted):
    screen, scene = LeakScreen(benchmark), benchmark.scenes["3dpw"]
    for indices in np.array_split(np.arange(len(scene))[::-1], 3):
        screen.add(scene, indices, predicted[indices])
    [margin] = [each.margin for each in screen.compute_statistics() if each.name == "next frame"]
    return margin


@pytest.mark.parametrize("share", [0.25, 0.5])
def test_a_blend_with_only_the_next_pose_is_refused(abutting_benchmark, share):
    scene = abutting_benchmark.scenes["3dpw"]
    predicted = predict_well(scene)
    correction = np.roll(scene.observed[:, :, :1], -1, axis=0) - predicted[:, :, -1:]
    correction -= correction.mean(axis=3, keepdims=True)
    correction[WINDOWS_PER_RECORDING - 1 :: WINDOWS_PER_RECORDING] = 0
    predicted += share * correction * (np.arange(1, 15) / 15)[:, None, None]
    assert measure_next_frame_margin(abutting_benchmark, predicted) > 1
    with pytest.raises(LeakRefusal, match="overlap or abut"):
        score_predictions(abutting_benchmark, {"3dpw": predicted})


def test_accuracy_alone_does_not_raise_the_next_frame_statistic(abutting_benchmark):
    scene = abutting_benchmark.scenes["3dpw"]
    for predicted in predict_well(scene), scene.future[:], scene.observed[:, :, [-1] * 14]:
        assert measure_next_frame_margin(abutting_benchmark, predicted) < 0.5


def test_json_has_the_score_of_its_array(abutting_benchmark, home, tmp_path):
    predicted = predict_well(abutting_benchmark.scenes["3dpw"])
    path = tmp_path / "3dpw_predictions.json"
    path.write_text(json.dumps(predicted.reshape(-1, 2, 14, 39).tolist(), indent=1))
    expected = score_predictions(abutting_benchmark, {"3dpw": predicted}).value()
    assert motionboard.score("abutting", path, home=home).value() == expected


INVALID_JSON = {
    "truncated": ("[[1, 2], [3", "cannot be read as an array"),
    "ragged": ("[[1, 2], [3]]", "cannot be read as an array"),
    "string": ('[["1"]]', "a string or an object"),
    "deeply nested": ("[" * 100_000 + "]" * 100_000, "cannot be read as an array"),
    "too many items": ("[" + "[]," * 600_000 + "[]]", "too large for JSON"),
}


@pytest.mark.parametrize("case", INVALID_JSON)
def test_invalid_json_is_refused(abutting_benchmark, home, tmp_path, case):
    content, message = INVALID_JSON[case]
    (path := tmp_path / "predictions.json").write_text(content)
    with pytest.raises(Refusal, match=message):
        motionboard.score(abutting_benchmark.name, path, home=home)
