"""`load_dataset`, `evaluate`, `predict` and validation scores, on local benchmarks."""

import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import motionboard
from motionboard import MotionboardError
from motionboard.evaluator.baselines import extrapolate_motion
from motionboard.evaluator.benchmark import get_benchmark_directory
from motionboard.evaluator.custom.importer import import_custom
from motionboard.evaluator.datasets import WindowDataset
from motionboard.evaluator.multi_person.alignment import RECENTRED
from motionboard.evaluator.multi_person.raw_recordings import METRES_PER_UNIT
from motionboard.evaluator.stochastic.training_recordings import load_training_recordings
from tests.support.custom_datasets import MULTI_PERSON_TOML, STOCHASTIC_TOML, write_dataset


def predict_step(protocol):
    return lambda observed: extrapolate_motion(
        observed, root_damping=0.9, limb_damping=0.7, frames=protocol.step, root=0
    )


def call_library(function, benchmark, *arguments, **options):
    return function(benchmark.name, *arguments, home=benchmark.directory.parents[1], **options)


def load_dataset(*arguments, **options):
    return call_library(motionboard.load_dataset, *arguments, **options)


def evaluate(*arguments, **options):
    return call_library(motionboard.evaluate, *arguments, **options)


@pytest.fixture(scope="module", params=["multi-person", "stochastic", "custom", "custom-solo"])
def any_benchmark(request, tmp_path_factory):
    fixtures = {"multi-person": "synthetic_benchmark", "stochastic": "stochastic_benchmark"}
    if request.param in fixtures:
        return request.getfixturevalue(fixtures[request.param])
    toml = MULTI_PERSON_TOML if request.param == "custom" else STOCHASTIC_TOML
    directory = tmp_path_factory.mktemp("custom")
    return import_custom(write_dataset(directory / "raw", toml), directory / "home", "duets")


def test_dataset_has_every_window_centred_on_its_observed_frames(any_benchmark):
    protocol, dataset = any_benchmark.protocol, load_dataset(any_benchmark)
    assert len(dataset) == any_benchmark.window_counts["train"]
    scene, (observed, future) = dataset.scenes[-1], dataset[-1]
    with np.load(any_benchmark.get_download_path("train")) as stored:
        centre = protocol.compute_centre(stored[scene][-1:])
        assert np.array_equal(observed, (stored[scene][-1:] - centre)[0])
        assert np.array_equal(future, (stored[f"{scene}.future"][-1:] - centre)[0])
    assert observed.dtype == future.dtype == np.float32
    assert len(content := pickle.dumps(dataset)) < 1000 + len(protocol.spec)
    assert np.array_equal(pickle.loads(content)[-1][1], future)


def test_validation_needs_no_test_file_and_has_every_metric(any_benchmark, tmp_path):
    protocol, name = any_benchmark.protocol, any_benchmark.name
    (directory := get_benchmark_directory(tmp_path, name)).mkdir(parents=True)
    for file in "benchmark.json", "validation.npz":
        shutil.copy(any_benchmark.directory / file, directory)
    model = predict_step(protocol)
    result = motionboard.evaluate(name, model, home=tmp_path)
    assert result.values["all"].keys() == {column.key for column in protocol.columns}
    assert np.isfinite(list(result.values["all"].values())).all()
    assert result.benchmark.data_hash == any_benchmark.data_hash

    dataset = motionboard.load_dataset(name, "validation", home=tmp_path)
    observed, future = map(np.stack, zip(*dataset, strict=True))
    offsets, scenes = model(observed) - future, np.array(dataset.scenes)
    if protocol.samples:
        errors = np.linalg.norm(offsets.reshape(*offsets.shape[:2], -1), axis=-1)
    else:
        errors = 1000 * np.linalg.norm(offsets[:, :, protocol.horizon_frames], axis=-1)
    expected = np.mean([errors[scenes == scene].mean() for scene in set(scenes)])
    assert result.value(protocol.ranking.metric.name) == pytest.approx(expected, rel=1e-5)

    predictions = motionboard.predict(name, model, "validation", home=tmp_path)
    assert motionboard.score(name, predictions, "validation", home=tmp_path).values == result.values


