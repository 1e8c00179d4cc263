"""Tiny runs of the trainer itself."""

import shutil

import numpy as np
import pytest
import safetensors
import torch

from motionboard import MotionboardError
from motionboard.evaluator.benchmark import get_benchmark_directory, open_benchmark
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.multi_person import MULTI_PERSON
from motionboard.models import trainer as trainer_module
from motionboard.models.baselines import mrt
from motionboard.models.checkpoints.architecture_detection import load_network
from motionboard.models.registry import MODELS, list_compatible_models
from motionboard.models.run_config import parse_run_config
from motionboard.models.trainer import DivergenceError, StateMismatchError, Trainer
from motionboard.models.training.window_data import ShuffledBatchSampler, load_windows

CPU = torch.device("cpu")


def build_trainer(benchmark, model="mrt", seed=10, **overrides):
    hyperparameters = MODELS[model].merge_hyperparameters(
        {"batch_size": 2, "epochs": 2} | overrides
    )
    return Trainer(MODELS[model], hyperparameters, seed, benchmark, CPU)


def train(benchmark, directory, *, report=lambda _: None, **settings):
    directory.mkdir(exist_ok=True)
    (run := build_trainer(benchmark, **settings)).run(
        directory / "weights", directory / "state", report
    )
    return run.progress, safetensors.torch.load_file(directory / "weights")


@pytest.fixture
def one_layer_mrt(monkeypatch):
    """Make MRT shallow, for the tests of the trainer that any network can serve."""
    monkeypatch.setattr(mrt, "_LAYERS", 1)


def are_equal(first, second):
    return all(torch.equal(tensor, second[name]) for name, tensor in first.items())


@pytest.mark.parametrize(
    "model", [n for n in list_compatible_models(MULTI_PERSON) if "tandem" not in n]
)
def test_each_model_reduces_its_loss(tiny_benchmark, model):
    run = build_trainer(
        tiny_benchmark, model, learning_rate=3e-5 if model == "hri" else 2e-3, dropout=0
    )
    if model == "hri":
        # Five autoregressive passes of a random graph network need too many steps to converge.
        for parameter in run.network.gcn.gc7.weight, run.network.gcn.gc7.bias:
            parameter.data.zero_()
    batch = ShuffledBatchSampler(load_windows(tiny_benchmark, CPU), 2).list_batches(0, 0)[0]
    losses = [float(run.run_step(batch)) for _ in range(10)]
    assert losses[-1] < 0.95 * losses[0]


def test_mixed_precision_applies_only_to_training(tiny_benchmark, monkeypatch):
    def run_first_step(bfloat16):
        monkeypatch.setattr(trainer_module, "has_bfloat16", lambda _: bfloat16)
        run = build_trainer(tiny_benchmark, model, dropout=0)
        error = run.compute_validation_mm()
        return error, float(run.run_step(batch))

    batch = ShuffledBatchSampler(load_windows(tiny_benchmark, CPU), 1).list_batches(0, 0)[0]
    for model in "mrt", "socialtgcn", "socialtgcn.paper", "tbiformer":  # noqa: B007
        (error, loss), (same_error, mixed_loss) = run_first_step(False), run_first_step(True)
        assert same_error == error
        assert mixed_loss == pytest.approx(loss, rel=0.02)
    assert mixed_loss != loss


@pytest.mark.usefixtures("one_layer_mrt")
def test_best_epoch_is_saved_without_reading_test_split(tiny_benchmark, tmp_path):
    directory = shutil.copytree(tiny_benchmark.directory, get_benchmark_directory(tmp_path, "tiny"))
    benchmark = open_benchmark(tmp_path, "tiny")
    shutil.rmtree(directory / "windows")
    for file in [*directory.glob("test*"), directory / "sample.npz"]:
        file.unlink()
    progress, _ = train(benchmark, tmp_path, epochs=5, learning_rate=1e-3)
    errors = [epoch["validation_mm"] for epoch in progress.history]
    assert progress.best_epoch == 1 + np.argmin(errors) < 5
    restored = build_trainer(benchmark)
    _, restored.network = load_network(NamedFile("weights", tmp_path / "weights"))
    assert restored.compute_validation_mm() == pytest.approx(min(errors))


