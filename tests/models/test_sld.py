"""SLD against its released code, its checkpoint files, and steering."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from motionboard import MotionboardError, Refusal, score
from motionboard.evaluator.formats.checkpoint_detection import check_checkpoint
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.multi_person import MULTI_PERSON
from motionboard.evaluator.stochastic.presets import H36M, HUMANEVA
from motionboard.models.checkpoints.architecture_detection import load_network
from motionboard.models.checkpoints.state_dicts import write_weights
from motionboard.models.factory import build_network
from motionboard.models.inference.torch_predictor import load_predictor
from motionboard.models.registry import MODELS
from motionboard.models.training.pose_prior import PosePrior
from tests.support import checkpoints
from tests.support import sld_cases as cases

# What github.com/GuoweiXu368/SLD-HMP at 654143b gives for the same weights and inputs.
RELEASED = json.loads(Path(__file__).with_name("released_sld.json").read_text())
PARAMETERS = {"h36m": 8_645_391, "humaneva": 8_630_681}

parametrize_datasets = pytest.mark.parametrize(
    "protocol", [H36M, HUMANEVA], ids=lambda protocol: protocol.key
)


@pytest.fixture
def save_file(tmp_path):
    def save(content):
        (path := tmp_path / "0500.p").write_bytes(content)
        return NamedFile(path.name, path)

    return save


def pickle_checkpoint(weights, version=4, **meta):
    return pickle.dumps({"model_dict": weights, "meta": {"std": None} | meta}, version)


def build_small_weights():
    return checkpoints.build_seeded_weights("sld.small", HUMANEVA)


@parametrize_datasets
def test_authors_checkpoint_gives_released_output(save_file, protocol):
    file = save_file(pickle_checkpoint(checkpoints.build_seeded_weights("sld", protocol)))
    predictor = load_predictor(file, "cpu", protocol)
    assert (predictor.architecture, predictor.parameters) == ("sld", PARAMETERS[protocol.key])
    predicted = checkpoints.run_predictor(
        predictor, cases.build_examples(protocol).observed.numpy()
    )
    assert predicted.shape == (2, 50, protocol.future, protocol.joints, 3)
    assert predicted.std(axis=1).mean() > 0.05
    sample = predicted.flatten()[:: predicted.size // 24 + 7]
    assert sample.tolist() == pytest.approx(RELEASED[protocol.key]["sample"], abs=1e-4)


@parametrize_datasets
def test_weighted_losses_match_released_code(protocol):
    inputs = (cases.build_samples(protocol), cases.build_examples(protocol))
    released = RELEASED[protocol.key]
    with torch.no_grad():
        terms = cases.build_loss(protocol).compute_terms(*inputs)
        total = cases.build_loss(protocol).compute_loss(*inputs, cases.EPOCHS_DONE).loss
        without_limb_loss = (
            cases.build_loss(protocol, limb_weight=0).compute_loss(*inputs, cases.EPOCHS_DONE).loss
        )
    assert {n: float(t) for n, t in terms.items()} == pytest.approx(released["terms"], rel=1e-4)
    assert float(total) == pytest.approx(released["loss"], rel=1e-5)
    limbs = (
        MODELS["sld"].hyperparameters_by_protocol[protocol]["limb_weight"]
        * released["terms"]["limb"]
    )
    assert float(total - without_limb_loss) == pytest.approx(limbs, rel=1e-3)


def test_prior_likelihood_includes_log_determinant():
    torch.manual_seed(0)
    prior, pose = PosePrior(joints=2), torch.randn(2, 3)
    jacobian = torch.autograd.functional.jacobian(prior.w1, pose.flatten())
    expected = prior(pose) - jacobian.slogdet().logabsdet
    torch.testing.assert_close(prior.compute_negative_log_likelihood(pose), expected)


@pytest.mark.parametrize("version", [2, 3, 4, 5])
def test_plain_pickle_saved_on_gpu_loads(save_file, monkeypatch, version):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:1")
        content = pickle_checkpoint(build_small_weights(), version, mean=np.zeros(3))
    assert b"cuda:1" in content
    file = save_file(content)
    assert check_checkpoint([file]) == "pickle"
    loaded = load_network(file)[1].state_dict()
    expected = checkpoints.build_seeded_network("sld.small", HUMANEVA).state_dict()
    assert all(torch.equal(tensor, loaded[name]) for name, tensor in expected.items())


def test_pickled_code_inside_storage_is_not_executed(save_file, tmp_path):
    class Call:
        def __init__(self, function, *arguments):
            self.call = function, arguments

        def __reduce__(self):
            return self.call

    outer = Call(os.mkdir, str(tmp_path / "ran"))
    inner = Call(torch.storage._load_from_bytes, pickle.dumps(outer, 2))
    for payload in outer, inner:
        with pytest.raises(Refusal, match="mkdir, which could run code"):
            load_network(save_file(pickle_checkpoint({"first": torch.ones(1)}, extra=payload)))
    assert not (tmp_path / "ran").exists()


def test_pickled_arrays_are_read_as_predictions(save_file, stochastic_benchmark):
    file = save_file(pickle.dumps({"all": np.zeros((2, 3))}))
    assert check_checkpoint([file]) is None
    with pytest.raises(Refusal, match=r"all has shape \(2, 3\)"):
        score(
            stochastic_benchmark.name, file.path, home=stochastic_benchmark.directory.parent.parent
        )
    with pytest.raises(Refusal, match=r"numpy\.savez"):
        load_network(save_file(pickle.dumps({"all": torch.zeros(2, 3)})))


@pytest.mark.parametrize(
    ("name", "protocol", "directions"),
    [("sld.small", H36M, 1), ("sld.mlp", HUMANEVA, 30), ("sld.pca", H36M, 5), ("sld", HUMANEVA, 9)],
)
def test_written_weights_are_detected(tmp_path, name, protocol, directions):
    hyperparameters = MODELS[name].merge_hyperparameters({"directions": directions}, protocol)
    write_weights(
        tmp_path / "w", build_network(MODELS[name], hyperparameters, protocol).state_dict(), {}
    )
    predictor = load_predictor(NamedFile("w", tmp_path / "w"), "cpu", protocol)
    assert (predictor.architecture, predictor.directions) == (name, directions)


def test_weights_for_other_protocol_are_refused(save_file):
    file = save_file(pickle_checkpoint(build_small_weights()))
    for protocol in H36M, MULTI_PERSON:
        with pytest.raises(Refusal, match=f"sld.small for HumanEva-I.*for {protocol.dataset}"):
            load_predictor(file, "cpu", protocol)
    file = save_file(checkpoints.encode_seeded_weights("hri"))
    with pytest.raises(Refusal, match=r"hri for .*multi-person.*stochastic"):
        load_predictor(file, "cpu", H36M)
    hri = load_predictor(file, "cpu", MULTI_PERSON)
    assert hri.directions == 0
    with pytest.raises(MotionboardError, match="no directions"):
        hri.steer(checkpoints.build_seeded_windows(1)[0, 0], 0, [])


def test_steering_is_in_standard_deviations_along_orthonormal_directions(save_file):
    predictor = load_predictor(save_file(pickle_checkpoint(build_small_weights())), "cpu", HUMANEVA)
    observed = cases.build_examples(HUMANEVA).observed
    network = checkpoints.build_seeded_network("sld.small", HUMANEVA)
    window, samples = observed[0].numpy(), checkpoints.run_predictor(predictor, observed.numpy())[0]
    np.testing.assert_allclose(predictor.steer(window, 7, [0] * 30), samples[7], atol=1e-5)
    with torch.no_grad():
        coefficients = network.compute_coefficients(network.encode(observed))[0].numpy()
        directions = network.direction(torch.eye(30))
    torch.testing.assert_close(directions @ directions.T, torch.eye(30))
    offsets = (coefficients[20] - coefficients[7]) / coefficients.std(axis=0)
    assert np.abs(samples[20] - samples[7]).max() > 0.01
    np.testing.assert_allclose(predictor.steer(window, 7, list(offsets)), samples[20], atol=2e-5)
    for sample, invalid_offsets in (50, []), (-1, []), (0, [0] * 31):
        with pytest.raises(MotionboardError, match="samples 0 to 49, and 30 directions"):
            predictor.steer(window, sample, invalid_offsets)