def test_full_futures_and_recordings_equal_the_raw_motion(synthetic_benchmark, raw_directory):
    def assert_equals_raw(window_id, motion):
        name, start = window_id.split(":")
        raw = np.delete(np.load(raw_directory / name[:2] / f"{name}.npy"), [2, 6], axis=2)
        raw = raw[:, int(start) :: 3][:, : motion.shape[1]] * METRES_PER_UNIT
        # The importer also changes the axes, which preserves distances.
        actual, expected = (np.linalg.norm(m - m[0, 0, 0], axis=-1) for m in (motion, raw))
        np.testing.assert_allclose(actual, expected, atol=1e-4)

    windows = load_dataset(synthetic_benchmark, full_future=True, scene="PARK")
    assert 3 < len(windows) < len(load_dataset(synthetic_benchmark, scene="park"))
    for window_id, (observed, future) in zip(windows.ids, windows, strict=True):
        assert future.shape == (3, 50, 18, 3)
        assert_equals_raw(window_id, np.concatenate([observed, future], axis=1))
    recordings = load_dataset(synthetic_benchmark, recordings=True, scene="park")
    assert len(recordings) == 1 and recordings[0].shape[1] > 75
    assert_equals_raw(recordings.ids[0], recordings[0])


def test_stochastic_recordings_are_the_imported_ones(stochastic_benchmark):
    expected = {item.name: item.poses for item in load_training_recordings(stochastic_benchmark)}
    dataset = load_dataset(stochastic_benchmark, recordings=True)
    assert len(dataset) == len(expected)
    for window_id, poses in zip(dataset.ids, dataset, strict=True):
        whole = expected[window_id.removesuffix(":0")]
        assert np.array_equal(poses, whole[: len(poses)]) and len(whole) - len(poses) <= 15


def test_ultra_long_error_is_over_the_windows_with_a_full_future(synthetic_benchmark):
    dataset = load_dataset(synthetic_benchmark, "validation", full_future=True, scene="park")
    errors = [np.linalg.norm(f[:, -1] - o[:, -1], axis=-1).mean() for o, f in dataset]
    result = evaluate(synthetic_benchmark, lambda x: np.repeat(x[:, :, -1:], 25, axis=2))
    assert result.value("gjpe_2s", scene="park") == pytest.approx(1000 * np.mean(errors), rel=1e-5)


def test_validation_predictions_may_be_centred_as_the_dataset_is(synthetic_benchmark):
    model = predict_step(synthetic_benchmark.protocol)
    dataset = load_dataset(synthetic_benchmark, "validation", scene="street")
    predictions = {"street": model(np.stack([observed for observed, _ in dataset]))}
    result = call_library(motionboard.score, synthetic_benchmark, predictions, "validation")
    expected = evaluate(synthetic_benchmark, model).value("gjpe", scene="street")
    assert result.value("gjpe", scene="street") == pytest.approx(expected, rel=1e-5)
    assert any(note.startswith(RECENTRED) for note in result.notes)


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_dataset_needs_only_its_file_and_loads_in_a_worker(tiny_benchmark, tmp_path):
    path = tmp_path / "windows.npz"
    shutil.copy(tiny_benchmark.get_download_path("test", futures=True), path)
    dataset = WindowDataset(path, tiny_benchmark.protocol.spec)
    sampler = dataset.create_batch_sampler(3)
    assert sorted(index for batch in sampler for index in batch) == list(range(len(dataset)))
    loader = torch.utils.data.DataLoader(
        dataset, batch_sampler=sampler, num_workers=1, multiprocessing_context="fork"
    )
    shapes = sorted(tuple(future.shape[:3]) for _, future in loader)
    assert shapes == [(2, 3, 50), (2, 6, 50), (3, 3, 50), (3, 3, 50)]


class Coasting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = torch.nn.Parameter((0.9 ** torch.arange(1, 26)).cumsum(0)[:, None, None])
        self.dropout, self.frozen = torch.nn.Dropout(), torch.nn.Dropout().eval()

    def forward(self, observed):
        assert observed.dtype == self.steps.dtype and not torch.is_grad_enabled()
        observed -= (last := observed[:, :, -1:].clone())
        return last - self.dropout(observed[:, :, -2:-1] * self.steps)


def test_module_runs_in_eval_mode_and_its_modes_are_restored(tiny_benchmark):
    module = Coasting().double()
    actual = evaluate(tiny_benchmark, module, "test", batch_size=1)
    predictions = {
        name: extrapolate_motion(scene.observed, root_damping=0.9, limb_damping=0.9)
        for name, scene in tiny_benchmark.scenes.items()
    }
    expected = call_library(motionboard.score, tiny_benchmark, predictions)
    assert actual.values["all"] == pytest.approx(expected.values["all"], rel=1e-3)
    module.steps.data.fill_(np.nan)
    with pytest.raises(MotionboardError, match="NaN or infinity"):
        evaluate(tiny_benchmark, module)
    assert module.training and module.dropout.training and not module.frozen.training


