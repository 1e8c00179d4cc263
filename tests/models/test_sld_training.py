"""Training in stages, on the stochastic protocol."""

from functools import cache

import numpy as np
import pytest
import safetensors.torch
import torch
from sqlalchemy import update

from motionboard import MotionboardError
from motionboard.evaluator.custom.importer import import_custom
from motionboard.evaluator.stochastic.training_recordings import load_training_recordings
from motionboard.models import trainer as trainer_module
from motionboard.models.baselines.sld import SLD, Sizes
from motionboard.models.baselines.sld_ablations import PrincipalAxes
from motionboard.models.blocks.bones import Bones
from motionboard.models.registry import MODELS
from motionboard.models.run_config import parse_run_config
from motionboard.models.trainer import Trainer
from motionboard.models.training import pose_prior
from motionboard.models.training.recording_data import (
    RandomBatchSampler,
    RecordingDataset,
)
from motionboard.store.tables import Run
from motionboard.store.training.reports import estimate_progress
from tests.support.training_only_benchmark import copy_without_test_split

CPU = torch.device("cpu")
SHORT_RUN = {"epochs": 2, "prior_epochs": 2, "batch_size": 2, "windows_per_epoch": 4}


@pytest.fixture
def build_trainer(stochastic_benchmark, tmp_path, monkeypatch):
    """Return a factory of trainers for a tiny SLD, on a benchmark without a test split."""
    monkeypatch.setattr(SLD, "sizes", Sizes(8, 4, 2, (4, 4, 8)))
    monkeypatch.setattr(pose_prior, "_BATCH_SAMPLER", RandomBatchSampler(128, 64))
    training_benchmark = copy_without_test_split(stochastic_benchmark, tmp_path, 3)

    def build(model, **overrides):
        hyperparameters = parse_run_config(model, SHORT_RUN | overrides, []).get_hyperparameters(
            stochastic_benchmark
        )
        return Trainer(MODELS[model], hyperparameters, 10, training_benchmark, CPU)

    return build


def train(run, directory, report=lambda _: None):
    directory.mkdir(exist_ok=True)
    run.run(directory / "weights", directory / "state", report)
    return safetensors.torch.load_file(directory / "weights")


@pytest.mark.parametrize("model", ["sld", "sld.mlp"])
def test_sld_learns_and_is_validated_by_ade(
    build_trainer, model, stochastic_benchmark, monkeypatch
):
    # Every step gets the first batch.
    monkeypatch.setattr(
        RecordingDataset, "sample_examples", cache(RecordingDataset.sample_examples)
    )
    run = build_trainer(model, prior_weight=0, learning_rate=0.02, dropout=0, epochs=100)
    assert run.progress.preparations == []
    losses = [float(run.run_step(0)) for _ in range(6)]
    assert losses[-1] < 0.8 * losses[0]
    with np.load(stochastic_benchmark.get_download_path("validation")) as arrays, torch.no_grad():
        samples = run.network.eval()(torch.from_numpy(arrays["all"][:3]))
        errors = (samples - torch.from_numpy(arrays["all.future"][:3, None])).flatten(3).norm(dim=3)
    ade = float(errors.mean(dim=2).amin(dim=1).mean())
    assert run.compute_validation_mm() == pytest.approx(1000 * ade, rel=1e-5)


def test_run_resumes_within_and_between_stages(build_trainer, tmp_path, monkeypatch):
    uninterrupted, reached = build_trainer("sld.pca", autoencoder_epochs=1), []
    weights = train(uninterrupted, tmp_path / "uninterrupted")
    for interval in "_REPORT_INTERVAL_S", "_SAVE_INTERVAL_S":
        monkeypatch.setattr(trainer_module, interval, 0)
    stops = [(0, 1), (1, 0), (1, 3), (2, 0), (2, 3)]

    def report(progress):
        reached.append((progress.stage, progress.stage_step))
        if reached[-1] in stops and reached.count(reached[-1]) == 1:
            raise KeyboardInterrupt

    for _ in stops:
        with pytest.raises(KeyboardInterrupt):
            train(build_trainer("sld.pca", autoencoder_epochs=1), tmp_path / "interrupted", report)
    resumed_weights = train(
        resumed := build_trainer("sld.pca", autoencoder_epochs=1), tmp_path / "interrupted", report
    )
    assert reached == sorted(reached)
    assert resumed.progress.preparations == uninterrupted.progress.preparations
    assert resumed.progress.history == uninterrupted.progress.history
    assert all(torch.equal(tensor, resumed_weights[name]) for name, tensor in weights.items())


