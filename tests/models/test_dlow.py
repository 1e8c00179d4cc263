"""DLow against its released code."""

import json
from pathlib import Path

import pytest
import torch

from motionboard.evaluator.stochastic.presets import H36M, HUMANEVA
from motionboard.models.blocks.gaussians import Gaussian
from motionboard.models.blocks.sample_losses import compute_pair_distances
from motionboard.models.inference.torch_predictor import NetworkPredictor
from tests.support import vae_cases as cases
from tests.support.checkpoints import build_seeded_network

# What github.com/Khrylx/DLow at 78efe37 gives in float64, for the same weights, inputs and noise.
RELEASED = json.loads(Path(__file__).with_name("released_dlow.json").read_text())
PARAMETERS = {"h36m": 8_016_940, "humaneva": 8_006_518}


@pytest.mark.parametrize("protocol", [H36M, HUMANEVA], ids=lambda protocol: protocol.key)
@torch.no_grad()
def test_size_samples_and_losses_match_released_code(protocol):
    network, released = build_seeded_network("dlow", protocol), RELEASED[protocol.key]
    assert sum(weight.numel() for weight in network.parameters()) == PARAMETERS[protocol.key]
    samples = network.sample(cases.build_observed(protocol), cases.build_noise(network))
    assert samples.shape == (2, 50, protocol.future, protocol.joints, 3)
    assert samples.std(dim=1).mean() > 0.05
    assert cases.sample_values(samples) == pytest.approx(released["sample"], abs=1e-4)
    inputs = cases.build_windows(protocol).tensor_split([protocol.observed], dim=1)
    loss_functions = network.compute_autoencoder_loss, network.compute_sampler_loss
    losses = [cases.compute_seeded_loss(function, *inputs).item() for function in loss_functions]
    assert losses == pytest.approx(released["losses"], rel=1e-5)


def test_mac_count_includes_recurrent_layers():
    predictor = NetworkPredictor(
        "dlow", build_seeded_network("dlow", H36M), H36M, torch.device("cpu")
    )
    summary, readout = 25 * (48 + 128) * 384, 128 * 300 + 300 * 200
    sampler = summary + 128 * 1024 + 1024 * 512 + 2 * 512 * 50 * 128
    start = summary + readout + 200 * 128 + (1 + 50) * 128 * 384
    frame = (48 + 128) * 384 + readout + 200 * 48
    assert predictor.count_macs(1) == sampler + start + 50 * 100 * frame


def test_kl_divergence_is_finite_at_zero_scale():
    scale = torch.tensor([[0.0, -1.0]], requires_grad=True)
    divergence = Gaussian(torch.zeros(1, 2), scale).compute_kl_divergence()
    assert divergence.isfinite()
    assert torch.autograd.grad(divergence, scale)[0].isfinite().all()


def test_pair_distances_are_precise_and_differentiable_for_close_samples():
    samples = torch.ones(1, 50, 100, 16, 3)
    samples[0, 1, 0, 0, 0] += 1e-3
    distances = compute_pair_distances(samples.requires_grad_())
    assert distances.shape == (1, 50 * 49 // 2)
    assert distances[0, :2].tolist() == pytest.approx([1e-3, 0], abs=1e-6)
    assert torch.autograd.grad(distances.sum(), samples)[0].isfinite().all()
