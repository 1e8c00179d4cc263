"""Tandem's equivariance on any skeleton, its augmentation and optimizer, and its training."""

import math
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import motionboard
from motionboard.evaluator.custom.importer import import_custom
from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.formats.prediction_sources import list_named_files
from motionboard.evaluator.multi_person import MULTI_PERSON, SKELETON, build_multi_person_protocol
from motionboard.evaluator.single_person.protocols import H36M_256
from motionboard.evaluator.skeleton import Joint, Skeleton
from motionboard.evaluator.stochastic.presets import H36M
from motionboard.models import trainer as trainer_module
from motionboard.models.blocks import augmentation
from motionboard.models.blocks.body import Body
from motionboard.models.factory import build_network
from motionboard.models.inference.predictor import generate_random_windows, roll_out
from motionboard.models.inference.torch_predictor import (
    NetworkPredictor,
    load_predictor,
    run_network,
)
from motionboard.models.registry import MODELS
from motionboard.models.trainer import StateMismatchError, Trainer
from motionboard.models.training.muon import Muon
from motionboard.models.training.stages import ParameterGroup
from motionboard.models.training.validation import Validation
from motionboard.models.training.window_data import FixedLengthBatchSampler, ShuffledBatchSampler
from tests.support import checkpoints
from tests.support.custom_datasets import write_dataset

CPU = torch.device("cpu")
TANDEM = MODELS["tandem"]


def build_custom_protocol(joints, rate, observed, future):
    """Return a protocol with a random skeleton that has no left or right and a leaf as root."""
    generator = np.random.default_rng(joints)
    tree = [
        Joint(f"j{n}", int(generator.integers(n)) if n else -1, generator.random(2))
        for n in range(joints)
    ]
    windows = {"rate": rate, "observed": observed, "future": future, "step": future}
    return build_multi_person_protocol(
        Skeleton(tuple(tree), joints - 1), **windows, horizons_ms=(1000,)
    )


PROTOCOLS = [MULTI_PERSON, build_custom_protocol(2, 2, 3, 3), build_custom_protocol(31, 60, 40, 90)]
given_scenes = given(
    protocol=st.sampled_from(PROTOCOLS), persons=st.integers(1, 7), seed=st.integers(0, 2**31)
)
few_examples = settings(max_examples=15)


@cache
def get_network(protocol):
    """Return a network with a random output layer. A zero one would pass every test."""
    torch.manual_seed(0)
    built = build_network(TANDEM, protocol=protocol)
    torch.nn.init.normal_(built.output.weight, std=0.1)
    return built


def predict(protocol, observed):
    return run_network(get_network(protocol), torch.tensor(observed, dtype=torch.float32)).numpy()


def generate_scene(protocol, persons, seed):
    observed = generate_random_windows(protocol, 2, persons)
    return observed + 0.01 * np.random.default_rng(seed).standard_normal(observed.shape)


def compute_bone_lengths(protocol, motion):
    joints, parents = np.transpose(protocol.skeleton.bones)
    return np.linalg.norm(motion[..., joints, :] - motion[..., parents, :], axis=-1)


def assert_close(first, second):
    np.testing.assert_allclose(first, second, atol=1e-3)


@few_examples
@given_scenes
def test_prediction_is_translation_equivariant(protocol, persons, seed):
    observed = generate_scene(protocol, persons, seed)
    shift = [*np.random.default_rng(seed).uniform(-5, 5, 2), 0]
    assert_close(predict(protocol, observed + shift), predict(protocol, observed) + shift)


@few_examples
@given_scenes
def test_prediction_is_rotation_equivariant(protocol, persons, seed):
    observed, cos, sin = generate_scene(protocol, persons, seed), math.cos(seed), math.sin(seed)
    rotation = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    assert_close(predict(protocol, observed @ rotation), predict(protocol, observed) @ rotation)


@few_examples
@given_scenes
def test_prediction_is_permutation_equivariant(protocol, persons, seed):
    observed = generate_scene(protocol, persons, seed)
    order = np.random.default_rng(seed).permutation(persons)
    assert_close(predict(protocol, observed[:, order]), predict(protocol, observed)[:, order])
    assert_close(predict(protocol, observed[1:]), predict(protocol, observed)[1:])


@few_examples
@given_scenes
def test_rollout_preserves_bone_lengths(protocol, persons, seed):
    observed = generate_scene(protocol, persons, seed).astype(np.float32)
    predictor = NetworkPredictor("tandem", get_network(protocol), protocol, CPU)
    lengths = compute_bone_lengths(
        protocol, roll_out(predictor, observed, [[0]] * 2, 2 * protocol.step)
    )
    assert_close(lengths - compute_bone_lengths(protocol, observed[:, :, -1:]), 0)