@pytest.mark.parametrize("frame_count", [1, 7, 49])
def test_shorter_future_of_any_length_is_rolled_out(tiny_benchmark, frame_count):
    def model(observed):
        steps = np.arange(1, frame_count + 1)[:, None, None]
        return observed[:, :, -1:] + 0.01 * steps

    predicted = call_library(motionboard.predict, tiny_benchmark, model)["park"]
    assert predicted.shape[2] == 50
    np.testing.assert_allclose(np.diff(predicted, axis=2), 0.01, atol=1e-5)


def test_module_receives_its_input_on_its_own_device(tiny_benchmark):
    class Recorder(torch.nn.Linear):
        def forward(self, observed):
            self.input_device = observed.device
            return torch.ones(observed.shape, dtype=torch.bfloat16)

    evaluate(tiny_benchmark, module := Recorder(1, 1, device="meta"))
    assert module.input_device.type == "meta"


def test_single_sample_model_is_run_for_each_sample_with_the_sites_noise(stochastic_benchmark):
    def model(observed, noise):
        return np.repeat(observed[:, -1:], 60, axis=1) + 0.01 * noise[:, None, None]

    predicted = call_library(
        motionboard.predict, stochastic_benchmark, model, "validation", noise=[3]
    )["all"]
    last = load_dataset(stochastic_benchmark, "validation")[2][0][-1, 0]
    expected = 0.01 * np.random.default_rng([0, 2]).standard_normal((50, 3), np.float32)
    np.testing.assert_allclose(predicted[2, :, 0, 0] - last, expected, atol=1e-6)


@pytest.mark.parametrize(("scale", "sample_count"), [(0.01, 50), (0, 1)])
def test_model_that_draws_its_own_noise_is_run_for_each_sample(
    stochastic_benchmark, scale, sample_count
):
    generator = np.random.default_rng(0)

    def model(observed):
        return np.repeat(observed[:, -1:], 60, axis=1) + scale * generator.normal()

    predicted = call_library(motionboard.predict, stochastic_benchmark, model, "validation")["all"]
    assert len(np.unique(predicted[0, :, 0, 0, 0])) == predicted.shape[1] == sample_count


@pytest.mark.parametrize(
    ("predict_frame", "cause"),
    [
        (lambda x: np.diff(x[:, :, -2:], axis=2), "displacements"),
        (lambda x: 1000 * x[:, :, -1:], "millimetres"),
        (lambda x: x[:, :, -1:, :, [0, 2, 1]], "swapped or mirrored axes"),
    ],
)
def test_format_mistake_of_a_model_is_a_note(synthetic_benchmark, predict_frame, cause):
    note = evaluate(synthetic_benchmark, lambda x: predict_frame(x).repeat(25, 2)).notes[-1]
    assert note.startswith("The site would refuse this model.") and cause in note


def test_dataset_selects_an_action(stochastic_benchmark):
    all_ids = load_dataset(stochastic_benchmark).ids
    expected = [window_id for window_id in all_ids if "Walking" in window_id]
    assert 0 < len(expected) < len(all_ids)
    assert load_dataset(stochastic_benchmark, scene="walking").ids == expected


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (load_dataset, {"split": "val"}, "Expected one of test, train, validation"),
        (load_dataset, {"scene": "beach"}, "Choose from park"),
        (load_dataset, {"full_future": True}, "No window of train.npz is followed by 50 frames"),
        (load_dataset, {"split": "test", "recordings": True}, "no whole recordings"),
        (evaluate, {"model": abs, "split": "train"}, "Expected test or validation"),
        (evaluate, {"model": abs, "batch_size": 0}, "batch_size is 0"),
        (evaluate, {"model": abs, "noise": [4]}, "take no noise"),
        (evaluate, {"model": {}}, "is a dict"),
        (evaluate, {"model": lambda x: (x, x)}, "returned a tuple"),
        (evaluate, {"model": lambda x: x[..., :10, :]}, r"returned \(4, 3, 25, 10, 3\)"),
    ],
)
def test_invalid_arguments_are_explained(tiny_benchmark, function, options, message):
    with pytest.raises(MotionboardError, match=message):
        function(tiny_benchmark, **options)


def test_damaged_cache_is_written_again(tiny_benchmark):
    model = predict_step(tiny_benchmark.protocol)
    expected = evaluate(tiny_benchmark, model)
    assert "gjpe_2s@2000" not in expected.values["all"]
    expected.benchmark.scenes["park"].file.unlink()
    assert evaluate(tiny_benchmark, model).values == expected.values


def test_library_imports_no_torch_and_no_server_package(tiny_benchmark):
    code = (
        "import sys, motionboard as m; home = sys.argv[1]; m.load_dataset('tiny', home=home)[0];"
        "m.evaluate('tiny', lambda x: x, home=home); import motionboard.client.remote_source;"
        "assert not {'torch', 'pydantic', 'sqlalchemy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, tiny_benchmark.directory.parents[1]], check=True)
