"""siMLPe, HisRep and LearnTrajDep against their released code, and with their released weights."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.registry import PRESETS, PROTOCOLS
from motionboard.evaluator.results import Batch
from motionboard.evaluator.single_person.protocols import AMASS, H36M_8, H36M_256, H36M_ALL
from motionboard.models.checkpoints.architecture_detection import load_network
from motionboard.models.factory import build_network
from motionboard.models.inference.torch_predictor import load_predictor, run_network
from motionboard.models.registry import MODELS
from motionboard.models.trainer import Trainer
from tests.support import checkpoints
from tests.support.checkpoints import build_seeded_motion, build_seeded_network

# The output and training loss of github.com/wei-mao-2019/HisRepItself at 0451c84, dulucas/siMLPe at
# c92c537 and wei-mao-2019/LearnTrajDep at b81bef9 for the same weights and windows, in eval mode.
RELEASED = json.loads(Path(__file__).with_name("released_single_person.json").read_text())
# What their evaluation scripts give for their own checkpoints.
SCORES = json.loads(Path(__file__).with_name("released_checkpoint_scores.json").read_text())
CPU = torch.device("cpu")


@pytest.mark.parametrize("case", RELEASED)
@torch.no_grad()
def test_output_and_loss_match_released_code(case):
    (model, key), released = case.split("/"), RELEASED[case]
    protocol = PROTOCOLS[key]
    network = build_seeded_network(model, protocol)
    # In slower motion all subsequences are alike, and HisRep's attention has no effect.
    windows = build_seeded_motion(protocol, "windows", 2, max_step=0.1)
    fixed_count = 4 * (protocol is AMASS)
    predicted = run_network(network, windows[:, :50])
    assert predicted.shape == (2, 1, 25, 22, 3)
    assert (predicted[:, 0, :, :fixed_count] == windows[:, 49:50, :fixed_count]).all()
    values = predicted[:, 0, : released["frames"], fixed_count:].flatten()
    sample = values[:: len(values) // 36 * 3 + 1]
    assert sample.tolist() == pytest.approx(released["sample"], abs=2e-5, rel=1e-4)
    loss = network.compute_loss(network.encode(windows[:, : 50 + network.step]))
    assert loss == pytest.approx(released["loss"], rel=1e-4)


def test_short_learntrajdep_continues_from_its_own_output():
    network = build_seeded_network("learntrajdep.short", H36M_256)
    predicted = run_network(network, build_seeded_motion(H36M_256, "windows", 1)[:, :50])[:, 0]
    continued = run_network(network, predicted[:, :10])[:, 0]
    torch.testing.assert_close(continued[:, :15], predicted[:, 10:])


def test_simlpe_reverses_half_of_its_windows():
    torch.manual_seed(0)
    frames = torch.arange(60.0)
    augmented = build_network(MODELS["simlpe"]).augment(frames.expand(1000, 3, 60))
    is_reversed = (augmented == frames.flip(0)).all(dim=(1, 2))
    assert (augmented[~is_reversed] == frames).all()
    assert is_reversed.float().mean() == pytest.approx(0.5, abs=0.05)


def save_legacy_file(path, tensors):
    torch.save({"epoch": 3, "state_dict": tensors}, path, _use_new_zipfile_serialization=False)
    return NamedFile("ckpt_best.pth.tar", path)


def test_old_simlpe_names_are_loaded(tmp_path):
    weights = checkpoints.build_seeded_weights("simlpe", H36M_256)
    old = {
        name.replace("motion_mlp.mlps", "motion_transformer.transformer"): tensor
        for name, tensor in weights.items()
    }
    model, network = load_network(save_legacy_file(tmp_path / "file", old), H36M_8)
    assert model.name == "simlpe"
    torch.testing.assert_close(network.state_dict(), weights, atol=0, rtol=0)


def test_learntrajdep_loads_without_prefix_or_batch_counts(tmp_path):
    weights = checkpoints.build_seeded_weights("learntrajdep.short", H36M_256)
    old = {name.removeprefix("gcn."): tensor for name, tensor in weights.items() if tensor.dim()}
    model, network = load_network(save_legacy_file(tmp_path / "file", old), H36M_ALL)
    assert (model.name, network.protocol) == ("learntrajdep.short", H36M_ALL)
    torch.testing.assert_close(network.state_dict(), weights, atol=0, rtol=0)


def test_amass_weights_run_on_3dpw_only(tmp_path):
    file = save_legacy_file(tmp_path / "file", checkpoints.build_seeded_weights("hisrep", AMASS))
    predictor = load_predictor(file, "cpu", PROTOCOLS["3dpw"])
    assert (predictor.architecture, predictor.run_probe(1).shape) == ("hisrep", (1, 1, 25, 22, 3))
    with pytest.raises(Refusal, match=r"holds hisrep for AMASS .* weights for Human3\.6M"):
        load_network(file, H36M_256)


def test_ten_observed_frames_are_refused_with_the_reason(import_preset):
    assert (
        MODELS["hisrep"]
        .explain_incompatibility(import_preset("h36m-all"))
        .count("Models for Human3.6M need 50 observed frames, not 10.")
        == 1
    )


@pytest.mark.parametrize(
    ("model", "preset", "epoch", "expected"),
    [
        ("hisrep", "h36m-8", 49, 5e-5),
        ("learntrajdep", "h36m-8", 3, 5e-4 * 0.96**2),
        ("simlpe", "h36m-8", 29, 3e-4),
        ("simlpe", "h36m-8", 30, 1e-5),
        ("simlpe", "amass", 99, 3e-4),
        ("simlpe", "amass", 100, 1e-5),
    ],
)
def test_learning_rates_match_released_code(import_preset, model, preset, epoch, expected):
    benchmark = import_preset(preset)
    network = build_network(MODELS[model], protocol=benchmark.protocol)
    [stage] = network.build_training_plan(benchmark, CPU).stages
    assert stage.compute_learning_rate(*stage.parameter_groups, epoch) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "preset"), [("simlpe", "amass"), ("hisrep", "h36m-8"), ("learntrajdep", "h36m-all")]
)
def test_steps_reduce_the_loss(import_preset, monkeypatch, name, preset):
    monkeypatch.setattr("motionboard.models.blocks.graph._STACK_BLOCKS", 1)
    model, benchmark = MODELS[name], import_preset(preset)
    hyperparameters = model.get_hyperparameters(benchmark) | {"batch_size": 4, "dropout": 0}
    # The first steps of siMLPe overshoot at its default rate.
    hyperparameters["learning_rate"] = 1e-6 if name == "simlpe" else 2e-3
    trainer = Trainer(model, hyperparameters, 10, benchmark, CPU)
    monkeypatch.setattr(trainer.network, "augment", lambda trajectories: trajectories)
    batch = trainer.stage.batches.list_batches(0, 0)[0]
    losses = [float(trainer.run_step(batch)) for _ in range(5)]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("case", SCORES, ids=lambda case: case["file"].split("/", 3)[-1])
def test_released_checkpoint_reproduces_its_scores(case, tmp_path):
    variables = "MOTIONBOARD_TEST_CHECKPOINTS", "MOTIONBOARD_TEST_DATASETS"
    if not all(map(os.environ.get, variables)):
        pytest.skip(f"{' or '.join(variables)} is not set")
    repositories, datasets = (Path(os.environ[name]).resolve() for name in variables)
    sources = {f"S5/walking_{take}.txt": f"h36m/S5/walking_{take}.txt" for take in (1, 2)}
    if case["preset"] == "amass":
        sources = {"BMLrub/20/13.npz": "amass/20_13_poses.npz"}
    for name, source in sources.items():
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(datasets / source)
    preset = PRESETS[case["preset"]]
    benchmark = preset.import_dataset(tmp_path / "data", tmp_path, "real", sealed=False)
    [scene], protocol = benchmark.scenes.values(), benchmark.protocol
    predictor = load_predictor(NamedFile("file", repositories / case["file"]), "cpu", protocol)
    rows = np.arange(len(scene))
    batch = Batch(scene, rows, checkpoints.run_predictor(predictor, scene.observed[rows]))
    result = protocol.family.load_scorer().score_batches(benchmark, [batch], screened=True)
    actual = [result.value("mpjpe", ms, case["group"]) for ms in case["horizons_ms"]]
    assert actual == pytest.approx(case["mpjpe"], rel=1e-4)
