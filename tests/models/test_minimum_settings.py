"""Training with every hyperparameter at its minimum, and with the smallest possible batch."""

import pytest
import torch

from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.multi_person import MULTI_PERSON
from motionboard.models.checkpoints.architecture_detection import load_network
from motionboard.models.registry import MODELS, TRAINABLE_MODELS
from motionboard.models.settings import SETTINGS
from motionboard.models.trainer import Trainer
from motionboard.models.training import pose_prior
from motionboard.models.training.recording_data import RandomBatchSampler
from motionboard.models.training.window_data import ShuffledBatchSampler, load_windows
from tests.support.training_only_benchmark import copy_without_test_split

CPU = torch.device("cpu")
MULTI = {
    m.network: name
    for name, m in TRAINABLE_MODELS.items()
    if MULTI_PERSON in m.hyperparameters_by_protocol
}
SMALL = [
    name for name in TRAINABLE_MODELS if name.endswith(".small") and name not in MULTI.values()
]


@pytest.fixture(scope="module")
def training_benchmark(stochastic_benchmark, tmp_path_factory):
    return copy_without_test_split(stochastic_benchmark, tmp_path_factory.mktemp("training"), 1)


def get_minimum_hyperparameters(model):
    return model.merge_hyperparameters(
        {name: SETTINGS[name].minimum for name in model.default_hyperparameters}
    )


@pytest.mark.parametrize("name", [*SMALL, "tandem.stochastic"])
def test_run_with_minimum_hyperparameters_finishes(name, training_benchmark, tmp_path, monkeypatch):
    monkeypatch.setattr(pose_prior, "_BATCH_SAMPLER", RandomBatchSampler(128, 64))
    model, weights = MODELS[name], tmp_path / "weights"
    trainer = Trainer(model, get_minimum_hyperparameters(model), 10, training_benchmark, CPU)
    trainer.run(weights, tmp_path / "state", lambda _: None)
    assert load_network(NamedFile(name, weights))[0] is model


@pytest.mark.parametrize("name", MULTI.values())
def test_batch_of_one_window_and_one_person_trains(name, tiny_benchmark):
    trainer = Trainer(MODELS[name], MODELS[name].default_hyperparameters, 10, tiny_benchmark, CPU)
    [batch] = ShuffledBatchSampler([load_windows(tiny_benchmark, CPU)[0][:1, :1]], 32).list_batches(
        0, 0
    )
    assert trainer.run_step(batch).isfinite()
    assert all(weight.isfinite().all() for weight in trainer.network.parameters())
