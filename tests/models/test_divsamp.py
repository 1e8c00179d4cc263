"""DivSamp's agreement with its released code, its Gumbel noise and its spliced windows."""

import json
from pathlib import Path

import pytest
import torch

from motionboard.evaluator.stochastic.presets import H36M, HUMANEVA
from motionboard.models.baselines.divsamp import convert_to_gumbel
from motionboard.models.training.recording_data import RecordingDataset
from tests.support import vae_cases as cases
from tests.support.checkpoints import build_seeded_network

# What github.com/Droliven/diverse_sampling at c30cb31 gives for the same weights, inputs and noise,
# less the constant 100 in its first loss.
RELEASED = json.loads(Path(__file__).with_name("released_divsamp.json").read_text())
PARAMETERS = {"h36m": 23_102_366, "humaneva": 20_390_398}
CPU = torch.device("cpu")


@pytest.mark.parametrize("protocol", [H36M, HUMANEVA], ids=lambda protocol: protocol.key)
@torch.no_grad()
def test_size_samples_and_losses_match_released_code(protocol):
    network, released = build_seeded_network("divsamp", protocol), RELEASED[protocol.key]
    assert sum(weight.numel() for weight in network.parameters()) == PARAMETERS[protocol.key]
    samples = network.sample(cases.build_observed(protocol), cases.build_noise(network))
    assert samples.shape == (2, 50, protocol.future, protocol.joints, 3)
    assert samples.std(dim=1).mean() > 0.03
    assert cases.sample_values(samples) == pytest.approx(released["sample"], abs=1e-4)

    network.sampler.train()
    sampler_loss = cases.compute_seeded_loss(
        network.compute_sampler_loss, cases.build_windows(protocol)
    )
    network.autoencoder.train()
    autoencoder_loss = cases.compute_seeded_loss(
        network.compute_autoencoder_loss,
        cases.build_windows(protocol),
        cases.build_valid_angles(protocol),
    )
    assert [autoencoder_loss.item(), sampler_loss.item()] == pytest.approx(
        released["losses"], rel=2e-5
    )


def test_gumbel_conversion_is_accurate_in_tails():
    normal = torch.linspace(-7, 7, 57)
    quantiles = torch.special.erfc(-normal.double() / 2**0.5) / 2
    torch.testing.assert_close(
        convert_to_gumbel(normal), -(-quantiles.log()).log().float(), atol=1e-4, rtol=0
    )


def test_spliced_windows_replace_requested_fraction_of_futures(stochastic_benchmark):
    dataset = RecordingDataset(stochastic_benchmark, CPU)
    past = slice(stochastic_benchmark.protocol.observed)
    torch.manual_seed(0)
    original = dataset.sample_windows(200)
    changed = {}
    for fraction in 0, 0.2, 1:
        torch.manual_seed(0)
        spliced = dataset.sample_spliced_windows(200, fraction)
        assert torch.equal(spliced[:, past], original[:, past])
        changed[fraction] = (spliced != original).flatten(1).any(dim=1).sum().item()
    assert changed[0] == 0
    assert changed[1] > 100
    assert changed[0.2] / changed[1] == pytest.approx(0.2, abs=0.08)