def test_stage_updates_only_its_own_modules(build_trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(pose_prior, "_BATCH_SAMPLER", RandomBatchSampler(30 * 64, 64))
    run, at_start = build_trainer("sld.pca", autoencoder_epochs=1), {}

    def report(progress):
        now = {name: tensor.clone() for name, tensor in run.network.state_dict().items()}
        at_start.setdefault(progress.stage, now)

    def list_changed_modules(first, second):
        return {name.split(".")[0] for name in first if not torch.equal(first[name], second[name])}

    last = train(run, tmp_path / "run", report)
    autoencoder = {"st_gcnns_encoder_past_motion", "st_gcnns_decoder", "direction"}
    assert list_changed_modules(at_start[0], at_start[1]) == autoencoder
    assert list_changed_modules(at_start[1], at_start[2]) == set()
    assert list_changed_modules(at_start[2], last) == {
        "anchor_input",
        "st_gcnns_compress",
        "down_fc",
    }
    first, final = run.progress.preparations[1]["losses"]
    assert final < 0.8 * first


def test_learning_rate_decays_after_a_fifth_of_epochs(build_trainer):
    stage = build_trainer("sld", prior_weight=0, epochs=500).stage
    factors = [
        1000 * stage.compute_learning_rate(stage.parameter_groups[0], epoch)
        for epoch in (0, 100, 101, 499)
    ]
    assert factors == pytest.approx([1, 1, 400 / 401, 2 / 401])


def test_principal_axes_have_largest_variance():
    codes = torch.ones(4, 256)
    codes[:, 5], codes[:, 9] = torch.tensor([3, -3, 3, -3]), torch.tensor([2, 2, -2, -2])
    (latent := PrincipalAxes(1)).fit(codes)
    assert latent(torch.ones(1)).abs()[[0, 5, 9]].tolist() == pytest.approx([1, 3, 0], abs=1e-5)


def test_neighbour_futures_follow_similar_training_pose(stochastic_benchmark):
    bones = Bones(stochastic_benchmark.protocol.skeleton)
    recordings = [
        torch.from_numpy(recording.poses)
        for recording in load_training_recordings(stochastic_benchmark)
    ]
    windows = torch.cat(
        [recording.unfold(0, 75, 15).permute(0, 3, 1, 2) for recording in recordings]
    )
    directions = bones(windows)[1]
    torch.manual_seed(0)
    examples = RecordingDataset(stochastic_benchmark, CPU).sample_examples(6)
    assert examples.is_other.sum() > 6
    for observed, future, others, is_other in zip(*examples, strict=True):
        for other in others[is_other]:
            lengths, other_directions = bones(other)
            distance, source = (
                (directions[:, 15:] - other_directions).flatten(1).norm(dim=1).min(dim=0)
            )
            assert distance < 1e-3
            torch.testing.assert_close(lengths, bones(observed[[0] * 60])[0])
            assert (
                bones.build_pose(lengths[0], directions[source, 14]) - observed[-1]
            ).norm() < 0.52
            assert (other - future).flatten(1).norm(dim=1).mean() >= 0.01


def test_neighbour_count_equals_exhaustive_search(stochastic_benchmark):
    bones = Bones(stochastic_benchmark.protocol.skeleton)
    dataset = RecordingDataset(stochastic_benchmark, CPU)
    recordings = load_training_recordings(stochastic_benchmark)
    directions = bones(dataset.get_windows(dataset.spaced_starts))[1]
    torch.manual_seed(0)
    for observed, future, _, is_other in zip(*dataset.sample_examples(12), strict=True):
        subject = next(
            recording.subject
            for recording in recordings
            if (recording.poses == observed[0].numpy()).all(axis=(1, 2)).any()
        )
        poses = np.concatenate([other.poses for other in recordings if other.subject == subject])
        mean_lengths = bones(torch.from_numpy(poses))[0].mean(dim=0)
        last_poses = bones.build_pose(mean_lengths, directions[:, 14])
        is_nearby = (last_poses - observed[-1]).flatten(1).norm(dim=1) < 0.5
        futures = bones.build_pose(bones(observed[0])[0], directions[is_nearby, 15:])
        is_different = (futures - future).flatten(2).norm(dim=2).mean(dim=1) >= 0.01
        assert is_other.sum() == is_different.sum().clamp(max=10)


def test_custom_recordings_of_exactly_one_window_are_sampled(stochastic_benchmark, tmp_path):
    skeleton = stochastic_benchmark.protocol.skeleton
    for number, recording in enumerate(load_training_recordings(stochastic_benchmark)[:4]):
        np.save(
            tmp_path / f"{number}.npy", np.insert(recording.poses[:75], skeleton.root, 0, axis=1)
        )
    names = [joint.name for joint in skeleton.joints]
    (tmp_path / "own.toml").write_text(
        f"""protocol = "stochastic"
        frame_rate = 60
        recordings = {{units = "m", up = "z"}}
        skeleton = {{joints = {names}, parents = {skeleton.parents}, root = {skeleton.root}}}
        windows = {{observed = 15, future = 60}}
        split = {{train = ["0", "1", "2"], test = ["3"]}}"""
    )
    custom = import_custom(tmp_path, tmp_path / "home", "own")
    torch.manual_seed(0)
    examples = RecordingDataset(custom, CPU).sample_examples(16)
    assert len(examples.observed.unique(dim=0)) == custom.window_counts["train"] == 2


def test_hyperparameters_depend_on_benchmark(stochastic_benchmark, tiny_benchmark):
    hyperparameters = parse_run_config("sld", {"limb_weight": 0}, []).get_hyperparameters(
        stochastic_benchmark
    )
    assert (hyperparameters["reconstruction_weight"], hyperparameters["limb_weight"]) == (8, 0)
    for model, benchmark, alternative in (
        ("sld", tiny_benchmark, "hri"),
        ("mrt", stochastic_benchmark, "sld.small"),
    ):
        with pytest.raises(MotionboardError, match=f"{model} is for the .* Models.*{alternative}"):
            parse_run_config(model, {}, []).get_hyperparameters(benchmark)


def test_remaining_time_counts_pretraining_once_per_seed():
    first = {"step": 5, "epochs": 1, "steps_per_epoch": 10, "seconds": 35}
    assert estimate_progress([first | {"preparation_seconds": 30}], 2) == (0.25, 15 + 30)


@pytest.mark.parametrize("server", ["embedded"], indirect=True)
def test_site_uses_benchmark_hyperparameters_and_shows_metres(server, stochastic_benchmark, admin):
    board = server.add_benchmark(stochastic_benchmark)
    before = admin.call_api("GET", "/runs").json()
    refused = admin.call_api("POST", f"/benchmarks/{board.name}/runs", json={"model": "hri"})
    assert (refused.status_code, "multi-person protocol" in refused.text) == (422, True)
    assert admin.call_api("GET", "/runs").json() == before

    run = admin.call_api(
        "POST", f"/benchmarks/{board.name}/runs", json={"model": "sld.small"}
    ).json()
    assert run["settings"]["history_weight"] == 10
    admin.call_api("POST", f"/runs/{run['id']}/cancel")
    # As the first release stored it, with no stages.
    seed = {"seed": 10, "device": "cpu", "step": 2, "steps_per_epoch": 2, "epochs": 6, "seconds": 1}
    seed |= {"best_epoch": 3, "losses": [[2, 5]]}
    seed |= {"history": [{"epoch": 3, "loss": 5, "validation_mm": 312.4}]}
    with server.site.begin_transaction() as session:
        session.execute(update(Run).where(Run.id == run["id"]).values(progress=[seed]))
    page = admin.http.get(f"/runs/{run['id']}").text
    assert "0.312 m<" in page
    assert "default:" not in page
