"""Training on the presets whose overlapping windows are stored packed."""

import tracemalloc

import numpy as np
import pytest
import torch

from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.importing.clips import Clip, import_clips
from motionboard.evaluator.registry import PROTOCOLS
from motionboard.evaluator.single_person.protocols import H36M_256
from motionboard.evaluator.synthetic.layouts import generate_waves
from motionboard.models.blocks.body import Body
from motionboard.models.inference.torch_predictor import load_predictor
from motionboard.models.registry import MODELS
from motionboard.models.trainer import Trainer
from motionboard.models.training.progress import format_with_unit
from motionboard.models.training.window_data import load_windows, read_scenes
from tests.support.checkpoints import build_seeded_motion, run_predictor

CPU = torch.device("cpu")
TANDEM = MODELS["tandem"]


@pytest.mark.parametrize("preset", ["h36m-8", "somof", "cmu-umpm"])
def test_packed_windows_equal_the_centred_stored_windows(import_preset, preset):
    benchmark = import_preset(preset)
    [scene], [windows] = read_scenes(benchmark, "train"), load_windows(benchmark, CPU)
    rows = np.arange(len(scene))[::-1].copy()
    expected = np.concatenate([scene.observed[rows], scene.future[rows]], axis=-3)
    expected -= benchmark.protocol.compute_centre(scene.observed[rows])
    actual = windows[torch.from_numpy(rows)].numpy()
    assert np.array_equal(actual, benchmark.protocol.to_full_skeleton(expected))


@pytest.mark.parametrize("preset", ["h36m-8", "h36m-all", "amass", "somof", "cmu-umpm"])
def test_tandem_trains_and_its_weights_run(import_preset, preset, tmp_path):
    benchmark = import_preset(preset)
    overrides = {"epochs": 1, "windows_per_epoch": 2, "batch_size": 2}
    trainer = Trainer(TANDEM, TANDEM.merge_hyperparameters(overrides), 10, benchmark, CPU)
    trainer.run(tmp_path / "weights", tmp_path / "state", lambda _: None)
    protocol = PROTOCOLS[{"amass": "3dpw"}.get(preset, preset)]
    predictor = load_predictor(NamedFile("weights", tmp_path / "weights"), "cpu", protocol)
    for scene in benchmark.scenes.values():
        predicted = run_predictor(predictor, scene.observed[:2])
        assert predicted.shape[1:] == (scene.persons, protocol.future, protocol.joints, 3)
        assert np.isfinite(predicted).all()


def test_links_between_trees_keep_their_predicted_length():
    body, motion = Body(H36M_256.skeleton), build_seeded_motion(H36M_256, "windows")
    lengths = body.bones(body.apply_bone_lengths(motion, torch.tensor(0.2)))[0]
    knees, root = [0, 4], 8
    torch.testing.assert_close(lengths[:, knees], body.bones(motion)[0][:, knees])
    assert np.delete(lengths.numpy(), [*knees, root], axis=1) == pytest.approx(0.2, abs=1e-5)


def test_vim_is_reported_in_centimetres():
    assert format_with_unit(PROTOCOLS["somof"].ranking.metric, 500) == "50.0 cm"


def test_memory_is_bounded_and_actions_are_weighted_equally(tmp_path):
    def build_clip(split, group, frame_count, scale=1):
        motion = scale * generate_waves(frame_count, 66, f"{split}{group}".encode())
        motion = motion.reshape(-1, 22, 3).astype(np.float32)
        return Clip(f"{split}-{group}", split, motion, range(frame_count - 74), group=group)

    clips = [build_clip("test", "a", 75), build_clip("train", "a", 6000)]
    clips += [build_clip("validation", "a", 6000, scale=0), build_clip("validation", "b", 75)]
    benchmark = import_clips(H36M_256, clips, tmp_path, "long", sealed=False)
    tracemalloc.start()
    trainer = Trainer(TANDEM, TANDEM.default_hyperparameters, 10, benchmark, CPU)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The windows of either split would take 117 MB.
    assert peak_bytes < 60e6
    assert trainer.progress.validation_windows == 1024
    future = clips[-1].motion[49:]
    distances = np.linalg.norm(future[1:] - future[0], axis=-1) @ H36M_256.skeleton.joint_weights
    expected_mm = 1000 * distances[H36M_256.horizon_frames].mean() / 2
    assert trainer._zero_velocity_mm == pytest.approx(expected_mm, rel=1e-4)