def test_prediction_is_mirror_equivariant():
    def mirror(motion):
        indices = [0, 1, 5, 6, 7, 2, 3, 4, 8, 9, 10, 11, 15, 16, 17, 12, 13, 14]
        return motion[..., indices, :] * (1, -1, 1)

    observed = generate_scene(MULTI_PERSON, 3, 0)
    assert_close(predict(MULTI_PERSON, mirror(observed)), mirror(predict(MULTI_PERSON, observed)))


@pytest.mark.parametrize(
    ("names", "parents", "mirror_indices"),
    [
        ("hip LEye LToe RToe REye", [-1, 0, 0, 0, 0], [0, 4, 3, 2, 1]),
        ("hip knee_l foot_l knee_r foot_r", [-1, 0, 1, 0, 3], [0, 3, 4, 1, 2]),
        ("hip knee_l foot_l knee_r foot_r", [-1, 0, 1, 0, 0], None),
        ("hip left_hand right_foot", [-1, 0, 0], None),
        ("a b c", [-1, 0, 0], None),
    ],
)
def test_mirror_indices_require_symmetric_skeleton(names, parents, mirror_indices):
    joints = tuple(Joint(*item, (0, 0)) for item in zip(names.split(), parents, strict=True))
    assert Skeleton(joints, 0).mirror_indices == mirror_indices


def test_each_person_is_predicted_alone():
    pair = generate_scene(MULTI_PERSON, 1, 0) + np.array([0, 0.7])[:, None, None, None] * (1, 0, 0)
    assert_close(predict(MULTI_PERSON, pair)[:, :1], predict(MULTI_PERSON, pair[:, :1]))


def test_single_person_prediction_averages_two_members_and_reads_two_seconds():
    torch.manual_seed(0)
    network = build_network(TANDEM, protocol=H36M_256)
    observed = torch.tensor(generate_random_windows(H36M_256, 1, 1))
    predictions = [run_network(network, observed)]
    for member in network, *network.other_members:
        torch.nn.init.normal_(member.output.weight, std=0.1)
        predictions.append(run_network(network, observed))
    observed[:, 0] += 0.1
    predictions.append(run_network(network, observed))
    assert len(predictions) == 4
    assert all((first - second).abs().max() > 1e-3 for first, second in pairwise(predictions))


def test_fixed_pelvis_augmentation_keeps_bone_lengths(monkeypatch):
    monkeypatch.setattr(augmentation, "_AMPLITUDE_RANGE", 0)
    torch.manual_seed(0)
    body, pose = Body(H36M_256.skeleton), checkpoints.build_seeded_motion(H36M_256, "windows")[0]
    pose = (pose + body.mirror_motion(pose)) / 2
    windows = pose.expand(50, 1, 6, -1, -1)
    motion = augmentation.augment_scenes(windows, 4, body, 0.1, has_fixed_pelvis=True)
    assert (body.bones(motion)[0] - body.bones(pose)[0]).abs().max() < 2e-3
    assert (motion - pose).norm(dim=-1).mean() > 0.02


def test_degenerate_pose_gives_finite_prediction():
    assert np.isfinite(predict(MULTI_PERSON, np.zeros((1, 2, 25, 18, 3)))).all()


def test_parameter_count_is_below_one_million_for_any_skeleton():
    for protocol in (
        MULTI_PERSON,
        *(build_custom_protocol(n, 500, 2000, 2000) for n in (64, 143, 200)),
    ):
        assert sum(weight.numel() for weight in get_network(protocol).parameters()) <= 10**6


def test_augmentation_keeps_persons_synchronized(monkeypatch):
    torch.manual_seed(0)
    for constant in "_SCALE_RANGE", "_AMPLITUDE_RANGE":
        monkeypatch.setattr(augmentation, constant, 0)
    frame_indices = torch.arange(50.0).view(1, 1, 50, 1, 1).expand(500, 2, 50, 18, 3)
    times = augmentation.augment_scenes(frame_indices.contiguous(), 37, Body(SKELETON))[
        ..., SKELETON.root, 2
    ]
    torch.testing.assert_close(times[:, 0], times[:, 1])
    speeds = times[:, 0, 2:-2].diff()
    assert speeds.std(dim=1).max() < 1e-3
    assert (speeds.abs().min(), speeds.abs().max()) == pytest.approx((0.8, 1.2), abs=0.01)
    assert (speeds < 0).float().mean() == pytest.approx(0.2, abs=0.05)


def test_fixed_length_epochs_cycle_through_all_windows():
    batches = FixedLengthBatchSampler(
        ShuffledBatchSampler([torch.zeros(6, 1, 1), torch.zeros(4, 2, 1)], 2), 3
    )
    sampled = [batch for epoch in range(5) for batch in batches.list_batches(0, epoch)]
    rows = sorted((batch.group.shape[1], int(row)) for batch in sampled for row in batch.rows)
    assert rows == sorted(3 * [*((1, n) for n in range(6)), *((2, n) for n in range(4))])


