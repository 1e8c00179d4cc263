"""The stochastic Tandem's equivariance, its training examples, and training on any skeleton."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from motionboard.evaluator.custom.importer import import_custom
from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.stochastic.metrics import compute_diversity
from motionboard.evaluator.stochastic.presets import H36M, HUMANEVA
from motionboard.evaluator.stochastic.recordings import PoseRecording
from motionboard.models.baselines import tandem_examples
from motionboard.models.blocks.bones import Bones
from motionboard.models.factory import build_network
from motionboard.models.inference.predictor import generate_random_windows
from motionboard.models.inference.torch_predictor import load_predictor, run_network
from motionboard.models.registry import MODELS
from motionboard.models.trainer import Trainer
from motionboard.models.training import resampled_recordings
from tests.support.custom_datasets import STOCHASTIC_TOML, write_dataset

CPU = torch.device("cpu")
MODEL = MODELS["tandem.stochastic"]
NECK_ROOTED = replace(HUMANEVA, skeleton=replace(HUMANEVA.skeleton, root=1))


@pytest.mark.parametrize("protocol", [H36M, NECK_ROOTED], ids=["h36m", "neck-rooted"])
def test_samples_keep_bone_lengths_and_rotate_with_the_input(protocol):
    torch.manual_seed(0)
    network, bones = build_network(MODEL, protocol=protocol).eval(), Bones(protocol.skeleton)
    observed = torch.tensor(generate_random_windows(protocol, 2, 1))
    cos, sin = math.cos(2), math.sin(2)
    rotation = torch.tensor([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    samples = run_network(network, observed)
    assert samples.shape == (2, 50, protocol.future, protocol.joints, 3)
    assert samples.std(dim=1).mean() > 1e-4
    rotated = run_network(network, observed @ rotation)
    torch.testing.assert_close(rotated, samples @ rotation, atol=1e-4, rtol=0)
    assert (bones(samples)[0] - bones(observed[:, None, -1:])[0]).abs().max() < 1e-5


def test_resampled_windows_stay_within_one_recording(stochastic_benchmark, monkeypatch):
    def build_ramp(first, frame_count):
        values = np.arange(first, first + frame_count, dtype=np.float32)
        return PoseRecording("S1", "ramp", np.tile(values[:, None, None], (1, 14, 3)))

    recordings = [build_ramp(0, 75), build_ramp(1000, 74), build_ramp(2000, 300)]
    monkeypatch.setattr(resampled_recordings, "load_training_recordings", lambda _: recordings)
    torch.manual_seed(0)
    sampler = resampled_recordings.ResampledRecordings(stochastic_benchmark, CPU)
    times = sampler.sample_motion(500, torch.tensor([0, 37, 74]), reversible=True)[:, 0, :, 1, 0]
    is_first = times[:, 0] < 1000
    assert is_first.float().mean() == pytest.approx(31 / (31 + 256), abs=0.04)
    assert 0 <= times[is_first].min() <= times[is_first].max() <= 74.001
    assert 2000 <= times[~is_first].min() <= times[~is_first].max() <= 2299.001
    speeds = times.diff().abs() / 37
    assert (speeds.min(), speeds.max()) == pytest.approx((0.8, 1.2), abs=0.01)


def test_target_diversity_is_the_apd_of_a_window_and_its_neighbours():
    torch.manual_seed(0)
    # Frames are the last observed one, three random ones and the last future one.
    ends, candidates = torch.randn(2, 1, 5, 4, 3), torch.randn(12, 1, 5, 4, 3)
    candidates[:3, :, 0] = ends[0, :, 0] + 0.1
    diversity = tandem_examples._compute_diversity(
        ends, *tandem_examples._sample_neighbours(ends, candidates)
    )
    expected = compute_diversity(torch.cat([ends[:1], candidates[:3]])[:, 0, 1:-1].numpy())
    assert diversity.tolist() == pytest.approx([expected, 0])


def test_learns_custom_skeleton_and_saves_its_last_epoch(tmp_path):
    directory = write_dataset(tmp_path / "solo", STOCHASTIC_TOML)
    benchmark = import_custom(directory, tmp_path / "home", "solo")
    overrides = {"epochs": 5, "windows_per_epoch": 80, "batch_size": 8}
    trainer = Trainer(MODEL, MODEL.merge_hyperparameters(overrides), 10, benchmark, CPU)
    untrained_mm = trainer.compute_validation_mm()
    trainer.progress.history.append({"epoch": 0, "loss": 0, "validation_mm": 0})
    trainer.run(tmp_path / "weights", tmp_path / "state", lambda _: None)
    assert trainer.progress.best_epoch == 5
    assert trainer.compute_validation_mm() < 0.95 * untrained_mm

    file = NamedFile("weights", tmp_path / "weights")
    predictor = load_predictor(file, "cpu", benchmark.protocol)
    observed = next(iter(benchmark.scenes.values())).observed[:2]
    expected = run_network(trainer.network.eval(), torch.tensor(observed)).numpy()
    assert predictor.architecture == "tandem.stochastic"
    np.testing.assert_allclose(predictor.predict(observed, [[0], [1]]), expected, atol=1e-6)
    with pytest.raises(Refusal, match=r"another skeleton.* 14 joints and the root"):
        load_predictor(file, "cpu", HUMANEVA)
