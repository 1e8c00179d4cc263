"""STARS and GSPS against their released code, and the files that their repositories ship."""

import json
import pickle
from pathlib import Path

import pytest
import torch

from motionboard import Refusal
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.stochastic.presets import H36M, HUMANEVA
from motionboard.models.baselines import gsps, stars
from motionboard.models.checkpoints.architecture_detection import load_network
from motionboard.models.inference.torch_predictor import load_predictor
from motionboard.models.registry import MODELS
from motionboard.models.training.pose_prior import PosePrior
from tests.support import checkpoints
from tests.support import sld_cases as cases

# What github.com/Sirui-Xu/STARS at 4c8bb9c and github.com/wei-mao-2019/gsps at f1572f6 give for
# the same weights, inputs and noise.
RELEASED = json.loads(Path(__file__).with_name("released_stars_gsps.json").read_text())
PARAMETERS = {
    "stars": {"h36m": 409_884, "humaneva": 303_100},
    "gsps": {"h36m": 1_298_108, "humaneva": 1_272_320},
}

parametrize_datasets = pytest.mark.parametrize(
    "protocol", [H36M, HUMANEVA], ids=lambda protocol: protocol.key
)


def write_pickle(directory, weights):
    content = {"model_dict": weights, "meta": {"std": None, "mean": None}}
    (path := directory / "0500.p").write_bytes(pickle.dumps(content))
    return NamedFile(path.name, path)


@parametrize_datasets
@pytest.mark.parametrize("model", ["stars", "gsps"])
def test_authors_checkpoint_gives_released_output(tmp_path, model, protocol):
    file = write_pickle(tmp_path, checkpoints.build_seeded_weights(model, protocol))
    predictor = load_predictor(file, "cpu", protocol)
    assert predictor.architecture == model
    assert predictor.parameters == PARAMETERS[model][protocol.key]
    predicted = checkpoints.run_predictor(
        predictor, cases.build_examples(protocol).observed.numpy()
    )
    assert predicted.shape == (2, 50, protocol.future, protocol.joints, 3)
    assert predicted.std(axis=1).mean() > 0.05
    sample = predicted.flatten()[:: predicted.size // 24 + 7]
    assert sample.tolist() == pytest.approx(RELEASED[model][protocol.key]["sample"], abs=1e-4)


@parametrize_datasets
@pytest.mark.parametrize(
    ("model", "loss_class", "count"), [("stars", stars.Losses, 50), ("gsps", gsps.Losses, 100)]
)
@torch.no_grad()
def test_weighted_losses_match_released_code(model, loss_class, count, protocol):
    hyperparameters = MODELS[model].hyperparameters_by_protocol[protocol]
    losses = loss_class(hyperparameters, protocol, cases.build_training_poses(protocol))
    losses.prior.load_state_dict(checkpoints.build_seeded_state_dict(losses.prior))
    inputs = (
        checkpoints.build_seeded_motion(protocol, "samples", 2, count),
        cases.build_examples(protocol),
    )
    released = RELEASED[model][protocol.key]
    # The seed decides which frames the prior reads.
    torch.manual_seed(0)
    terms = {name: float(term) for name, term in losses.compute_terms(*inputs).items()}
    assert terms == pytest.approx(released["terms"], rel=1e-4)
    torch.manual_seed(0)
    total = losses.compute_loss(*inputs, cases.EPOCHS_DONE).loss
    assert float(total) == pytest.approx(released["loss"], rel=1e-5)


@torch.no_grad()
def test_gsps_training_tree_matches_its_samples():
    network = checkpoints.build_seeded_network("gsps.small", HUMANEVA)
    observed = cases.build_examples(HUMANEVA)[0]
    legs, upper = torch.randn(2, 3, network.sizes.noise), torch.randn(2, 3, 4, network.sizes.noise)
    tree = network.sample_full_windows(observed, legs, upper)[:, :, HUMANEVA.observed :]
    pairs = torch.stack([legs.repeat_interleave(4, dim=1), upper.flatten(1, 2)], dim=2)
    torch.testing.assert_close(tree, network.sample(observed, pairs))
    deviation = tree.unflatten(1, (3, 4)).std(dim=2).amax(dim=(0, 1, 2, 4))
    assert (deviation < 1e-6).nonzero().flatten().tolist() == [7, 8, 9, 10, 11, 12]


def test_gsps_is_detected_with_wrapper_prefix(tmp_path):
    weights = checkpoints.build_seeded_weights("gsps.small", H36M)
    wrapped = {f"module.{name}": tensor for name, tensor in weights.items()}
    model, network = load_network(write_pickle(tmp_path, wrapped))
    assert model.name == "gsps.small"
    torch.testing.assert_close(network.state_dict(), weights)


def test_auxiliary_checkpoints_are_named_in_error(tmp_path):
    with pytest.raises(Refusal, match=r"holds the pose prior .*results/h36m/models"):
        load_network(write_pickle(tmp_path, PosePrior(16).state_dict()))
    weights = checkpoints.build_seeded_weights("stars.small", H36M)
    layers = {name: tensor for name, tensor in weights.items() if name.startswith("st_gcnns")}
    with pytest.raises(Refusal, match="holds STARS's deterministic network"):
        load_network(write_pickle(tmp_path, layers))