def test_muon_matches_torch_muon():
    torch.manual_seed(0)
    module, reference = torch.nn.Linear(8, 24), torch.nn.Linear(8, 24)
    reference.load_state_dict(module.state_dict())
    optimizers = [
        Muon([ParameterGroup(module, 1e-3, 0.1)], [module]),
        torch.optim.Muon([reference.weight], adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([reference.bias], betas=(0.9, 0.99), weight_decay=0.1),
    ]
    for inputs, gradients in zip(torch.randn(5, 30, 8), torch.randn(5, 30, 24), strict=True):
        (gradients * (module(inputs) + reference(inputs))).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    # Each weight has moved by about 1e-3, and torch's steps are rounded to bfloat16.
    torch.testing.assert_close(module.state_dict(), reference.state_dict(), atol=4e-5, rtol=0)


@pytest.fixture(scope="module")
def custom_benchmark(tmp_path_factory):
    directory = write_dataset(tmp_path_factory.mktemp("duets"))
    return import_custom(directory, directory / "home", "duets")


def train(benchmark, directory, report=lambda _: None, **overrides):
    hyperparameters = TANDEM.merge_hyperparameters({"batch_size": 8} | overrides)
    (trainer := Trainer(TANDEM, hyperparameters, 10, benchmark, CPU)).run(
        directory / "weights", directory / "state", report
    )
    return trainer


def test_huge_declared_skeleton_is_rejected_by_shape():
    huge = torch.zeros(1, 1).expand(10**6, 10**6)
    assert "another skeleton" in build_network(TANDEM).describe_mismatch({"trained_for": huge})


def test_tandem_learns_custom_skeleton_and_rejects_other_protocols(custom_benchmark, tmp_path):
    untrained = Trainer(
        TANDEM, TANDEM.default_hyperparameters, 10, custom_benchmark, CPU
    ).compute_validation_mm()
    trained = train(custom_benchmark, tmp_path, epochs=4, windows_per_epoch=200)
    file, protocol = NamedFile("w", tmp_path / "weights"), custom_benchmark.protocol
    loaded = load_predictor(file, "cpu", protocol)
    error = Validation(custom_benchmark, trained.stage, CPU).compute_error_mm(
        lambda observed: torch.from_numpy(checkpoints.run_predictor(loaded, observed.numpy()))
    )
    assert loaded.architecture == "tandem"
    assert error == pytest.approx(min(item["validation_mm"] for item in trained.progress.history))
    assert error < 0.85 * untrained
    rerooted = replace(protocol, skeleton=replace(protocol.skeleton, root=7))
    for other, cause in [
        (MULTI_PERSON, f"another skeleton, of {protocol.joints} joints"),
        (rerooted, "another skeleton"),
        (replace(protocol, frame_ms=70), f"for {protocol.rate:g} frames a second, reading"),
    ]:
        with pytest.raises(Refusal, match=cause):
            load_predictor(file, "cpu", other)
    with pytest.raises(Refusal, match=r"holds tandem for .* Human3.6M \(stochastic"):
        load_predictor(file, "cpu", H36M)


def test_resumed_run_matches_uninterrupted_run(tiny_benchmark, tmp_path, monkeypatch):
    def interrupt_mid_epoch(progress):
        if progress.step == 3:
            raise KeyboardInterrupt

    for interval in "_REPORT_INTERVAL_S", "_SAVE_INTERVAL_S":
        monkeypatch.setattr(trainer_module, interval, 0)
    (interrupted := tmp_path / "interrupted").mkdir()
    with pytest.raises(KeyboardInterrupt):
        train(tiny_benchmark, interrupted, interrupt_mid_epoch, epochs=3, windows_per_epoch=16)
    uninterrupted, resumed = (
        train(tiny_benchmark, f, epochs=3, windows_per_epoch=16) for f in (tmp_path, interrupted)
    )
    torch.testing.assert_close(
        *(item.network.state_dict() for item in (uninterrupted, resumed)), atol=0, rtol=0
    )


def test_resume_file_with_other_layers_is_refused(tiny_benchmark, tmp_path):
    train(tiny_benchmark, tmp_path, epochs=1, windows_per_epoch=8)
    state = torch.load(tmp_path / "state")
    state["trained"]["0.interaction.norm.weight"] = torch.ones(128)
    torch.save(state, tmp_path / "state")
    with pytest.raises(StateMismatchError, match="another model"):
        train(tiny_benchmark, tmp_path, epochs=1, windows_per_epoch=8)


def test_tandem_exports_one_graph_for_any_person_count(tmp_path, monkeypatch):
    # Export time is proportional to the layer count.
    monkeypatch.setattr(module := get_network(MULTI_PERSON), "blocks", module.blocks[:2])
    [path] = motionboard.export_onnx(module, tmp_path / "tandem.onnx")
    observed = generate_scene(MULTI_PERSON, 4, 0).astype(np.float32)
    assert_close(
        checkpoints.run_predictor(
            checkpoints.load_onnx_predictor(list_named_files(path)), observed
        ),
        predict(MULTI_PERSON, observed),
    )