@pytest.mark.usefixtures("one_layer_mrt")
def test_resumed_run_matches_uninterrupted_run(tiny_benchmark, tmp_path, monkeypatch):
    uninterrupted, weights = train(tiny_benchmark, tmp_path / "uninterrupted")
    for interval in "_REPORT_INTERVAL_S", "_SAVE_INTERVAL_S":
        monkeypatch.setattr(trainer_module, interval, 0)

    def interrupt_mid_epoch(progress):
        if progress.step == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(tiny_benchmark, tmp_path / "interrupted", report=interrupt_mid_epoch)
    steps = []
    resumed, restored = train(
        tiny_benchmark, tmp_path / "interrupted", report=lambda now: steps.append(now.step)
    )
    assert sorted(set(steps)) == [3, 4]
    assert resumed.history == uninterrupted.history
    assert resumed.losses == uninterrupted.losses
    assert are_equal(weights, restored)
    with pytest.raises(StateMismatchError):
        train(tiny_benchmark, tmp_path / "interrupted", seed=11)
    assert not are_equal(weights, train(tiny_benchmark, tmp_path / "other", seed=11)[1])


@pytest.mark.parametrize(
    ("model", "rate", "symptom"),
    [("mrt", 1e6, "NaN or infinite"), ("mrt", 0.05, "error rose"), ("socialtgcn", 1, "error rose")],
)
def test_diverged_run_writes_no_weights(tiny_benchmark, tmp_path, model, rate, symptom):
    with pytest.raises(DivergenceError, match=symptom):
        train(tiny_benchmark, tmp_path, model=model, learning_rate=rate)
    assert not (tmp_path / "weights").exists()


@pytest.mark.parametrize("model", ["hri", "socialtgcn"])
def test_first_epoch_is_not_reported_as_diverged(tiny_benchmark, tmp_path, model):
    progress, _ = train(tiny_benchmark, tmp_path, model=model, epochs=1)
    assert progress.best_epoch == 1


def test_training_windows_are_centred_on_observed_frames(synthetic_benchmark):
    for scene in load_windows(synthetic_benchmark, CPU):
        assert scene[:, :, :25, :, :2].mean(dim=(1, 2, 3)).abs().max() < 1e-5


def test_batches_have_one_person_count_and_no_duplicates():
    scenes = [torch.arange(n * p).view(n, p) + 100 * n for n, p in ((11, 3), (2, 6))]
    batches = [batch.get_windows() for batch in ShuffledBatchSampler(scenes, 4).list_batches(0, 0)]
    assert sorted(batch.shape for batch in batches) == [(2, 6), (4, 3), (4, 3)]
    assert len(torch.cat([batch.flatten() for batch in batches]).unique()) == 36


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("socialgcn", {}, []), "There is no model"),
        (("zero-velocity", {}, []), "nothing to train"),
        (("hri", {"pose_loss_weight": 1}, []), "has no setting 'pose_loss_weight'"),
        (("hri", {"epochs": 0}, []), "epochs must be a whole number from 1"),
        (("hri", {"epochs": "1.5"}, []), "whole number"),
        (("hri", {"learning_rate": "nan"}, []), "learning_rate must be a number"),
        (("hri", {}, [1, 1]), "distinct seeds"),
        (("hri", {}, range(11)), "up to 10 distinct seeds"),
        (("hri", {}, [-1]), "A seed must be"),
    ],
)
def test_invalid_run_config_error_names_cause(arguments, cause):
    with pytest.raises(MotionboardError, match=cause):
        parse_run_config(*arguments)
