"""The expected values are the released code's, on the same seeded weights and noise."""

import json
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from motionboard.evaluator.stochastic.presets import H36M, HUMANEVA
from motionboard.models.baselines.belfusion_layers import MinMaxScaler
from motionboard.models.inference.mac_counter import MacCounter
from tests.support import diffusion_cases as cases
from tests.support.checkpoints import build_seeded_motion, build_seeded_network

RELEASED = json.loads(Path(__file__).with_name("released_belfusion.json").read_text())
PARAMETERS = {"h36m": 13_193_001, "humaneva": 13_183_341}


@pytest.fixture(scope="module", params=[H36M, HUMANEVA], ids=lambda protocol: protocol.key)
def network(request):
    return cases.build_belfusion(request.param)


@torch.no_grad()
def test_samples_match_released_code(network):
    protocol = network.protocol
    assert sum(weight.numel() for weight in network.parameters()) == PARAMETERS[protocol.key]
    observed = build_seeded_motion(protocol, "windows", 2)[:, : protocol.observed]
    futures = network.sample(observed, cases.draw_normal("noise", 2, 50, 128)[:, :2])
    assert cases.sample_values(futures) == pytest.approx(RELEASED[protocol.key]["sample"], abs=1e-4)


def test_stage_losses_match_released_code(network, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda like: cases.draw_normal("code", *like.shape))
    protocol, released = network.protocol, RELEASED[network.protocol.key]
    windows = build_seeded_motion(protocol, "windows", 2)
    # A large weight makes the KL term measurable beside the reconstruction error.
    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(network, "hyperparameters", network.hyperparameters | {"kl_weight": 1000})
        weighted = network.compute_behaviour_loss(windows, cases.build_adversary(network)).loss
    behaviour = network.compute_behaviour_loss(windows, cases.build_adversary(network))
    (behaviour.loss + behaviour.auxiliary_loss).backward()
    gradient = cases.sample_values(network.encoder.lstm.weight_ih_l0.grad)
    assert gradient == pytest.approx(released["encoder_gradient"], rel=1e-3, abs=1e-5)

    with torch.no_grad():
        steps, noise = torch.tensor([2, 9]), cases.draw_normal("loss", 2, 6, 128)
        losses = {
            "past": network.past_autoencoder.compute_loss(windows[:, : protocol.observed + 1]),
            "rebuilding": (reconstruction := network.compute_refinement_loss(windows).loss),
            "divergence": (weighted - reconstruction) / 1000,
            "adversary": behaviour.auxiliary_loss,
            "denoising": network.compute_denoising_loss(windows, steps, noise).loss,
        }
    for name, loss in losses.items():
        assert loss.item() == pytest.approx(released[name], rel=1e-4), name


def test_min_max_scaler_handles_constant_feature():
    values = torch.tensor([[2.0, 5], [6, 5], [3, 5]])
    (scaler := MinMaxScaler(2)).fit(values)
    assert scaler(values).tolist() == [[-1, -1], [1, -1], [-0.5, -1]]
    torch.testing.assert_close(scaler.inverse(scaler(values)), values)


def test_mac_count_includes_recurrent_layers_and_attention(monkeypatch):
    network = build_seeded_network("belfusion.small", HUMANEVA)
    windows = build_seeded_motion(HUMANEVA, "w", 1)

    def run_layers():
        network.sample(windows[:, :15], torch.zeros(1, 2, network.sizes.code))
        network.encoder(windows[:, :4])
        network.past_autoencoder.compute_loss(windows[:, :4])

    with MacCounter() as mac_counter, torch.inference_mode():
        run_layers()
    # FlopCounterMode does not count fused recurrent or attention kernels.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with FlopCounterMode(display=False) as flop_counter, sdpa_kernel(SDPBackend.MATH):
        run_layers()
    assert mac_counter.total == flop_counter.get_total_flops() // 2
