"""Resuming and seeding of every `SamplingNetwork`, tested on its small preset."""

import numpy as np
import pytest
import torch

from motionboard.evaluator.formats.npy import NamedFile
from motionboard.models import trainer as trainer_module
from motionboard.models.inference import torch_predictor
from motionboard.models.network import Network
from motionboard.models.registry import MODELS
from motionboard.models.trainer import DivergenceError, Trainer
from motionboard.models.training import pose_prior
from motionboard.models.training.recording_data import RandomBatchSampler
from tests.support.training_only_benchmark import copy_without_test_split

NAMES = "stars", "gsps", "dlow", "divsamp", "belfusion", "humanmac"
SHORT_RUN = {"epochs": 1, "batch_size": 2, "windows_per_epoch": 4}


@pytest.fixture(scope="module")
def training_benchmark(stochastic_benchmark, tmp_path_factory):
    return copy_without_test_split(stochastic_benchmark, tmp_path_factory.mktemp("training"), 1)


def get_short_hyperparameters(model, benchmark):
    hyperparameters = model.get_hyperparameters(benchmark)
    return hyperparameters | {
        key: value
        for key in hyperparameters
        for suffix, value in SHORT_RUN.items()
        if key.endswith(suffix)
    }


@pytest.mark.parametrize("name", NAMES)
def test_model_resumes_in_every_stage_and_samples_by_seed(
    name, training_benchmark, stochastic_benchmark, tmp_path, monkeypatch
):
    monkeypatch.setattr(pose_prior, "_BATCH_SAMPLER", RandomBatchSampler(128, 64))
    model = MODELS[f"{name}.small"]
    hyperparameters = get_short_hyperparameters(model, stochastic_benchmark)

    def train(run, report=lambda _: None):
        trainer = Trainer(model, hyperparameters, 10, training_benchmark, torch.device("cpu"))
        trainer.run(tmp_path / f"{run}.safetensors", tmp_path / run, report)
        file = NamedFile(run, tmp_path / f"{run}.safetensors")
        return trainer.progress, torch_predictor.load_predictor(
            file, "cpu", stochastic_benchmark.protocol
        )

    def stop_in_each_stage(progress):
        if progress.stage_step == 1 and progress.stage not in stopped:
            stopped.append(progress.stage)
            raise KeyboardInterrupt

    progress, uninterrupted = train("uninterrupted")
    stages, stopped = list(range(progress.stage + 1)), []
    for interval in "_REPORT_INTERVAL_S", "_SAVE_INTERVAL_S":
        monkeypatch.setattr(trainer_module, interval, 0)
    for _ in stages:
        with pytest.raises(KeyboardInterrupt):
            train("interrupted", stop_in_each_stage)
    _, resumed = train("interrupted")
    assert (stopped, resumed.architecture) == (stages, model.name)

    observed = stochastic_benchmark.scenes["all"].observed[[0, 1]]
    single = uninterrupted.predict(observed[1:], [[7, 1]])
    assert np.array_equal(resumed.predict(observed[1:], [[7, 1]]), single)
    monkeypatch.setattr(Network, "cpu_batch_bodies", 1000)
    batched = uninterrupted.predict(observed[[0, 1, 1]], [[7, 0], [7, 1], [8, 1]])
    np.testing.assert_allclose(batched[1], single[0], atol=1e-4)
    assert not np.array_equal(batched[2], batched[1])
    assert np.ptp(single[0], axis=0).max() > 0


def test_diverged_pretraining_stage_fails_run(training_benchmark, tmp_path):
    model = MODELS["dlow.small"]
    hyperparameters = get_short_hyperparameters(model, training_benchmark) | {
        "autoencoder_learning_rate": 1
    }
    trainer = Trainer(model, hyperparameters, 10, training_benchmark, torch.device("cpu"))
    with pytest.raises(
        DivergenceError, match=r"of the sampler: the validation error rose.*earlier one"
    ):
        trainer.run(tmp_path / "weights", tmp_path / "state", lambda _: None)
